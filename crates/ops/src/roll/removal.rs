//! Removing instances for good, also while the API is down.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use serde_json::json;
use windlass_node::Stage;
use windlass_node::api::call;
use windlass_plan::Action;
use windlass_plan::roll::Mark;
use windlass_spec::{Lock, Role};
use windlass_state::Lease;
use windlass_state::documents::{self, Admission};

use super::options::{DrainOptions, RollOptions, Scope, Selection};
use super::roster::Roster;
use super::steps::resource_step;
use crate::provider::{Machine, instance_id};
use crate::session::Session;

/// The least patience of a removal, whose gates may wait for control planes that the same plan has just made.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(300);
/// Longer than a connection takes to come back, or an API server to restart.
const API_OUTAGE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(500);

/// Whether it is a control plane that is still starting, or whose load balancer may not have noticed it yet.
fn may_serve_soon(machine: &Machine) -> bool {
    let is_broken = machine.report.as_ref().is_some_and(|report| {
        let mut problems = report
            .services
            .iter()
            .filter(|service| service.problem.is_some());
        report.is_stuck()
            || (report.stage == Stage::Running
                && problems.any(|service| service.name == "kube-apiserver"))
    });
    machine.instance.role == Role::ControlPlane
        && machine.address.is_some()
        && machine.out_of_reach.is_none()
        && !is_broken
}

impl Session {
    /// Waits for an API that is about to answer, and gives up early on one that no control plane will serve.
    pub(super) async fn await_api(&self, lock: &Lock, limit: Duration) -> Result<kube::Client> {
        let provider = self.provider(lock.cloud)?;
        let client = self.api(lock).await?;
        let nodes = kube::Api::<Node>::all(client.clone());
        let start = Instant::now();
        let mut hopeful_at = start;
        loop {
            let Err(error) = call(nodes.list(&ListParams::default().limit(1))).await else {
                return Ok(client);
            };
            if provider.machines(lock).await?.iter().any(may_serve_soon) {
                hopeful_at = Instant::now();
            }
            if hopeful_at.elapsed() > API_OUTAGE || start.elapsed() > limit {
                return Err(error);
            }
            self.ui.doing(&format!("waiting: {error:#}"));
            tokio::time::sleep(self.state().pace(POLL)).await;
        }
    }

    pub(crate) async fn remove_instances(
        &self,
        names: HashSet<String>,
        drain: DrainOptions,
        lease: &Lease,
    ) -> Result<()> {
        let lock = self.lock().await?;
        let mut roster = self.roster(&lock).await?;
        let roles: Vec<Role> = names
            .iter()
            .filter_map(|name| roster.admissions.get(name))
            .map(|admission| admission.role)
            .collect();
        if roles.is_empty() {
            return Ok(());
        }
        let validation_timeout = drain.timeout.max(REMOVAL_PATIENCE);
        // Control planes have the roll's own gates, and the API may be down because of one of them.
        if !roles.contains(&Role::ControlPlane) {
            // Even with --cloudonly, a short outage is no reason to skip the check of the volumes.
            let limit = if drain.is_cloud_only {
                API_OUTAGE
            } else {
                validation_timeout
            };
            if let Err(cause) = self.await_api(&lock, limit).await {
                return self
                    .remove_without_api(&lock, &roster, &names, drain, &cause, lease)
                    .await;
            }
            roster.see(self.provider(lock.cloud)?.machines(&lock).await?);
        }
        let options = RollOptions {
            selection: Selection::Removal(names),
            is_cloud_only: drain.is_cloud_only,
            deletes_node_volumes: drain.deletes_node_volumes,
            drain_timeout: drain.timeout,
            validation_timeout,
            ..RollOptions::default()
        };
        self.drive(
            &lock,
            roster,
            &Scope::new(&options, None, None),
            &options,
            lease,
        )
        .await
    }

    /// The workers' marks have a later command delete their Nodes.
    async fn remove_without_api(
        &self,
        lock: &Lock,
        roster: &Roster,
        names: &HashSet<String>,
        drain: DrainOptions,
        cause: &anyhow::Error,
        lease: &Lease,
    ) -> Result<()> {
        let provider = self.provider(lock.cloud)?;
        let state = self.machines_state(lock)?;
        for (name, admission) in roster
            .admissions
            .iter()
            .filter(|(name, _)| names.contains(*name))
        {
            let has_machine = roster.machines.contains_key(name);
            if has_machine && !drain.is_cloud_only {
                bail!(
                    "{name} was kept, because it can't be drained: {cause:#}\n\
                     hint: `windlass status --name {cluster}` says what is wrong with the API\n\
                     hint: `windlass update cluster --name {cluster} --cloudonly --yes` removes it without a drain, and without a check of its volumes",
                    cluster = self.name
                );
            }
            let how = if has_machine {
                "goes without a drain"
            } else {
                "has no machine"
            };
            self.ui.warn(&format!(
                "warning: {name} {how}, and its Node stays until a later `up`: {cause:#}"
            ));
            let leaving = |stored: Option<Admission>| {
                Some(Admission {
                    mark: Some(Mark::Leaving),
                    ..stored.unwrap_or(admission.clone())
                })
            };
            state.update(&documents::admission(name), leaving).await?;
            lease.confirm().await?;
            let step = resource_step(Action::Delete, instance_id(name), json!({ "isLast": true }));
            provider.execute(&step, lock, None).await?;
        }
        Ok(())
    }
}
