//! The health checks, as pure functions of what was observed. Validation, `status` and rolls all
//! use them, so that they agree on what is wrong.

mod cause;
pub(crate) mod certificates;
mod failure;
pub(crate) mod machines;
pub(crate) mod managed;
pub(crate) mod objects;
mod reports;
mod summary;
#[cfg(test)]
pub(crate) mod tests;

pub use cause::Cause;
pub use failure::{Failure, FailureKind};
pub(crate) use objects::of_pod;
pub(crate) use reports::of_report;
pub use summary::{InstanceStatus, InstanceSummary};
