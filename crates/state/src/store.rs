//! A store, which holds any number of clusters.

use std::fmt;
use std::fs;
use std::path::PathBuf;

use windlass_spec::ClusterName;

use crate::documents::{self, LOCK, MANIFEST};
use crate::{Error, Lease, Prefix, lease};

#[derive(Debug, Clone)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Opens a folder, given as a path or a `file://` URL. Nothing is written.
    pub fn open(location: &str) -> Result<Self, Error> {
        let path = location.strip_prefix("file://").unwrap_or(location);
        if path.contains("://") || path.is_empty() {
            return Err(Error::UnsupportedStore(location.to_owned()));
        }
        Ok(Self { root: std::path::absolute(path).map_err(Error::io(path))? })
    }

    /// Our own prefix, so that a store can be shared with kOps.
    fn ours(&self) -> PathBuf {
        self.root.join("windlass")
    }

    pub fn cluster(&self, name: &ClusterName) -> Prefix {
        Prefix::in_folder(self.ours().join(name.as_str()))
    }

    pub async fn cluster_names(&self) -> Result<Vec<ClusterName>, Error> {
        let mut names = Vec::new();
        for name in Prefix::in_folder(self.ours()).list("")?.iter().filter_map(|name| name.parse().ok()) {
            if self.cluster(&name).read(&documents::manifest()).await?.is_some() {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Takes the right to change a cluster, which need not exist yet.
    pub async fn lease(&self, name: &ClusterName) -> Result<Lease, Error> {
        let kops = self.root.join(name.as_str()).join("config");
        if kops.is_file() {
            return Err(Error::ManagedByKops(kops));
        }
        // Deleting the cluster would erase whatever is there.
        let state = self.cluster(name);
        let entries = state.list("")?;
        if !entries.iter().any(|entry| entry == MANIFEST) && entries.iter().any(|entry| entry != lease::FILE) {
            return Err(Error::Occupied(state.folder().into()));
        }
        Lease::take(state.folder())
    }

    /// Removes all of a cluster's state. The manifest goes last, so that a killed deletion can be run again.
    pub async fn erase(&self, name: &ClusterName, _lease: &Lease) -> Result<(), Error> {
        let folder = self.cluster(name).folder().to_owned();
        let entries = fs::read_dir(&folder).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let mut entries = entries.map_err(Error::io(&folder))?;
        entries.sort_by_key(|entry| [LOCK, MANIFEST].iter().position(|last| entry.file_name() == *last));
        for path in entries.iter().filter(|entry| entry.file_name() != lease::FILE).map(fs::DirEntry::path) {
            if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }.map_err(Error::io(&path))?;
        }
        Ok(())
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(f)
    }
}
