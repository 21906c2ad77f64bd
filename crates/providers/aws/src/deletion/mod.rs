//! What the cluster's controllers have created in the account. It matters only when the cluster is
//! deleted.

pub(crate) mod controller_resources;
mod ownership;
pub(crate) mod persistent_volumes;
