//! Writes resources in Terraform's language. Everything here is pure.

mod addresses;
mod block;
mod foreign_tags;
mod hcl;
pub mod json;
mod module;
mod render;

pub use addresses::Addresses;
pub use block::{Block, ImportBy, attribute, expression};
pub use module::{AwsTagOwnership, Module};
