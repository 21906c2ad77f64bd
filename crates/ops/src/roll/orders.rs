//! Speaking to the control planes' agents: orders go through the state, and answers come in their reports.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::time::sleep;
use windlass_node::Answer;
use windlass_spec::{Lock, Revision};
use windlass_state::documents::{self, Duty, Orders, Task};
use windlass_state::{Lease, Prefix};

use crate::provider::{Machine, Provider};

const POLL: Duration = Duration::from_millis(25);
/// An agent sees new orders within half a second, and gives a lagging member two.
const PATIENCE: Duration = Duration::from_secs(5);
const SILENCE: Duration = Duration::from_secs(30);
/// How long a withdrawal or a task may take without showing progress.
const TASK_LIMIT: Duration = Duration::from_secs(900);
/// An agent drops orders that are not renewed for a minute.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Commander<'a> {
    pub provider: &'a dyn Provider,
    pub lock: &'a Lock,
    pub state: Prefix,
    pub lease: &'a Lease,
    /// The member that every order keeps withdrawn.
    pub withdrawn: RefCell<Option<String>>,
    /// How long a task may take without showing progress.
    pub task_limit: Duration,
    unanswered_since: RefCell<HashMap<String, Instant>>,
    /// When the store accepts the next orders.
    next_write: Cell<Instant>,
}

fn new_id() -> Revision {
    Revision::from_random(windlass_pki::random())
}

/// Notices when a task stands still, however long it has run.
struct StallWatch {
    progress: u64,
    moved_at: Instant,
}

impl StallWatch {
    /// For how long the progress has not changed. An answer that is missing changes nothing.
    fn stalled_for(&mut self, progress: Option<u64>, now: Instant) -> Duration {
        if let Some(progress) = progress.filter(|progress| *progress != self.progress) {
            *self = Self {
                progress,
                moved_at: now,
            };
        }
        now - self.moved_at
    }
}

impl<'a> Commander<'a> {
    pub fn new(
        provider: &'a dyn Provider,
        lock: &'a Lock,
        state: Prefix,
        lease: &'a Lease,
    ) -> Self {
        Self {
            provider,
            lock,
            state,
            lease,
            withdrawn: RefCell::default(),
            task_limit: TASK_LIMIT,
            unanswered_since: RefCell::default(),
            next_write: Cell::new(Instant::now()),
        }
    }

    /// The machines, and by instance the answers of those control planes that gave one in time.
    pub async fn ask(
        &self,
        task: Option<&Task>,
    ) -> Result<(Vec<Machine>, HashMap<String, Answer>)> {
        tokio::time::sleep_until(self.next_write.get().into()).await;
        let orders = Orders {
            id: new_id(),
            withdrawn: self.withdrawn.borrow().clone(),
            task: task.cloned(),
        };
        self.lease.check().await?;
        self.state
            .update(&documents::orders(), |_| Some(orders.clone()))
            .await?;
        self.next_write
            .set(Instant::now() + self.state.write_interval());
        let (start, patience) = (Instant::now(), self.state.pace(PATIENCE));
        loop {
            sleep(self.state.pace(POLL)).await;
            let machines = self.provider.machines(self.lock).await?;
            let running = || {
                machines
                    .iter()
                    .filter(|own| own.instance.etcd_member.is_some() && own.address.is_some())
            };
            let answer = |machine: &Machine| {
                machine
                    .report
                    .as_ref()?
                    .answer
                    .clone()
                    .filter(|own| own.orders == orders.id)
            };
            // An agent takes orders once it has its config, and passes over those that it finds then.
            let is_awaited = |machine: &Machine| {
                let report = machine
                    .report
                    .as_ref()
                    .filter(|report| report.revision.is_some());
                answer(machine).is_none()
                    && report
                        .is_some_and(|own| own.answer.is_some() || start.elapsed() < patience / 3)
            };
            if start.elapsed() > patience || !running().any(is_awaited) {
                let answers: HashMap<_, _> = running()
                    .filter_map(|own| Some((own.instance.name.clone(), answer(own)?)))
                    .collect();
                let before = self.unanswered_since.take();
                let silent = running()
                    .map(|own| &own.instance.name)
                    .filter(|name| !answers.contains_key(*name));
                self.unanswered_since.replace(
                    silent
                        .map(|name| (name.clone(), before.get(name).copied().unwrap_or(start)))
                        .collect(),
                );
                return Ok((machines, answers));
            }
        }
    }

    pub fn silent(&self) -> HashSet<String> {
        let all = self.unanswered_since.borrow();
        all.iter()
            .filter(|(_, since)| since.elapsed() > SILENCE)
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// Asks until `read` finds what it wants in a node's answer. `None` says that the machine has stopped.
    async fn until<T>(
        &self,
        node: &str,
        task: Option<&Task>,
        read: impl Fn(&Answer) -> Option<T>,
    ) -> Result<Option<T>> {
        let start = Instant::now();
        let mut watch = StallWatch {
            progress: 0,
            moved_at: start,
        };
        loop {
            let (machines, answers) = self.ask(task).await?;
            let found = answers.get(node).and_then(&read);
            if found.is_some()
                || !machines
                    .iter()
                    .any(|own| own.instance.name == node && own.address.is_some())
            {
                return Ok(found);
            }
            ensure!(
                !self.silent().contains(node),
                "the agent of {node} does not answer"
            );
            let progress = answers.get(node).map(|answer| answer.task_progress);
            ensure!(
                watch.stalled_for(progress, Instant::now()) < self.task_limit,
                "the agent of {node} does not finish: it has made no progress for {} s",
                self.task_limit.as_secs()
            );
            sleep((start.elapsed() / 50).clamp(2 * POLL, LONGEST_PAUSE)).await;
        }
    }

    pub async fn withdraw(&self, node: &str, member: &str) -> Result<()> {
        self.withdrawn.replace(Some(member.into()));
        self.until(node, None, |answer| answer.has_withdrawn.then_some(()))
            .await
            .map(drop)
    }

    /// Returns what the agent made of it.
    pub async fn assign(&self, node: &str, member: &str, duty: Duty) -> Result<String> {
        let task = Task {
            id: new_id(),
            member: member.into(),
            duty,
        };
        let outcome = |answer: &Answer| {
            answer
                .task
                .clone()
                .filter(|(id, _)| *id == task.id)
                .map(|(_, outcome)| outcome)
        };
        let outcome = self
            .until(node, Some(&task), outcome)
            .await?
            .with_context(|| format!("{node} has stopped"))?;
        outcome.map_err(|cause| anyhow!("{node}: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_may_take_hours_while_it_makes_progress() {
        let start = Instant::now();
        let minute = Duration::from_secs(60);
        let mut watch = StallWatch {
            progress: 0,
            moved_at: start,
        };
        for minutes in 1..=180 {
            assert_eq!(
                watch.stalled_for(Some(minutes.into()), start + minute * minutes),
                Duration::ZERO
            );
        }
        assert_eq!(watch.stalled_for(None, start + minute * 181), minute);
        assert_eq!(
            watch.stalled_for(Some(180), start + minute * 200),
            minute * 20
        );
    }
}
