//! Replaces stale bastions. They go first, one at a time, and have nothing to drain.
//!
//! Nothing is stored about them: the cloud replaces a terminated bastion by itself, so a roll can be killed anywhere.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;
use windlass_plan::roll::{Act, Phase};
use windlass_plan::{Action, Change, Desired, diff};
use windlass_spec::{Cluster, Lock};
use windlass_state::Lease;
use windlass_state::documents::ForcedRoll;

use super::events::{Event, EventKind, wording};
use super::options::{GroupRole, RollOptions, Scope, Selection};
use super::preview::{RollPreview, Turn};
use super::steps::resource_step;
use super::succession::until_full;
use crate::drain::{Waiting, persist};
use crate::provider::{Bastion, Groups, Provider, instance_id};
use crate::session::Session;
use crate::staleness::StaleNode;

const POLL: Duration = Duration::from_secs(2);

/// It makes no call for a cluster without bastions.
pub(super) async fn list(
    provider: &dyn Provider,
    cluster: &Cluster,
    lock: &Lock,
) -> Result<Vec<Bastion>> {
    match provider.groups() {
        Some(groups) if !cluster.bastion_groups().is_empty() => groups.bastions(lock).await,
        _ => Ok(Vec::new()),
    }
}

/// `None` if the bastion is up to date, and nobody has asked for its replacement.
fn stale(bastion: &Bastion, request: Option<&str>) -> Option<StaleNode> {
    let mut reasons = Vec::from_iter(request.map(Change::note));
    if !bastion.template.is_null() {
        reasons.extend(diff("", &bastion.made_with, &bastion.template));
    }
    (!reasons.is_empty()).then(|| StaleNode {
        name: bastion.name.clone(),
        group: bastion.group.clone(),
        reasons,
    })
}

/// The bastions that are stale once `desired` is applied.
pub(crate) async fn stale_after(
    desired: &[Desired],
    provider: &dyn Provider,
    cluster: &Cluster,
    lock: &Lock,
) -> Result<Vec<StaleNode>> {
    let with_next_template = |bastion: Bastion| {
        let template = provider.groups()?.template(desired, &bastion.group)?;
        stale(
            &Bastion {
                template,
                ..bastion
            },
            None,
        )
    };
    Ok(list(provider, cluster, lock)
        .await?
        .into_iter()
        .filter_map(with_next_template)
        .collect())
}

/// The bastions that a command asks to replace.
pub(super) fn selected(
    bastions: &[Bastion],
    scope: &Scope,
    forced: Option<&ForcedRoll>,
) -> Vec<StaleNode> {
    let select = |bastion: &Bastion| match &scope.selection {
        Selection::Instance { name, .. } if *name == bastion.name => {
            stale(bastion, Some("its deletion was asked for"))
        }
        _ if scope.reaches(&bastion.group, GroupRole::Bastion) => {
            let is_forced =
                forced.is_some_and(|forced| forced.generations.contains_key(&bastion.name));
            stale(bastion, is_forced.then_some("--force"))
        }
        _ => None,
    };
    bastions.iter().filter_map(select).collect()
}

impl RollPreview {
    pub(super) fn add_bastions(&mut self, stale: Vec<StaleNode>) {
        if stale.is_empty() {
            return;
        }
        let turns = stale.into_iter().map(
            |StaleNode {
                 name,
                 group,
                 reasons,
             }| Turn {
                name,
                group,
                phase: Phase::Bastion,
                reasons,
                max_surge: 0,
                max_unavailable: 1,
                in_place: None,
            },
        );
        self.order.splice(..0, turns);
        self.has_changes = true;
        self.warnings
            .push("SSH connections through a bastion are cut when it is replaced".into());
    }
}

/// Waits until the group is full, and each of its bastions for which `must_serve` holds is healthy.
async fn await_group(
    groups: &dyn Groups,
    lock: &Lock,
    group: &str,
    must_serve: impl Fn(&Bastion) -> bool,
    options: &RollOptions,
    waiting: Waiting<'_>,
) -> Result<()> {
    until_full(groups, lock, group, options.validation_timeout, waiting).await?;
    if options.is_cloud_only {
        return Ok(());
    }
    let check = async || {
        for bastion in groups
            .bastions(lock)
            .await?
            .iter()
            .filter(|bastion| bastion.group == group)
        {
            if let Some(problem) = bastion.problem.as_ref().filter(|_| must_serve(bastion)) {
                tokio::time::sleep(POLL).await;
                bail!("bastion {} is not healthy: {problem}", bastion.name);
            }
        }
        Ok(())
    };
    persist(waiting, options.validation_timeout, check).await
}

impl Session {
    pub(super) async fn replace_bastions(
        &self,
        lock: &Lock,
        preview: &RollPreview,
        options: &RollOptions,
        lease: &Lease,
    ) -> Result<()> {
        let turns: Vec<&Turn> = preview
            .order
            .iter()
            .filter(|turn| turn.phase == Phase::Bastion)
            .collect();
        let start = Instant::now();
        for turn in &turns {
            self.replace_bastion(lock, turn, &turns, options, lease).await.context(
                "the roll has stopped at the bastions, before any node\n\
                 hint: correct or revert the manifest, and run `windlass up --yes`; --cloudonly does not wait for a bastion's health",
            )?;
        }
        if !turns.is_empty() && !preview.changes_nodes {
            let done = Event::new(EventKind::Done, "", None, "rolled");
            self.ui.event(&Event {
                seconds: Some(start.elapsed().as_secs_f64()),
                ..done
            });
        }
        Ok(())
    }

    async fn replace_bastion(
        &self,
        lock: &Lock,
        turn: &Turn,
        all_turns: &[&Turn],
        options: &RollOptions,
        lease: &Lease,
    ) -> Result<()> {
        let Turn { name, group, .. } = turn;
        let provider = self.provider(lock.cloud)?;
        let groups = provider.groups().context("the cluster has no bastions")?;
        let before = groups.bastions(lock).await?;
        let Some(old) = before.iter().find(|bastion| bastion.name == *name) else {
            return Ok(());
        };

        let terminate = async |waiting: Waiting<'_>| {
            // An earlier roll may have left a new bastion that does not work. Then the ones that do must stay.
            if old.problem.is_none() {
                let stays =
                    |bastion: &Bastion| all_turns.iter().all(|turn| turn.name != bastion.name);
                await_group(groups, lock, group, stays, options, waiting).await?;
            }
            lease.confirm().await?;
            provider
                .execute(
                    &resource_step(Action::Delete, instance_id(name), json!({})),
                    lock,
                    None,
                )
                .await
        };
        self.report_step(name, Act::Terminate, terminate).await?;

        let await_successor = async |waiting: Waiting<'_>| {
            let is_new =
                |bastion: &Bastion| before.iter().all(|earlier| earlier.name != bastion.name);
            await_group(groups, lock, group, is_new, options, waiting).await
        };
        self.report_step(name, Act::Launch, await_successor).await?;
        tokio::time::sleep(options.bastion_interval).await;
        Ok(())
    }

    /// Runs a step, and emits its events.
    async fn report_step(
        &self,
        name: &str,
        act: Act,
        step: impl AsyncFnOnce(Waiting<'_>) -> Result<()>,
    ) -> Result<()> {
        let (doing, done) = wording(act);
        let start = Instant::now();
        let last_reason = RefCell::new(String::new());
        let waiting = |reason: &str| {
            if last_reason.replace(reason.into()) != reason {
                self.ui
                    .event(&Event::new(EventKind::Waiting, name, Some(act), reason));
            }
        };
        self.ui
            .event(&Event::new(EventKind::Started, name, Some(act), doing));
        let outcome = step(&waiting).await;
        let event = match &outcome {
            Ok(()) => Event::new(EventKind::Finished, name, Some(act), done),
            Err(error) => Event::new(
                EventKind::Failed,
                name,
                Some(act),
                format!("{doing} failed: {}", error.root_cause()),
            ),
        };
        self.ui.event(&Event {
            seconds: Some(start.elapsed().as_secs_f64()),
            ..event
        });
        outcome
    }
}

#[cfg(test)]
mod tests {
    use windlass_spec::Role;

    use super::*;

    fn names(selection: Selection, forced: &[&str]) -> Vec<String> {
        let bastion = |name: &str, image: &str| Bastion {
            name: name.into(),
            group: "bastions".into(),
            made_with: json!({ "spec.image": image }),
            template: json!({ "spec.image": "new" }),
            problem: None,
        };
        let bastions = [bastion("i-stale", "old"), bastion("i-current", "new")];
        let scope = Scope::new(
            &RollOptions {
                selection,
                ..RollOptions::default()
            },
            None,
            None,
        );
        let generations = forced.iter().map(|name| (name.to_string(), 0)).collect();
        let forced = ForcedRoll {
            since: jiff::Timestamp::UNIX_EPOCH,
            generations,
        };
        selected(&bastions, &scope, Some(&forced))
            .into_iter()
            .map(|stale| stale.name)
            .collect()
    }

    #[test]
    fn bastions_are_selected_as_nodes_are() {
        let only = |groups: &[&str], roles: &[GroupRole]| Selection::Stale {
            groups: groups.iter().map(|group| group.to_string()).collect(),
            roles: roles.into(),
            force: false,
        };
        assert_eq!(names(Selection::default(), &[]), ["i-stale"]);
        assert_eq!(
            names(Selection::default(), &["i-current"]),
            ["i-stale", "i-current"]
        );
        assert_eq!(
            names(only(&["bastions"], &[GroupRole::Bastion]), &[]),
            ["i-stale"]
        );
        assert!(names(only(&["nodes"], &[]), &[]).is_empty());
        assert!(names(only(&[], &[GroupRole::Nodes(Role::Node)]), &[]).is_empty());
        assert_eq!(
            names(
                Selection::Instance {
                    name: "i-current".into(),
                    surge: None
                },
                &[]
            ),
            ["i-current"]
        );
    }
}
