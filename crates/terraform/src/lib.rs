//! Writes resources in Terraform's language, HCL. Nothing here reads a file or calls a cloud.
//!
//! Each block has two names. Its *identity* is Windlass's name for it, which references use and
//! which lasts as long as the cloud's resource. Its *address* is Terraform's, such as
//! `aws_vpc.main`, and changes when the block's label does.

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
