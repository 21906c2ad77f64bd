//! Clusters on Amazon Web Services.
//!
//! `model` is pure. Each module of `resources` says how its types are observed, made, changed, deleted and written for
//! Terraform. `machine` is what an agent needs of AWS.

#[macro_use]
mod api;
mod borrowed;
mod driver;
mod instances;
mod inventory;
mod kms;
mod leftovers;
mod machine;
mod model;
mod properties;
mod resources;
mod tags;
mod terraform;

pub use driver::Aws;
pub use kms::Kms;
pub use machine::Machine;
