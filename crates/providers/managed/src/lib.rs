//! Clusters that EKS, GKE or AKS runs.
//!
//! `eks`, `gke` and `aks` each turn a cluster into a Terraform module, and OpenTofu carries that
//! out. `Service` chooses between them, and `backend` implements the provider traits.

mod aks;
mod api_access;
mod backend;
mod disruption;
mod driver;
mod eks;
mod gke;
mod inputs;
mod pools;
mod schema;
mod service;
#[cfg(test)]
mod tests;
mod volumes;

pub use driver::{AKS_DRIVER, EKS_DRIVER, GKE_DRIVER};
