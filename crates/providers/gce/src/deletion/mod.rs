//! What the cluster's controllers have created in the project. It matters only when the cluster is
//! deleted.

pub(crate) mod controller_resources;
pub(crate) mod gke_disks;
mod ownership;
pub(crate) mod persistent_volumes;
mod resource;
