//! The ways in: the API's load balancer and name, the bastions' name, and who may connect.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::{check_arn, check_word, id};
use crate::diagnostic::{Code, Diagnostics, Severity};
use crate::group::Role;
use crate::manifest::Field;
use crate::manifest::readers::keep;
use crate::names::{ClusterName, check_dns_name};
use crate::platform::aws::{
    CloudLocation, DnsZone, LoadBalancer, MachineGroup, Subnet, SubnetKind,
};

pub(super) fn resolve(
    spec: &Field,
    name: &ClusterName,
    subnets: &[Subnet],
    machine_groups: &[MachineGroup],
    location: &mut CloudLocation,
    found: &mut Diagnostics,
) -> (Option<LoadBalancer>, Option<String>) {
    check_access(spec, found);
    let api_name = dns(spec, name, location, found);
    let bastion = spec.get("topology.bastion");
    check_word(&bastion.get("loadBalancer.type"), "Public Internal", found);
    if bastion.is_set()
        && machine_groups
            .iter()
            .all(|machine_group| machine_group.role.is_some())
    {
        bastion.report(
            found,
            Code::NoEffect,
            "spec.topology.bastion has no effect: no group has role Bastion".into(),
        );
    }
    let section = spec.get("api.loadBalancer");
    let direct = spec.get("api").has("dns");
    let of_control_planes = machine_groups
        .iter()
        .filter(|machine_group| machine_group.role == Some(Role::ControlPlane))
        .flat_map(|machine_group| &machine_group.subnets);
    let of_control_planes: Vec<&Subnet> = of_control_planes
        .filter_map(|name| subnets.iter().find(|subnet| subnet.name == *name))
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
        Some(load_balancer(
            &section,
            subnets,
            &of_control_planes,
            api_name.is_some(),
            found,
        )),
        api_name,
    )
}

/// Sets the cluster's DNS zone, and returns the API's name.
fn dns(
    spec: &Field,
    name: &ClusterName,
    location: &mut CloudLocation,
    found: &mut Diagnostics,
) -> Option<String> {
    let kind = spec.get("topology.dns.type");
    check_word(&kind, "Public Private None", found);
    let public_name = spec.get("masterPublicName");
    let bastion_name = spec.get("topology.bastion.bastionPublicName");
    let zone_name = spec.get("dnsZone");
    if kind.word().as_deref() == Some("None")
        || name.as_str().ends_with(".k8s.local")
        || !name.as_str().contains('.') && !zone_name.is_set()
    {
        // external-dns reads the zone, and the API's certificate gets the name.
        if bastion_name.is_set() {
            bastion_name.report(
                found,
                Code::NoEffect,
                format!(
                    "{} has no effect: the cluster has no DNS",
                    bastion_name.path
                ),
            );
        }
        return None;
    }
    let check = |text: &str| check_dns_name(text, 253).map(|()| text.to_owned());
    let [api_name, _] =
        [&public_name, &bastion_name].map(|field| field.word().and(field.parse_with(found, check)));
    let zone = zone_name.word().map_or(name.to_string(), |zone| {
        zone.trim_end_matches('.').to_owned()
    });
    let zone = DnsZone {
        name: zone,
        is_private: kind.word().as_deref() == Some("Private"),
    };
    if let Some(running) = &location.dns {
        let describe = |zone: &DnsZone| {
            format!(
                "the {} zone {}",
                if zone.is_private { "private" } else { "public" },
                zone.name
            )
        };
        keep(&zone_name, &describe(&zone), &describe(running), found);
    }
    location.dns = Some(zone);
    api_name.or(Some(format!("api.{name}")))
}

fn load_balancer(
    section: &Field,
    subnets: &[Subnet],
    of_control_planes: &[&Subnet],
    has_dns: bool,
    found: &mut Diagnostics,
) -> LoadBalancer {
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
    let certificate = section.get("sslCertificate");
    let policy = section.get("sslPolicy");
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
    let is_internal = section.get("type").word().as_deref() == Some("Internal");
    let list = section.get("subnets");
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
            .filter(|subnet| is_internal || subnet.kind != SubnetKind::Private)
            .collect();
        // The last of a zone wins.
        fitting.reverse();
        fitting.sort_by_key(|subnet| {
            if is_internal {
                subnet.kind as i8
            } else {
                -(subnet.kind as i8)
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
    LoadBalancer {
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
