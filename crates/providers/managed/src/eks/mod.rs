//! Amazon's Elastic Kubernetes Service.

mod addons;
mod iam;
mod model;
mod network;
mod schema;

pub(crate) use model::model;
pub(crate) use schema::{ADDON, CLUSTER, LONGEST_NAME, POOL, SCHEMA, VPC};
