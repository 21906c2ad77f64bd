//! Finds and deletes what the cluster's controllers have created: the load balancers of Services
//! and Ingresses, their firewall rules, and routes. They cost money and block the deletion of the
//! network, so those that are provably this cluster's are deleted with it.

use std::collections::HashMap;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use serde_json::{Value, json};
use windlass_plan::{Observed, ResourceId, ResourceKind, Step};
use windlass_provider::{Observation, Unproven};
use windlass_spec::{ClusterName, Lockfile, gce};
use windlass_terraform::json::{items, text_or_empty};

use super::ownership;
use super::ownership::{Cluster, Instance, Verdict};
use super::resource::{KINDS, Kind, Listing, Resource, path_of};
use crate::api::client::{Api, last_segment};
use crate::api::cluster::ClusterClient;
use crate::names;
use crate::terraform_types::{MANAGER, NETWORK, SUBNET};

const CONCURRENT_CALLS: usize = 16;

/// Lists all resources of one kind, whoever owns them. `network_api` is the client for the
/// network's project, which has the firewall rules and the routes.
async fn list(api: &Api, network_api: &Api, kind: &'static Kind) -> Result<Vec<Resource>> {
    let fields = format!("name,description,selfLink{}", kind.fields);
    let global = async |api: &Api| {
        let fields = format!("nextPageToken,items({fields})");
        let take = |page: &Value| items(&page["items"]).cloned().collect();
        api.pages(
            Method::GET,
            &format!("global/{}", kind.collection),
            &[("fields", &fields)],
            take,
        )
        .await
    };
    let mut listed = match kind.listing {
        Listing::Aggregated => api.everywhere(kind.collection, "", &fields).await?,
        Listing::Global => global(api).await?,
        Listing::Both => [
            api.everywhere(kind.collection, "", &fields).await?,
            global(api).await?,
        ]
        .concat(),
        Listing::OfNetworkProject => global(network_api).await?,
    };
    listed.sort_by(|left, right| {
        text_or_empty(&left["selfLink"]).cmp(text_or_empty(&right["selfLink"]))
    });
    listed.dedup_by(|left, right| left["selfLink"] == right["selfLink"]);
    Ok(listed
        .iter()
        .map(|found| Resource::new(kind, found))
        .collect())
}

/// Adds the instances of an instance group or a network endpoint group to its `references`. The
/// listing of such groups does not say which instances are in them.
async fn with_members(api: &Api, mut resource: Resource) -> Result<Resource> {
    let Some((method, pointer)) = resource
        .kind
        .members
        .filter(|_| resource.is_made_by_controller())
    else {
        return Ok(resource);
    };
    let ["projects", project, "zones", zone, collection, name] =
        resource.path.split('/').collect::<Vec<_>>()[..]
    else {
        return Ok(resource);
    };
    let take = |page: &Value| {
        items(&page["items"])
            .filter_map(|member| member.pointer(pointer))
            .cloned()
            .collect()
    };
    let path = format!("zones/{zone}/{collection}/{name}/{method}");
    let members = api
        .pages_with_body(Method::POST, &path, &[], Some(&json!({})), take)
        .await?;
    let paths = members.iter().map(|member| {
        format!(
            "projects/{project}/zones/{zone}/instances/{}",
            last_segment(member)
        )
    });
    let paths: Vec<String> = paths.collect();
    resource.references.extend(paths);
    Ok(resource)
}

/// Lists every instance in the project, by its path.
async fn instances(client: &ClusterClient) -> Result<HashMap<String, Instance>> {
    let listed = client
        .api
        .everywhere("instances", "", "selfLink,labels,networkInterfaces/network")
        .await?;
    let entry = |instance: &Value| {
        let networks = items(&instance["networkInterfaces"])
            .filter_map(|interface| path_of(&interface["network"]))
            .collect();
        let is_ours = instance["labels"][names::ID] == client.cluster_id.as_str();
        Some((
            path_of(&instance["selfLink"])?,
            Instance { is_ours, networks },
        ))
    };
    Ok(listed.iter().filter_map(entry).collect())
}

/// Adds the controllers' resources to `observation`, which already has the cluster's other
/// resources.
pub(crate) async fn observe(
    client: &ClusterClient,
    name: &ClusterName,
    lockfile: &Lockfile,
    observation: &mut Observation,
) -> Result<()> {
    let location = lockfile
        .location
        .as_ref()
        .context("the cluster's lockfile names no Google Cloud project")?;
    let (network_project, shared_network) = location.network();
    let network_api = client.api.in_project(network_project);
    let listings = try_join_all(
        KINDS
            .iter()
            .map(|kind| list(&client.api, &network_api, kind)),
    );
    let (listings, instances) = tokio::try_join!(listings, instances(client))?;
    let resources: Vec<Resource> = stream::iter(listings.into_iter().flatten())
        .map(|resource| with_members(&client.api, resource))
        .buffered(CONCURRENT_CALLS)
        .try_collect()
        .await?;

    let network_name = shared_network.map_or(gce::network_name(name), str::to_owned);
    let is_our_network = |resource: &Observed| {
        resource.id.kind == ResourceKind::Terraform(NETWORK)
            && resource.properties["description"] == names::description(&client.cluster_id)
    };
    let cluster = Cluster {
        id: &client.cluster_id,
        project: &location.project,
        network: format!("projects/{network_project}/global/networks/{network_name}"),
        owns_network: observation.resources.iter().any(is_our_network),
    };
    let mut to_delete = Vec::new();
    for (resource, verdict) in ownership::judge(&cluster, &resources, &instances) {
        match verdict {
            Verdict::Delete => to_delete.push(resource),
            Verdict::Keep(reason) => {
                observation.unproven.push(Unproven {
                    kind: resource.kind.name,
                    name: resource.id().name,
                    reason,
                });
            }
        }
    }
    add_in_deletion_order(&to_delete, lockfile, &mut observation.resources);
    Ok(())
}

/// Adds `to_delete` to the observed resources, and sets the order of deletion. A resource's `needs`
/// are the resources that may be deleted only after it.
///
/// The controllers' resources are deleted after the control planes, whose controllers would create
/// them again. They are deleted before the workers, which prove who owns them, so that a deletion
/// that is killed in between finds them again.
fn add_in_deletion_order(
    to_delete: &[&Resource],
    lockfile: &Lockfile,
    observed: &mut Vec<Observed>,
) {
    let mut outliving: Vec<ResourceId> = Vec::new();
    for resource in observed.iter_mut() {
        let group = names::group_of_base(text_or_empty(&resource.properties["base_instance_name"]));
        match resource.id.kind {
            ResourceKind::Terraform(MANAGER)
                if lockfile.etcd_members.contains_key(&format!("{group}-1")) =>
            {
                resource
                    .needs
                    .extend(to_delete.iter().map(|created| created.id()));
            }
            ResourceKind::Terraform(MANAGER | NETWORK | SUBNET) => {
                outliving.push(resource.id.clone())
            }
            _ => {}
        }
    }
    // A cluster has a route for each node, and no deletion has to wait for a route.
    let awaitable: Vec<&Resource> = to_delete
        .iter()
        .copied()
        .filter(|resource| resource.kind.collection != "routes")
        .collect();
    for resource in to_delete.iter().rev() {
        let later = awaitable
            .iter()
            .filter(|other| resource.goes_before(other))
            .map(|other| other.id());
        let needs = later.chain(outliving.iter().cloned());
        observed.push(Observed::new(resource.id(), json!({ "path": resource.path })).needs(needs));
    }
}

/// Deletes one of the controllers' resources, and does nothing for a step of another kind.
pub(crate) async fn delete(api: &Api, step: &Step) -> Result<()> {
    if !KINDS
        .iter()
        .any(|kind| ResourceKind::Provider(kind.name) == step.resource.kind)
    {
        return Ok(());
    }
    let path = text_or_empty(&step.properties["path"])
        .strip_prefix("projects/")
        .and_then(|path| path.split_once('/'));
    let (project, path) =
        path.with_context(|| format!("the plan does not say where {} is", step.resource))?;
    api.in_project(project)
        .change(Method::DELETE, path, None)
        .await?;
    Ok(())
}
