//! The pre-flight check of an upgrade that finds the APIs which the new version of Kubernetes
//! removes, and which clients still request or objects are still stored in.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, ResourceExt};
use sha2::{Digest, Sha256};
use windlass_k8s::{call, call_if_found, list_all};
use windlass_plan::cluster::UpgradeQuestion;
use windlass_plan::upgrade::{Check, Finding};
use windlass_spec::catalog::{self, RemovedApi};
use windlass_spec::{KubernetesVersion, Lockfile};

use crate::api_client::api;
use crate::session::Session;

/// A finding names this many objects, and counts the rest.
const SHOWN_OBJECTS: usize = 5;
/// A load balancer picks the API server of each connection, so reaching all of them takes several
/// tries.
const CONNECTIONS_PER_SERVER: usize = 8;

/// What the API servers' metrics say about requests for APIs that the new version removes.
struct Requested {
    /// Each pair is an API version and a resource, such as `policy/v1beta1` and
    /// `podsecuritypolicies`.
    resources: BTreeSet<(String, String)>,
    /// How many different API servers have answered.
    servers_heard: usize,
}

/// Returns the findings about removed APIs that are still in use. There are none for a new patch
/// release.
pub(super) async fn removed_apis(
    session: &Session,
    lockfile: &Lockfile,
    question: &UpgradeQuestion,
) -> Result<Vec<Finding>> {
    let UpgradeQuestion {
        from,
        to,
        api_servers,
    } = question;
    let mut findings = Vec::new();
    if to.minor() <= from.minor() {
        return Ok(findings);
    }
    let removed = catalog::removed_apis(from, to);
    let requested = read_metrics(session, lockfile, question).await?;
    if requested.servers_heard < *api_servers {
        let message = format!(
            "only {} of {api_servers} API servers could be checked for requests to removed APIs",
            requested.servers_heard
        );
        findings.push(
            Finding::new(Check::Api, message, "run `windlass validate cluster`").required_if(false),
        );
    }
    for (api, resource) in requested.resources {
        let known = removed
            .iter()
            .find(|entry| entry.api == api && entry.resources().any(|name| name == resource));
        let message = format!(
            "{resource} of {api} were requested since an API server started, and Kubernetes {to} \
             does not serve them"
        );
        let fix = format!(
            "{}; the audit log names the clients, under k8s.io/removed-release",
            migration_advice(known.copied())
        );
        findings.push(Finding::new(Check::RemovedApi, message, fix));
    }

    let client = api(session, lockfile).await?;
    for entry in removed {
        let Some(served) = call_if_found(client.list_api_group_resources(&entry.api)).await? else {
            continue;
        };
        for resource in &served.resources {
            if entry.resources().any(|name| name == resource.name) {
                findings.extend(stored_objects(&client, entry, resource, to).await?);
            }
        }
    }
    Ok(findings)
}

/// Reads the requests for removed APIs from `/metrics`. Each API server counts only its own
/// requests, so this makes new connections until it has heard from all of them, or has used up its
/// tries.
async fn read_metrics(
    session: &Session,
    lockfile: &Lockfile,
    question: &UpgradeQuestion,
) -> Result<Requested> {
    let mut resources = BTreeSet::new();
    let mut servers = HashSet::new();
    for _ in 0..CONNECTIONS_PER_SERVER * question.api_servers {
        let request = http::Request::get("/metrics").body(Vec::new())?;
        let metrics = call(api(session, lockfile).await?.request_text(request)).await?;
        servers.insert(server_identity(&metrics));
        resources.extend(removed_by(&metrics, question.to.minor()));
        if servers.len() >= question.api_servers {
            break;
        }
    }
    Ok(Requested {
        resources,
        servers_heard: servers.len(),
    })
}

/// Returns a text that tells the API server which sent these metrics from the others. No two have
/// both the same start time and the same id.
fn server_identity(metrics: &str) -> String {
    let parts: BTreeSet<&str> = metrics
        .lines()
        .filter(|line| {
            line.starts_with("process_start_time_seconds") || line.contains("apiserver_id_hash=")
        })
        .map(|line| label(line, "apiserver_id_hash").unwrap_or(line))
        .collect();
    parts.into_iter().collect()
}

fn migration_advice(entry: Option<&RemovedApi>) -> String {
    match entry.map(|entry| &entry.successor) {
        Some(Some(version)) => format!("move them to {version}"),
        Some(None) => "stop using them".into(),
        None => "move them to the API's newest version".into(),
    }
}

/// The value of a label in one line of Prometheus metrics.
fn label<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let pairs = line.split_once('{')?.1.split([',', '}']);
    pairs
        .filter_map(|pair| pair.split_once('='))
        .find(|(key, _)| *key == name)
        .map(|(_, value)| value.trim_matches('"'))
}

/// The APIs and resources that were requested, and are gone in Kubernetes 1.`minor`.
fn removed_by(metrics: &str, minor: u32) -> impl Iterator<Item = (String, String)> {
    let requested = metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_requested_deprecated_apis{"));
    requested.filter_map(move |line| {
        let removed_in: u32 = label(line, "removed_release")?
            .strip_prefix("1.")?
            .parse()
            .ok()?;
        if removed_in > minor {
            return None;
        }
        let api = format!("{}/{}", label(line, "group")?, label(line, "version")?);
        Some((
            api.trim_start_matches('/').into(),
            label(line, "resource")?.into(),
        ))
    })
}

/// The hash by which API discovery names the version in which a kind is stored.
fn storage_hash(api: &str, kind: &str) -> String {
    BASE64_STANDARD.encode(&Sha256::digest(format!("{api}/{kind}"))[..8])
}

/// Finds the objects that are stored in a removed version, or were last written through it.
async fn stored_objects(
    client: &kube::Client,
    entry: &RemovedApi,
    resource: &APIResource,
    to: &KubernetesVersion,
) -> Result<Option<Finding>> {
    let api = &entry.api;
    // The objects are listed through another version where there is one. A request to a removed
    // beta version would appear in the metrics, and the next check would report it. So a beta API
    // with no other version is skipped: the metrics already show whether it is used.
    let other_version = other_version_of(client, api, &resource.name).await?;
    let can_list = resource.verbs.iter().any(|verb| verb == "list");
    if !can_list || (other_version.is_none() && api.contains("beta")) {
        return Ok(None);
    }
    let listed_through = api_resource(other_version.as_ref().unwrap_or(api), resource);
    let mut objects = list_all(&Api::<DynamicObject>::all_with(
        client.clone(),
        &listed_through,
    ))
    .await?;
    let is_storage_version =
        resource.storage_version_hash.as_ref() == Some(&storage_hash(api, &resource.kind));
    objects.retain(|object| {
        is_storage_version
            || object
                .managed_fields()
                .iter()
                .any(|fields| fields.api_version.as_ref() == Some(api))
    });
    if objects.is_empty() {
        return Ok(None);
    }

    let subject = format!("the {} {}", resource.name, object_names(&objects));
    if is_storage_version {
        return Ok(Some(Finding::new(
            Check::RemovedApi,
            format!("{subject} are stored as {api}, which Kubernetes {to} does not serve"),
            "export and delete them, and recreate them after the upgrade",
        )));
    }
    // An object that is stored in another version stays readable, and only its manifest is out of
    // date.
    let finding = Finding::new(
        Check::RemovedApi,
        format!("{subject} were written through {api}, which Kubernetes {to} does not serve"),
        format!(
            "{}, apply them again, and run `windlass upgrade storage --yes`",
            migration_advice(Some(entry))
        ),
    );
    Ok(Some(finding.required_if(false)))
}

/// Another version of the same API group that serves this resource.
async fn other_version_of(
    client: &kube::Client,
    api: &str,
    resource: &str,
) -> Result<Option<String>> {
    let group_name = api.split('/').next().unwrap_or_default();
    let groups = call(client.list_api_groups()).await?.groups;
    let versions = groups
        .into_iter()
        .filter(|group| group.name == group_name)
        .flat_map(|group| group.versions);
    for version in versions.filter(|version| version.group_version != api) {
        let served = call(client.list_api_group_resources(&version.group_version)).await?;
        if served
            .resources
            .iter()
            .any(|served| served.name == resource)
        {
            return Ok(Some(version.group_version));
        }
    }
    Ok(None)
}

fn api_resource(api: &str, resource: &APIResource) -> ApiResource {
    let (group, version) = api.split_once('/').unwrap_or(("", api));
    ApiResource {
        group: group.into(),
        version: version.into(),
        api_version: api.into(),
        kind: resource.kind.clone(),
        plural: resource.name.clone(),
    }
}

fn object_names(objects: &[DynamicObject]) -> String {
    let name = |object: &DynamicObject| match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    };
    let mut names: Vec<String> = objects.iter().take(SHOWN_OBJECTS).map(name).collect();
    if objects.len() > SHOWN_OBJECTS {
        names.push(format!("{} more", objects.len() - SHOWN_OBJECTS));
    }
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_new_minor_lacks_counts_as_requested() {
        let line = |group, release| {
            format!(
                "apiserver_requested_deprecated_apis{{group=\"{group}\",removed_release=\"{release}\",resource=\"things\",subresource=\"\",version=\"v1beta1\"}} \
                 1\n"
            )
        };
        let metrics = [line("a.io", "1.34"), line("b.io", "1.35"), line("", "")].concat();
        assert_eq!(
            removed_by(&metrics, 34).collect::<Vec<_>>(),
            [("a.io/v1beta1".into(), "things".into())]
        );
    }

    #[test]
    fn the_storage_hash_is_that_of_discovery() {
        assert_eq!(storage_hash("apps/v1", "Deployment"), "8aSe+NMegvE=");
    }
}
