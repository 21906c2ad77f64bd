//! Resources as they should be, and as they are.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ResourceId {
    pub kind: &'static str,
    pub name: String,
}

impl ResourceId {
    pub fn new(kind: &'static str, name: impl fmt::Display) -> Self {
        Self {
            kind,
            name: name.to_string(),
        }
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{} {}", self.kind, self.name))
    }
}

#[derive(Debug, Clone)]
pub struct Desired {
    pub id: ResourceId,
    /// An object. A property that is left out is unmanaged, and one that is null must be absent.
    pub properties: Value,
    /// What must exist first.
    pub needs: Vec<ResourceId>,
    /// Why the cluster has it.
    pub purpose: String,
}

impl Desired {
    pub fn new(id: ResourceId, properties: Value, purpose: impl Into<String>) -> Self {
        Self {
            id,
            properties,
            needs: Vec::new(),
            purpose: purpose.into(),
        }
    }

    pub fn needs(mut self, needs: impl IntoIterator<Item = ResourceId>) -> Self {
        self.needs.extend(needs);
        self
    }
}

#[derive(Debug, Clone)]
pub struct Observed {
    pub id: ResourceId,
    pub properties: Value,
    /// What must outlive it.
    pub needs: Vec<ResourceId>,
    pub condition: Condition,
}

impl Observed {
    pub fn new(id: ResourceId, properties: Value) -> Self {
        Self {
            id,
            properties,
            needs: Vec::new(),
            condition: Condition::Sound,
        }
    }

    pub fn needs(mut self, needs: impl IntoIterator<Item = ResourceId>) -> Self {
        self.needs.extend(needs);
        self
    }

    pub fn condition(self, condition: Condition) -> Self {
        Self { condition, ..self }
    }
}

/// What is wrong with a resource, apart from its properties.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Condition {
    Sound,
    NeedsRepair(String),
    NeedsReplacing(String),
    /// It has our name but not this cluster's id, so it is never changed or deleted.
    Foreign(String),
}
