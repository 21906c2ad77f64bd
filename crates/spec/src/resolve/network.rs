//! Address ranges.

use ipnet::Ipv4Net;

use super::field::Field;
use super::keep;
use crate::cluster::{Group, Network};
use crate::diagnostic::Diagnostics;
use crate::lock::Lock;
use crate::names::check_dns_name;

const NODES: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(172, 20, 0, 0), 16);
const NON_MASQUERADE: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(100, 64, 0, 0), 10);
/// This network, loopback, link-local, and multicast with all above it.
const RESERVED: [&str; 4] = ["0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3"];

pub(super) fn resolve(
    spec: &Field,
    groups: &[(Group, Field)],
    lock: Option<&Lock>,
    found: &mut Diagnostics,
) -> Network {
    let running = lock.map(|lock| &lock.network);
    let mut range = |name: &str, running: Option<Ipv4Net>, default: Ipv4Net| {
        let field = spec.get(name);
        let range = field.parse_with(found, parse_range).or(running).unwrap_or(default);
        running.iter().for_each(|running| keep(&field, &range, running, found));
        range
    };
    let non_masquerade = range("nonMasqueradeCIDR", running.map(|network| network.non_masquerade), NON_MASQUERADE);
    let part = |extra_bits: u8, index: usize| {
        let parts = non_masquerade.subnets(non_masquerade.prefix_len() + extra_bits);
        parts.ok().and_then(|mut parts| parts.nth(index)).unwrap_or(non_masquerade)
    };
    let nodes = range("networkCIDR", running.map(|network| network.nodes), NODES);
    let pods = range("podCIDR", running.map(|network| network.pods), part(1, 1));
    let services = range("serviceClusterIPRange", running.map(|network| network.services), part(3, 0));

    let domain = spec.get("clusterDNSDomain");
    let dns_domain = (domain.parse_with(found, |name| check_dns_name(name, 200).map(|()| name.to_owned())))
        .or(running.map(|network| network.dns_domain.clone()))
        .unwrap_or("cluster.local".into());
    running.iter().for_each(|running| keep(&domain, &dns_domain, &running.dns_domain, found));

    let network = Network { nodes, pods, services, non_masquerade, dns_domain };
    check_overlaps(spec, &network, found);
    check_sizes(spec, &network, groups.iter().map(|(group, _)| u64::from(group.max_size)).sum(), found);
    network
}

fn parse_range(text: &str) -> Result<Ipv4Net, String> {
    let range: Ipv4Net = text.parse().map_err(|_| format!("{text:?} is not an IPv4 range such as 10.0.0.0/16"))?;
    if range != range.trunc() {
        return Err(format!("{range} has host bits set; the range is {}", range.trunc()));
    }
    match RESERVED.iter().find(|reserved| reserved.parse().is_ok_and(|reserved| overlap(range, reserved))) {
        Some(reserved) => Err(format!("{range} overlaps {reserved}, which is reserved")),
        None => Ok(range),
    }
}

fn overlap(a: Ipv4Net, b: Ipv4Net) -> bool {
    a.contains(&b) || b.contains(&a)
}

fn check_overlaps(spec: &Field, network: &Network, found: &mut Diagnostics) {
    let ranges =
        [("networkCIDR", network.nodes), ("podCIDR", network.pods), ("serviceClusterIPRange", network.services)];
    for (index, first) in ranges.iter().enumerate() {
        for second in ranges[index + 1..].iter().filter(|second| overlap(first.1, second.1)) {
            let (blamed, other) = if spec.get(second.0).is_set() { (second, first) } else { (first, second) };
            let default = if spec.get(other.0).is_set() { "" } else { "the default " };
            spec.get(blamed.0).invalid(found, format!("{} overlaps {default}{} {}", blamed.1, other.0, other.1));
        }
    }
}

fn check_sizes(spec: &Field, network: &Network, nodes: u64, found: &mut Diagnostics) {
    let addresses = |range: Ipv4Net| 1u64 << (32 - range.prefix_len());
    // A machine never gets the address that it had, so each needs a spare. Three more go to the network itself.
    let capacities = [
        ("networkCIDR", network.nodes, addresses(network.nodes).saturating_sub(3) / 2),
        ("podCIDR", network.pods, addresses(network.pods) / 256),
    ];
    for (name, range, capacity) in capacities.into_iter().filter(|(_, _, capacity)| *capacity < nodes) {
        spec.get(name).invalid(found, format!("{range} fits {capacity} nodes, and the groups have up to {nodes}"));
    }
    // The API server's own limit, and room for the DNS Service's address.
    if !(12..=28).contains(&network.services.prefix_len()) {
        spec.get("serviceClusterIPRange").invalid(found, format!("{} is not between /12 and /28", network.services));
    }
    // The controller manager's limit.
    if network.pods.prefix_len() < 8 {
        spec.get("podCIDR").invalid(found, format!("{} is larger than a /8", network.pods));
    }
}
