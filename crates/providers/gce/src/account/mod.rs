//! Checks of a Google Cloud project that change nothing in it. Clusters on GCE and on GKE share
//! most of them.

mod apis;
mod bucket;
mod cluster;
mod failures;
mod machines;
mod needs;
mod project;
mod quotas;
#[cfg(test)]
mod tests;

pub(crate) use bucket::require_uniform_access;
pub(crate) use cluster::check_cluster;
pub use needs::{GoogleApi, MachineNeeds, ProjectNeeds};
pub use project::check_project;
