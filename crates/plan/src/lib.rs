//! Decisions as pure functions of what is wanted and what was seen.

mod diff;
pub mod etcd;
mod resource;
mod steps;

pub use diff::{Change, diff, diff_documents};
pub use resource::{Condition, Desired, Observed, ResourceId};
pub use steps::{Action, Conflict, Plan, Step, plan};
