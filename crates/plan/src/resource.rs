//! Resources as they should be, and as they are.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};
use windlass_spec::Instance;

use crate::facts::Facts;
use crate::kind::ResourceKind;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ResourceId {
    pub kind: ResourceKind,
    pub name: String,
}

impl ResourceId {
    pub fn new(kind: ResourceKind, name: impl fmt::Display) -> Self {
        Self {
            kind,
            name: name.to_string(),
        }
    }

    pub fn instance(name: impl fmt::Display) -> Self {
        Self::new(ResourceKind::Instance, name)
    }

    pub fn etcd_disk(member: impl fmt::Display) -> Self {
        Self::new(ResourceKind::EtcdDisk, member)
    }

    pub fn provider(kind: &'static str, name: impl fmt::Display) -> Self {
        Self::new(ResourceKind::Provider(kind), name)
    }

    pub fn terraform(resource_type: &'static str, name: impl fmt::Display) -> Self {
        Self::new(ResourceKind::Terraform(resource_type), name)
    }

    /// Checks, in debug builds, that this kind may be made by the general constructors. The kinds
    /// below have constructors of their own, which fill in the [`Facts`] that operations need.
    fn assert_needs_no_facts(&self) {
        debug_assert!(
            !matches!(
                self.kind,
                ResourceKind::Instance | ResourceKind::PoolNodes | ResourceKind::PersistentVolume
            ),
            "{self} must be made by the constructor for its kind"
        );
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {}", self.kind, self.name))
    }
}

/// A resource that the manifest asks for.
#[derive(Debug, Clone)]
pub struct Desired {
    pub id: ResourceId,
    /// A JSON object. A property that is left out is unmanaged, and one that is null must be
    /// absent.
    pub properties: Value,
    pub facts: Facts,
    /// The resources that must exist before this one is created.
    pub needs: Vec<ResourceId>,
    /// Why the cluster has this resource. It is the reason of the step that creates it.
    pub purpose: String,
}

impl Desired {
    pub fn new(id: ResourceId, properties: Value, purpose: impl Into<String>) -> Self {
        id.assert_needs_no_facts();
        Self {
            id,
            properties,
            facts: Facts::default(),
            needs: Vec::new(),
            purpose: purpose.into(),
        }
    }

    pub fn instance(instance: &Instance) -> Self {
        Self {
            id: ResourceId::instance(&instance.name),
            properties: json!(instance),
            facts: Facts::of_instance(instance),
            needs: Vec::new(),
            purpose: format!("it belongs to group {}", instance.group),
        }
    }
}

/// A resource that exists.
#[derive(Debug, Clone)]
pub struct Observed {
    pub id: ResourceId,
    pub properties: Value,
    pub facts: Facts,
    /// The resources that may be deleted only after this one.
    pub needs: Vec<ResourceId>,
    pub condition: Condition,
}

impl Observed {
    pub fn new(id: ResourceId, properties: Value) -> Self {
        id.assert_needs_no_facts();
        Self::with_facts(id, properties, Facts::default())
    }

    pub fn instance(instance: &Instance) -> Self {
        let id = ResourceId::instance(&instance.name);
        Self::with_facts(id, json!(instance), Facts::of_instance(instance))
    }

    /// The cloud disk of a PersistentVolume. `claim` is `namespace/name`.
    pub fn persistent_volume(disk_id: &str, claim: Option<&str>) -> Self {
        let id = ResourceId::new(ResourceKind::PersistentVolume, disk_id);
        let facts = Facts {
            claim: claim.map(str::to_owned),
            ..Facts::default()
        };
        Self::with_facts(id, json!({ "claim": claim }), facts)
    }

    /// The nodes of a managed pool. Each has the pool's name in its label `node_label`.
    pub fn pool_nodes(pool: &str, group: Option<&str>, node_label: &str) -> Self {
        let id = ResourceId::new(ResourceKind::PoolNodes, pool);
        let facts = Facts {
            group: group.map(str::to_owned),
            node_label: Some(node_label.to_owned()),
            ..Facts::default()
        };
        Self::with_facts(
            id,
            json!({ "group": group, "nodeLabel": node_label }),
            facts,
        )
    }

    fn with_facts(id: ResourceId, properties: Value, facts: Facts) -> Self {
        Self {
            id,
            properties,
            facts,
            needs: Vec::new(),
            condition: Condition::Sound,
        }
    }

    pub fn condition(self, condition: Condition) -> Self {
        Self { condition, ..self }
    }
}

/// Each setter writes a fact together with the property that shows it, so the two can't disagree.
macro_rules! impl_setters {
    ($resource:ty) => {
        impl $resource {
            pub fn needs(mut self, needs: impl IntoIterator<Item = ResourceId>) -> Self {
                self.needs.extend(needs);
                self
            }

            pub fn set_group(&mut self, group: &str) {
                self.properties["group"] = json!(group);
                self.facts.group = Some(group.to_owned());
            }

            pub fn set_follows_groups(&mut self) {
                self.properties["followsGroups"] = json!(true);
                self.facts.follows_groups = true;
            }

            pub fn set_terraform_address(&mut self, address: &str) {
                self.properties["terraformAddress"] = json!(address);
                self.facts.terraform_address = Some(address.to_owned());
            }
        }
    };
}

impl_setters!(Desired);
impl_setters!(Observed);

/// What is wrong with a resource, apart from its properties. Each text is the reason of its step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Condition {
    Sound,
    NeedsRepair(String),
    NeedsReplacing(String),
    /// It has our name but not this cluster's id, so it is never changed or deleted.
    Foreign(String),
}
