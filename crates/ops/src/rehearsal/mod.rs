//! Trying a change on a twin, under traffic. All here runs in the twin's own session.

mod traffic;
mod workloads;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::staleness::Configs;
use anyhow::{Context, Result};
use serde::Serialize;
use traffic::{Probed, Writes};
use windlass_plan::Change;
use windlass_plan::upgrade::{Check, Finding};
use windlass_spec::{Kind, KubernetesVersion, LeftOut, Manifest, NodeConfig, Role, Shape};
use windlass_state::Lease;
use windlass_state::documents::{self, discovery};
pub use workloads::Workloads;

use crate::roll::{DrainOptions, Event, Obstacle, RollOptions, Selection};
use crate::session::Session;
use crate::validate::Patience;
use windlass_plan::roll::Act;

/// What to rehearse.
pub struct Script {
    pub before: Manifest,
    pub after: Manifest,
    pub runs_hooks: bool,
    pub workloads: Workloads,
    pub ignored: Vec<Check>,
    pub options: RollOptions,
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rehearsal {
    pub passed: bool,
    /// What broke.
    pub failures: Vec<String>,
    /// How the twin's manifest changed. With none, every node was replaced as it was.
    pub changes: Vec<Change>,
    pub left_out: Vec<LeftOut>,
    pub findings: Vec<Finding>,
    pub obstacles: Vec<Obstacle>,
    pub steps: Vec<Timed>,
    pub node_steps: Vec<NodeStep>,
    pub services: Vec<Probed>,
    pub writes: Writes,
}

#[derive(Debug, Serialize)]
pub struct Timed {
    pub name: String,
    pub seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct NodeStep {
    pub node: String,
    pub step: String,
    pub seconds: f64,
}

/// A boot is the time from a launch until the machine is confirmed.
fn node_steps(finished: &[Event]) -> Vec<NodeStep> {
    let timed = |(index, event): (usize, &Event)| {
        let (node, step, seconds) = (event.node.clone()?, event.step?, event.seconds?);
        match finished[..index]
            .iter()
            .rfind(|earlier| earlier.node == event.node)
            .filter(|_| step == Act::Confirm)
        {
            Some(launch) => Some(NodeStep {
                node,
                step: "boot".into(),
                seconds: event.time.duration_since(launch.time).as_secs_f64(),
            }),
            None => Some(NodeStep {
                node,
                step: step.to_string(),
                seconds,
            }),
        }
    };
    finished.iter().enumerate().filter_map(timed).collect()
}

impl Rehearsal {
    async fn time<T>(&mut self, name: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (start, outcome) = (Instant::now(), work.await);
        self.steps.push(Timed {
            name: name.into(),
            seconds: start.elapsed().as_secs_f64(),
        });
        outcome
    }
}

impl Session {
    /// The newest revision of the manifest that gives the control planes and a node of each group what they run, with its
    /// version written out. This only reads.
    pub async fn as_it_runs(&self) -> Result<Option<Manifest>> {
        let Some(stored) = self.stored_manifest().await? else {
            return Ok(None);
        };
        let (lock, publication) = (
            self.stored_lock().await?,
            documents::published(&self.state()).await?,
        );
        let Some((lock, publication)) = lock.zip(publication) else {
            return Ok(Some(stored));
        };
        let (configs, traits) = (
            Configs::new(self.state()),
            self.provider(lock.cloud)?.traits(),
        );
        let mut running = configs.of_pins(&publication).await?;
        running.sort_by_key(|pin| pin.kubernetes_version.clone());
        running.truncate(1);
        for revision in publication.groups.values() {
            running.extend(
                Some(configs.get(revision).await?).filter(|config| config.role == Role::Node),
            );
        }
        let version = Shape {
            kubernetes_version: running.first().map(|pin| pin.kubernetes_version.clone()),
            ..Shape::default()
        };
        let fits = |manifest: &Manifest| {
            let Ok((cluster, _)) = manifest.resolve(Some(&lock)) else {
                return false;
            };
            let is_as_run = |config: &NodeConfig| {
                let Some(group) = cluster
                    .groups
                    .iter()
                    .find(|group| group.name == config.group)
                else {
                    return false;
                };
                let made = NodeConfig::new(&cluster, group, &lock, traits, &config.secrets);
                let has_programs = cluster.assets.versions.iter().all(|(name, own)| {
                    config
                        .assets
                        .get(name)
                        .is_none_or(|asset| asset.version == *own)
                });
                has_programs
                    && (made.settings, made.taints, made.node_labels)
                        == (
                            config.settings.clone(),
                            config.taints.clone(),
                            config.node_labels.clone(),
                        )
            };
            cluster.groups.len() == publication.groups.len()
                && running.iter().all(|config| is_as_run(config))
        };
        for revision in self.state().history().await?.revisions.iter().rev() {
            if let Some(manifest) = self
                .read_stored(&revision.documents)
                .ok()
                .and_then(|own| version.apply(&own).ok())
                .filter(fits)
            {
                return Ok(Some(manifest));
            }
        }
        self.ui.warn(
            "warning: no revision of the manifest is what the cluster runs, so the twin starts from the stored one",
        );
        Ok(Some(version.apply(&stored)?))
    }

    /// The version that a manifest which names none stands for, if it `is_ours`.
    pub async fn pending_version(
        &self,
        manifest: &Manifest,
        is_ours: bool,
    ) -> Result<Option<KubernetesVersion>> {
        let names_one = manifest
            .of_kind(Kind::Cluster)
            .any(|own| !own.value()["spec"]["kubernetesVersion"].is_null());
        Ok(if names_one || !is_ours {
            None
        } else {
            self.stored_lock()
                .await?
                .map(|lock| lock.kubernetes_version)
        })
    }

    /// The archives of the images that were loaded onto this cluster, if they are on this host. This only reads.
    pub async fn loaded_images(&self) -> Result<Vec<PathBuf>> {
        let Some(lock) = self.stored_lock().await? else {
            return Ok(Vec::new());
        };
        let prefix = self.machines_state(&lock)?.discovery();
        let listed = prefix.read(&discovery::images()).await?.unwrap_or_default();
        Ok(listed
            .iter()
            .filter_map(|image| prefix.file(&discovery::image(&image.sha256)).ok())
            .collect())
    }

    /// Fails only if the twin can't be made as the cluster is. What the change breaks is in the result.
    pub async fn rehearse(&self, script: &Script, lease: &Lease) -> Result<Rehearsal> {
        let ((before, mut left_out), (after, more)) = (
            script.before.twin(&script.before, script.runs_hooks)?,
            script.after.twin(&script.before, script.runs_hooks)?,
        );
        left_out.extend(more);
        left_out.sort();
        left_out.dedup();
        let (mut report, limit) = (
            Rehearsal {
                left_out,
                ..Rehearsal::default()
            },
            script.options.validation_timeout,
        );

        let built = report
            .time("build the twin", self.build(before, limit, lease))
            .await;
        built.context("the twin does not come up, even before the change")?;
        let client = self.api(&self.lock().await?).await?;
        let started = report
            .time(
                "start the workloads",
                script.workloads.start(self, &client, limit, lease),
            )
            .await;
        started.context("the workloads do not run, even before the change")?;

        if let Err(error) = self
            .change(after, script, &client, &mut report, lease)
            .await
        {
            let lines = error.chain().flat_map(|cause| {
                cause
                    .to_string()
                    .lines()
                    .map(str::to_owned)
                    .collect::<Vec<_>>()
            });
            report.failures.insert(
                0,
                lines
                    .filter(|line| !line.starts_with("hint: "))
                    .collect::<Vec<_>>()
                    .join("\n"),
            );
        }
        report.node_steps = node_steps(&self.journal.take());
        report.passed = report.failures.is_empty();
        Ok(report)
    }

    async fn build(&self, manifest: Manifest, limit: Duration, lease: &Lease) -> Result<()> {
        let mut edit = self.edit().await?;
        edit.manifest = manifest;
        self.apply(
            &self.preview(&edit).await?,
            &edit,
            DrainOptions {
                timeout: limit,
                ..DrainOptions::default()
            },
            lease,
        )
        .await?;
        self.require_valid(limit).await
    }

    async fn require_valid(&self, limit: Duration) -> Result<()> {
        self.validate(Patience {
            limit,
            fail_fast: true,
        })
        .await?
        .require()
    }

    async fn change(
        &self,
        after: Manifest,
        script: &Script,
        client: &kube::Client,
        report: &mut Rehearsal,
        lease: &Lease,
    ) -> Result<()> {
        let (mut edit, mut options) = (self.edit_existing().await?, script.options.clone());
        edit.manifest = after;
        report.changes = edit.changes();
        let mut preview = report.time("pre-flight", self.preview(&edit)).await?;
        preview.ignore(&script.ignored);
        report.findings.clone_from(&preview.findings);
        preview.require_preflight()?;
        self.add_roll(&mut preview, &options).await?;
        let mut roll = preview.roll.take().context("there is no roll")?;
        if !preview.has_changes || (preview.plan.steps.is_empty() && !roll.has_changes) {
            options.selection = Selection::Stale {
                groups: Vec::new(),
                roles: Vec::new(),
                force: true,
            };
            roll = self.preview_roll(&options).await?;
        }
        report.obstacles.clone_from(&roll.obstacles);

        let is_replicated = preview.work.cluster.etcd_members.len() > 1
            && self.lock().await?.etcd_members.len() > 1;
        let traffic = traffic::Traffic::start(self, client).await?;
        let work = async {
            report
                .time("apply", self.apply(&preview, &edit, options.drain(), lease))
                .await?;
            report
                .time("roll", self.roll(&roll, &options, lease))
                .await?;
            report
                .time("validate", self.require_valid(options.validation_timeout))
                .await?;
            report
                .time(
                    "wait for the workloads",
                    workloads::wait_until_ready(self, client, options.validation_timeout),
                )
                .await
        };
        let outcome = traffic.beside(work).await;
        (report.services, report.writes) = traffic.finish(outcome.is_ok()).await?;
        report
            .failures
            .extend(report.services.iter().filter_map(Probed::failure));
        report
            .failures
            .extend(report.writes.failures(is_replicated));
        outcome
    }
}
