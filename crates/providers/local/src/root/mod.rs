//! The privileged helper, which is one short process for each request.

mod caller;
mod cgroups;
mod container;
mod entry;
mod folder;
mod image;
mod machine;
mod network;
mod oci;
mod remount;
mod scratch;
mod system;
mod toolbox;

pub use entry::{exec, report_examination, run_load_balancer, serve_request};
