//! The ways in: the API's balancer and name, the bastions' name, and who may connect.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::{check_arn, check_word, id};
use crate::aws::{Balancer, DnsZone, Fleet, Place, Subnet, SubnetKind};
use crate::cluster::Role;
use crate::diagnostic::{Code, Diagnostics, Severity};
use crate::names::{ClusterName, check_dns_name};
use crate::resolve::field::Field;
use crate::resolve::keep;

pub(super) fn resolve(
    spec: &Field,
    name: &ClusterName,
    subnets: &[Subnet],
    fleets: &[Fleet],
    place: &mut Place,
    found: &mut Diagnostics,
) -> (Option<Balancer>, Option<String>) {
    check_access(spec, found);
    let api_name = dns(spec, name, place, found);
    let bastion = spec.get("topology.bastion");
    check_word(&bastion.get("loadBalancer.type"), "Public Internal", found);
    if bastion.is_set() && fleets.iter().all(|fleet| fleet.role.is_some()) {
        bastion.report(
            found,
            Code::NoEffect,
            "spec.topology.bastion has no effect: no group has role Bastion".into(),
        );
    }
    let (section, direct) = (spec.get("api.loadBalancer"), spec.get("api").has("dns"));
    let of_control_planes = fleets
        .iter()
        .filter(|own| own.role == Some(Role::ControlPlane))
        .flat_map(|own| &own.subnets);
    let of_control_planes: Vec<&Subnet> = of_control_planes
        .filter_map(|name| subnets.iter().find(|own| own.name == *name))
        .collect();
    let is_private = of_control_planes
        .iter()
        .any(|subnet| subnet.kind == SubnetKind::Private);
    if !section.is_set() && api_name.is_some() && (direct || !is_private) {
        return (None, api_name);
    } else if direct && (section.is_set() || api_name.is_none()) {
        let message = "spec.api.dns has no effect: the API is behind a balancer".into();
        spec.get("api.dns")
            .report(found, Code::NoEffect, message)
            .hint("remove it");
    }
    (
        Some(balancer(
            &section,
            subnets,
            &of_control_planes,
            api_name.is_some(),
            found,
        )),
        api_name,
    )
}

/// The API's name.
fn dns(
    spec: &Field,
    name: &ClusterName,
    place: &mut Place,
    found: &mut Diagnostics,
) -> Option<String> {
    let kind = spec.get("topology.dns.type");
    check_word(&kind, "Public Private None", found);
    let names = [
        "masterPublicName",
        "topology.bastion.bastionPublicName",
        "dnsZone",
    ]
    .map(|path| spec.get(path));
    if kind.word().as_deref() == Some("None")
        || name.as_str().ends_with(".k8s.local")
        || !name.as_str().contains('.') && !names[2].is_set()
    {
        // external-dns reads the zone, and the API's certificate gets the name.
        if names[1].is_set() {
            names[1].report(
                found,
                Code::NoEffect,
                format!("{} has no effect: the cluster has no DNS", names[1].path),
            );
        }
        return None;
    }
    let check = |text: &str| check_dns_name(text, 253).map(|()| text.to_owned());
    let [api_name, _] =
        [&names[0], &names[1]].map(|field| field.word().and(field.parse_with(found, check)));
    let zone = names[2].word().map_or(name.to_string(), |zone| {
        zone.trim_end_matches('.').to_owned()
    });
    let zone = DnsZone {
        name: zone,
        is_private: kind.word().as_deref() == Some("Private"),
    };
    if let Some(running) = &place.dns {
        let describe = |zone: &DnsZone| {
            format!(
                "the {} zone {}",
                if zone.is_private { "private" } else { "public" },
                zone.name
            )
        };
        keep(&names[2], &describe(&zone), &describe(running), found);
    }
    place.dns = Some(zone);
    api_name.or(Some(format!("api.{name}")))
}

fn balancer(
    section: &Field,
    subnets: &[Subnet],
    of_control_planes: &[&Subnet],
    has_dns: bool,
    found: &mut Diagnostics,
) -> Balancer {
    let class = section.get("class");
    check_word(&class, "Network Classic", found);
    check_word(&section.get("type"), "Public Internal", found);
    if class.word().as_deref() == Some("Classic") {
        let message = format!(
            "{} Classic is obsolete: the API gets a network load balancer",
            class.path
        );
        class
            .report(found, Code::Obsolete, message)
            .hint("use Network")
            .severity = Severity::Warning;
    }
    let (certificate, policy) = (section.get("sslCertificate"), section.get("sslPolicy"));
    check_arn(
        &certificate,
        if certificate.word().is_some_and(|arn| arn.contains(":iam:")) {
            "iam"
        } else {
            "acm"
        },
        found,
    );
    if policy.word().is_some() && certificate.word().is_none() {
        policy
            .invalid(found, "the balancer ends no TLS")
            .hint("set sslCertificate, or remove it");
    } else if certificate.word().is_some() && !has_dns {
        let message =
            "the cluster has no DNS, so make a record for the certificate's name yourself".into();
        certificate.report(found, Code::Risky, message);
    }
    if section.get("accessLog").is_set() {
        section.get("accessLog.bucket").required(found);
    }
    for group in section
        .get("additionalSecurityGroups")
        .items()
        .iter()
        .chain([&section.get("securityGroupOverride")])
    {
        id(group, &["sg"], found);
    }
    let (is_internal, list) = (
        section.get("type").word().as_deref() == Some("Internal"),
        section.get("subnets"),
    );
    let mut by_zone = BTreeMap::new();
    for item in list.items() {
        let name = item.get("name").required(found).text();
        id(&item.get("allocationId"), &["eipalloc"], found);
        let unfit = item.get(if is_internal {
            "allocationId"
        } else {
            "privateIPv4Address"
        });
        if unfit.is_set() {
            unfit.invalid(
                found,
                "an internal balancer has private addresses, and a public one elastic ones",
            );
        }
        match subnets
            .iter()
            .find(|subnet| Some(&subnet.name) == name.as_ref())
        {
            Some(subnet) if by_zone.insert(&subnet.zone, subnet).is_none() => {}
            _ => drop(item.get("name").invalid(
                found,
                "it must name a subnet of the cluster, and one for each zone",
            )),
        }
    }
    if list.items().is_empty() {
        let mut fitting: Vec<&Subnet> = subnets
            .iter()
            .filter(|own| is_internal || own.kind != SubnetKind::Private)
            .collect();
        // The last of a zone wins.
        fitting.reverse();
        fitting.sort_by_key(|own| {
            if is_internal {
                own.kind as i8
            } else {
                -(own.kind as i8)
            }
        });
        by_zone.extend(fitting.into_iter().map(|subnet| (&subnet.zone, subnet)));
    }
    if let Some(subnet) = of_control_planes
        .iter()
        .find(|subnet| !by_zone.contains_key(&subnet.zone))
    {
        section
            .invalid(
                found,
                format!(
                    "the balancer has no subnet in {}, so it can't reach the control plane there",
                    subnet.zone
                ),
            )
            .hint("add a Utility subnet there, or make the balancer's type Internal");
    }
    let subnets = by_zone
        .into_values()
        .map(|subnet| subnet.name.clone())
        .collect();
    Balancer {
        is_internal,
        has_certificate: certificate.word().is_some(),
        subnets,
    }
}

fn check_access(spec: &Field, found: &mut Diagnostics) {
    let check = |text: &str| match text.parse::<IpNet>() {
        Ok(range) if range != range.trunc() => Err(format!(
            "{range} has host bits set; the range is {}",
            range.trunc()
        )),
        Err(_) if !text.starts_with("pl-") => Err(format!(
            "{text:?} is not a range such as 10.0.0.0/8, or a prefix list"
        )),
        _ => Ok(()),
    };
    for item in ["kubernetesApiAccess", "sshAccess", "nodePortAccess"]
        .iter()
        .flat_map(|list| spec.get(list).items())
    {
        item.parse_with(found, check);
    }
    let list = spec.get("kubernetesApiAccess");
    let has_groups = ["additionalSecurityGroups", "securityGroupOverride"]
        .iter()
        .any(|key| spec.get("api.loadBalancer").has(key));
    if list.items().is_empty() && !has_groups {
        list.report(
            found,
            Code::Risky,
            "nobody may reach the API, and neither may this command".into(),
        )
        .hint("list your addresses in spec.kubernetesApiAccess");
    }
}
