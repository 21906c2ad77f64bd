//! Trying a failed call again.

use std::fmt::Display;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep};

/// Most failures are a dropped connection or a lost race, which a quick second attempt cures.
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// The pauses stop growing here, so that a service that comes back is noticed soon.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The pauses between the attempts at one call.
///
/// They double from 200 ms to 5 s. Each is lengthened by a random amount of up to itself, so that
/// clients that were throttled together do not come back together.
#[derive(Debug)]
pub struct Backoff {
    pauses: ExponentialBackoff,
    limit: Limit,
    failures: u32,
}

#[derive(Debug, Clone, Copy)]
enum Limit {
    Attempts(u32),
    Deadline(Instant),
    Unlimited,
}

impl Backoff {
    /// Gives up when this many attempts have failed. The first attempt counts.
    pub fn with_attempts(attempts: u32) -> Self {
        Self::new(Limit::Attempts(attempts))
    }

    /// Gives up at the first failure after `timeout`, which counts from now.
    pub fn with_timeout(timeout: Duration) -> Self {
        match Instant::now().checked_add(timeout) {
            Some(deadline) => Self::new(Limit::Deadline(deadline)),
            None => Self::unlimited(),
        }
    }

    /// Never gives up. This suits an agent, which has nothing better to do.
    pub fn unlimited() -> Self {
        Self::new(Limit::Unlimited)
    }

    fn new(limit: Limit) -> Self {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .with_jitter()
            .without_max_times()
            .build();
        Self {
            pauses,
            limit,
            failures: 0,
        }
    }

    /// Pauses after a failed attempt. It returns `false` at once if the caller should give up.
    ///
    /// The future does not hold on to `error`, so it is `Send` whatever the error's type.
    pub fn wait<E: Display + ?Sized>(
        &mut self,
        error: &E,
    ) -> impl Future<Output = bool> + Send + use<E> {
        self.failures = self.failures.saturating_add(1);
        let attempt = self.failures;
        let pause = self.next_pause();
        match pause {
            Some(pause) => tracing::debug!(attempt, ?pause, "retrying after an error: {error:#}"),
            None => tracing::debug!(attempt, "giving up after an error: {error:#}"),
        }
        async move {
            let Some(pause) = pause else { return false };
            sleep(pause).await;
            true
        }
    }

    fn next_pause(&mut self) -> Option<Duration> {
        let pause = self.pauses.next()?;
        match self.limit {
            Limit::Attempts(attempts) => (self.failures < attempts).then_some(pause),
            Limit::Deadline(deadline) => {
                let remaining = deadline.saturating_duration_since(Instant::now());
                (!remaining.is_zero()).then(|| pause.min(remaining))
            }
            Limit::Unlimited => Some(pause),
        }
    }
}

/// Repeats `call` while it fails with an error that `is_transient`, and `backoff` allows.
/// The last error is returned.
pub async fn retry<T, E, F>(
    mut backoff: Backoff,
    is_transient: impl Fn(&E) -> bool,
    mut call: impl FnMut() -> F,
) -> Result<T, E>
where
    E: Display,
    F: Future<Output = Result<T, E>>,
{
    loop {
        let error = match call().await {
            Err(error) if is_transient(&error) => error,
            result => return result,
        };
        if !backoff.wait(&error).await {
            return Err(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    /// The times at which a call that always fails with `error` is attempted.
    async fn attempts(backoff: Backoff, error: &'static str) -> Vec<Duration> {
        let start = Instant::now();
        let times = RefCell::new(Vec::new());
        let call = || async {
            times.borrow_mut().push(start.elapsed());
            Err::<(), _>(error)
        };
        let result = retry(backoff, |error| *error == "busy", call).await;
        assert_eq!(result, Err(error));
        times.into_inner()
    }

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_a_cap_and_stop_after_the_last_attempt() {
        let times = attempts(Backoff::with_attempts(10), "busy").await;
        assert_eq!(times.len(), 10);
        for (index, pair) in times.windows(2).enumerate() {
            let least = (FIRST_PAUSE * (1 << index)).min(LONGEST_PAUSE);
            let most = 2 * least + Duration::from_millis(2);
            let pause = pair[1] - pair[0];
            assert!((least..=most).contains(&pause), "pause {index}: {pause:?}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_last_attempt_is_made_at_the_deadline() {
        let timeout = Duration::from_secs(30);
        let times = attempts(Backoff::with_timeout(timeout), "busy").await;
        assert_eq!(times.last(), Some(&timeout));
    }

    #[tokio::test(start_paused = true)]
    async fn a_permanent_error_is_not_retried() {
        assert_eq!(attempts(Backoff::unlimited(), "denied").await.len(), 1);
    }
}
