//! Turns what the drivers have found into what a plan compares. It decides whose each resource is,
//! and puts references in place of ids.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::Value;
use windlass_plan::reference::{each_text, reference};
use windlass_plan::{Condition, Observed, ResourceId};

use crate::api::cluster::ClusterClient;
use crate::api::errors::relist;
use crate::kind::{Kind, is_one_of};
use crate::properties::{Read, tidy};
use crate::resources::driver::Found;
use crate::resources::{driver_of, kind_of};
use crate::{references, tags};

/// Each kind, and the kinds that must outlive it though it names none of them by id.
const OUTLIVED_BY: [(Kind, &[Kind]); 9] = [
    (
        Kind::AutoScalingGroup,
        &[Kind::Volume, Kind::InternetGateway, Kind::DnsRecord],
    ),
    (
        Kind::LaunchTemplate,
        &[Kind::InstanceProfile, Kind::KeyPair],
    ),
    (Kind::InstanceProfile, &[Kind::Role]),
    (Kind::Role, &[Kind::OidcProvider]),
    (Kind::EventRule, &[Kind::Queue]),
    (Kind::LoadBalancer, &[Kind::InternetGateway]),
    (Kind::NatGateway, &[Kind::InternetGateway]),
    (Kind::ElasticIp, &[Kind::InternetGateway]),
    (Kind::Subnet, &[Kind::VpcRange]),
];

/// Returns the properties with ids in place of references, and whether every id is known.
pub(crate) fn resolved(client: &ClusterClient, properties: &Value) -> (Value, bool) {
    let mut properties = properties.clone();
    let known = client.known.borrow();
    let mut is_whole = true;
    each_text(&mut properties, &mut |text| {
        if let Some((identity, key)) = text
            .strip_prefix('«')
            .and_then(|rest| rest.strip_suffix('»'))
            .map(references::split)
        {
            match known.get(identity).and_then(|resource| resource.text(key)) {
                Some(id) => *text = id,
                None => {
                    is_whole &= !Kind::ALL
                        .iter()
                        .any(|kind| identity.starts_with(kind.as_str()))
                }
            }
        }
    });
    (properties, is_whole)
}

/// Lists every kind at once.
pub(crate) async fn list(client: &ClusterClient) -> Result<Vec<Found>> {
    Ok(try_join_all(
        Kind::ALL.map(|kind| relist(async move || driver_of(kind).observe(client).await)),
    )
    .await?
    .concat())
}

/// Lists one resource again, through the driver that observes its kind.
pub(crate) async fn list_with(client: &ClusterClient, id: &ResourceId) -> Result<Vec<Found>> {
    let observer = driver_of(match kind_of(id)? {
        Kind::VpcRange => Kind::Vpc,
        Kind::Subnet => Kind::RouteTable,
        Kind::Listener => Kind::LoadBalancer,
        kind => kind,
    });
    let mut found = relist(async || observer.observe(client).await).await?;
    // Other steps are changing the others.
    found.retain(|(kind, properties)| {
        id.kind == *kind && properties["tags"][tags::RESOURCE] == id.name
    });
    Ok(found)
}

/// Turns what was found into what a plan compares, and notes in `client` which resources are ours.
pub(crate) fn observed(client: &ClusterClient, mut found: Vec<Found>) -> Result<Vec<Observed>> {
    // A call whose reply was lost may have made a duplicate. The one that is in use keeps the name.
    let mut uses = HashMap::<String, usize>::new();
    found.iter_mut().for_each(|(_, properties)| {
        each_text(properties, &mut |text| {
            *uses.entry(text.clone()).or_default() += 1
        })
    });
    found.sort_by_cached_key(|(_, properties)| {
        (
            std::cmp::Reverse(uses.get(properties.text_or_empty("id")).copied()),
            properties.text("id"),
        )
    });
    let mut resources = Vec::new();
    let mut names = HashSet::new();
    let mut by_aws_id = HashMap::new();
    for (kind, properties) in found {
        let aws_id = properties.text_or_empty("id");
        let name = properties["tags"].text_or_empty(tags::RESOURCE);
        let mut id = kind.id(name);
        if name.is_empty() {
            continue;
        } else if !client.is_ours(&properties["tags"]) {
            let detail = format!("{aws_id} lacks the tag {}={}", tags::ID, client.cluster_id);
            resources.push(Observed::new(id, properties).condition(Condition::Foreign(detail)));
            continue;
        } else if !names.insert(id.clone()) {
            ensure!(
                kind != Kind::Volume,
                "{id} exists twice, once as {aws_id}\nhint: delete the one that lacks the tag {}",
                tags::FORMATTED
            );
            id.name = format!("{name} ({aws_id})");
        }
        if driver_of(kind).is_referred_to() {
            by_aws_id.insert(aws_id.to_owned(), reference(&id));
            by_aws_id.extend(
                properties
                    .text("dns_name")
                    .map(|name| (name, reference(format!("{id}#dns_name")))),
            );
        }
        client
            .known
            .borrow_mut()
            .insert(id.to_string(), properties.clone());
        resources.push(Observed::new(id, properties));
    }
    resources.sort_by_cached_key(|resource| (Kind::of(&resource.id), resource.id.name.clone()));

    let ours = |resource: &&Observed| resource.condition == Condition::Sound;
    let ids = references::by_identity(resources.iter().filter(ours).map(|resource| &resource.id));
    for resource in &mut resources {
        let Observed {
            id,
            properties,
            needs,
            ..
        } = resource;
        for (_, value) in properties
            .as_object_mut()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !["id", "dns_name"].contains(&key.as_str()))
        {
            each_text(value, &mut |text| {
                if let Some(replacement) = by_aws_id.get(text) {
                    text.clone_from(replacement);
                }
            });
        }
        tidy(properties);
        // A subnet holds its table, which would hold the NAT gateway, which holds a subnet. Routes
        // hold nothing.
        needs.extend(
            references::referred(properties, &ids)
                .into_iter()
                .filter(|other| {
                    id.kind != Kind::RouteTable
                        || !is_one_of(other.kind, &[Kind::NatGateway, Kind::InternetGateway])
                }),
        );
        let kinds = OUTLIVED_BY
            .iter()
            .find(|(kind, _)| id.kind == *kind)
            .map_or(&[][..], |(_, kinds)| kinds);
        needs.extend(
            ids.values()
                .filter(|other| is_one_of(other.kind, kinds))
                .cloned(),
        );
        needs.sort();
        // By this, the removal of a group finds all that goes with it.
        if let Some(group) = properties["tags"].text(tags::GROUP) {
            resource.set_group(&group);
        }
    }
    Ok(resources)
}
