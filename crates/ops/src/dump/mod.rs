//! Everything that helps to tell what is wrong with a cluster, in one folder and with no secret.

mod bundles;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{DirBuilder, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
pub use bundles::collect_bundles;
use jiff::Timestamp;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};
use serde::Serialize;
use serde_json::{Value, json};
use windlass_node::api::call;
use windlass_node::redact;
use windlass_spec::{Revision, Role};
use windlass_state::documents::requests::{self, Dump, Requests};

use crate::provider::Machine;
use crate::session::Session;

/// By API group, all of version `v1`. ConfigMaps and custom resources are left out, since they may hold anything.
const KINDS: [(&str, &str); 8] = [
    (
        "",
        "Node Pod Event Namespace Service Secret PersistentVolume PersistentVolumeClaim",
    ),
    ("apps", "Deployment DaemonSet StatefulSet"),
    ("batch", "Job"),
    ("policy", "PodDisruptionBudget"),
    ("discovery.k8s.io", "EndpointSlice"),
    ("coordination.k8s.io", "Lease"),
    ("apiregistration.k8s.io", "APIService"),
    (
        "admissionregistration.k8s.io",
        "MutatingWebhookConfiguration ValidatingWebhookConfiguration",
    ),
];

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Dumped {
    pub nodes: Vec<String>,
    /// Why each of the other chosen nodes is not in it.
    pub missing: BTreeMap<String, String>,
    /// How many `--max-nodes` left out.
    pub passed_over: usize,
    /// Why the cluster's objects are not in it.
    pub api_error: Option<String>,
}

/// Control planes and `failing` nodes always, and others at random up to `most`.
fn choose<'a>(
    machines: &'a [Machine],
    failing: &BTreeSet<&str>,
    most: Option<usize>,
) -> Vec<&'a Machine> {
    let is_needed = |machine: &Machine| {
        machine.instance.role == Role::ControlPlane
            || failing.contains(machine.instance.name.as_str())
    };
    let mut chosen: Vec<&Machine> = machines.iter().collect();
    chosen.sort_by_cached_key(|machine| (!is_needed(machine), windlass_pki::random::<8>()));
    chosen.truncate(
        most.unwrap_or(usize::MAX)
            .max(machines.iter().filter(|machine| is_needed(machine)).count()),
    );
    chosen
}

fn write(path: &Path, mut value: Value) -> Result<()> {
    redact::document(&mut value);
    windlass_state::write_atomically(path, format!("{value:#}\n").as_bytes())
        .with_context(|| format!("can't write {}", path.display()))
}

impl Session {
    /// It takes no lease, so it works beside an operation that is stuck.
    pub async fn dump(
        &self,
        folder: &Path,
        most: Option<usize>,
        patience: Duration,
    ) -> Result<Dumped> {
        let lock = self.lock().await?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .with_context(|| format!("can't make {}", folder.display()))?;
        let (provider, status) = (self.provider(lock.cloud)?, self.status().await);
        let (machines, site) = (provider.machines(&lock).await?, provider.site(&lock));
        write(
            &folder.join("status.json"),
            status.as_ref().map_or_else(
                |error| json!({ "error": format!("{error:#}") }),
                |status| json!(status),
            ),
        )?;
        write(
            &folder.join("manifest.json"),
            json!(self.manifest().await?.values()),
        )?;
        write(&folder.join("lock.json"), json!(lock))?;

        // DNS fails on every node or on none, so it says nothing about one.
        let problems = status
            .iter()
            .flat_map(|status| &status.problems)
            .filter(|problem| problem.failure.kind != "DNS");
        let chosen = choose(
            &machines,
            &problems
                .map(|problem| problem.failure.name.as_str())
                .collect(),
            most,
        );
        let (running, stopped): (Vec<&Machine>, Vec<&Machine>) =
            chosen.iter().partition(|machine| machine.address.is_some());
        let awaited: BTreeSet<String> = running
            .iter()
            .map(|machine| machine.instance.name.clone())
            .collect();
        let id = Revision::from_random(windlass_pki::random());
        let request = Dump {
            id: id.clone(),
            until: Timestamp::now() + patience + Duration::from_secs(3600),
            nodes: most.map(|_| awaited.clone()),
        };
        let discovery = self.machines_state(&lock)?.discovery();
        let ask = async |request: Option<&Dump>| {
            let changed = |stored: Option<Requests>| {
                let mut requests = stored.unwrap_or_default();
                requests
                    .dumps
                    .retain(|other| other.id != id && other.until > Timestamp::now());
                requests.dumps.extend(request.cloned());
                Some(requests)
            };
            discovery.update(&requests::key(), changed).await
        };

        ask(Some(&request)).await?;
        let (nodes, progress) = (folder.join("nodes"), |left| {
            self.ui.doing(&format!("waiting for {left} nodes"))
        });
        let objects =
            async { dump_objects(&self.api(&lock).await?, &folder.join("cluster")).await };
        let verify = async |node: &str, upload: &[u8]| {
            provider.verify_bundle(&lock, &id, node, upload).await
        };
        let (missing, objects) = tokio::join!(
            collect_bundles(
                &site.dumps,
                &id,
                awaited.clone(),
                &nodes,
                patience,
                &progress,
                verify
            ),
            objects
        );
        ask(None).await?;

        let mut missing: BTreeMap<String, String> = missing?.into_iter().collect();
        missing.extend(stopped.iter().map(|machine| {
            (
                machine.instance.name.clone(),
                "the machine is stopped".into(),
            )
        }));
        for machine in chosen
            .iter()
            .filter(|machine| missing.contains_key(&machine.instance.name))
        {
            write(
                &nodes.join(&machine.instance.name).join("last-seen.json"),
                json!({ "report": machine.report, "console": machine.console }),
            )?;
        }
        let (passed_over, api_error) = (
            machines.len() - chosen.len(),
            objects.err().map(|error| crate::first_line(&error)),
        );
        let dumped = Dumped {
            nodes: awaited
                .into_iter()
                .filter(|node| !missing.contains_key(node))
                .collect(),
            missing,
            passed_over,
            api_error,
        };
        write(&folder.join("dump.json"), json!(dumped)).map(|()| dumped)
    }
}

/// A page at a time, so that a large cluster's pods are never all in memory.
async fn dump_objects(client: &kube::Client, folder: &Path) -> Result<()> {
    for (group, kind) in KINDS
        .iter()
        .flat_map(|(group, kinds)| kinds.split(' ').map(move |kind| (group, kind)))
    {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
        let (api, page) = (
            Api::<DynamicObject>::all_with(client.clone(), &resource),
            ListParams::default().limit(250),
        );
        let mut list = call(api.list(&page)).await?;
        std::fs::create_dir_all(folder)?;
        let (mut file, mut separator) = (
            BufWriter::new(File::create(
                folder.join(format!("{}.json", resource.plural)),
            )?),
            "",
        );
        write!(file, "[")?;
        loop {
            for mut object in list.items.iter().map(|object| json!(object)) {
                object["kind"] = json!(kind);
                redact::document(&mut object);
                write!(
                    file,
                    "{}\n{object:#}",
                    std::mem::replace(&mut separator, ",")
                )?;
            }
            let Some(token) = list.metadata.continue_.filter(|token| !token.is_empty()) else {
                break;
            };
            list = call(api.list(&page.clone().continue_token(&token))).await?;
        }
        writeln!(file, "\n]").and_then(|()| file.flush())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use windlass_spec::Instance;

    use super::*;

    #[test]
    fn a_sample_always_has_the_control_planes_and_the_failing_nodes() {
        let machine = |number: usize| {
            let role = if number < 3 {
                Role::ControlPlane
            } else {
                Role::Node
            };
            let instance = Instance {
                name: number.to_string(),
                group: String::new(),
                role,
                etcd_member: None,
            };
            Machine::stopped(instance)
        };
        let machines: Vec<Machine> = (0..100).map(machine).collect();
        let names = |most| {
            choose(&machines, &["50"].into(), Some(most))
                .iter()
                .map(|own| own.instance.name.clone())
                .collect::<BTreeSet<_>>()
        };
        assert!(names(1).iter().eq(["0", "1", "2", "50"]));
        assert!(
            names(20).len() == 20 && names(20).is_superset(&names(0)) && names(20) != names(20)
        );
    }
}
