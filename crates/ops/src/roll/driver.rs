//! A roll's loop: observe, ask the planner, act.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use futures::StreamExt;
use futures::future::{AbortHandle, Abortable, LocalBoxFuture};
use futures::stream::FuturesUnordered;
use windlass_plan::roll::{Act, Fate, Health, Mark, Next, Node, Reason, Roll, Scene, Step, Wait};
use windlass_spec::{Lock, Role};
use windlass_state::documents::{self, Admission, Publication, Standing};
use windlass_state::{Lease, Prefix};

use super::events::{Event, EventKind, wording};
use super::options::{RollOptions, Scope};
use super::orders::Commander;
use super::roster::Roster;
use super::steps::Subject;
use super::survey::{ApiView, Proof, Survey};
use super::taints;
use crate::drain::pods_on;
use crate::instances::list_nodes;
use crate::provider::Provider;
use crate::session::Session;
use crate::staleness::Configs;
use crate::validate::of_pod;

const POLL: Duration = Duration::from_millis(150);
/// How often in a row the cluster may be unobservable, a second apart, before the roll gives up.
const BLIND_ROUNDS: u32 = 10;

pub(super) struct Driver<'a> {
    pub session: &'a Session,
    pub options: &'a RollOptions,
    pub scope: &'a Scope,
    pub provider: &'a dyn Provider,
    pub lock: &'a Lock,
    pub lease: &'a Lease,
    /// As the machines see it.
    pub state: Prefix,
    pub client: kube::Client,
    pub agent: String,
    pub configs: Configs,
    pub commander: Commander<'a>,
    pub proof: Proof,
    pub evicting: tokio::sync::Mutex<()>,
    /// What was said last of each node's wait.
    pub said: RefCell<HashMap<String, String>>,
    /// The machines that were there at the start, or have taken another's place.
    pub known: RefCell<HashSet<String>>,
    /// The successors that the roster lacks, by predecessor.
    pub arrived: RefCell<HashMap<String, String>>,
}

/// All that one round sees.
struct Sight {
    roster: Roster,
    publication: Publication,
    api: ApiView,
    scene: Scene,
    groups: Vec<String>,
}

/// A step, and how it ended unless it was cancelled.
type Ended = (Step, Option<Result<()>>);

#[derive(Default)]
struct Work<'a> {
    running: FuturesUnordered<LocalBoxFuture<'a, Ended>>,
    handles: HashMap<Step, AbortHandle>,
    /// Not yet told to the planner, which must hear of a step only with a scene from after it.
    ended: Vec<Ended>,
}

impl Work<'_> {
    /// Lets the steps run until `other` is done or, if it `is_a_pause`, one of them is.
    async fn beside<T>(&mut self, other: impl Future<Output = T>, is_a_pause: bool) -> Option<T> {
        let mut other = std::pin::pin!(other);
        while !is_a_pause || self.ended.is_empty() {
            tokio::select! {
                value = &mut other => return Some(value),
                Some(ended) = self.running.next() => self.ended.push(ended),
            }
        }
        None
    }
}

impl Driver<'_> {
    pub async fn run(&self, roster: Roster) -> Result<()> {
        let (start, ui) = (Instant::now(), &self.session.ui);
        let mut roll = Roll::new(self.options.is_cloud_only, self.options.validation_timeout);
        let (publication, api) = (self.session.publication().await?, ApiView::default());
        let mut sight = Sight {
            roster,
            publication,
            api,
            scene: Scene::default(),
            groups: Vec::new(),
        };
        let (mut work, mut failure) = (Work::default(), None::<Error>);
        let (mut has_acted, mut has_tainted, mut blind, mut changed) =
            (false, false, 0, Vec::new());
        loop {
            let mut causes = Vec::new();
            for (step, outcome) in std::mem::take(&mut work.ended) {
                work.handles.remove(&step);
                roll.finished(&step, matches!(outcome, Some(Ok(()))));
                causes.extend(outcome.and_then(Result::err));
                changed.extend(self.arrived.borrow_mut().remove(&step.node));
                changed.push(step.node);
            }
            if ui.is_interrupted() && failure.is_none() {
                causes.insert(0, anyhow!("interrupted"));
            }
            causes
                .into_iter()
                .for_each(|cause| self.stop(cause, &mut failure, &mut roll, &work));

            let (round, is_idle) = (Instant::now(), work.handles.is_empty());
            if let Some(Err(error)) = work
                .beside(self.observe(&mut sight, &mut changed, is_idle), false)
                .await
            {
                blind += 1;
                if blind > BLIND_ROUNDS
                    || matches!(error.downcast_ref(), Some(windlass_state::Error::LeaseLost))
                {
                    self.stop(error, &mut failure, &mut roll, &work);
                    while work.running.next().await.is_some() {}
                    break;
                }
                work.beside(tokio::time::sleep(Duration::from_secs(1)), false)
                    .await;
                continue;
            }
            blind = 0;
            let ending = match roll.next(&sight.scene, start.elapsed()) {
                Next::Done => break,
                Next::Go { steps, waits } => {
                    waits.iter().for_each(|wait| {
                        self.waiting(&wait.node, None, &self.explain(&sight, wait))
                    });
                    if !has_tainted
                        && steps
                            .iter()
                            .any(|step| step.act == Act::Drain && sight.is_worker(&step.node))
                    {
                        has_tainted = true;
                        work.beside(self.taint(&sight.scene), false).await;
                    }
                    has_acted |= !steps.is_empty();
                    steps
                        .into_iter()
                        .for_each(|step| self.start(step, &sight, &mut work));
                    // A large cluster takes long to observe, and is spared as long again.
                    work.beside(
                        tokio::time::sleep(
                            self.state.pace(POLL).max(round.elapsed()).min(20 * POLL),
                        ),
                        true,
                    )
                    .await;
                    continue;
                }
                Next::Failed(wait) => (false, vec![wait]),
                Next::TimedOut(waits) => (true, waits),
            };
            self.stop(self.blame(&sight, ending), &mut failure, &mut roll, &work);
        }

        if (has_tainted || sight.scene.has_api)
            && let Err(error) = taints::clear(&self.client).await
        {
            ui.warn(&format!(
                "warning: some nodes keep a soft taint until the next roll: {error:#}"
            ));
        }
        if let Some(failure) = failure {
            return Err(
                failure.context("the roll has stopped\nhint: the same command goes on from here")
            );
        }
        if sight.publication.held_addons.is_some()
            && !self
                .configs
                .rely_on_addons(&sight.roster, &sight.publication)
                .await?
        {
            self.republish(|own| {
                own.held_addons
                    .iter_mut()
                    .for_each(|held| held.until_rolled = false)
            })
            .await?;
        }
        if has_acted {
            ui.event(&Event {
                seconds: Some(start.elapsed().as_secs_f64()),
                ..Event::new(EventKind::Done, "", None, "rolled")
            });
        }
        Ok(())
    }

    /// The first cause is the roll's error. Later ones have been told as events.
    fn stop(&self, cause: Error, failure: &mut Option<Error>, roll: &mut Roll, work: &Work) {
        if failure.is_none() {
            let first_line = crate::first_line(&cause);
            self.session.ui.event(&Event::new(
                EventKind::Stopping,
                "",
                None,
                format!("stopping at a safe point: {first_line}"),
            ));
            *failure = Some(cause);
            roll.stop();
            work.handles
                .iter()
                .filter(|(step, _)| step.act.can_be_cancelled())
                .for_each(|(_, handle)| handle.abort());
        }
    }

    fn survey<'a>(&'a self, sight: &'a Sight) -> Survey<'a> {
        let Sight {
            roster,
            publication,
            api,
            ..
        } = sight;
        Survey {
            scope: self.scope,
            roster,
            publication,
            configs: &self.configs,
            api,
            proof: self.proof,
        }
    }

    /// Only the lease's holder changes what a roll reads of the state, so only what a step has `changed` is read again.
    async fn observe(
        &self,
        sight: &mut Sight,
        changed: &mut Vec<String>,
        is_idle: bool,
    ) -> Result<()> {
        if !changed.is_empty() {
            sight.publication = self.session.publication().await?;
        }
        for name in changed.iter().filter(|name| !name.is_empty()) {
            let member = sight
                .roster
                .admissions
                .get(name)
                .and_then(|known| known.member.clone());
            match self.state.read(&documents::admission(name)).await? {
                Some(stored) => drop(sight.roster.admissions.insert(
                    name.clone(),
                    Admission {
                        member: member.or(stored.member.clone()),
                        ..stored
                    },
                )),
                None if self
                    .provider
                    .machines(self.lock)
                    .await?
                    .iter()
                    .any(|own| own.instance.name == *name) => {}
                None => drop(sight.roster.admissions.remove(name)),
            }
        }
        changed.clear();
        sight.api = ApiView::new(if self.proof == Proof::Boot {
            None
        } else {
            list_nodes(&self.client).await.ok()
        });
        sight.roster.see(self.provider.machines(self.lock).await?);
        for (name, admission) in &sight.roster.admissions {
            if admission.mark == Some(Mark::OnTrial)
                && self.proof == Proof::Api
                && self.survey(sight).objection(name).is_none()
            {
                let objection = match pods_on(&self.client, name).await {
                    Ok(pods) => pods
                        .iter()
                        .find_map(of_pod)
                        .map(|failure| failure.to_string()),
                    Err(error) => Some(error.to_string()),
                };
                sight
                    .api
                    .objections
                    .extend(objection.map(|objection| (name.clone(), objection)));
            }
        }
        (sight.scene, sight.groups) = self.survey(sight).scene().await?;

        // etcd is asked last, and only when its answer may decide something, so that a gate never goes by old news.
        let is_at_stake = |node: &Node| {
            let is_pending = node.fate != Fate::Keep
                || node.mark.is_some()
                || matches!(node.health, Health::Absent | Health::Stopped);
            node.is_selected && node.control_plane.is_some() && is_pending
        };
        let mut answers = HashMap::new();
        if is_idle && sight.scene.nodes.iter().any(is_at_stake) {
            let machines;
            (machines, answers) = self.commander.ask(None).await?;
            sight.roster.see(machines);
            (sight.scene, sight.groups) = self.survey(sight).scene().await?;
        }
        let mut scene = std::mem::take(&mut sight.scene);
        self.survey(sight)
            .add_etcd(&mut scene, &answers, &self.commander.silent())
            .await?;

        sight.scene = scene;
        Ok(())
    }

    async fn taint(&self, scene: &Scene) {
        let is_drained =
            |node: &Node| matches!(node.fate, Fate::Replace | Fate::Swap { drains: true, .. });
        let goes =
            |node: &&Node| node.is_selected && is_drained(node) && node.control_plane.is_none();
        let names: Vec<String> = scene
            .nodes
            .iter()
            .filter(goes)
            .map(|node| node.name.clone())
            .collect();
        if names.len() > 1
            && let Err(error) = taints::set(&self.client, &names, true).await
        {
            self.session
                .ui
                .warn(&format!("warning: pods may move more than once: {error:#}"));
        }
    }

    fn start<'a>(&'a self, step: Step, sight: &Sight, work: &mut Work<'a>) {
        let (subject, (handle, registration)) =
            (sight.subject(&step.node), AbortHandle::new_pair());
        work.handles.insert(step.clone(), handle);
        self.said.borrow_mut().remove(&step.node);
        work.running.push(Box::pin(async move {
            let (Step { act, node }, (doing, done), start) =
                (&step, wording(step.act), Instant::now());
            let tell = |kind, message: String| {
                let seconds = (kind != EventKind::Started).then(|| start.elapsed().as_secs_f64());
                let event = Event {
                    seconds,
                    ..Event::new(kind, node, Some(*act), message)
                };
                self.session.ui.event(&event);
                self.session
                    .journal
                    .borrow_mut()
                    .extend((kind == EventKind::Finished).then_some(event));
            };
            tell(EventKind::Started, doing.into());
            let waiting = |reason: &str| self.waiting(node, Some(*act), reason);
            let outcome = Abortable::new(self.carry_out(*act, subject, &waiting), registration)
                .await
                .ok();
            match &outcome {
                Some(Ok(detail)) => tell(
                    EventKind::Finished,
                    format!("{done} {detail}").trim_end().into(),
                ),
                Some(Err(error)) => tell(
                    EventKind::Failed,
                    format!("{doing} failed: {}", error.root_cause()),
                ),
                None => tell(EventKind::Cancelled, format!("stopped {doing}")),
            }
            let context = format!(
                "{} failed while {doing}",
                if node.is_empty() { "it" } else { node }
            );
            (
                step.clone(),
                outcome.map(|result| result.map(drop).map_err(|error| error.context(context))),
            )
        }));
    }

    fn waiting(&self, node: &str, act: Option<Act>, reason: &str) {
        if self
            .said
            .borrow_mut()
            .insert(node.into(), reason.into())
            .as_deref()
            != Some(reason)
        {
            self.session
                .ui
                .event(&Event::new(EventKind::Waiting, node, act, reason));
        }
    }

    fn explain(&self, sight: &Sight, Wait { node, reason }: &Wait) -> String {
        let other = reason
            .culprit()
            .or((*reason == Reason::NotReady).then_some(node));
        match other.filter(|other| {
            sight
                .roster
                .machines
                .get(*other)
                .is_some_and(|own| own.address.is_some())
        }) {
            Some(other) => self
                .survey(sight)
                .objection(other)
                .map_or(reason.to_string(), |cause| format!("{reason}: {cause}")),
            None => reason.to_string(),
        }
    }

    fn blame(&self, sight: &Sight, (is_timed_out, waits): (bool, Vec<Wait>)) -> Error {
        let (mut text, limit) = (String::new(), self.options.validation_timeout.as_secs());
        for Wait { node, reason } in &waits {
            text += &match is_timed_out {
                true => format!("{node} has waited for {limit}s, because {reason}\n"),
                false => format!("{node} has failed: {reason}\n"),
            };
            text += &self
                .survey(sight)
                .diagnosis(reason.culprit().unwrap_or(node));
        }
        let cluster = &self.session.name;
        if waits.iter().any(|wait| wait.reason == Reason::NoApi) {
            return anyhow!(
                "{text}hint: `windlass status --name {cluster}` says what is wrong with the API; --cloudonly goes on without it, and without drains"
            );
        }
        anyhow!(
            "{text}hint: `windlass status --name {cluster}` shows more; correct or revert the manifest, and run `windlass up --name {cluster} --yes`"
        )
    }
}

impl Sight {
    fn is_worker(&self, name: &str) -> bool {
        self.roster
            .admissions
            .get(name)
            .is_some_and(|admission| admission.role == Role::Node)
    }

    fn subject(&self, name: &str) -> Option<Subject> {
        let spare = || {
            let group = &self.groups[self
                .scene
                .nodes
                .iter()
                .find(|node| node.name == name)?
                .group];
            Some(Admission {
                is_spare: true,
                ..Admission::new(group, Role::Node, Standing::Closed)
            })
        };
        let admission = self.roster.admissions.get(name).cloned().or_else(spare)?;
        let (instance, machine) = (
            self.roster.instance(name, &admission),
            self.roster.machines.get(name),
        );
        let mut services = machine
            .iter()
            .flat_map(|machine| &machine.report)
            .flat_map(|report| &report.services);
        let is_cut_off =
            services.any(|service| service.name == "kube-apiserver" && service.problem.is_some());
        let doomed = || self.scene.nodes.iter().filter(|node| node.loses_machine());
        let is_new = machine
            .and_then(|machine| machine.report.as_ref())
            .is_some_and(|report| !report.was_healthy);
        let was_checked =
            admission.cordoned || matches!(admission.mark, Some(Mark::Ending | Mark::Leaving));
        Some(Subject {
            doomed_nodes: doomed().map(|node| node.name.clone()).collect(),
            is_replaced: doomed()
                .any(|node| node.name == name && !node.is_spare && node.fate == Fate::Replace),
            has_no_unchecked_data: is_new || was_checked,
            instance,
            admission,
            address: machine.and_then(|machine| machine.address),
            has_api: self.scene.has_api,
            is_cut_off,
            is_called_for: !self.roster.notes(name, &self.publication).is_empty(),
            revision: machine.and_then(|machine| machine.report.as_ref()?.revision.clone()),
        })
    }
}
