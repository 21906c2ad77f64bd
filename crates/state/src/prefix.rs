//! Typed, conditional access to the documents under one prefix of a store.
//!
//! The methods are `async` because the store of a cloud cluster is remote; a folder answers at once.

use std::fs::{self, File};
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::folder::{if_present, make_folder, write_atomically};
use crate::{Error, decode, encode};

/// Where a document of type `T` is kept.
#[derive(Debug)]
pub struct Key<T> {
    path: String,
    document: PhantomData<fn() -> T>,
}

impl<T> Key<T> {
    pub(crate) fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), document: PhantomData }
    }
}

/// What a document held when it was read. It may be secret, so it has no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Version(Vec<u8>);

pub struct Versioned<T> {
    pub value: T,
    pub version: Version,
}

#[derive(Debug, Clone)]
pub struct Prefix {
    folder: PathBuf,
}

impl Prefix {
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The part of a cluster's state that workers may read.
    pub fn discovery(&self) -> Self {
        Self::in_folder(self.folder.join("discovery"))
    }

    pub async fn read_versioned<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<Option<Versioned<T>>, Error> {
        let path = self.folder.join(&key.path);
        let bytes = if_present(fs::read(&path)).map_err(Error::io(&path))?;
        bytes.map(|bytes| Ok(Versioned { value: decode(&path, &bytes)?, version: Version(bytes) })).transpose()
    }

    pub async fn read<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<Option<T>, Error> {
        Ok(self.read_versioned(key).await?.map(|found| found.value))
    }

    pub async fn require<T: DeserializeOwned>(&self, key: &Key<T>) -> Result<T, Error> {
        self.read(key).await?.ok_or_else(|| Error::Missing(self.folder.join(&key.path)))
    }

    /// Writes if the document is still at version `expected`, or still absent if that is `None`.
    pub async fn write<T: Serialize>(&self, key: &Key<T>, value: &T, expected: Option<&Version>) -> Result<(), Error> {
        let path = self.folder.join(&key.path);
        let folder = path.parent().unwrap_or(&self.folder);
        let turn = make_folder(folder).and_then(|()| File::open(folder)).map_err(Error::io(folder))?;
        turn.lock().map_err(Error::io(folder))?;
        if if_present(fs::read(&path)).map_err(Error::io(&path))?.map(Version).as_ref() != expected {
            return Err(Error::Conflict(path));
        }
        write_atomically(&path, encode(value).as_slice()).map_err(Error::io(&path))
    }

    /// Writes what `change` makes of the document, again if another writer came between. `None` writes nothing.
    pub async fn update<T: Serialize + DeserializeOwned>(
        &self,
        key: &Key<T>,
        mut change: impl FnMut(Option<T>) -> Option<T>,
    ) -> Result<(), Error> {
        loop {
            let (value, version) = self.read_versioned(key).await?.map(|found| (found.value, found.version)).unzip();
            let Some(changed) = change(value) else { return Ok(()) };
            match self.write(key, &changed, version.as_ref()).await {
                Err(Error::Conflict(_)) => {}
                result => return result,
            }
        }
    }

    /// Writes the document unless there is one.
    pub async fn create_once<T: Serialize>(&self, key: &Key<T>, value: &T) -> Result<(), Error> {
        match self.write(key, value, None).await {
            Err(Error::Conflict(_)) => Ok(()),
            result => result,
        }
    }

    pub async fn remove<T>(&self, key: &Key<T>) -> Result<(), Error> {
        let path = self.folder.join(&key.path);
        if_present(fs::remove_file(&path)).map(drop).map_err(Error::io(path))
    }

    /// The names of the entries in a folder, sorted, without `.json`.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<String>, Error> {
        let path = self.folder.join(folder);
        let mut names = Vec::new();
        for entry in if_present(fs::read_dir(&path)).map_err(Error::io(&path))?.into_iter().flatten() {
            let name = entry.map_err(Error::io(&path))?.file_name().to_string_lossy().into_owned();
            // Files that are still being written start with a dot.
            if !name.starts_with('.') {
                names.push(name.strip_suffix(".json").filter(|_| !folder.is_empty()).unwrap_or(&name).to_owned());
            }
        }
        names.sort();
        Ok(names)
    }

    /// Where a large file, which is named by its checksum, can be read.
    pub fn file(&self, key: &Key<File>) -> PathBuf {
        self.folder.join(&key.path)
    }

    pub async fn put_file(&self, key: &Key<File>, source: &Path) -> Result<(), Error> {
        let (path, source) = (self.file(key), File::open(source).map_err(Error::io(source))?);
        if path.exists() { Ok(()) } else { write_atomically(&path, source).map_err(Error::io(path)) }
    }
}
