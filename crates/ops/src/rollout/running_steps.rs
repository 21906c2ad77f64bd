//! The steps that a rolling update has started, which run side by side on one task.

use std::collections::HashMap;

use anyhow::Result;
use futures::StreamExt;
use futures::future::{AbortHandle, AbortRegistration, LocalBoxFuture};
use futures::stream::FuturesUnordered;
use windlass_plan::roll::Step;

use super::target::StepOutcome;

pub(super) struct EndedStep {
    pub step: Step,
    /// A step that was cancelled has no result.
    pub result: Option<Result<StepOutcome>>,
}

/// The steps make progress only inside this type's `async` methods, so the driver must do all its
/// waiting through them.
#[derive(Default)]
pub(super) struct RunningSteps<'a> {
    futures: FuturesUnordered<LocalBoxFuture<'a, EndedStep>>,
    /// A step stays here until [`RunningSteps::take_ended`] has returned it.
    abort_handles: HashMap<Step, AbortHandle>,
    ended: Vec<EndedStep>,
}

impl<'a> RunningSteps<'a> {
    /// `run` gets the registration by which the step hears that it is cancelled.
    pub fn start<F>(&mut self, step: Step, run: impl FnOnce(AbortRegistration) -> F)
    where
        F: Future<Output = Option<Result<StepOutcome>>> + 'a,
    {
        let (handle, registration) = AbortHandle::new_pair();
        self.abort_handles.insert(step.clone(), handle);
        let future = run(registration);
        self.futures.push(Box::pin(async move {
            EndedStep {
                step,
                result: future.await,
            }
        }));
    }

    /// Whether every step that was started has been returned by [`RunningSteps::take_ended`].
    pub fn is_idle(&self) -> bool {
        self.abort_handles.is_empty()
    }

    pub fn take_ended(&mut self) -> Vec<EndedStep> {
        let ended = std::mem::take(&mut self.ended);
        for EndedStep { step, .. } in &ended {
            self.abort_handles.remove(step);
        }
        ended
    }

    /// Cancels the steps that can be undone. Any other step must run to its end, or a machine might
    /// stay missing.
    pub fn cancel_reversible(&self) {
        for (step, handle) in &self.abort_handles {
            if step.kind.can_be_cancelled() {
                handle.abort();
            }
        }
    }

    /// Runs the steps until `work` is done.
    pub async fn run_during<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                value = &mut work => return value,
                Some(ended) = self.futures.next() => self.ended.push(ended),
            }
        }
    }

    /// Runs the steps until `pause` is over or one of them has ended, whichever comes first.
    pub async fn run_until_one_ends(&mut self, pause: impl Future<Output = ()>) {
        if !self.ended.is_empty() {
            return;
        }
        tokio::select! {
            () = pause => {}
            Some(ended) = self.futures.next() => self.ended.push(ended),
        }
    }

    pub async fn run_to_the_end(&mut self) {
        while let Some(ended) = self.futures.next().await {
            self.ended.push(ended);
        }
    }
}
