//! Writing every stored object back unchanged, which stores it in its current storage version, under the current key.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;
use windlass_node::api::{call, status_code};
use windlass_spec::SecretName;
use windlass_state::Lease;
use windlass_state::documents::backups::Reason;

use crate::drain::persist;
use crate::session::Session;
use crate::staleness::Configs;

/// They expire within the hour.
const PASSED_OVER: [&str; 2] = ["events", "events.events.k8s.io"];
const HICCUP: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Serialize)]
pub struct Rewritten {
    /// Like `deployments.apps`.
    pub resource: String,
    pub objects: usize,
}

pub(crate) fn api_resource(api: &str, resource: &APIResource) -> ApiResource {
    let (group, version) = api.split_once('/').unwrap_or(("", api));
    let (kind, plural) = (resource.kind.clone(), resource.name.clone());
    ApiResource {
        group: group.into(),
        version: version.into(),
        api_version: api.into(),
        kind,
        plural,
    }
}

/// Each resource that etcd holds, once, under its name with its group.
async fn stored_resources(client: &kube::Client) -> Result<Vec<(String, ApiResource)>> {
    let mut lists = vec![call(client.list_core_api_resources("v1")).await?];
    for group in call(client.list_api_groups()).await?.groups {
        for version in group.preferred_version.iter().chain(&group.versions) {
            match call(client.list_api_group_resources(&version.group_version)).await {
                // An aggregated API that is down, whose objects are not in this etcd anyway.
                Err(error) if status_code(&error) == Some(503) => {}
                list => lists.push(list?),
            }
        }
    }
    let mut found: Vec<(String, ApiResource)> = Vec::new();
    for list in &lists {
        let is_stored = |own: &&APIResource| {
            own.storage_version_hash.is_some() && own.verbs.iter().any(|verb| verb == "update")
        };
        for resource in list
            .resources
            .iter()
            .filter(is_stored)
            .map(|own| api_resource(&list.group_version, own))
        {
            let name = format!("{}.{}", resource.plural, resource.group)
                .trim_end_matches('.')
                .to_owned();
            if !found.iter().any(|(known, _)| *known == name)
                && !PASSED_OVER.contains(&name.as_str())
            {
                found.push((name, resource));
            }
        }
    }
    Ok(found)
}

impl Session {
    /// `only` names resources, with or without their group. Without a lease, the objects are only counted.
    pub async fn rewrite_storage(
        &self,
        only: &[String],
        lease: Option<&Lease>,
    ) -> Result<Vec<Rewritten>> {
        let (client, pins) = (
            self.api(&self.lock().await?).await?,
            Configs::new(self.state())
                .of_pins(&self.publication().await?)
                .await?,
        );
        ensure!(
            pins.iter()
                .all(|pin| pin.kubernetes_version.minor() == pins[0].kubernetes_version.minor()),
            "the API servers are of different minors, and would store different versions\nhint: finish the roll first"
        );
        let current = self
            .inventory()
            .await?
            .current_secrets()
            .remove(&SecretName::EncryptionConfig);
        ensure!(
            pins.iter().all(|pin| pin
                .secrets
                .get(&SecretName::EncryptionConfig)
                .is_none_or(|own| Some(own) == current.as_ref()))
                && pins.iter().all(|pin| pin.secrets == pins[0].secrets),
            "an API server does not have the current encryptionconfig, and would store under another key\nhint: finish the roll first"
        );
        let mut resources = stored_resources(&client).await?;
        let is_named = |wanted: &String, (name, resource): &(String, ApiResource)| {
            wanted == name || *wanted == resource.plural
        };
        if let Some(unknown) = only
            .iter()
            .find(|wanted| !resources.iter().any(|own| is_named(wanted, own)))
        {
            anyhow::bail!(
                "the cluster stores no resource {unknown:?}\nhint: `kubectl api-resources` lists them"
            );
        }
        resources.retain(|own| only.is_empty() || only.iter().any(|wanted| is_named(wanted, own)));

        if let Some(lease) = lease {
            self.take_backup(Reason::BeforeRewrite, lease).await?;
        }
        let definitions = Api::<CustomResourceDefinition>::all(client.clone());
        let mut done = Vec::new();
        for (name, resource) in resources {
            self.ui.doing(&format!(
                "{} {name}",
                if lease.is_some() {
                    "rewriting"
                } else {
                    "counting"
                }
            ));
            // Read before its objects, so that a storage version which changes meanwhile makes the last write fail.
            let definition = windlass_node::api::call_if_found(definitions.get(&name)).await?;
            let objects = rewrite(&client, &resource, lease)
                .await
                .with_context(|| format!("can't rewrite {name}"))?;
            if let Some(before) = definition.filter(|_| lease.is_some()) {
                let now = call(definitions.get(&name)).await?;
                ensure!(
                    now.metadata.generation == before.metadata.generation,
                    "{name} was redefined meanwhile\nhint: run the command again"
                );
                let stored: Vec<&String> = now
                    .spec
                    .versions
                    .iter()
                    .filter(|own| own.storage)
                    .map(|own| &own.name)
                    .collect();
                let patch = json!({ "metadata": { "resourceVersion": now.resource_version() }, "status": { "storedVersions": stored } });
                call(definitions.patch_status(
                    &name,
                    &PatchParams::default(),
                    &Patch::Merge(patch),
                ))
                .await?;
            }
            done.extend((objects > 0).then_some(Rewritten {
                resource: name,
                objects,
            }));
        }
        Ok(done)
    }
}

pub(crate) async fn rewrite(
    client: &kube::Client,
    resource: &ApiResource,
    lease: Option<&Lease>,
) -> Result<usize> {
    let write = async |object: &DynamicObject| {
        let api = match object.namespace() {
            Some(namespace) => {
                Api::<DynamicObject>::namespaced_with(client.clone(), &namespace, resource)
            }
            None => Api::all_with(client.clone(), resource),
        };
        let attempt =
            async || match call(api.replace(&object.name_any(), &Default::default(), object)).await
            {
                // Somebody else has written or deleted it since, which does as well.
                Err(error) if matches!(status_code(&error), Some(404 | 409)) => Ok(()),
                written => written.map(drop),
            };
        persist(&|_| (), HICCUP, attempt)
            .await
            .with_context(|| format!("{} is refused", object.name_any()))
    };
    let (all, mut page, mut count) = (
        Api::<DynamicObject>::all_with(client.clone(), resource),
        ListParams::default().limit(200),
        0,
    );
    loop {
        let list = call(all.list(&page)).await?;
        count += list.items.len();
        if let Some(lease) = lease {
            lease.check().await?;
            stream::iter(&list.items)
                .map(&write)
                .buffer_unordered(8)
                .try_collect::<()>()
                .await?;
        }
        match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(count),
        }
    }
}
