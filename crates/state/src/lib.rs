//! The state store, and the documents in it. `docs/state.md` describes the layout.

pub mod documents;
mod envelope;
mod folder;
mod lease;
mod prefix;
mod store;

use std::path::PathBuf;

pub use envelope::{decode, encode};
pub use folder::write_atomically;
pub use lease::Lease;
pub use prefix::{Key, Prefix, Version, Versioned};
pub use store::Store;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't use {}", path.display())]
    Io { path: PathBuf, source: std::io::Error },
    #[error("{} is damaged at line {line}, column {column}", path.display())]
    Damaged { path: PathBuf, line: usize, column: usize },
    #[error(
        "{} has format {found}, and this Windlass reads format {}\nhint: use a newer Windlass",
        path.display(), envelope::FORMAT
    )]
    NewerFormat { path: PathBuf, found: u32 },
    #[error("{} is missing", .0.display())]
    Missing(PathBuf),
    #[error("{} changed since it was read\nhint: run the command again", .0.display())]
    Conflict(PathBuf),
    #[error("{0} is changing this cluster\nhint: wait for it to finish, or stop it")]
    Busy(String),
    #[error("{} holds files, and no cluster's manifest\nhint: use another name or another store", .0.display())]
    Occupied(PathBuf),
    #[error("kOps manages this cluster, because {} exists\nhint: use another name or another store", .0.display())]
    ManagedByKops(PathBuf),
    #[error(
        "the state store {0:?} is not a folder, the only kind that Windlass supports\nhint: give a folder with --state"
    )]
    UnsupportedStore(String),
}

impl Error {
    fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |source| Self::Io { path: path.into(), source }
    }
}
