//! The result of a rehearsal.

use serde::Serialize;
use tokio::time::Instant;
use windlass_plan::Change;
use windlass_plan::roll::StepKind;
use windlass_plan::upgrade::Finding;
use windlass_spec::OmittedField;

use super::traffic::{Probed, Writes};
use crate::events::Event;
use crate::rollout::Obstacle;

/// The report that `rehearse` prints.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rehearsal {
    pub passed: bool,
    /// What the change broke.
    pub failures: Vec<String>,
    /// How the manifest changed. If it did not, every node was replaced with the config that it
    /// had.
    pub changes: Vec<Change>,
    /// The parts of the manifest that a local rehearsal cluster can't have.
    pub left_out: Vec<OmittedField>,
    /// What the pre-flight checks found.
    pub findings: Vec<Finding>,
    /// What the preview expected to hold up the drains.
    pub obstacles: Vec<Obstacle>,
    /// How long each phase took.
    pub steps: Vec<Timed>,
    pub node_steps: Vec<NodeStep>,
    pub services: Vec<Probed>,
    pub writes: Writes,
}

/// How long one phase of the rehearsal took.
#[derive(Debug, Serialize)]
pub struct Timed {
    pub name: String,
    pub seconds: f64,
}

/// How long one step of the roll took on one node.
#[derive(Debug, Serialize)]
pub struct NodeStep {
    pub node: String,
    pub step: String,
    pub seconds: f64,
}

impl Rehearsal {
    /// Runs a phase, and adds its duration to the report.
    pub(super) async fn time<T>(&mut self, name: &str, work: impl Future<Output = T>) -> T {
        tracing::info!(phase = name, "rehearsing");
        let start = Instant::now();
        let outcome = Box::pin(work).await;
        self.steps.push(Timed {
            name: name.into(),
            seconds: start.elapsed().as_secs_f64(),
        });
        outcome
    }
}

/// Turns the finished steps into timings. A machine boots between two steps, so its boot time runs
/// from the previous step until the node is confirmed Ready.
pub(super) fn node_steps(finished: &[Event]) -> Vec<NodeStep> {
    let timed = |(index, event): (usize, &Event)| {
        let node = event.node.clone()?;
        let step = event.step?;
        let seconds = event.seconds?;
        let previous = finished[..index]
            .iter()
            .rfind(|earlier| earlier.node == event.node);
        Some(match previous {
            Some(launch) if step == StepKind::ConfirmReady => NodeStep {
                node,
                step: "boot".into(),
                seconds: event.time.duration_since(launch.time).as_secs_f64(),
            },
            _ => NodeStep {
                node,
                step: step.to_string(),
                seconds,
            },
        })
    };
    finished.iter().enumerate().filter_map(timed).collect()
}
