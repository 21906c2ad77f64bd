//! The place and the subnets of a cluster on Google's or Microsoft's cloud, where a subnet spans a region.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::field::Field;
use super::network::{overlap, parse_range};
use super::{check_word, keep};
use crate::cluster::{Network, Role};
use crate::diagnostic::{Code, Diagnostics};
use crate::lock::Lock;
use crate::place::{Place, RegionalSubnet};

/// Where subnets are taken from without a `networkCIDR`. As in kOps, the first part stays free.
const POOL: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 0, 0, 0), 8);

/// What is known of a cluster before its cloud's own fields are read.
pub(super) struct Common<'a> {
    pub root: &'a Field<'a>,
    pub network: &'a Network,
    pub most_nodes: u32,
    pub lock: Option<&'a Lock>,
}

impl Common<'_> {
    pub fn running(&self) -> Option<&Place> {
        self.lock.and_then(|lock| lock.place.as_ref())
    }

    /// `project` is the field that names it.
    pub fn keep_place(&self, place: &Place, project: &str, found: &mut Diagnostics) {
        let (Some(running), spec) = (self.running(), self.root.get("spec")) else {
            return;
        };
        let network = |place: &Place| {
            place
                .network_id
                .clone()
                .unwrap_or("a network of its own".into())
        };
        keep(&spec.get(project), &place.project, &running.project, found);
        keep(&spec.get("subnets"), &place.region, &running.region, found);
        keep(
            &spec.get("networkID"),
            &network(place),
            &network(running),
            found,
        );
    }
}

/// As Google names things.
pub(super) fn plain_name(text: &str, most: usize) -> Result<String, String> {
    let is_plain = text
        .chars()
        .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    match is_plain
        && text.starts_with(char::is_alphabetic)
        && !text.ends_with('-')
        && text.len() <= most
    {
        true => Ok(text.into()),
        false => Err(format!(
            "{text:?} must start with a letter, and have at most {most} small letters, digits and inner '-'"
        )),
    }
}

/// The project and any borrowed network, on Google's cloud.
pub(super) fn google_place(
    common: &Common,
    found: &mut Diagnostics,
) -> (Place, Vec<RegionalSubnet>) {
    let (spec, mut place) = (
        common.root.get("spec"),
        common.running().cloned().unwrap_or_default(),
    );
    common
        .root
        .get("metadata.name")
        .parse_with(found, |name| plain_name(&name.replace('.', "-"), 253));
    place.project = spec
        .get("project")
        .required(found)
        .parse_with(found, |text| plain_name(text, 30))
        .unwrap_or_default();
    let network = |text: &str| {
        text.splitn(2, '/')
            .try_for_each(|part| plain_name(part, 63).map(drop))
            .map(|()| text.to_owned())
    };
    place.network_id = spec
        .get("networkID")
        .word()
        .and(spec.get("networkID").parse_with(found, network));
    let subnets = subnets(common, &mut place, found);
    common.keep_place(&place, "project", found);
    (place, subnets)
}

/// Sets the region, and notes the ranges that it assigns.
pub(super) fn subnets(
    common: &Common,
    place: &mut Place,
    found: &mut Diagnostics,
) -> Vec<RegionalSubnet> {
    let (list, network) = (common.root.get("spec.subnets"), common.network);
    if list.items().is_empty() {
        list.report(found, Code::Missing, "spec.subnets is required".into())
            .hint("add one, with a name and a region");
    }
    let given: Vec<Ipv4Net> = list
        .items()
        .iter()
        .filter_map(|item| item.get("cidr").text()?.parse().ok())
        .collect();
    let (mut subnets, mut region) = (Vec::<RegionalSubnet>::new(), None);
    for item in list.items() {
        let [name, own] = ["name", "region"].map(|key| {
            item.get(key)
                .required(found)
                .parse_with(found, |text| plain_name(text, 63))
        });
        if own.is_some() && own != *region.get_or_insert(own.clone()) {
            item.get("region")
                .invalid(found, "all subnets must be of one region");
        }
        let Some(name) = name else { continue };
        if subnets.iter().any(|other| other.name == name) {
            item.get("name")
                .invalid(found, "another subnet has this name");
        }
        let (cidr, id) = (
            item.get("cidr"),
            item.get("id")
                .parse_with(found, |text| plain_name(text, 63)),
        );
        if id.is_some() && place.network_id.is_none() {
            item.get("id")
                .invalid(found, "a subnet that exists is in a network that exists")
                .hint("set spec.networkID");
        }
        let range = match cidr.parse_with(found, parse_range) {
            Some(_) if id.is_some() => {
                cidr.report(
                    found,
                    Code::NoEffect,
                    format!("{} has no effect: the subnet is borrowed", cidr.path),
                );
                None
            }
            None if !cidr.is_set() && !item.get("id").is_set() => {
                let range = assign(&name, common, &given, place);
                range.is_none().then(|| {
                    item.invalid(found, "networkCIDR has no room for it")
                        .hint("give it a cidr")
                });
                range
            }
            range => range,
        };
        if let Some(range) = range {
            let taken = subnets
                .iter()
                .filter_map(|other| other.range)
                .chain([network.pods, network.services]);
            match taken.into_iter().find(|other| overlap(range, *other)) {
                Some(other) => drop(cidr.invalid(found, format!("{range} overlaps {other}"))),
                None if !network.nodes.contains(&range) => {
                    cidr.invalid(
                        found,
                        format!("{range} is outside networkCIDR {}", network.nodes),
                    );
                }
                None => {}
            }
        }
        check_word(&item.get("type"), "Public Private Utility", found);
        check_word(&item.get("egress"), "External", found);
        if item.get("type").text().as_deref() == Some("Utility") {
            let message = format!(
                "{}.type has no effect: here a Utility subnet is a Public one",
                item.path
            );
            item.get("type")
                .report(found, Code::NoEffect, message)
                .hint("write Public");
        }
        let is_private = item.get("type").text().as_deref() == Some("Private");
        let could_have_nat = is_private && id.is_none();
        if item.get("egress").word().is_some() && !could_have_nat {
            item.get("egress").report(
                found,
                Code::NoEffect,
                format!(
                    "{}.egress has no effect: this subnet gets no NAT anyway",
                    item.path
                ),
            );
        }
        subnets.push(RegionalSubnet {
            name,
            range,
            id,
            is_private,
            has_nat: could_have_nat && item.get("egress").word().is_none(),
        });
    }
    place.region = region.flatten().unwrap_or_default();
    subnets
}

/// With room for twice the nodes, and at least a /20 if `networkCIDR` has that.
fn assign(name: &str, common: &Common, given: &[Ipv4Net], place: &mut Place) -> Option<Ipv4Net> {
    if let Some(range) = place.assigned.get(name) {
        return Some(*range);
    }
    let (
        Network {
            nodes,
            pods,
            services,
            ..
        },
        wanted,
    ) = (
        common.network,
        common.most_nodes.saturating_mul(2).clamp(4096, 1 << 16),
    );
    let (pool, passed) = if nodes.prefix_len() == 0 {
        (POOL, 1)
    } else {
        (*nodes, 0)
    };
    let mut parts = pool
        .subnets(
            pool.prefix_len()
                .max(32 - wanted.next_power_of_two().ilog2() as u8),
        )
        .ok()?
        .skip(passed);
    let range = parts.find(|own| {
        !given
            .iter()
            .chain(place.assigned.values())
            .chain([pods, services])
            .any(|other| overlap(*own, *other))
    })?;
    place.assigned.insert(name.into(), range);
    Some(range)
}

/// The one subnet of a group.
pub(super) fn subnet_of<'a>(
    list: &Field,
    subnets: &'a [RegionalSubnet],
    found: &mut Diagnostics,
) -> Option<&'a RegionalSubnet> {
    let names = || {
        subnets
            .iter()
            .map(|own| own.name.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    };
    match &list.items()[..] {
        [] => subnets.iter().rev().max_by_key(|own| own.is_private),
        [item] => {
            let named = subnets
                .iter()
                .find(|own| item.text().as_ref() == Some(&own.name));
            if named.is_none() && !subnets.is_empty() {
                item.invalid_with(
                    found,
                    "the cluster has no such subnet",
                    &format!("it has {}", names()),
                );
            }
            named
        }
        _ => {
            list.invalid(found, "a subnet spans the region, so a group has one")
                .hint("name its zones in `zones`");
            None
        }
    }
}

/// Every region of Google's has the zones `b` and `c`.
pub(super) fn google_zones(
    list: &Field,
    role: Role,
    region: &str,
    found: &mut Diagnostics,
) -> Vec<String> {
    let mut zones = Vec::new();
    for (item, zone) in list
        .items()
        .iter()
        .filter_map(|item| Some((item, item.text()?)))
    {
        if !region.is_empty()
            && zone
                .rsplit_once('-')
                .is_none_or(|(own, letter)| own != region || plain_name(letter, 4).is_err())
        {
            item.invalid(found, format!("{zone:?} is no zone of {region}"));
        } else if zones.contains(&zone) {
            item.invalid(found, "this zone is listed twice");
        }
        zones.push(zone);
    }
    if zones.is_empty() {
        zones.extend(
            ["b", "c"]
                .iter()
                .take(if role == Role::Node { 2 } else { 1 })
                .map(|letter| format!("{region}-{letter}")),
        );
    }
    zones
}

pub(super) fn check_ranges(list: &Field, found: &mut Diagnostics) {
    let parse = |text: &str| match (text.parse::<IpNet>(), text.parse::<IpAddr>()) {
        (Ok(range), _) if range == range.trunc() => Ok(()),
        (Ok(range), _) => Err(format!(
            "{range} has host bits set; the range is {}",
            range.trunc()
        )),
        (_, Ok(address)) => Err(format!(
            "{address} is an address; its range is {}",
            IpNet::from(address)
        )),
        _ => Err(format!("{text:?} is not a range such as 192.0.2.0/24")),
    };
    list.items()
        .iter()
        .for_each(|item| _ = item.parse_with(found, parse));
}

/// Google's labels are in small letters, which the providers see to.
pub(super) fn check_labels(labels: &Field, found: &mut Diagnostics) {
    let fits = |text: &str| {
        text.len() <= 63
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    for (key, value) in labels.entries() {
        if !fits(key)
            || !key.starts_with(char::is_alphabetic)
            || !fits(&value.text().unwrap_or_default())
        {
            value.invalid(
                found,
                "a label's key starts with a letter, and it and its value have at most 63 letters, digits, '-' and '_'",
            );
        } else if ["windlass-", "k8s-io-"]
            .iter()
            .any(|start| key.to_lowercase().starts_with(start))
        {
            value
                .invalid(found, "this label is Windlass's own")
                .hint("remove it");
        }
    }
}
