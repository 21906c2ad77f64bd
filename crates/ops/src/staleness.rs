//! Which nodes run another config than their group's, and because of which fields.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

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
    /// Each path is a field of the manifest, unless both values are null.
    pub reasons: Vec<Change>,
}

/// Node configs by revision: the stored ones, each read once, and those that are not stored yet.
pub(crate) struct Configs {
    pub state: Prefix,
    known: RefCell<HashMap<Revision, Rc<NodeConfig>>>,
    differences: RefCell<HashMap<(Revision, Revision), Vec<Change>>>,
}

impl Configs {
    pub fn new(state: Prefix) -> Self {
        Self {
            state,
            known: RefCell::default(),
            differences: RefCell::default(),
        }
    }

    pub fn add(&self, config: NodeConfig) -> Revision {
        let revision = config.revision();
        self.known
            .borrow_mut()
            .entry(revision.clone())
            .or_insert(config.into());
        revision
    }

    pub async fn get(&self, revision: &Revision) -> Result<Rc<NodeConfig>> {
        if let Some(config) = self.known.borrow().get(revision) {
            return Ok(config.clone());
        }
        let config = match self.state.require(&documents::node_config(revision)).await {
            Err(windlass_state::Error::Missing(place)) => anyhow::bail!(
                "{place} is missing, so the state may be older than the cluster\nhint: `windlass state recover` shows what can be recovered"
            ),
            config => Rc::new(config?),
        };
        self.known
            .borrow_mut()
            .insert(revision.clone(), config.clone());
        Ok(config)
    }

    pub async fn changes(&self, from: &Revision, to: &Revision) -> Result<Vec<Change>> {
        let key = (from.clone(), to.clone());
        if from == to || self.differences.borrow().contains_key(&key) {
            return Ok(self
                .differences
                .borrow()
                .get(&key)
                .cloned()
                .unwrap_or_default());
        }
        let changes = by_field(&*self.get(from).await?, &*self.get(to).await?);
        self.differences.borrow_mut().insert(key, changes.clone());
        Ok(changes)
    }

    /// What publishing changes, by property. A change that not every group has is under `groups.<name>`.
    pub async fn describe(
        &self,
        old: &Publication,
        new: &Publication,
        addons: &[Value],
    ) -> Result<Vec<Change>> {
        let (mut changes, mut kept) = (Vec::new(), Vec::new());
        for name in old.groups.keys().chain(
            new.groups
                .keys()
                .filter(|name| !old.groups.contains_key(*name)),
        ) {
            match (old.target(name), new.target(name)) {
                (Some(from), Some(to)) => kept.push((name, self.changes(from, to).await?)),
                (from, to) => changes.push(Change {
                    path: format!("groups.{name}"),
                    from: json!(from),
                    to: json!(to),
                }),
            }
        }
        let is_common = |change: &Change| kept.iter().all(|(_, changes)| changes.contains(change));
        let common: Vec<Change> = kept
            .iter()
            .take(1)
            .flat_map(|(_, changes)| changes)
            .filter(|change| is_common(change))
            .cloned()
            .collect();
        for (name, own) in &kept {
            let own = own.iter().filter(|change| !common.contains(change));
            changes.extend(own.map(|change| Change {
                path: format!("groups.{name}.{}", change.path),
                ..change.clone()
            }));
        }
        changes.splice(..0, common);
        changes.extend(diff("", &json!(old.upkeep), &json!(new.upkeep)));
        if old.agents != new.agents {
            changes.push(Change::note(
                "the agents of running machines move to this Windlass in place, control planes first",
            ));
        }
        changes.extend(diff("pins", &json!(old.pins), &json!(new.pins)));
        changes.extend(match (old.held.is_empty(), new.held.is_empty()) {
            (true, false) => Some(Change::note(
                "new workers keep the old version until the control planes have rolled",
            )),
            (false, true) => Some(Change::note("new workers get their groups' configs again")),
            _ => None,
        });
        let [from, to] = [old, new].map(|own| {
            own.held_addons
                .as_ref()
                .map_or(&own.addons, |held| &held.revision)
        });
        if from != to {
            changes.extend(crate::addons::changes(
                self.state.require(&documents::addons(from)).await?,
                addons.to_vec(),
            )?);
        }
        if old.held_addons != new.held_addons {
            changes.push(Change::note(match &new.held_addons {
                Some(held) if held.until_rolled => {
                    "the pod network and node-local DNS stay as they are until the nodes have rolled"
                }
                Some(_) => "the addons keep the versions for the old minor until the control planes have rolled",
                None => "the addons that waited for a roll go ahead",
            }));
        }
        Ok(changes)
    }
}

/// Another version of a program is one change, and Kubernetes' own programs are one together.
fn by_field(from: &NodeConfig, to: &NodeConfig) -> Vec<Change> {
    let (mut old, mut new) = (json!(from), json!(to));
    let is_upgrade = from.kubernetes_version != to.kubernetes_version;
    for (name, asset) in from.assets.iter().chain(&to.assets) {
        let versions = [from, to].map(|config| config.assets.get(name).map(|asset| &asset.version));
        if asset.name.starts_with("kube") && (is_upgrade || from.kubelet() != to.kubelet()) {
            (old["assets"][name], new["assets"][name]) = (Value::Null, Value::Null);
        } else if versions[0] != versions[1] {
            (old["assets"][name], new["assets"][name]) = (json!(versions[0]), json!(versions[1]));
        }
    }
    (old["kubeletVersion"], new["kubeletVersion"]) = match is_upgrade {
        true => (Value::Null, Value::Null),
        false => (json!(from.kubelet()), json!(to.kubelet())),
    };
    let changes = diff_documents("", &old, &new).into_iter();
    changes
        .map(|change| Change {
            path: to.field_of(&change.path),
            ..change
        })
        .collect()
}

/// Kubernetes objects, or a manifest's documents, under `Kind/name`.
pub(crate) fn by_name(objects: &[Value]) -> Value {
    let text = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let fingerprint = |object: &Value| {
        Some(
            object["spec"]["publicKey"]
                .as_str()?
                .parse::<windlass_spec::SshKey>()
                .ok()?
                .fingerprint(),
        )
    };
    let name = |object: &Value| {
        let name = &object["metadata"]["name"];
        format!(
            "{}/{}",
            text(&object["kind"]),
            fingerprint(object)
                .filter(|_| name.is_null())
                .unwrap_or(text(name))
        )
    };
    Value::Object(
        objects
            .iter()
            .map(|object| (name(object), object.clone()))
            .collect(),
    )
}
