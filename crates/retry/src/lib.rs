//! The one retry policy, and polling for conditions that nothing announces.
//!
//! Use a [`Backoff`] for a call that has failed and may work the next time. Use a [`Poller`] to
//! wait for something that takes a while, such as a cloud's operation. To wait for a Kubernetes
//! object, use a watch instead.
//!
//! Both use tokio's clock, so a test with a paused clock does not really wait.

mod backoff;
mod poller;

pub use backoff::{Backoff, retry};
pub use poller::{Pace, Poller, retry_until};
