//! The subnets of a cluster on Google's or Microsoft's cloud, where a subnet spans a region.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::Inputs;
use crate::diagnostic::{Code, Diagnostics};
use crate::location::{CloudLocation, RegionalSubnet};
use crate::manifest::Field;
use crate::manifest::readers::check_word;
use crate::network::{Network, overlap, parse_range};

/// Where subnets are taken from without a `networkCIDR`. As in kOps, the first part stays free.
const POOL: Ipv4Net = Ipv4Net::new_assert(std::net::Ipv4Addr::new(10, 0, 0, 0), 8);

/// Checks a name by Google's rules, which are stricter than Microsoft's.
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

/// Sets the region, and notes the ranges that it assigns.
pub(super) fn subnets(
    inputs: &Inputs,
    location: &mut CloudLocation,
    found: &mut Diagnostics,
) -> Vec<RegionalSubnet> {
    let list = inputs.root.get("spec.subnets");
    let network = inputs.network;
    if list.items().is_empty() {
        list.report(found, Code::Missing, "spec.subnets is required".into())
            .hint("add one, with a name and a region");
    }
    let given: Vec<Ipv4Net> = list
        .items()
        .iter()
        .filter_map(|item| item.get("cidr").text()?.parse().ok())
        .collect();
    let mut subnets = Vec::<RegionalSubnet>::new();
    let mut region = None;
    for item in list.items() {
        let [name, its_region] = ["name", "region"].map(|key| {
            item.get(key)
                .required(found)
                .parse_with(found, |text| plain_name(text, 63))
        });
        if its_region.is_some() && its_region != *region.get_or_insert(its_region.clone()) {
            item.get("region")
                .invalid(found, "all subnets must be of one region");
        }
        let Some(name) = name else { continue };
        if subnets.iter().any(|other| other.name == name) {
            item.get("name")
                .invalid(found, "another subnet has this name");
        }
        let cidr = item.get("cidr");
        let id = item
            .get("id")
            .parse_with(found, |text| plain_name(text, 63));
        if id.is_some() && location.network_id.is_none() {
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
                let range = assign(&name, inputs, &given, location);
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
    location.region = region.flatten().unwrap_or_default();
    subnets
}

/// Gives a subnet a range with room for twice the nodes, and at least a /20 if `networkCIDR` has that.
fn assign(
    name: &str,
    inputs: &Inputs,
    given: &[Ipv4Net],
    location: &mut CloudLocation,
) -> Option<Ipv4Net> {
    if let Some(range) = location.assigned.get(name) {
        return Some(*range);
    }
    let Network {
        nodes,
        pods,
        services,
        ..
    } = inputs.network;
    let wanted = inputs.max_nodes.saturating_mul(2).clamp(4096, 1 << 16);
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
    let range = parts.find(|part| {
        !given
            .iter()
            .chain(location.assigned.values())
            .chain([pods, services])
            .any(|other| overlap(*part, *other))
    })?;
    location.assigned.insert(name.into(), range);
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
            .map(|subnet| subnet.name.as_str())
            .collect::<Vec<_>>()
            .join(", ")
    };
    match &list.items()[..] {
        [] => subnets.iter().rev().max_by_key(|subnet| subnet.is_private),
        [item] => {
            let named = subnets
                .iter()
                .find(|subnet| item.text().as_ref() == Some(&subnet.name));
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
