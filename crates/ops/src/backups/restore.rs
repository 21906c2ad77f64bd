//! Restoring a backup. The command ends the control planes and raises etcd's epoch, and their next boot does the rest.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::DeleteParams;
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;
use windlass_node::api::call_if_found;
use windlass_plan::Action;
use windlass_plan::etcd::{Phase, Record};
use windlass_spec::{
    Cluster, ClusterId, ClusterName, KubernetesVersion, Lock, Manifest, Role, SecretName, catalog,
};
use windlass_state::Lease;
use windlass_state::documents::backups::{Backup, Kit, Reason};
use windlass_state::documents::{self, ETCD_CLUSTERS, Inventory, Item, Restore};

use super::ListedBackup;
use crate::admitting;
use crate::drain::{CORDONED, Drain, persist, pods_on};
use crate::instances::{InstanceStatus, list_nodes};
use crate::preview::{Preview, Work};
use crate::provider::{Machine, instance_id};
use crate::roll::{DrainOptions, VolumeCheck, resource_step, taints};
use crate::secrets::{reads_all_of, reads_plain};
use crate::session::Session;
use crate::validate::Patience;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RestorePreview {
    pub cluster: ClusterName,
    pub backup: ListedBackup,
    /// The cluster is made again, from the manifest and the keys that are kept with the backup.
    pub recreates: bool,
    /// An earlier command began this restore.
    pub resumes: bool,
    pub control_planes: Vec<String>,
    /// The manifest's, which the new control planes run.
    pub kubernetes_version: KubernetesVersion,
    /// The other machines that end: those that the manifest no longer has, and workers that would be too new.
    pub ended_nodes: Vec<String>,
    #[serde(flatten)]
    pub volumes: VolumeCheck,
}

/// Fails unless a cluster of these versions and ranges can start from the backup.
fn check_fit(backup: &Backup, cluster: &Cluster, lock: &Lock) -> Result<()> {
    let (taken, wanted) = (&backup.kubernetes_version, &cluster.kubernetes_version);
    ensure!(
        (taken.minor()..=taken.minor() + 1).contains(&wanted.minor()),
        "the backup is of Kubernetes {taken}, and the manifest says {wanted}\n\
         hint: run `windlass edit cluster --set spec.kubernetesVersion={taken}` first; a restore may lower the version"
    );
    let etcd = lock
        .assets
        .iter()
        .find(|asset| asset.name == "etcd")
        .and_then(catalog::release_of);
    if let Some((taken, wanted)) = backup.etcd_version.as_ref().zip(etcd.as_ref()) {
        let (major, minor) = taken.line();
        ensure!(
            ((major, minor)..=(major, minor + 1)).contains(&wanted.line())
                && wanted.line() >= (3, 5),
            "the backup is of etcd {taken}, and can't be restored into {wanted}\nhint: give spec.etcdClusters that minor or the next, and at least 3.5"
        );
    }
    ensure!(
        backup.network == cluster.network,
        "the backup is of a cluster with other address ranges\nhint: delete this cluster, and the restore makes that one again"
    );
    ensure!(
        backup.encryption_configs.is_empty() || cluster.has_encryption_config,
        "the backup needs its encryptionconfig\nhint: set spec.encryptionConfig to true"
    );
    Ok(())
}

fn is_too_new(machine: &Machine, restored: &KubernetesVersion) -> bool {
    let version = machine
        .report
        .as_ref()
        .and_then(|report| report.kubernetes_version.as_ref());
    machine.instance.role == Role::Node
        && version.is_some_and(|version| version.minor() > restored.minor())
}

impl Session {
    pub async fn preview_restore(&self, id: &str) -> Result<RestorePreview> {
        let (listed, stored_lock) = (self.find_backup(id).await?, self.stored_lock().await?);
        let (recreates, mut manifest) = (stored_lock.is_none(), self.stored_manifest().await?);
        let lock = match stored_lock {
            Some(lock) => lock,
            None => {
                let kit = self.require_kit(&listed.backup).await?;
                manifest = Some(manifest.map_or_else(|| manifest_of(&kit, &listed.backup), Ok)?);
                kit.lock
            }
        };
        let (cluster, _) = manifest
            .ok_or_else(|| self.not_found())?
            .resolve(Some(&lock))?;
        check_fit(
            &listed.backup,
            &cluster,
            &self
                .next_lock(&cluster, Some(lock.clone()), &*self.provider(lock.cloud)?)
                .await?,
        )?;
        let resumes = self
            .state()
            .read(&documents::restore())
            .await?
            .is_some_and(|own| own.backup == listed.backup.id);
        let kubernetes_version = cluster.kubernetes_version.clone();
        let machines = if recreates {
            Vec::new()
        } else {
            self.provider(lock.cloud)?.machines(&lock).await?
        };
        let ends = |machine: &Machine| {
            is_too_new(machine, &kubernetes_version) || !cluster.wants(&machine.instance)
        };
        let ended_nodes: Vec<String> = machines
            .iter()
            .filter(|machine| ends(machine))
            .map(|machine| machine.instance.name.clone())
            .collect();
        let volumes = self
            .check_volumes_of_restore(&lock, &cluster, &machines, &ended_nodes, resumes)
            .await?;
        let control_planes = cluster.etcd_members.into_keys().collect();
        Ok(RestorePreview {
            cluster: self.name.clone(),
            backup: listed,
            recreates,
            resumes,
            control_planes,
            kubernetes_version,
            ended_nodes,
            volumes,
        })
    }

    /// Returns once the cluster validates.
    pub async fn restore(
        &self,
        preview: &RestorePreview,
        limit: Duration,
        deletes_node_volumes: bool,
        lease: &Lease,
    ) -> Result<()> {
        preview.volumes.require_consent(deletes_node_volumes)?;
        let (state, backup) = (self.state(), &preview.backup.backup);
        self.require_current_keys().await?;
        // First, so that no retention takes it from under the restore.
        if self
            .stored_lock()
            .await?
            .is_some_and(|lock| lock.id == backup.cluster_id)
        {
            self.hold_for_restore(&preview.backup).await?;
        }
        let verified = self
            .verify_backup(&preview.backup)
            .await
            .context("nothing was stopped")?;
        self.ui.warn(&format!(
            "verified backup {}: {} objects",
            backup.id, verified.contents.objects
        ));
        preview
            .volumes
            .require_consent_by_backup(&verified.volumes, deletes_node_volumes)?;
        if preview.recreates {
            self.adopt(&self.require_kit(backup).await?, backup, lease)
                .await?;
        }
        self.bring_keys(backup, lease).await?;

        let (lock, key) = (self.lock().await?, documents::etcd(ETCD_CLUSTERS[0]));
        let (stored, theirs) = (
            state.require(&key).await?,
            self.machines_state(&lock)?.read(&key).await?,
        );
        let earlier = state
            .read(&documents::restore())
            .await?
            .filter(|own| own.backup == backup.id && own.epoch == stored.epoch);
        // If the machines' copy of the state was lost meanwhile, so was what they had restored.
        if earlier.is_none() || (theirs.is_none() && stored.phase == Phase::Initialized) {
            let epoch = stored.epoch.max(backup.epoch) + 1;
            self.get_ready(&lock, lease).await?;
            self.fetch_backup(&self.find_backup(&backup.id).await?)
                .await
                .context("nothing was stopped")?;
            state
                .update(&documents::restore(), |_| {
                    Some(Restore {
                        backup: backup.id.clone(),
                        epoch,
                    })
                })
                .await?;
            self.stop_control_planes(&lock, lease).await?;
            // `main` last, since its epoch says that this part is done.
            for name in ETCD_CLUSTERS.into_iter().rev() {
                let record = Record {
                    epoch,
                    phase: Phase::Unclaimed,
                    backup: (name == ETCD_CLUSTERS[0]).then(|| backup.id.clone()),
                };
                lease.confirm().await?;
                state
                    .update(&documents::etcd(name), |_| Some(record.clone()))
                    .await?;
            }
        }

        let edit = self.edit_existing().await?;
        let plan = self.preview(&edit).await?;
        plan.require_preflight()?;
        let drain = DrainOptions {
            timeout: limit,
            deletes_node_volumes,
            ..DrainOptions::default()
        };
        self.apply_plan(&plan, &edit, drain, lease).await?;
        self.end_too_new(&plan, drain, lease).await?;
        let waiting = |wait: &str| self.ui.doing(&format!("waiting: {wait}"));
        let started = tokio::select! {
            tidied = persist(&waiting, limit, async || self.reconcile_nodes().await) => tidied,
            // Until the API answers, only the machines can say what is wrong.
            failed = self.until_control_planes_fail(limit) => failed,
        };
        if started.is_err() {
            state
                .update(&documents::restore(), |own| {
                    own.map(|own| Restore {
                        epoch: own.epoch + 1,
                        ..own
                    })
                })
                .await?;
            return started
                .context("the control planes do not start\nhint: mend that, and the same command starts over");
        }
        persist(&waiting, limit, async || {
            self.catch_up_with_authority(backup.when).await
        })
        .await?;
        state.remove(&documents::restore()).await?;
        let validation = self
            .validate(Patience {
                limit,
                fail_fast: true,
            })
            .await?;
        validation
            .require()
            .context("the backup is restored, but the cluster is not ready\nhint: `windlass status` has the next move")
    }

    /// Where the cloud replaces machines, no plan has a step for those whose kubelet is newer than the restored API servers.
    async fn end_too_new(&self, plan: &Preview, drain: DrainOptions, lease: &Lease) -> Result<()> {
        let Work {
            provider,
            lock,
            cluster,
            ..
        } = &plan.work;
        let machines = if provider.groups().is_some() {
            provider.machines(lock).await?
        } else {
            Vec::new()
        };
        for machine in machines
            .iter()
            .filter(|own| is_too_new(own, &cluster.kubernetes_version))
        {
            self.guard_replacement(lock, &machine.instance.name, drain)
                .await?;
            lease.confirm().await?;
            provider
                .execute(
                    &resource_step(
                        Action::Delete,
                        instance_id(&machine.instance.name),
                        json!({}),
                    ),
                    lock,
                    None,
                )
                .await?;
        }
        Ok(())
    }

    async fn until_control_planes_fail(&self, limit: Duration) -> Result<()> {
        loop {
            let validation = self
                .validate(Patience {
                    limit,
                    fail_fast: true,
                })
                .await?;
            if validation.nodes.iter().any(|node| {
                node.role == Role::ControlPlane && node.status == InstanceStatus::Failed
            }) {
                return validation.require();
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Makes the state of a deleted cluster again, with copies of its keys. The lock goes last, and says that this is done.
    async fn adopt(&self, kit: &Kit, backup: &Backup, lease: &Lease) -> Result<()> {
        let mut edit = self.edit().await?;
        if edit.is_new() {
            edit.manifest = manifest_of(kit, backup)?;
            self.write_manifest(&edit, lease).await?;
        }
        let (settings, mut inventory) = (
            edit.manifest.key_settings()?,
            Inventory {
                stamp: None,
                ..kit.inventory.clone()
            },
        );
        let copy = async |item: &mut Item, store| {
            let text = self.open_kept(kit, item).await?;
            *item = self
                .put_away_checked(text, Some(&item.version), store, (&settings).into())
                .await?;
            anyhow::Ok(())
        };
        for item in inventory.keyring.iter_mut() {
            copy(item, &settings.key_store).await?;
        }
        for item in inventory.secrets.values_mut().flatten() {
            copy(item, &settings.secret_store).await?;
        }
        self.change_inventory(|stored| {
            let retired = stored.items().chain(&stored.retired).cloned().collect();
            *stored = Inventory {
                retired,
                pending: stored.pending.clone(),
                ..inventory.clone()
            }
        })
        .await?;
        // Until the restore says otherwise, no machine may start an empty etcd.
        for name in ETCD_CLUSTERS {
            let record = Record {
                epoch: backup.epoch,
                phase: Phase::Initialized,
                backup: None,
            };
            self.state()
                .update(&documents::etcd(name), |_| Some(record.clone()))
                .await?;
        }
        let lock = Lock {
            id: ClusterId::from_random(windlass_pki::random()),
            host: None,
            ..kit.lock.clone()
        };
        lease.confirm().await?;
        self.state()
            .write(&documents::lock(), &lock, None)
            .await
            .map(drop)
            .map_err(Into::into)
    }

    /// Has the next API servers able to read the backup's Secrets.
    async fn bring_keys(&self, backup: &Backup, lease: &Lease) -> Result<()> {
        let mut keyring = self.keyring().await?;
        self.keys_for(backup)
            .await?
            .into_iter()
            .for_each(|key| keyring.read_with(key));
        if keyring != self.keyring().await? {
            self.replace_keyring(&keyring, lease, |_| ()).await?;
        }
        let (name, has_one) = (
            SecretName::EncryptionConfig,
            self.inventory()
                .await?
                .secrets
                .contains_key(&SecretName::EncryptionConfig),
        );
        if has_one && backup.encryption_configs.is_empty() {
            ensure!(
                reads_plain(&self.secret(name).await?)?,
                "the backup is from before the secret {name}, which no longer reads plain objects\nhint: add the provider `identity` to each of its rules"
            );
        }
        for version in &backup.encryption_configs {
            let needed = self.encryption_config_for(backup, version).await?;
            if !has_one
                || !reads_all_of(&self.secret(SecretName::EncryptionConfig).await?, &needed)?
            {
                self.ui.warn("warning: the secret encryptionconfig goes back to the version that the backup needs");
                self.put_secret(SecretName::EncryptionConfig, needed, true, lease)
                    .await?;
            }
        }
        Ok(())
    }

    /// Makes sure that the control planes can be made again, and keeps what they hold.
    async fn get_ready(&self, lock: &Lock, lease: &Lease) -> Result<()> {
        let (preview, roster) = (
            self.preview(&self.edit_existing().await?).await?,
            self.roster(lock).await?,
        );
        let provider = &preview.work.provider;
        let mut plan = preview.plan.clone();
        plan.steps
            .push(resource_step(Action::Replace, instance_id(""), json!({})));
        provider.check(&plan, &*self.ui).await?;
        provider
            .prepare(&plan, &preview.work.lock, &*self.ui)
            .await?;

        if roster
            .machines
            .values()
            .any(|machine| machine.instance.role == Role::ControlPlane && machine.address.is_some())
        {
            self.ui.warn(
                &match self.take_backup(Reason::BeforeRestore, lease).await {
                    Ok(id) => format!("kept what etcd holds now, as backup {id}"),
                    Err(error) => format!(
                        "warning: what etcd holds now stays only on its disks, set aside: {}",
                        crate::first_line(&error)
                    ),
                },
            );
        }
        Ok(())
    }

    /// Their disks stay.
    async fn stop_control_planes(&self, lock: &Lock, lease: &Lease) -> Result<()> {
        let (state, provider, roster) = (
            self.machines_state(lock)?,
            self.provider(lock.cloud)?,
            self.roster(lock).await?,
        );
        for (name, admission) in &roster.admissions {
            if roster.machines.contains_key(name) && admission.role == Role::ControlPlane {
                let step = resource_step(Action::Delete, instance_id(name), json!({}));
                lease.intend(&step.resource.to_string()).await?;
                provider.execute(&step, lock, None).await?;
                self.ui.finished(&step);
                lease.settle(&step.resource.to_string()).await?;
            }
            // A roll's marks and cordons are those of the data that goes.
            let forget = |own: &mut documents::Admission| {
                (own.cordoned, own.mark) = (false, own.mark.filter(|_| own.role == Role::Node))
            };
            admitting::change(&state, name, forget).await?;
        }
        Ok(())
    }

    /// The backup's Nodes are those of its time: some have no machine now, and a roll may have had others in hand.
    async fn reconcile_nodes(&self) -> Result<()> {
        let lock = self.lock().await?;
        let (client, state, roster) = (
            self.api(&lock).await?,
            self.machines_state(&lock)?,
            self.roster(&lock).await?,
        );
        for node in list_nodes(&client).await? {
            let name = &node.name_any();
            if !roster.machines.contains_key(name) {
                for pod in pods_on(&client, name).await? {
                    let pods = Api::<Pod>::namespaced(
                        client.clone(),
                        &pod.namespace().unwrap_or_default(),
                    );
                    call_if_found(
                        pods.delete(&pod.name_any(), &DeleteParams::default().grace_period(0)),
                    )
                    .await?;
                }
                call_if_found(Api::<Node>::all(client.clone()).delete(name, &Default::default()))
                    .await?;
            } else if node.annotations().contains_key(CORDONED) {
                Drain {
                    state: &state,
                    client: &client,
                    node: name,
                }
                .set_unschedulable(false)
                .await?;
            }
        }
        taints::clear(&client).await
    }
}

/// The cluster's last manifest, at a version that can start from the backup.
fn manifest_of(kit: &Kit, backup: &Backup) -> Result<Manifest> {
    let manifest =
        Manifest::from_values("the manifest that is kept with the backup", &kit.manifest)?;
    let is_far = kit.lock.kubernetes_version.minor() != backup.kubernetes_version.minor();
    let version = is_far.then(|| backup.kubernetes_version.clone());
    Ok(windlass_spec::Shape {
        kubernetes_version: version,
        ..Default::default()
    }
    .apply(&manifest)?)
}
