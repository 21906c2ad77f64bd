//! The objects as the API serves them, with their resource versions and the changes for watches.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::objects::{Object, Objects};

/// One version of an object, with its JSON both parsed and as text.
pub struct Served {
    object: Object,
    pub json: Value,
    pub text: String,
}

pub struct Change {
    pub revision: u64,
    pub resource: &'static str,
    pub before: Option<Arc<Served>>,
    pub after: Option<Arc<Served>>,
}

/// The current objects, and their recent changes. Each `revision` here is a resource version.
#[derive(Clone, Default)]
pub struct WatchCache {
    pub revision: u64,
    /// The objects by resource and name.
    served: BTreeMap<(&'static str, String), Arc<Served>>,
    changes: Vec<Arc<Change>>,
    /// The objects at the last call of `follow`.
    source: Option<Objects>,
}

impl WatchCache {
    /// Gives each object that has changed since the last call a new resource version.
    pub fn follow(&mut self, objects: &Objects) {
        if self.source.as_ref() == Some(objects) {
            return;
        }
        self.source = Some(objects.clone());
        let mut earlier = std::mem::take(&mut self.served);
        for (name, object) in objects.all() {
            let resource = object.resource();
            let key = (resource, name.to_owned());
            let served = match earlier.remove(&key) {
                Some(unchanged) if unchanged.object == object => unchanged,
                before => {
                    let mut json = object.to_json(name);
                    json["metadata"]["resourceVersion"] = json!((self.revision + 1).to_string());
                    let text = json.to_string();
                    let after = Arc::new(Served { object, json, text });
                    self.record(resource, before, Some(after.clone()));
                    after
                }
            };
            self.served.insert(key, served);
        }
        for ((resource, _), deleted) in earlier {
            self.record(resource, Some(deleted), None);
        }
    }

    fn record(
        &mut self,
        resource: &'static str,
        before: Option<Arc<Served>>,
        after: Option<Arc<Served>>,
    ) {
        self.revision += 1;
        self.changes.push(Arc::new(Change {
            revision: self.revision,
            resource,
            before,
            after,
        }));
    }

    /// Returns the objects of one resource with their names, in the order of the names.
    pub fn list(&self, resource: &str) -> Vec<(&str, &Arc<Served>)> {
        let of_resource = self.served.iter().filter(|(key, _)| key.0 == resource);
        of_resource
            .map(|((_, name), served)| (name.as_str(), served))
            .collect()
    }

    pub fn changes_after(&self, revision: u64) -> &[Arc<Change>] {
        let known = self
            .changes
            .partition_point(|change| change.revision <= revision);
        &self.changes[known..]
    }

    /// Drops the recorded changes when a command ends. No watch outlives its command, so nothing
    /// needs them later.
    pub fn forget_changes(&mut self) {
        self.changes.clear();
    }
}
