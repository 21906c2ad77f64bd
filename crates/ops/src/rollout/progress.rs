//! Reporting the steps and waits of a rolling update (a *roll*), as events and in the log.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;
use windlass_plan::roll::{Step, StepKind};

use crate::events::{Event, EventKind};
use crate::session::Ui;
use crate::wait::Wait;

pub(super) struct Progress<'a> {
    ui: &'a dyn Ui,
    /// The wait that was last reported for each node, which is not reported again.
    last_waits: RefCell<HashMap<Option<String>, Wait>>,
}

/// Reports on one step that has started.
pub(super) struct StepProgress<'a> {
    progress: &'a Progress<'a>,
    step: Step,
    started_at: Instant,
}

impl<'a> Progress<'a> {
    pub fn new(ui: &'a dyn Ui) -> Self {
        Self {
            ui,
            last_waits: RefCell::default(),
        }
    }

    pub fn start_step(&self, step: Step) -> StepProgress<'_> {
        self.last_waits.borrow_mut().remove(&step.node);
        tracing::info!(step = %step.kind, node = step.node.as_deref(), "starting a step of the roll");
        self.ui.event(&step_event(
            EventKind::Started,
            &step,
            while_running(step.kind),
        ));
        StepProgress {
            progress: self,
            step,
            started_at: Instant::now(),
        }
    }

    /// Reports that a node waits for its next step.
    pub fn node_waiting(&self, node: &str, wait: &Wait) {
        self.waiting(Some(node.to_owned()), None, wait);
    }

    pub fn stopping(&self, cause: &anyhow::Error) {
        // The other lines are a node's logs, which the final error shows.
        let cause = cause.to_string();
        let summary = cause.lines().next().unwrap_or_default();
        let message = format!(
            "stopping: {summary}; no further node is taken out of service, and running steps \
             finish or are cancelled"
        );
        tracing::info!("{message}");
        self.ui.event(&Event::new(EventKind::Stopping, message));
    }

    pub fn done(&self, duration: Duration) {
        tracing::info!(?duration, "the roll is done");
        self.ui.event(&Event {
            seconds: Some(duration.as_secs_f64()),
            ..Event::new(EventKind::Done, "rolling update finished")
        });
    }

    fn waiting(&self, node: Option<String>, step: Option<StepKind>, wait: &Wait) {
        let last_wait = self
            .last_waits
            .borrow_mut()
            .insert(node.clone(), wait.clone());
        if last_wait.as_ref() == Some(wait) {
            return;
        }
        tracing::debug!(node = node.as_deref(), "waiting: {wait}");
        self.ui.event(&Event {
            node,
            step,
            wait: Some(wait.clone()),
            ..Event::new(EventKind::Waiting, wait.to_string())
        });
    }
}

impl StepProgress<'_> {
    pub fn waiting(&self, wait: &Wait) {
        self.progress
            .waiting(self.step.node.clone(), Some(self.step.kind), wait);
    }

    /// `created` names what the step has created, such as a backup or a machine.
    pub fn finished(self, created: Option<&str>) {
        let done = once_finished(self.step.kind);
        let message = created.map_or_else(|| done.to_owned(), |name| format!("{done} {name}"));
        self.end(EventKind::Finished, message);
    }

    pub fn failed(self, error: &anyhow::Error) {
        let message = format!(
            "{} failed: {}",
            while_running(self.step.kind),
            error.root_cause()
        );
        self.end(EventKind::Failed, message);
    }

    pub fn cancelled(self) {
        let message = format!("stopped {}", while_running(self.step.kind));
        self.end(EventKind::Cancelled, message);
    }

    fn end(self, kind: EventKind, message: String) {
        let duration = self.started_at.elapsed();
        tracing::info!(
            step = %self.step.kind,
            node = self.step.node.as_deref(),
            outcome = ?kind,
            ?duration,
            "a step of the roll has ended"
        );
        let event = Event {
            seconds: Some(duration.as_secs_f64()),
            ..step_event(kind, &self.step, message)
        };
        self.progress.ui.event(&event);
    }
}

fn step_event(kind: EventKind, step: &Step, message: impl Into<String>) -> Event {
    Event {
        node: step.node.clone(),
        step: Some(step.kind),
        ..Event::new(kind, message)
    }
}

/// The words for a step while it runs.
pub(super) fn while_running(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Backup => "taking an etcd backup",
        StepKind::Drain => "draining",
        StepKind::StepDown => "giving up leadership and leaving the load balancers",
        StepKind::RemoveEtcdMember => "removing its etcd member",
        StepKind::Terminate | StepKind::Decommission => "terminating its machine",
        StepKind::CleanUp => "deleting its Node and its remaining resources",
        StepKind::Launch => "launching a new machine",
        StepKind::Start => "starting its stopped machine",
        StepKind::Restart => "restarting its services",
        StepKind::UpdateInPlace => "updating its config in place",
        StepKind::ConfirmReady => "confirming that it is Ready",
        StepKind::ReturnToService => "going back into service",
        StepKind::ReleaseWorkerConfigs => "making the new configs available to workers",
    }
}

/// The words for a step that has succeeded.
fn once_finished(kind: StepKind) -> &'static str {
    match kind {
        StepKind::Backup => "stored backup",
        StepKind::Drain => "drained",
        StepKind::StepDown => "left the load balancers",
        StepKind::RemoveEtcdMember => "removed its etcd member",
        StepKind::Terminate | StepKind::Decommission => "terminated its machine",
        StepKind::CleanUp => "removed",
        StepKind::Launch => "launched a new machine",
        StepKind::Start => "started",
        StepKind::Restart => "began restarting its services",
        StepKind::UpdateInPlace => "runs its new config",
        StepKind::ConfirmReady => "Ready",
        StepKind::ReturnToService => "back in service",
        StepKind::ReleaseWorkerConfigs => "made the new configs available to workers",
    }
}
