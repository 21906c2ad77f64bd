//! Rigs for the tests and benchmarks on real clusters. They need root, and they panic when something is wrong.

mod cache;
pub mod host;
mod mirror;
mod rig;
mod run;
mod sandbox;

pub use cache::{cache, fetch, link_cache};
pub use mirror::Mirror;
pub use rig::Rig;
pub use run::{Outcome, eventually, run};
pub use sandbox::{NO_SUDO, OUTSIDE, OUTSIDE_NAME, SUDOER, in_sandbox};

/// A scratch folder on the cache's file system, so that the two can share files.
pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("windlass-test-").tempdir_in("/var/tmp").expect("a folder in /var/tmp")
}
