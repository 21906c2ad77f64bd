//! The fields for AWS, and the checks that need no call to it.

mod api;
mod balancer_subnets;
mod groups;
mod identity;
mod subnets;

use serde_json::Value;

use super::field::Field;
use super::{assets, check_word, keep};
use crate::aws::{Aws, Place};
use crate::catalog;
use crate::cluster::{Cloud, Group, Network};
use crate::diagnostic::Diagnostics;
use crate::lock::Lock;
use crate::manifest::Manifest;
use crate::names::ClusterName;
pub(super) use groups::{architecture_of, subnets_of};
pub(super) use subnets::resolve as subnets;

pub(super) fn resolve(
    manifest: &Manifest,
    name: &ClusterName,
    spec: &Field,
    network: &Network,
    groups: &mut [(Group, Field)],
    lock: Option<&Lock>,
    found: &mut Diagnostics,
) -> Aws {
    let running = lock.and_then(|lock| lock.place.as_ref());
    let mut assigned = running
        .map(|place| place.assigned.clone())
        .unwrap_or_default();
    let (subnets, region) = subnets::resolve(spec, network, &mut assigned, found);
    let image = catalog::images()
        .iter()
        .find(|image| image.cloud == Cloud::Aws)
        .and_then(|own| own.source.clone());
    let mut place = Place {
        region,
        assigned,
        network_id: id(&spec.get("networkID"), &["vpc"], found),
        ..running.cloned().unwrap_or(Place {
            image: image.unwrap_or_default(),
            ..Place::default()
        })
    };
    if let Some(running) = running {
        let network = |place: &Place| {
            place
                .network_id
                .clone()
                .unwrap_or("a VPC of its own".into())
        };
        keep(&spec.get("subnets"), &place.region, &running.region, found);
        keep(
            &spec.get("networkID"),
            &network(&place),
            &network(running),
            found,
        );
    }
    let fleets = groups::resolve(manifest, groups, &subnets, &place, found);
    let (balancer, api_name) = api::resolve(spec, name, &subnets, &fleets, &mut place, found);
    let bastion_subnets =
        balancer_subnets::of_bastions(spec, &subnets, &fleets, running.is_some(), found);
    balancer_subnets::check_api(spec, &subnets, running.is_some(), found);
    let issuer = identity::resolve(spec, network, groups, &mut place, found);
    groups::check_disks(spec, found);
    subnets::check_routes(spec, network, groups, found);
    check_tags(&spec.get("cloudLabels"), found);
    Aws {
        agents: assets::agents(spec, found),
        place,
        subnets,
        balancer,
        bastion_subnets,
        api_name,
        groups: fleets,
        issuer,
    }
}

/// The id of something that exists, with one of these prefixes.
pub(super) fn id(field: &Field, prefixes: &[&str], found: &mut Diagnostics) -> Option<String> {
    let check = |text: &str| match text.split_once('-') {
        Some((prefix, rest))
            if prefixes.contains(&prefix)
                && rest.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') =>
        {
            Ok(text.to_owned())
        }
        _ => Err(format!(
            "{text:?} is not an id that starts with {}-",
            prefixes.join("- or ")
        )),
    };
    field.word().and(field.parse_with(found, check))
}

fn check_arn(field: &Field, service: &str, found: &mut Diagnostics) {
    let is_arn = |text: &str| matches!(text.splitn(6, ':').collect::<Vec<_>>()[..], ["arn", _, own, _, _, _] if own == service);
    if let Some(text) = field.word().filter(|text| !is_arn(text)) {
        field.invalid(
            found,
            format!("{text:?} is not an ARN like arn:aws:{service}:..."),
        );
    }
}

fn check_tags(labels: &Field, found: &mut Diagnostics) {
    for (key, value) in labels.entries() {
        if key.len() > 128 || value.text().is_some_and(|text| text.len() > 256) {
            value.invalid(
                found,
                "a tag's key has at most 128 characters, and its value 256",
            );
        } else if key.starts_with("aws:")
            || key.starts_with("windlass/")
            || key == "KubernetesCluster"
        {
            value
                .invalid(found, "this tag is AWS's or Windlass's own")
                .hint("remove it");
        }
    }
}

/// A list of statements, as kOps takes it.
fn check_statements(field: &Field, found: &mut Diagnostics) {
    let parse = |text: &str| match serde_json::from_str::<Vec<Value>>(text) {
        Ok(statements) if statements.iter().all(|own| own["Effect"].is_string()) => Ok(()),
        Ok(_) => Err("each statement needs an Effect".to_owned()),
        Err(error) => Err(format!("it is not a JSON list of statements: {error}")),
    };
    field.word().and(field.parse_with(found, parse));
}
