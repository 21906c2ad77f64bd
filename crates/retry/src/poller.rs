//! Waiting for a condition that has to be asked for again and again.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// How often a condition is checked. The pauses grow with the time already waited, so a short
/// wait ends promptly and a long one costs few calls.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// The check is cheap. It pauses for 100 ms at first, and for 2 s at most.
    Local,
    /// The check counts against a cloud's rate limit. It pauses for 250 ms at first, and for 5 s
    /// at most.
    Cloud,
}

impl Pace {
    fn pause_after(self, waited: Duration) -> Duration {
        match self {
            Self::Local => (waited / 50).clamp(Duration::from_millis(100), Duration::from_secs(2)),
            Self::Cloud => (waited / 4).clamp(Duration::from_millis(250), Duration::from_secs(5)),
        }
    }
}

/// The pauses between the checks of one condition, and the time limit for it.
#[derive(Debug)]
pub struct Poller {
    start: Instant,
    timeout: Duration,
    pace: Pace,
    /// A reason is logged only when it differs from this one.
    last_reason: String,
}

impl Poller {
    /// The `timeout` counts from now.
    pub fn new(timeout: Duration, pace: Pace) -> Self {
        Self {
            start: Instant::now(),
            timeout,
            pace,
            last_reason: String::new(),
        }
    }

    pub fn unlimited(pace: Pace) -> Self {
        Self::new(Duration::MAX, pace)
    }

    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn has_timed_out(&self) -> bool {
        self.elapsed() >= self.timeout
    }

    /// Pauses until the next check. It returns `false` at once if the time limit has passed.
    ///
    /// The future does not hold on to `reason`, so it is `Send` whatever the reason's type.
    pub fn wait<R: Display + ?Sized>(
        &mut self,
        reason: &R,
    ) -> impl Future<Output = bool> + Send + use<R> {
        let reason = format!("{reason:#}");
        let waited = self.elapsed();
        let remaining = self.timeout.saturating_sub(waited);
        if remaining.is_zero() {
            tracing::debug!(?waited, "timed out waiting: {reason}");
        } else if reason != self.last_reason {
            tracing::debug!(?waited, "waiting: {reason}");
        }
        self.last_reason = reason;
        let pause = self.pace.pause_after(waited).min(remaining);
        async move {
            if remaining.is_zero() {
                return false;
            }
            sleep(pause).await;
            true
        }
    }
}

/// Repeats `attempt` until it succeeds, and passes each error to `on_wait` as the reason for
/// waiting. After `timeout`, the last error is returned.
pub async fn retry_until<T, E: Display>(
    timeout: Duration,
    on_wait: impl Fn(&E),
    mut attempt: impl AsyncFnMut() -> Result<T, E>,
) -> Result<T, E> {
    let mut poller = Poller::new(timeout, Pace::Local);
    loop {
        let reason = match attempt().await {
            Ok(value) => return Ok(value),
            Err(reason) => reason,
        };
        if !poller.has_timed_out() {
            on_wait(&reason);
        }
        if !poller.wait(&reason).await {
            return Err(reason);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_wait_for_a_cloud_makes_few_calls_and_ends_on_time() {
        let timeout = Duration::from_secs(600);
        let mut poller = Poller::new(timeout, Pace::Cloud);
        let mut checks = 1;
        while poller.wait("the NAT gateway is pending").await {
            checks += 1;
        }
        assert!((120..150).contains(&checks), "{checks} checks");
        assert_eq!(poller.elapsed().as_secs(), 600);
    }

    #[tokio::test(start_paused = true)]
    async fn each_error_is_a_reason_to_wait_until_an_attempt_succeeds() {
        let reasons = RefCell::new(Vec::new());
        let on_wait = |reason: &&'static str| reasons.borrow_mut().push(*reason);
        let mut results = [Err("booting"), Err("joining"), Ok(7)].into_iter();
        let attempt = async || results.next().unwrap();
        assert_eq!(retry_until(Duration::MAX, on_wait, attempt).await, Ok(7));
        assert_eq!(reasons.into_inner(), ["booting", "joining"]);
    }

    #[tokio::test(start_paused = true)]
    async fn with_no_time_at_all_there_is_still_one_attempt() {
        let on_wait = |_: &&str| panic!("there is no time to wait");
        let result = retry_until(Duration::ZERO, on_wait, async || Err::<(), _>("down")).await;
        assert_eq!(result, Err("down"));
    }
}
