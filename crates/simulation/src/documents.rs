//! The contents of the simulated state store.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::{Arc, OnceLock};

use serde::Serialize;
use serde::de::DeserializeOwned;
use windlass_state::Key;

/// The folder of the cluster's state.
pub const STATE: &str = "windlass/test/";
/// The folder of its backups in the store.
pub const BACKUPS: &str = "windlass/_backups/test/";
/// The folder that stands for the disks of machines that can't reach the store.
pub const ON_MACHINES: &str = "machines/";

pub struct Document {
    pub bytes: Vec<u8>,
    pub version: u64,
    /// A cache of the parsed value. The agents read their documents at every tick, and parsing
    /// would take most of a test's time.
    parsed: OnceLock<Arc<dyn Any + Send + Sync>>,
}

#[derive(Clone, Default)]
pub struct Documents {
    by_path: BTreeMap<String, Arc<Document>>,
    last_version: u64,
}

impl Documents {
    pub fn get(&self, path: &str) -> Option<&Document> {
        self.by_path.get(path).map(Arc::as_ref)
    }

    /// Returns the document's new version.
    pub fn put(&mut self, path: &str, bytes: Vec<u8>) -> u64 {
        self.last_version += 1;
        let document = Document {
            bytes,
            version: self.last_version,
            parsed: OnceLock::new(),
        };
        self.by_path.insert(path.into(), Arc::new(document));
        self.last_version
    }

    pub fn remove(&mut self, path: &str) {
        self.by_path.remove(path);
    }

    pub fn remove_folder(&mut self, folder: &str) {
        self.by_path.retain(|path, _| !path.starts_with(folder));
    }

    /// Returns the paths in a folder at any depth, relative to that folder.
    pub fn paths_below(&self, folder: &str) -> Vec<&str> {
        self.by_path
            .range::<str, _>((Bound::Included(folder), Bound::Unbounded))
            .map_while(|(path, _)| path.strip_prefix(folder))
            .collect()
    }

    /// Returns the names in a folder. The names of folders end in `/`.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let paths = self.paths_below(folder).into_iter();
        let names: BTreeSet<&str> = paths
            .filter_map(|path| path.split_inclusive('/').next())
            .collect();
        names.into_iter().map(str::to_owned).collect()
    }

    /// Returns the names of a folder's JSON documents, without the extension.
    pub fn document_names(&self, folder: &str) -> Vec<String> {
        let names = self.list(folder);
        let stems = names.iter().filter_map(|name| name.strip_suffix(".json"));
        stems.map(str::to_owned).collect()
    }

    pub fn read<T>(&self, folder: &str, key: Key<T>) -> Option<Arc<T>>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        let path = path_of(folder, key);
        let document = self.get(&path)?;
        let parsed = document.parsed.get_or_init(|| {
            let value: T = windlass_state::decode(&path, &document.bytes).expect("a document");
            Arc::new(value)
        });
        Some(parsed.clone().downcast().expect("one type for each path"))
    }

    pub fn write<T: Serialize>(&mut self, folder: &str, key: Key<T>, value: &T) {
        self.put(&path_of(folder, key), windlass_state::encode(value));
    }
}

pub fn path_of<T>(folder: &str, key: Key<T>) -> String {
    folder.to_owned() + &key.into_path()
}
