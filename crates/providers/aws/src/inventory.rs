//! From what was found to what a plan compares: whose each resource is, and references in place of ids.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_plan::reference::{each_text, pieces, reference};
use windlass_plan::{Condition, Observed, ResourceId};

use crate::api::relist;
use crate::properties::{Read, tidy};
use crate::resources::balancers::{BALANCER, LISTENER};
use crate::resources::dns::RECORD;
use crate::resources::groups::GROUP;
use crate::resources::iam::{ISSUER, PROFILE, ROLE};
use crate::resources::network::{ADDRESS, GATEWAY, NAT, RANGE, VPC};
use crate::resources::notices::{EVENT_RULE, QUEUE};
use crate::resources::subnets::{ROUTE_TABLE, SUBNET};
use crate::resources::templates::{KEY_PAIR, TEMPLATE};
use crate::resources::volumes::VOLUME;
use crate::resources::{Found, KINDS, Scope, kind_of};
use crate::tags;

/// Each type, and those that must outlive it though it names none of them by id.
const OUTLIVED_BY: [(&str, &[&str]); 9] = [
    (GROUP, &[VOLUME, GATEWAY, RECORD]),
    (TEMPLATE, &[PROFILE, KEY_PAIR]),
    (PROFILE, &[ROLE]),
    (ROLE, &[ISSUER]),
    (EVENT_RULE, &[QUEUE]),
    (BALANCER, &[GATEWAY]),
    (NAT, &[GATEWAY]),
    (ADDRESS, &[GATEWAY]),
    (SUBNET, &[RANGE]),
];

pub(crate) fn by_identity<'a>(
    ids: impl Iterator<Item = &'a ResourceId>,
) -> HashMap<String, ResourceId> {
    ids.map(|id| (id.to_string(), id.clone())).collect()
}

fn split(target: &str) -> (&str, &str) {
    target.rsplit_once('#').unwrap_or((target, "id"))
}

pub(crate) fn referred(
    properties: &mut Value,
    ids: &HashMap<String, ResourceId>,
) -> Vec<ResourceId> {
    let mut found = Vec::new();
    each_text(properties, &mut |text| {
        found.extend(
            pieces(text)
                .filter_map(|(_, target)| ids.get(split(target?).0))
                .cloned(),
        )
    });
    found
}

/// With ids in place of references, and whether every one of those is known.
pub(crate) fn resolved(scope: &Scope, properties: &Value) -> (Value, bool) {
    let (mut properties, known, mut is_whole) = (properties.clone(), scope.known.borrow(), true);
    each_text(&mut properties, &mut |text| {
        if let Some((identity, key)) = text
            .strip_prefix('«')
            .and_then(|own| own.strip_suffix('»'))
            .map(split)
        {
            match known.get(identity).and_then(|own| own.text(key)) {
                Some(id) => *text = id,
                None => is_whole &= !KINDS.iter().any(|kind| identity.starts_with(kind.name())),
            }
        }
    });
    (properties, is_whole)
}

/// Lists every type at once.
pub(crate) async fn list(scope: &Scope) -> Result<Vec<Found>> {
    Ok(
        try_join_all(KINDS.map(|kind| relist(async move || kind.observe(scope).await)))
            .await?
            .concat(),
    )
}

/// Lists the type that observes this one.
pub(crate) async fn list_with(scope: &Scope, id: &ResourceId) -> Result<Vec<Found>> {
    let whole = [(RANGE, VPC), (SUBNET, ROUTE_TABLE), (LISTENER, BALANCER)]
        .into_iter()
        .find(|(part, _)| *part == id.kind);
    let observer = kind_of(&ResourceId::new(
        whole.map_or(id.kind, |(_, whole)| whole),
        "",
    ))?;
    let mut found = relist(async || observer.observe(scope).await).await?;
    // Other steps are changing the others.
    found.retain(|(kind, own)| *kind == id.kind && own["tags"][tags::RESOURCE] == id.name);
    Ok(found)
}

/// Also notes what is ours in the scope.
pub(crate) fn observed(scope: &Scope, mut found: Vec<Found>) -> Result<Vec<Observed>> {
    // A call whose answer was lost may have made a twin. The one that is in use keeps the name.
    let mut uses = HashMap::<String, usize>::new();
    found.iter_mut().for_each(|(_, own)| {
        each_text(own, &mut |text| *uses.entry(text.clone()).or_default() += 1)
    });
    found.sort_by_cached_key(|(_, own)| {
        (
            std::cmp::Reverse(uses.get(own.word("id")).copied()),
            own.text("id"),
        )
    });
    let (mut resources, mut names, mut references) = (Vec::new(), HashSet::new(), HashMap::new());
    for (kind, properties) in found {
        let (own, name) = (
            properties.word("id"),
            properties["tags"].word(tags::RESOURCE),
        );
        let mut id = ResourceId::new(kind, name);
        if name.is_empty() {
            continue;
        } else if !scope.is_ours(&properties["tags"]) {
            let detail = format!("{own} lacks the tag {}={}", tags::ID, scope.id);
            resources.push(Observed::new(id, properties).condition(Condition::Foreign(detail)));
            continue;
        } else if !names.insert(id.clone()) {
            ensure!(
                kind != VOLUME,
                "{id} exists twice, once as {own}\nhint: delete the one that lacks the tag {}",
                tags::FORMATTED
            );
            id.name = format!("{name} ({own})");
        }
        if kind_of(&id)?.is_referred_to() {
            references.insert(own.to_owned(), reference(&id));
            references.extend(
                properties
                    .text("dns_name")
                    .map(|name| (name, reference(format!("{id}#dns_name")))),
            );
        }
        scope
            .known
            .borrow_mut()
            .insert(id.to_string(), properties.clone());
        resources.push(Observed::new(id, properties));
    }
    resources.sort_by_cached_key(|own| {
        (
            KINDS.iter().position(|kind| kind.name() == own.id.kind),
            own.id.name.clone(),
        )
    });

    let ours = |own: &&Observed| own.condition == Condition::Sound;
    let ids = by_identity(resources.iter().filter(ours).map(|own| &own.id));
    for Observed {
        id,
        properties,
        needs,
        ..
    } in &mut resources
    {
        for (_, value) in properties
            .as_object_mut()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !["id", "dns_name"].contains(&key.as_str()))
        {
            each_text(value, &mut |text| {
                references
                    .get(text)
                    .into_iter()
                    .for_each(|own| text.clone_from(own))
            });
        }
        tidy(properties);
        // A subnet holds its table, which would hold the NAT gateway, which holds a subnet. Routes hold nothing.
        needs.extend(
            referred(properties, &ids)
                .into_iter()
                .filter(|other| id.kind != ROUTE_TABLE || ![NAT, GATEWAY].contains(&other.kind)),
        );
        let kinds = OUTLIVED_BY
            .iter()
            .find(|(kind, _)| *kind == id.kind)
            .map_or(&[][..], |(_, kinds)| kinds);
        needs.extend(
            ids.values()
                .filter(|other| kinds.contains(&other.kind))
                .cloned(),
        );
        needs.sort();
        // By this, the removal of a group finds all that goes with it.
        if let Some(group) = properties["tags"].text(tags::GROUP) {
            properties["group"] = json!(group);
        }
    }
    Ok(resources)
}
