//! Which nodes run another config than their group's, and because of which fields.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use windlass_plan::{Change, diff, diff_documents};
use windlass_spec::{NodeConfig, Revision};
use windlass_state::Prefix;
use windlass_state::documents::{self, Publication};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct StaleNode {
    pub name: String,
    pub group: String,
    /// Each path is a field of the manifest.
    pub reasons: Vec<Change>,
}

/// The groups' configs as they should be, and how older ones differ.
pub(crate) struct Configs {
    pub by_group: BTreeMap<String, NodeConfig>,
    pub revisions: BTreeMap<String, Revision>,
    /// By the older revision, which belongs to one group.
    differences: BTreeMap<Revision, Vec<Change>>,
}

impl Configs {
    pub fn new(by_group: BTreeMap<String, NodeConfig>) -> Self {
        let revisions = by_group.iter().map(|(name, config)| (name.clone(), config.revision())).collect();
        Self { by_group, revisions, differences: BTreeMap::new() }
    }

    /// Empty if `older` is the group's config, or the group is gone.
    pub async fn changes_since(&mut self, state: &Prefix, group: &str, older: &Revision) -> Result<Vec<Change>> {
        let Some(config) = self.by_group.get(group).filter(|_| self.revisions[group] != *older) else {
            return Ok(Vec::new());
        };
        if !self.differences.contains_key(older) {
            let changes =
                diff_documents("", &json!(state.require(&documents::node_config(older)).await?), &json!(config));
            let by_field = changes.into_iter().map(|change| Change { path: config.field_of(&change.path), ..change });
            self.differences.insert(older.clone(), by_field.collect());
        }
        Ok(self.differences[older].clone())
    }

    /// What publishing changes, by property. A change that not every group has is under `groups.<name>`.
    pub async fn describe(
        &mut self,
        state: &Prefix,
        old: &Publication,
        new: &Publication,
        addons: &[Value],
    ) -> Result<Vec<Change>> {
        let (mut changes, mut kept) = (Vec::new(), Vec::new());
        for name in old.groups.keys().chain(new.groups.keys().filter(|name| !old.groups.contains_key(*name))) {
            match (old.groups.get(name), new.groups.get(name)) {
                (Some(older), Some(_)) => kept.push((name, self.changes_since(state, name, older).await?)),
                (from, to) => changes.push(Change { path: format!("groups.{name}"), from: json!(from), to: json!(to) }),
            }
        }
        let is_common = |change: &Change| kept.iter().all(|(_, changes)| changes.contains(change));
        let common: Vec<Change> =
            kept.iter().take(1).flat_map(|(_, changes)| changes).filter(|change| is_common(change)).cloned().collect();
        for (name, own) in &kept {
            let own = own.iter().filter(|change| !common.contains(change));
            changes
                .extend(own.map(|change| Change { path: format!("groups.{name}.{}", change.path), ..change.clone() }));
        }
        changes.splice(..0, common);
        changes.extend(diff("pins", &json!(old.pins), &json!(new.pins)));
        if old.addons != new.addons {
            changes.extend(diff(
                "addons",
                &by_name(&state.require(&documents::addons(&old.addons)).await?),
                &by_name(addons),
            ));
        }
        Ok(changes)
    }
}

/// Kubernetes objects, or a manifest's documents, under `Kind/name`.
pub(crate) fn by_name(objects: &[Value]) -> Value {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let fingerprint = |object: &Value| {
        Some(object["spec"]["publicKey"].as_str()?.parse::<windlass_spec::SshKey>().ok()?.fingerprint())
    };
    let name = |object: &Value| {
        let name = &object["metadata"]["name"];
        format!("{}/{}", text(&object["kind"]), fingerprint(object).filter(|_| name.is_null()).unwrap_or(text(name)))
    };
    Value::Object(objects.iter().map(|object| (name(object), object.clone())).collect())
}
