//! Carrying out plans. What to do is decided by pure code; this crate observes, acts and waits.

mod apply;
mod delete;
mod drain;
mod executor;
mod images;
mod instances;
mod kubeconfig;
mod manifests;
mod preview;
mod provider;
mod session;
mod validate;

pub use instances::{InstanceStatus, InstanceSummary};
pub use kubeconfig::Credentials;
pub use manifests::{Edit, Storing};
pub use preview::Preview;
pub use provider::{INSTANCE, Launch, Machine, Observation, Provider, instance_id, instance_resource};
pub use session::{Session, Ui};
pub use validate::{Failure, Patience, Validation};
