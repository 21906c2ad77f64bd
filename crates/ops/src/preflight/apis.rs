//! Removed APIs that are still requested, or in which objects are stored.

use std::collections::{BTreeSet, HashSet};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::api::DynamicObject;
use kube::{Api, ResourceExt};
use sha2::{Digest, Sha256};
use windlass_node::api::{call, call_if_found};
use windlass_plan::upgrade::{Check, Finding};
use windlass_spec::catalog::{self, RemovedApi};
use windlass_spec::{KubernetesVersion, Lock};

use crate::instances::list_all;
use crate::session::Session;
use crate::storage::api_resource;

const SHOWN: usize = 5;

impl Session {
    pub(super) async fn removed_apis(
        &self,
        lock: &Lock,
        from: &KubernetesVersion,
        to: &KubernetesVersion,
        servers: usize,
    ) -> Result<Vec<Finding>> {
        let (removed, mut found) = (catalog::removed_apis(from, to), Vec::new());
        if to.minor() <= from.minor() {
            return Ok(found);
        }
        let (requested, heard) = self.requested(lock, to, servers).await?;
        if heard < servers {
            let message = format!(
                "only {heard} of {servers} API servers could be asked which removed APIs are requested"
            );
            found.push(
                Finding::new(Check::Api, message, "run `windlass validate cluster`")
                    .required_if(false),
            );
        }
        for (api, resource) in requested {
            let known = removed
                .iter()
                .find(|own| own.api == api && own.resources().any(|own| own == resource));
            let message = format!(
                "{resource} of {api} were requested since an API server started, and {to} does not serve them"
            );
            let fix = format!(
                "{}; the audit log names the clients, under k8s.io/removed-release",
                successor(known.copied())
            );
            found.push(Finding::new(Check::RemovedApi, message, fix));
        }

        let client = self.api(lock).await?;
        for entry in removed {
            let Some(served) = call_if_found(client.list_api_group_resources(&entry.api)).await?
            else {
                continue;
            };
            for resource in served
                .resources
                .iter()
                .filter(|own| entry.resources().any(|name| name == own.name))
            {
                found.extend(stored(&client, entry, resource, to).await?);
            }
        }
        Ok(found)
    }

    /// Each API server counts for itself, so each new connection is tried until all have been heard.
    async fn requested(
        &self,
        lock: &Lock,
        to: &KubernetesVersion,
        servers: usize,
    ) -> Result<(BTreeSet<(String, String)>, usize)> {
        let (mut requested, mut heard) = (BTreeSet::new(), HashSet::new());
        for _ in 0..8 * servers {
            let request = http::Request::get("/metrics").body(Vec::new())?;
            let metrics = call(self.api(lock).await?.request_text(request)).await?;
            // No two servers have both the same start and the same identity.
            let identifies = |line: &&str| {
                line.starts_with("process_start_time_seconds")
                    || line.contains("apiserver_id_hash=")
            };
            let identity = metrics
                .lines()
                .filter(identifies)
                .filter_map(|line| label(line, "apiserver_id_hash").or(Some(line)));
            heard.insert(
                identity
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .collect::<String>(),
            );
            requested.extend(removed_by(&metrics, to.minor()));
            if heard.len() >= servers {
                break;
            }
        }
        Ok((requested, heard.len()))
    }
}

fn successor(entry: Option<&RemovedApi>) -> String {
    match entry.map(|entry| &entry.successor) {
        Some(Some(version)) => format!("move them to {version}"),
        Some(None) => "stop using them".into(),
        None => "move them to the API's newest version".into(),
    }
}

fn label<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let pairs = line.split_once('{')?.1.split([',', '}']);
    pairs
        .filter_map(|pair| pair.split_once('='))
        .find(|(key, _)| *key == name)
        .map(|(_, value)| value.trim_matches('"'))
}

/// The APIs and resources that were requested, and are gone in Kubernetes 1.`minor`.
fn removed_by(metrics: &str, minor: u32) -> impl Iterator<Item = (String, String)> {
    metrics
        .lines()
        .filter(|line| line.starts_with("apiserver_requested_deprecated_apis{"))
        .filter_map(move |line| {
            label(line, "removed_release")?
                .strip_prefix("1.")?
                .parse::<u32>()
                .ok()
                .filter(|removed| *removed <= minor)?;
            let api = format!("{}/{}", label(line, "group")?, label(line, "version")?);
            Some((
                api.trim_start_matches('/').into(),
                label(line, "resource")?.into(),
            ))
        })
}

/// As discovery names the version in which a kind is stored.
fn storage_hash(api: &str, kind: &str) -> String {
    BASE64_STANDARD.encode(&Sha256::digest(format!("{api}/{kind}"))[..8])
}

async fn stored(
    client: &kube::Client,
    entry: &RemovedApi,
    resource: &APIResource,
    to: &KubernetesVersion,
) -> Result<Option<Finding>> {
    let (api, name) = (&entry.api, &resource.name);
    // Through another version if there is one, or this very request would be found the next time.
    let mut through = api.clone();
    let group = api.split('/').next().unwrap_or_default();
    let groups = call(client.list_api_groups()).await?.groups;
    for other in groups
        .iter()
        .filter(|own| own.name == group)
        .flat_map(|own| &own.versions)
        .filter(|own| own.group_version != *api)
    {
        if call(client.list_api_group_resources(&other.group_version))
            .await?
            .resources
            .iter()
            .any(|own| own.name == *name)
        {
            through.clone_from(&other.group_version);
            break;
        }
    }
    // The request itself would count against an API that announces its removal, which the metric covers anyway.
    if !resource.verbs.iter().any(|verb| verb == "list")
        || (through == *api && api.contains("beta"))
    {
        return Ok(None);
    }
    let mut objects = list_all(&Api::<DynamicObject>::all_with(
        client.clone(),
        &api_resource(&through, resource),
    ))
    .await?;
    let is_storage =
        resource.storage_version_hash.as_ref() == Some(&storage_hash(api, &resource.kind));
    objects.retain(|object| {
        is_storage
            || object
                .managed_fields()
                .iter()
                .any(|fields| fields.api_version.as_ref() == Some(api))
    });
    let shown = objects
        .iter()
        .take(SHOWN)
        .map(|own| own.namespace().map_or(String::new(), |own| own + "/") + &own.name_any());
    let shown = shown
        .chain((objects.len() > SHOWN).then(|| format!("{} more", objects.len() - SHOWN)))
        .collect::<Vec<_>>()
        .join(", ");
    let (how, fix) = match is_storage {
        true => (
            "are stored as",
            "save and delete them, and make them again after the upgrade".into(),
        ),
        false => (
            "were written through",
            format!(
                "{}, apply them again, and run `windlass upgrade storage --yes`",
                successor(Some(entry))
            ),
        ),
    };
    let message = format!("the {name} {shown} {how} {api}, which {to} does not serve");
    // An object that is stored in another version stays readable, and only its manifest is out of date.
    Ok((!objects.is_empty())
        .then(|| Finding::new(Check::RemovedApi, message, fix).required_if(is_storage)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_new_minor_lacks_counts_as_requested() {
        let line = |group, release| {
            format!(
                "apiserver_requested_deprecated_apis{{group=\"{group}\",removed_release=\"{release}\",resource=\"things\",subresource=\"\",version=\"v1beta1\"}} 1\n"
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
