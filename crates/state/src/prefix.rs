//! Typed, conditional access to the documents under one prefix of a store.

use std::fmt;
use std::fs::File;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use windlass_spec::Revision;

use crate::backend::{
    Backend, Elsewhere, Folder, Followed, Follower, IfExists, Remote, upload_target,
};
use crate::documents::{LOCK, MANIFEST};
use crate::envelope::{decode_from, encode_write};
use crate::{Error, Version};

/// Where a document of type `T` is kept.
#[derive(Debug)]
pub struct Key<T> {
    path: String,
    document: PhantomData<fn() -> T>,
}

impl<T> Key<T> {
    pub fn new(path: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            document: PhantomData,
        }
    }

    pub fn into_path(self) -> String {
        self.path
    }
}

pub struct Versioned<T> {
    pub value: T,
    pub version: Version,
}

#[derive(Debug, Clone)]
pub struct Prefix {
    pub(crate) backend: Arc<dyn Backend>,
    /// Empty, or with a `/` at its end.
    pub(crate) path: String,
    pub(crate) allow_newer: bool,
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.backend.place(&self.path))
    }
}

impl Prefix {
    /// As a node reads it. Its agent may be older than the command that wrote last.
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self {
            backend: Arc::new(Folder::new(folder.into())),
            path: String::new(),
            allow_newer: true,
        }
    }

    pub fn remote(files: Arc<dyn Remote>) -> Self {
        Self {
            backend: Arc::new(Elsewhere(files)),
            path: String::new(),
            allow_newer: true,
        }
    }

    pub fn followed_by(&self, follower: Arc<dyn Follower>) -> Self {
        let backend = Followed {
            inner: self.backend.clone(),
            root: self.path.clone(),
            follower,
        };
        Self {
            backend: Arc::new(backend),
            ..self.clone()
        }
    }

    /// The path of every file, at any depth.
    pub async fn paths(&self) -> Result<Vec<String>, Error> {
        let (mut folders, mut paths) = (vec![String::new()], Vec::new());
        while let Some(folder) = folders.pop() {
            for name in (Self {
                path: format!("{}{folder}", self.path),
                ..self.clone()
            })
            .list()
            .await?
            {
                if name.ends_with('/') {
                    &mut folders
                } else {
                    &mut paths
                }
                .push(format!("{folder}{name}"));
            }
        }
        Ok(paths)
    }

    /// Whether this is the state of a cluster, even one that has lost its manifest.
    pub async fn holds_cluster(&self) -> Result<bool, Error> {
        let entries = self.list().await?;
        let has = |name: &str| entries.iter().any(|entry| entry == name);
        Ok(has(MANIFEST) || has(LOCK) || (has("history/") && self.has_history().await?))
    }

    /// A file as it is stored.
    pub async fn bytes(&self, path: &str) -> Result<Option<Vec<u8>>, Error> {
        Ok(self
            .backend
            .get(&format!("{}{path}", self.path))
            .await?
            .map(|(bytes, _)| bytes))
    }

    /// Absent if the store is not a folder.
    pub fn folder(&self) -> Option<PathBuf> {
        self.backend.on_this_host(&self.path)
    }

    /// How often to ask for something that a folder is asked for this often. A bucket charges for each request.
    pub fn pace(&self, of_folder: Duration) -> Duration {
        if self.folder().is_some() {
            of_folder
        } else {
            4 * of_folder
        }
    }

    /// The store accepts one write to a document in this time. A faster one waits for its turn, so a loop that writes
    /// should pause this long, and then write only its newest value.
    pub fn write_interval(&self) -> Duration {
        self.backend.write_interval()
    }

    /// How much of large files has been sent to the bucket so far. It shows that a long upload is moving.
    pub fn uploaded_bytes(&self) -> u64 {
        self.backend.uploaded_bytes()
    }

    pub async fn region(&self) -> Result<Option<String>, Error> {
        self.backend.region().await
    }

    pub fn below(&self, folder: &str) -> Self {
        Self {
            path: format!("{}{folder}/", self.path),
            ..self.clone()
        }
    }

    /// The part of a cluster's state that workers may read.
    pub fn discovery(&self) -> Self {
        self.below("discovery")
    }

    pub(crate) fn path_of<T>(&self, key: &Key<T>) -> String {
        format!("{}{}", self.path, key.path)
    }

    pub fn place<T>(&self, key: &Key<T>) -> String {
        self.backend.place(&self.path_of(key))
    }

    pub async fn read_versioned<T: DeserializeOwned>(
        &self,
        key: &Key<T>,
    ) -> Result<Option<Versioned<T>>, Error> {
        let Some((bytes, version)) = self.backend.get(&self.path_of(key)).await? else {
            return Ok(None);
        };
        Ok(Some(Versioned {
            value: decode_from(self.place(key), &bytes, self.allow_newer)?,
            version,
        }))
    }

    pub async fn read<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<Option<T>, Error> {
        Ok(self.read_versioned(key).await?.map(|found| found.value))
    }

    pub async fn require<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<T, Error> {
        self.read(key)
            .await?
            .ok_or_else(|| Error::Missing(self.place(key)))
    }

    /// Writes if the document is still at version `expected`, or still absent if that is `None`.
    pub async fn write<T: Serialize>(
        &self,
        key: &Key<T>,
        value: &T,
        expected: Option<&Version>,
    ) -> Result<Version, Error> {
        let (path, bytes) = (
            self.path_of(key),
            encode_write(value, Some(Revision::from_random(windlass_pki::random()))),
        );
        if let Some(version) = self.backend.put(&path, &bytes, expected).await? {
            return Ok(version);
        }
        // A request whose answer was lost is sent again, and then fails against its own first attempt.
        match self.backend.get(&path).await? {
            Some((found, version)) if found == bytes => Ok(version),
            _ => Err(Error::Conflict(self.place(key))),
        }
    }

    /// Writes what `change` makes of the document, again if another writer came between. `None` writes nothing.
    pub async fn update<T: Serialize + DeserializeOwned>(
        &self,
        key: &Key<T>,
        mut change: impl FnMut(Option<T>) -> Option<T>,
    ) -> Result<(), Error> {
        loop {
            let (value, version) = self
                .read_versioned(key)
                .await?
                .map(|found| (found.value, found.version))
                .unzip();
            let Some(changed) = change(value) else {
                return Ok(());
            };
            match self.write(key, &changed, version.as_ref()).await {
                Err(Error::Conflict(_)) => {}
                result => return result.map(drop),
            }
        }
    }

    /// For a document that has one writer, who may not be allowed to read it.
    pub async fn overwrite<T: Serialize>(&self, key: &Key<T>, value: &T) -> Result<(), Error> {
        self.backend
            .overwrite(&self.path_of(key), &crate::encode(value))
            .await
    }

    /// Writes the document unless there is one.
    pub async fn create_once<T: Serialize>(&self, key: &Key<T>, value: &T) -> Result<(), Error> {
        match self.write(key, value, None).await {
            Err(Error::Conflict(_)) => Ok(()),
            result => result.map(drop),
        }
    }

    pub async fn remove<T>(&self, key: &Key<T>) -> Result<(), Error> {
        self.backend.remove(&self.path_of(key)).await
    }

    /// The names of the entries, sorted. Those of folders end in `/`.
    pub(crate) async fn list(&self) -> Result<Vec<String>, Error> {
        let mut names = self.backend.list(&self.path).await?;
        // Files that are still being written start with a dot.
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        Ok(names)
    }

    /// The names of the entries that have this ending, without it.
    pub async fn names_ending(&self, ending: &str) -> Result<Vec<String>, Error> {
        Ok(self
            .list()
            .await?
            .iter()
            .filter_map(|name| name.strip_suffix(ending))
            .map(str::to_owned)
            .collect())
    }

    pub async fn has_file(&self, key: &Key<File>) -> Result<bool, Error> {
        let (folder, name) = key.path.rsplit_once('/').unwrap_or(("", &key.path));
        Ok(self
            .below(folder)
            .list()
            .await?
            .iter()
            .any(|own| own == name))
    }

    /// Where a large file can be read: in its folder, or else in a copy at `spare`.
    pub async fn fetch_file(&self, key: &Key<File>, spare: &Path) -> Result<PathBuf, Error> {
        match self.file(key) {
            Ok(path) => Ok(path),
            Err(_) => self.get_file(key, spare).await.map(|()| spare.into()),
        }
    }

    /// Copies a large file to this host.
    pub async fn get_file(&self, key: &Key<File>, target: &Path) -> Result<(), Error> {
        let was_found = self.backend.get_file(&self.path_of(key), target).await?;
        if was_found {
            Ok(())
        } else {
            Err(Error::Missing(self.place(key)))
        }
    }

    /// Makes the folder of a prefix that is on this host, so that it can be mounted.
    pub fn make_folder(&self) -> Result<PathBuf, Error> {
        let folder = self
            .folder()
            .ok_or_else(|| Error::at(self)("this is not a folder"))?;
        crate::files::make_folder(&folder)
            .map_err(Error::at(self))
            .map(|()| folder)
    }

    /// Removes the folders that a prefix on this host has left empty, itself included.
    pub fn tidy(&self) {
        let Some(folder) = self.folder() else { return };
        let below = std::fs::read_dir(&folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        below
            .chain([folder.clone()])
            .for_each(|path| drop(std::fs::remove_dir(path)));
    }

    /// Where a large file, which never changes, can be read if the store is a folder.
    pub fn file(&self, key: &Key<File>) -> Result<PathBuf, Error> {
        self.backend
            .on_this_host(&self.path_of(key))
            .ok_or_else(|| Error::at(self.place(key))("this is not a folder"))
    }

    pub fn takes_files(&self) -> bool {
        self.backend.takes_files()
    }

    /// Stores a large file, unless it is there.
    pub async fn put_file(&self, key: &Key<File>, source: &Path) -> Result<(), Error> {
        self.backend
            .put_file(&self.path_of(key), source, IfExists::Keep)
            .await
    }

    /// Stores a file that is in memory already, unless it is there. That takes one request, and only the right to create it.
    pub async fn put_bytes(&self, key: &Key<File>, bytes: &[u8]) -> Result<(), Error> {
        self.backend
            .put(&self.path_of(key), bytes, None)
            .await
            .map(drop)
    }

    /// Aborts the unfinished uploads to this folder, also those that are still running.
    pub async fn abort_uploads(&self) -> Result<(), Error> {
        for name in self.backend.list(&self.path).await? {
            if upload_target(&name).is_some() {
                self.backend.remove(&format!("{}{name}", self.path)).await?;
            }
        }
        Ok(())
    }
}
