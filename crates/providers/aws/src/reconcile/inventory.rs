//! Turns what the drivers have found into the observed resources that a plan compares. It decides
//! which resources are ours, and replaces AWS's ids with references.
//!
//! A driver lists and changes one kind of resource. A resource is *ours* if it is tagged with this
//! cluster's id. A *reference*, such as `«vpc NAME»`, stands for an id that AWS chooses, so that
//! desired and observed properties can be compared.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use serde_json::Value;
use windlass_hint::hinted;
use windlass_plan::reference::{each_text, reference};
use windlass_plan::{Condition, Observed, ResourceId};

use crate::api::cluster::ClusterClient;
use crate::api::errors::relist;
use crate::kind::{Kind, is_one_of};
use crate::properties::{Properties, normalize};
use crate::resources::driver::Found;
use crate::resources::{driver_of, kind_of};
use crate::{references, tags};

/// Each kind, and the kinds that must be deleted after it although it does not refer to them by id.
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

/// Returns the properties with AWS's ids in place of references, and whether every reference was
/// resolved.
pub(crate) fn resolved(client: &ClusterClient, properties: &Value) -> (Value, bool) {
    let mut properties = properties.clone();
    let known = client.known.borrow();
    let mut is_resolved = true;
    each_text(&mut properties, &mut |text| {
        if let Some((identity, key)) = text
            .strip_prefix('«')
            .and_then(|rest| rest.strip_suffix('»'))
            .map(references::split)
        {
            match known.get(identity).and_then(|resource| resource.text(key)) {
                Some(id) => *text = id,
                None => {
                    // Text in these brackets that starts with no kind is not a reference.
                    is_resolved &= !Kind::ALL
                        .iter()
                        .any(|kind| identity.starts_with(kind.as_str()))
                }
            }
        }
    });
    (properties, is_resolved)
}

/// Lists the resources of all kinds concurrently.
pub(crate) async fn list(client: &ClusterClient) -> Result<Vec<Found>> {
    Ok(try_join_all(
        Kind::ALL.map(|kind| relist(async move || driver_of(kind).observe(client).await)),
    )
    .await?
    .concat())
}

/// Lists one resource again, through the driver that observes its kind.
pub(crate) async fn list_one(client: &ClusterClient, id: &ResourceId) -> Result<Vec<Found>> {
    let observer = driver_of(match kind_of(id)? {
        Kind::VpcRange => Kind::Vpc,
        Kind::Subnet => Kind::RouteTable,
        Kind::Listener => Kind::LoadBalancer,
        kind => kind,
    });
    let mut found = relist(async || observer.observe(client).await).await?;
    // Concurrent steps are changing the other resources, so what is known about them must not be
    // overwritten.
    found.retain(|(kind, properties)| {
        id.kind == *kind && properties["tags"][tags::RESOURCE] == id.name
    });
    Ok(found)
}

/// Sorts the resources that others refer to most to the front. A call whose reply was lost may have
/// created a duplicate, and the copy that is in use must be the one that keeps the name.
fn sort_by_use(found: &mut [Found]) {
    let mut uses = HashMap::<String, usize>::new();
    for (_, properties) in found.iter_mut() {
        each_text(properties, &mut |text| {
            *uses.entry(text.clone()).or_default() += 1
        });
    }
    found.sort_by_cached_key(|(_, properties)| {
        (
            std::cmp::Reverse(uses.get(properties.text_or_empty("id")).copied()),
            properties.text("id"),
        )
    });
}

/// Turns what was found into observed resources, and stores those that are ours in `client`.
pub(crate) fn observed(client: &ClusterClient, mut found: Vec<Found>) -> Result<Vec<Observed>> {
    sort_by_use(&mut found);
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
                hinted(
                    format!("{id} exists twice, once as {aws_id}"),
                    format!("delete the volume that lacks the tag {}", tags::FORMATTED)
                )
            );
            // A duplicate gets a name that no desired resource has, so the plan deletes it.
            id.name = format!("{name} ({aws_id})");
        }
        if driver_of(kind).is_referred_to() {
            by_aws_id.insert(aws_id.to_owned(), reference(&id));
            if let Some(dns_name) = properties.text("dns_name") {
                by_aws_id.insert(dns_name, reference(format!("{id}#dns_name")));
            }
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
        replace_ids_with_references(&mut resource.properties, &by_aws_id);
        normalize(&mut resource.properties);
        add_dependencies(resource, &ids);
        // The deletion of an instance group finds the group's resources by this name.
        if let Some(group) = resource.properties["tags"].text(tags::GROUP) {
            resource.set_group(&group);
        }
    }
    Ok(resources)
}

fn replace_ids_with_references(properties: &mut Value, by_aws_id: &HashMap<String, String>) {
    let Some(fields) = properties.as_object_mut() else {
        return;
    };
    for (key, value) in fields {
        // These two name the resource itself.
        if key == "id" || key == "dns_name" {
            continue;
        }
        each_text(value, &mut |text| {
            if let Some(replacement) = by_aws_id.get(text) {
                text.clone_from(replacement);
            }
        });
    }
}

/// Records which of our resources, in `ids`, must be deleted after this one.
fn add_dependencies(resource: &mut Observed, ids: &HashMap<String, ResourceId>) {
    let kind = resource.id.kind;
    let mut referred = references::referred(&mut resource.properties, ids);
    // A subnet depends on its route table, and a NAT gateway on a subnet, so a dependency of the
    // table on the gateway would be a cycle. A route does not keep its gateway from being deleted.
    if kind == Kind::RouteTable {
        referred.retain(|other| !is_one_of(other.kind, &[Kind::NatGateway, Kind::InternetGateway]));
    }
    resource.needs.extend(referred);
    if let Some((_, later_kinds)) = OUTLIVED_BY.iter().find(|(listed, _)| kind == *listed) {
        let later = ids
            .values()
            .filter(|other| is_one_of(other.kind, later_kinds));
        resource.needs.extend(later.cloned());
    }
    resource.needs.sort();
}
