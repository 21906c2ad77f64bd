//! The operator's kubeconfig: one cluster's entries change, and all else stays.

mod entries;
mod file;

use std::path::PathBuf;

pub use entries::{ADMIN_USER, Endpoint, Exported, User};
pub use file::Kubeconfigs;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("can't use the kubeconfig {}", path.display())]
    Io {
        path: PathBuf,
        source: std::io::Error,
    },
    #[error("{} is not a kubeconfig: {cause}\nhint: repair it, or set KUBECONFIG to another file", path.display())]
    Malformed { path: PathBuf, cause: String },
    #[error("another program holds {}\nhint: if none is running, remove that file", .0.display())]
    Locked(PathBuf),
    #[error(
        "{} has {entry}\nhint: rename that entry, choose another name, or set KUBECONFIG to another file",
        path.display()
    )]
    NameTaken { path: PathBuf, entry: String },
    #[error("the kubeconfig has no user {0:?}\nhint: add it with `kubectl config set-credentials`")]
    NoSuchUser(String),
}
