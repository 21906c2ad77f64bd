//! Azure Kubernetes Service.

mod account;
mod az;
mod model;

pub(crate) use account::check as check_account;
pub(crate) use model::{CLUSTER, POOL, SCHEMA, check_change, model};
