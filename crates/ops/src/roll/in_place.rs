//! Where a machine stays, and is handed each new config.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use windlass_node::api::{NEEDS_UPDATE, call_if_found};
use windlass_node::{Assignment, Report, Setback, Stage};
use windlass_plan::roll::Mark;
use windlass_spec::{Instance, Lock, NodeConfig, Revision, SecretName};
use windlass_state::documents::{self, Admission, Publication};

use super::driver::Driver;
use super::preview::Turn;
use super::steps::{HICCUP, Subject};
use crate::admitting;
use crate::drain::{Waiting, persist};
use crate::provider::{Machine, Provider};
use crate::session::Session;
use crate::staleness::Configs;
use crate::validate::of_report;

const POLL: Duration = Duration::from_millis(200);
/// Longer than a connection takes to come back, or an API server to start.
const OUTAGE: Duration = Duration::from_secs(20);

fn has_recovered(report: &Report) -> bool {
    report.stage == Stage::Running
        && report
            .services
            .iter()
            .all(|service| service.problem.is_none())
}

fn explain(
    Setback {
        cause,
        log,
        has_gone_back,
        ..
    }: &Setback,
) -> String {
    let outcome = if *has_gone_back {
        "it went back to its last config"
    } else {
        "it has no config to go back to"
    };
    let first = format!("{cause}; {outcome}");
    log.iter()
        .fold(first, |text, line| format!("{text}\n    | {line}"))
        + "\nhint: correct or revert the manifest"
}

impl Session {
    async fn assignment(&self, config: &NodeConfig, restarts_all: bool) -> Result<Assignment> {
        let (inventory, version) = (
            self.inventory().await?,
            config.secrets.get(&SecretName::DockerConfig),
        );
        let registry_logins = match inventory
            .items()
            .find(|item| Some(&item.version) == version)
        {
            Some(item) => Some(self.open(item).await?),
            None => None,
        };
        Ok(Assignment {
            id: Revision::from_random(windlass_pki::random()),
            config: config.clone(),
            registry_logins,
            restarts_all,
        })
    }

    /// What a new instance starts with, once that is staged. Other providers' machines fetch their own.
    pub(crate) async fn first_assignment(
        &self,
        provider: &dyn Provider,
        lock: &Lock,
        Instance {
            name,
            group,
            etcd_member,
            ..
        }: &Instance,
        publication: &Publication,
        configs: &Configs,
    ) -> Result<Option<Assignment>> {
        let Some(hosts) = provider.hosts() else {
            return Ok(None);
        };
        let revision = etcd_member
            .as_ref()
            .map_or(publication.groups.get(group), |member| {
                publication.pins.get(member)
            });
        let config = configs
            .get(revision.with_context(|| format!("{name} has no config"))?)
            .await?;
        hosts.stage(lock, name, &config, &*self.ui).await?;
        self.assignment(&config, false).await.map(Some)
    }

    /// Before any node is touched, so that none is out of service while its programs travel.
    pub(super) async fn stage(&self, lock: &Lock, order: &[Turn]) -> Result<()> {
        let (provider, configs) = (self.provider(lock.cloud)?, Configs::new(self.state()));
        let Some(hosts) = provider.hosts() else {
            return Ok(());
        };
        let publication = self.publication().await?;
        let stage = async |turn: &Turn| match publication
            .target(&turn.group)
            .filter(|_| turn.in_place.is_some())
        {
            Some(target) => {
                hosts
                    .stage(lock, &turn.name, &*configs.get(target).await?, &*self.ui)
                    .await
            }
            None => Ok(()),
        };
        let outcomes = join_all(order.iter().map(stage)).await;
        let faults: Vec<String> = outcomes
            .into_iter()
            .filter_map(Result::err)
            .map(|error| format!("{error:#}"))
            .collect();
        ensure!(
            faults.is_empty(),
            "the roll has not begun: {}",
            faults.join("\n")
        );
        Ok(())
    }
}

impl Driver<'_> {
    /// Fails if it stays out of reach.
    async fn report_of(&self, name: &str, waiting: Waiting<'_>) -> Result<Option<Report>> {
        let look = async || match self
            .provider
            .machines(self.lock)
            .await?
            .into_iter()
            .find(|own| own.instance.name == name)
        {
            Some(Machine {
                out_of_reach: Some(cause),
                ..
            }) => bail!("{cause}"),
            found => Ok(found.and_then(|machine| machine.report)),
        };
        persist(waiting, OUTAGE, look).await
    }

    /// A node that serves must not be taken out of service for a change that can't reach it.
    pub(super) async fn require_reach(&self, name: &str, waiting: Waiting<'_>) -> Result<()> {
        if self.provider.hosts().is_some() {
            self.report_of(name, waiting).await.map(drop)
        } else {
            Ok(())
        }
    }

    /// Returns once the machine is healthy with its new config.
    pub(super) async fn swap(&self, subject: &Subject, waiting: Waiting<'_>) -> Result<()> {
        let (
            Instance {
                name,
                group,
                etcd_member,
                ..
            },
            publication,
        ) = (&subject.instance, self.session.publication().await?);
        let next = match etcd_member {
            Some(member) => self.configs.next_pin(&publication, member, group).await?,
            None => publication.groups.get(group).cloned(),
        };
        let (hosts, next) = self
            .provider
            .hosts()
            .zip(next)
            .context("it has no config to change to")?;
        let config = self.configs.get(&next).await?;
        for state in [&self.session.state(), &self.state] {
            state
                .create_once(&documents::node_config(&next), &*config)
                .await?;
        }
        self.require_reach(name, waiting).await?;
        hosts
            .stage(self.lock, name, &config, &*self.session.ui)
            .await?;
        let assignment = self
            .session
            .assignment(&config, subject.is_called_for)
            .await?;
        let grant = |own: &mut Admission| {
            (own.mark, own.granted) = (Some(Mark::OnTrial), Some(next.clone()))
        };
        admitting::change(&self.state, name, grant).await?;
        self.lease.confirm().await?;
        hosts.assign(self.lock, name, &assignment).await?;
        // The agent that starts over brings its API server back by itself.
        self.commander.withdrawn.take();

        if let Some(setback) = self.await_verdict(name, &assignment.id, waiting).await? {
            if setback.has_gone_back {
                let earlier = subject.admission.granted.clone();
                admitting::change(&self.state, name, |own| {
                    (own.mark, own.granted) = (None, earlier.clone())
                })
                .await?;
            }
            bail!(explain(&setback));
        }
        self.follow_with_pin(&subject.instance, &next).await?;
        if subject.is_called_for && subject.has_api {
            let patch =
                Patch::Merge(json!({ "metadata": { "annotations": { NEEDS_UPDATE: null } } }));
            let (nodes, plain) = (
                kube::Api::<Node>::all(self.client.clone()),
                PatchParams::default(),
            );
            persist(waiting, HICCUP, async || {
                call_if_found(nodes.patch(name, &plain, &patch)).await
            })
            .await?;
        }
        admitting::change(&self.state, name, |own| own.generation += 1).await
    }

    /// The machine judges its config by itself. One that goes back is given time to serve again.
    async fn await_verdict(
        &self,
        name: &str,
        id: &Revision,
        waiting: Waiting<'_>,
    ) -> Result<Option<Setback>> {
        let start = Instant::now();
        loop {
            let report = self
                .report_of(name, waiting)
                .await?
                .filter(|report| report.assignment.as_ref() == Some(id));
            let is_late = start.elapsed() > self.options.validation_timeout;
            let reason = match &report {
                None => "its agent has not taken up the config".into(),
                Some(
                    report @ Report {
                        setback: Some(setback),
                        ..
                    },
                ) => {
                    if !setback.has_gone_back || has_recovered(report) || is_late {
                        return Ok(Some(setback.clone()));
                    }
                    format!("it is going back to its last config: {}", setback.cause)
                }
                // Without the API no trial can end.
                Some(report)
                    if !report.is_on_trial
                        || (self.options.is_cloud_only && report.revision.is_some()) =>
                {
                    return Ok(None);
                }
                Some(report) => of_report(name, report)
                    .into_iter()
                    .next()
                    .map(|own| own.message)
                    .unwrap_or_default(),
            };
            ensure!(!is_late, "{reason}");
            waiting(&reason);
            tokio::time::sleep(POLL).await;
        }
    }

    /// Only once the control plane runs it for good, since pins decide how new a kubelet may be.
    pub(super) async fn follow_with_pin(
        &self,
        instance: &Instance,
        revision: &Revision,
    ) -> Result<()> {
        let Some(member) = &instance.etcd_member else {
            return Ok(());
        };
        if self.session.publication().await?.pins.get(member) == Some(revision) {
            return Ok(());
        }
        self.republish(|publication| {
            drop(publication.pins.insert(member.clone(), revision.clone()))
        })
        .await
    }
}
