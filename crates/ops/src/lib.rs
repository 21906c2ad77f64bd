//! Carrying out plans. What to do is decided by pure code; this crate observes, acts and waits.

mod apply;
mod delete;
mod drain;
mod executor;
mod handover;
mod images;
mod instances;
mod keys;
mod kubeconfig;
mod manifests;
mod preview;
mod provider;
mod saved_plan;
mod secrets;
mod session;
mod staleness;
mod validate;

pub use instances::{InstanceStatus, InstanceSummary};
pub use kubeconfig::Credentials;
pub use manifests::{Edit, HistoryEntry, Storing};
pub use preview::Preview;
pub use provider::{INSTANCE, Launch, Machine, Observation, Provider, Site, instance_id, instance_resource};
pub use saved_plan::SavedPlan;
pub use session::{Session, Ui};
pub use staleness::StaleNode;
pub use validate::{Failure, Patience, Validation};
