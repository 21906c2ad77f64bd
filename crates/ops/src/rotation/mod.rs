//! Rotating a key in three stages. Each is written together with the keyring, and every node reaches it before the next.

mod pods;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{ApiResource, ListParams, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::json;
use windlass_node::api::{call, call_if_found, list_where};
use windlass_pki::Rotated;
use windlass_spec::{ClusterName, Lock, Revision, Role};
use windlass_state::Lease;
use windlass_state::documents::backups::Reason;
use windlass_state::documents::{self, Rotation, RotationStage};

use crate::drain::persist;
use crate::kubeconfig::Credentials;
use crate::roll::{Restarting, RollOptions, Selection};
use crate::session::Session;

/// A client of Kubernetes' own library reads its token again within a minute.
const REREADING: Duration = Duration::from_secs(75);

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RotationPreview {
    pub cluster: ClusterName,
    pub of: Rotated,
    /// The stage that an earlier command came to.
    pub resumes: Option<RotationStage>,
    /// How many pods restart.
    pub pods: usize,
    pub warnings: Vec<String>,
}

impl Session {
    pub async fn preview_rotation(&self, what: Rotated) -> Result<RotationPreview> {
        let (lock, under_way) = (self.lock().await?, self.inventory().await?.rotation);
        if let Some(other) = under_way.filter(|rotation| rotation.of != what) {
            bail!(
                "another rotation is not finished\nhint: run `windlass rotate {} --yes` first",
                other.of
            );
        }
        ensure!(
            self.state().read(&documents::restore()).await?.is_none(),
            "a restore is not finished\nhint: `windlass status` names it"
        );
        ensure!(
            under_way.is_some() || what != Rotated::EncryptionKey || !lock.has_encryption_config,
            "this cluster encrypts with the keys in your secret encryptionconfig\n\
             hint: replace that with one that has both keys, run `windlass up`, and then `windlass upgrade storage`"
        );
        let (client, mut warnings) = (self.api(&lock).await?, Vec::new());
        let (managed, unmanaged) = match what {
            Rotated::EncryptionKey => Default::default(),
            // A node that the last command left halfway may be the one that the API needs.
            _ if under_way.is_some() => pods::users_of_the_api(&client).await.unwrap_or_default(),
            _ => pods::users_of_the_api(&client).await.context(
                "a rotation needs a healthy cluster\nhint: `windlass status` says what is wrong",
            )?,
        };
        let names = |names: Vec<String>| names.join(", ");
        if !unmanaged.is_empty() {
            let fate = if what == Rotated::Ca {
                "may lose the API until you make them again"
            } else {
                "must read their tokens again by themselves"
            };
            warnings.push(format!(
                "these pods have no controller, so they are not restarted, and {fate}: {}",
                names(unmanaged)
            ));
        }
        let tokens = if what == Rotated::ServiceAccountKey {
            lasting_tokens(&client).await.unwrap_or_default()
        } else {
            Vec::new()
        };
        if !tokens.is_empty() {
            let tokens = names(
                tokens
                    .iter()
                    .map(|own| {
                        format!("{}/{}", own.namespace().unwrap_or_default(), own.name_any())
                    })
                    .collect(),
            );
            warnings
                .push(format!("the tokens in these Secrets are made anew, and copies of them stop working: {tokens}"));
        }
        if what == Rotated::Ca {
            warnings.push("every exported credential stops working; this kubeconfig's admin is replaced, and others need a new export".into());
        }
        if lock.etcd_members.len() == 1 {
            warnings
                .push("there is only one control plane, so the API will be down for some seconds in each stage".into());
        }
        Ok(RotationPreview {
            cluster: self.name.clone(),
            of: what,
            resumes: under_way.map(|own| own.stage),
            pods: managed,
            warnings,
        })
    }

    /// `export` is what the kubeconfig gets while the authority changes.
    pub async fn rotate(
        &self,
        what: Rotated,
        options: &RollOptions,
        export: Option<&Credentials>,
        lease: &Lease,
    ) -> Result<()> {
        let lock = self.lock().await?;
        self.require_current_keys().await?;
        for stage in [
            RotationStage::TrustBoth,
            RotationStage::Switch,
            RotationStage::DropOld,
        ] {
            let reached = self
                .inventory()
                .await?
                .rotation
                .map(|rotation| rotation.stage);
            if reached > Some(stage) {
                continue;
            }
            self.ui.warn(&format!(
                "Stage {} of 3: {}",
                stage as u8 + 1,
                stage.to_string().replace('-', " ")
            ));
            if reached < Some(stage) {
                self.enter(what, stage, lease).await?;
            }
            self.spread_keys(what, &lock, options, lease).await?;
            if let Some(credentials) = export.filter(|_| what == Rotated::Ca) {
                self.export(credentials).await?;
            }
            let followed = self.follow_up(what, stage, &lock, options, lease).await;
            followed
                .context("the rotation has stopped, and both keys work\nhint: the same command goes on from here")?;
        }
        self.keep_kit().await?;
        self.change_inventory(|inventory| inventory.rotation = None)
            .await?;
        self.keep_kit().await
    }

    async fn enter(&self, what: Rotated, stage: RotationStage, lease: &Lease) -> Result<()> {
        let mut keyring = self.keyring().await?;
        match stage {
            RotationStage::TrustBoth => {
                self.ui.warn(&format!(
                    "stored backup {}",
                    self.take_backup(Reason::BeforeRotation, lease).await?
                ));
                keyring.trust_next(what, Timestamp::now())?;
            }
            RotationStage::Switch => keyring.switch(what),
            RotationStage::DropOld => keyring.drop_old(what),
        }
        self.replace_keyring(&keyring, lease, |inventory| {
            inventory.rotation = Some(Rotation {
                of: what,
                stage,
                reached_at: None,
            })
        })
        .await
    }

    /// Restarts each node that does not run with the keyring yet.
    async fn spread_keys(
        &self,
        what: Rotated,
        lock: &Lock,
        options: &RollOptions,
        lease: &Lease,
    ) -> Result<()> {
        self.keep_handed_over(&self.provider(lock.cloud)?.site(lock), lock)
            .await?;
        let (keyring, mut restarting) = (
            self.keyring().await?,
            Restarting::service("kube-apiserver", Vec::new()),
        );
        let keys = [Revision::of(&keyring), Revision::of(&keyring.bundle())];
        // The agent restarts Kubernetes' own services whenever their keys change. etcd reads its authorities only once.
        restarting.request.units = if what == Rotated::Ca {
            vec!["etcd*.service".into()]
        } else {
            Vec::new()
        };
        (restarting.request.takes_keys, restarting.keys) = (true, Some(keys.clone()));
        restarting.roles.retain(|_| what != Rotated::Ca);
        let roles = restarting.roles.clone();
        self.restart(restarting, options, lease).await?;

        let roster = self.roster(lock).await?;
        for (name, admission) in roster
            .admissions
            .iter()
            .filter(|(_, own)| roles.is_empty() || roles.contains(&own.role))
        {
            let has = roster
                .machines
                .get(name)
                .and_then(|machine| machine.report.as_ref()?.keys.as_ref());
            ensure!(
                has == Some(&keys[admission.role as usize]),
                "{name} does not run with the new keys\nhint: the same command goes on from here"
            );
        }
        Ok(())
    }

    async fn restart(
        &self,
        restarting: Restarting,
        options: &RollOptions,
        lease: &Lease,
    ) -> Result<()> {
        let options = RollOptions {
            selection: Selection::Restart(restarting),
            ..options.clone()
        };
        self.roll(&self.preview_roll(&options).await?, &options, lease)
            .await
    }

    /// What must hold of the cluster's contents before the next stage.
    async fn follow_up(
        &self,
        what: Rotated,
        stage: RotationStage,
        lock: &Lock,
        options: &RollOptions,
        lease: &Lease,
    ) -> Result<()> {
        let (client, waiting) = (&self.api(lock).await?, &|wait: &str| {
            self.ui.doing(&format!("waiting: {wait}"))
        });
        let is_new = self
            .inventory()
            .await?
            .rotation
            .is_some_and(|rotation| rotation.reached_at.is_none());
        match (what, stage) {
            (Rotated::Ca, RotationStage::TrustBoth) => {
                let bundle = self.keyring().await?.bundle();
                persist(waiting, options.validation_timeout, async || {
                    published(client, &bundle).await.map(drop)
                })
                .await?;
                pods::restart_older(
                    client,
                    self.reached_at(client).await?,
                    options.drain_timeout,
                    lease,
                    waiting,
                )
                .await
            }
            // API servers only ever add to this, and aggregated ones would go on taking the old authority's clients.
            (Rotated::Ca, RotationStage::DropOld) => {
                let maps = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
                call_if_found(
                    maps.delete("extension-apiserver-authentication", &Default::default()),
                )
                .await
                .map(drop)
            }
            (Rotated::ServiceAccountKey, RotationStage::Switch) => {
                if is_new {
                    // A kubelet that starts gets each of its pods a new token. kube-proxy backs off for up to a minute after
                    // the only API server's restarts, and would go on sending to the pods that end.
                    let mut workers = Restarting {
                        roles: vec![Role::Node],
                        ..Restarting::service("kubelet", Vec::new())
                    };
                    workers.request.units.push("kube-proxy.service".into());
                    self.restart(workers, options, lease).await?;
                    for secret in lasting_tokens(client).await? {
                        let secrets = Api::<Secret>::namespaced(
                            client.clone(),
                            &secret.namespace().unwrap_or_default(),
                        );
                        let cleared = Patch::Merge(json!({ "data": { "token": null } }));
                        call_if_found(secrets.patch(
                            &secret.name_any(),
                            &PatchParams::default(),
                            &cleared,
                        ))
                        .await?;
                    }
                }
                let since = self.reached_at(client).await?;
                pods::restart_older(client, since, options.drain_timeout, lease, waiting).await?;
                let have_reread = async || {
                    let unmanaged = pods::users_of_the_api(client).await?.1;
                    ensure!(
                        unmanaged.is_empty() || api_time(client).await? > since + REREADING,
                        "{} may not have read its new token",
                        unmanaged[0]
                    );
                    Ok(())
                };
                persist(waiting, 2 * REREADING, have_reread).await
            }
            (Rotated::EncryptionKey, RotationStage::Switch) => {
                let count = crate::storage::rewrite(
                    client,
                    &ApiResource::erase::<Secret>(&()),
                    Some(lease),
                )
                .await?;
                self.ui.warn(&format!("rewrote {count} Secrets"));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// A backup from before a rotation brings the old authority back, and pods that start at once read that.
    pub(crate) async fn catch_up_with_authority(&self, backup: Timestamp) -> Result<()> {
        let client = self.api(&self.lock().await?).await?;
        let maps = published(&client, &self.keyring().await?.bundle()).await?;
        let restored = maps.iter().filter(|map| {
            map.creation_timestamp()
                .is_some_and(|made| made.0 <= backup)
        });
        let written = restored
            .flat_map(|map| map.managed_fields())
            .filter_map(|own| Some(own.time.as_ref()?.0));
        match written.max().filter(|time| *time > backup) {
            Some(time) => pods::delete_older(&client, time).await,
            None => Ok(()),
        }
    }

    /// When the stage was first found reached. It is stored, so that a second command spares the pods that the first restarted.
    async fn reached_at(&self, client: &kube::Client) -> Result<Timestamp> {
        let now = api_time(client).await?;
        self.change_inventory(|inventory| {
            inventory
                .rotation
                .iter_mut()
                .for_each(|own| _ = own.reached_at.get_or_insert(now))
        })
        .await?;
        Ok(self
            .inventory()
            .await?
            .rotation
            .and_then(|rotation| rotation.reached_at)
            .unwrap_or(now))
    }
}

/// The clock that pods are stamped by, which this host's may differ from.
async fn api_time(client: &kube::Client) -> Result<Timestamp> {
    let (maps, probe) = (
        Api::<ConfigMap>::namespaced(client.clone(), "kube-system"),
        json!({ "metadata": { "generateName": "windlass-" } }),
    );
    let made = call(maps.create(
        &PostParams {
            dry_run: true,
            ..Default::default()
        },
        &serde_json::from_value(probe)?,
    ))
    .await?;
    Ok(made
        .creation_timestamp()
        .context("the API gives no time")?
        .0)
}

/// Each namespace's copy of the authorities. It fails until all are `bundle`.
async fn published(client: &kube::Client, bundle: &str) -> Result<Vec<ConfigMap>> {
    let named = ListParams::default().fields("metadata.name=kube-root-ca.crt");
    let maps = list_where(&Api::<ConfigMap>::all(client.clone()), named, |_| true).await?;
    for map in &maps {
        let has_it = map
            .data
            .as_ref()
            .and_then(|data| data.get("ca.crt"))
            .is_some_and(|found| found.trim() == bundle.trim());
        ensure!(
            has_it,
            "namespace {} does not have the new authorities yet",
            map.namespace().unwrap_or_default()
        );
    }
    Ok(maps)
}

async fn lasting_tokens(client: &kube::Client) -> Result<Vec<Secret>> {
    let of_accounts = ListParams::default().fields("type=kubernetes.io/service-account-token");
    list_where(&Api::<Secret>::all(client.clone()), of_accounts, |_| true).await
}
