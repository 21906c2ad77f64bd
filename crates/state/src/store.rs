//! A store, which holds any number of clusters.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use windlass_spec::ClusterName;

use crate::backend::{Backend, IfExists, Logged, Remembering};
use crate::documents::{INVENTORY, LEASE, LOCK, MANIFEST};
use crate::{Access, Author, Error, Lease, Prefix, Term, backend};

#[derive(Clone)]
pub struct Store {
    root: Prefix,
    memory: Arc<Remembering>,
    access: Access,
}

impl Store {
    /// Opens a folder or a URL. Nothing is read or written.
    pub fn open(location: &str, access: Access) -> Result<Self, Error> {
        Ok(Self::with_backend(
            backend::open(location, &access)?,
            access,
        ))
    }

    /// Opens a kind of store that has no URL, such as the in-memory one of the tests.
    pub fn with_backend(backend: Arc<dyn Backend>, access: Access) -> Self {
        let memory = Arc::new(Remembering {
            inner: Arc::new(Logged(backend)),
            known: Default::default(),
        });
        let root = Prefix {
            backend: memory.clone(),
            path: String::new(),
            allow_newer: access.allow_newer,
        };
        Self {
            root,
            memory,
            access,
        }
    }

    /// While `work` runs, each document is read from the store only once.
    pub async fn remembering<T>(&self, work: impl Future<Output = T>) -> T {
        struct Forget<'a>(&'a Remembering);
        impl Drop for Forget<'_> {
            fn drop(&mut self) {
                self.0.known().take();
            }
        }
        *self.memory.known() = Some(Default::default());
        let _forget = Forget(&self.memory);
        work.await
    }

    pub fn access(&self) -> &Access {
        &self.access
    }

    pub fn kms(&self) -> Option<&dyn windlass_pki::Kms> {
        self.access.kms.as_deref()
    }

    /// All of the store, for a machine that was given one prefix's place.
    pub fn root(&self) -> Prefix {
        self.root.clone()
    }

    /// Another store, reached in the same way.
    pub fn open_other(&self, location: &str) -> Result<Self, Error> {
        Self::open(location, self.access.clone())
    }

    /// Our own prefix, so that a store can be shared with kOps.
    fn ours(&self) -> Prefix {
        self.root.below("windlass")
    }

    pub fn cluster(&self, name: &ClusterName) -> Prefix {
        self.ours().below(name.as_str())
    }

    /// Where a cluster whose state is elsewhere keeps its keys. No cluster has such a name, so none erases them.
    pub fn keys_of(&self, name: &ClusterName) -> Prefix {
        self.ours().below("_keys").below(name.as_str())
    }

    /// No cluster has such a name either, so they outlive theirs.
    pub fn backups_of(&self, name: &ClusterName) -> Prefix {
        self.ours().below("_backups").below(name.as_str())
    }

    /// Where deleted clusters of this name are remembered for as long as their PersistentVolumes have disks.
    pub fn volumes_of(&self, name: &ClusterName) -> Prefix {
        self.ours().below("_volumes").below(name.as_str())
    }

    /// A small file of a mirror, which is empty if it is not there.
    pub async fn read_mirrored(&self, path: &str) -> Result<String, Error> {
        let found = self.root.backend.get(path).await?;
        Ok(found
            .map(|(text, _)| String::from_utf8_lossy(&text).into_owned())
            .unwrap_or_default())
    }

    /// Writes a file of a mirror, which is for anybody to read, over any other.
    pub async fn put_mirrored(&self, path: &str, bytes: &[u8]) -> Result<(), Error> {
        match self.root.backend.on_this_host(path) {
            Some(target) => write_for_anybody(&target, bytes).map_err(Error::at(target.display())),
            None => self.root.backend.overwrite(path, bytes).await,
        }
    }

    /// The same for a file of any size.
    pub async fn put_mirrored_file(&self, path: &str, source: &Path) -> Result<(), Error> {
        let Some(target) = self.root.backend.on_this_host(path) else {
            return self
                .root
                .backend
                .put_file(path, source, IfExists::Replace)
                .await;
        };
        let contents = File::open(source).map_err(Error::at(source.display()))?;
        write_for_anybody(&target, contents).map_err(Error::at(target.display()))
    }

    pub async fn remove_mirrored(&self, path: &str) -> Result<(), Error> {
        self.root.backend.remove(path).await
    }

    pub async fn cluster_names(&self) -> Result<Vec<ClusterName>, Error> {
        let mut names = Vec::new();
        for name in self
            .ours()
            .list()
            .await?
            .iter()
            .filter_map(|name| name.strip_suffix('/')?.parse().ok())
        {
            if self.cluster(&name).holds_cluster().await? {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// Takes the right to change a cluster, which need not exist yet.
    pub async fn lease(
        &self,
        name: &ClusterName,
        author: &Author,
        term: Term,
    ) -> Result<Lease, Error> {
        let (kops, state) = (self.root.below(name.as_str()), self.cluster(name));
        if kops.list().await?.iter().any(|entry| entry == "config") {
            return Err(Error::ManagedByKops(format!("{kops}/config")));
        }
        // Deleting the cluster would erase whatever is there.
        if !state.holds_cluster().await? {
            let mut entries = state.list().await?;
            // An empty folder is nobody's. MinIO can leave one where a write was cut off.
            while let Some(entry) = entries.pop() {
                match entry.strip_suffix('/') {
                    Some(folder) => entries.extend(
                        state
                            .below(folder)
                            .list()
                            .await?
                            .iter()
                            .map(|name| format!("{entry}{name}")),
                    ),
                    None if entry == LEASE => {}
                    None => {
                        return Err(Error::Occupied {
                            place: state.to_string(),
                            entry,
                        });
                    }
                }
            }
        }
        let lease = Lease::take(state.clone(), author, term).await?;
        for folder in [state, self.backups_of(name)]
            .iter()
            .filter_map(Prefix::folder)
        {
            crate::files::remove_abandoned_files_below(&folder);
        }
        Ok(lease)
    }

    /// Removes all of a cluster's state. The manifest goes last, so that a killed deletion can be run again.
    pub async fn erase(&self, name: &ClusterName, lease: &Lease) -> Result<(), Error> {
        let Prefix { backend, path, .. } = self.cluster(name);
        // All is listed first: after a long sleep, a later listing could show a new cluster of this name.
        let (mut pending, mut entries) = (backend.list(&path).await?, Vec::new());
        while let Some(entry) = pending.pop() {
            if entry.ends_with('/') && backend.on_this_host(&path).is_none() {
                let names = backend.list(&format!("{path}{entry}")).await?;
                pending.extend(names.iter().map(|name| format!("{entry}{name}")));
            } else if entry != LEASE {
                entries.push(entry);
            }
        }
        entries.sort_by_key(|entry| {
            [INVENTORY, LOCK, MANIFEST]
                .iter()
                .position(|last| entry == last)
        });
        lease.confirm().await?;
        for entry in entries.iter().map(|entry| format!("{path}{entry}")) {
            lease.check().await?;
            if entry.ends_with('/') {
                backend.remove_folder(&entry).await?
            } else {
                backend.remove(&entry).await?
            }
        }
        Ok(())
    }
}

fn write_for_anybody(target: &Path, mut contents: impl Read) -> io::Result<()> {
    let partial = target.with_added_extension("partial");
    if let Some(folder) = target.parent() {
        fs::create_dir_all(folder)?;
    }
    io::copy(&mut contents, &mut File::create(&partial)?)?;
    fs::rename(&partial, target)
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.fmt(f)
    }
}
