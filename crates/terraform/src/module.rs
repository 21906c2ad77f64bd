//! A Terraform module as data. Windlass's state store holds it in this form, so its field names
//! must not change.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::block::Block;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// Each Terraform provider's name, source and version constraint.
    pub required: Vec<[String; 3]>,
    /// Each provider configuration, with its provider's name.
    pub providers: Vec<(String, Value)>,
    pub blocks: Vec<Block>,
    /// Each output's name and value.
    pub outputs: Vec<(String, Value)>,
    /// The types and labels of resources that are now shared, which means that the operator owns
    /// them. If the module created one of them earlier, it is removed from Terraform's state and
    /// not destroyed.
    #[serde(rename = "borrowed")]
    pub shared: Vec<(String, String)>,
    /// The blocks to import: each one's `identity`, and the resource's id in the cloud.
    pub imports: Vec<(String, String)>,
    /// If this is set, the rendered file makes the AWS provider leave other people's tags alone. It
    /// is only for files that the operator applies.
    #[serde(skip)]
    pub aws_tags: Option<AwsTagOwnership>,
}

/// Tells the tags of a cluster on AWS from other people's.
#[derive(Debug, Clone, PartialEq)]
pub struct AwsTagOwnership {
    /// The key of the tag that has the cluster's id.
    pub id_key: String,
    /// The cluster's id.
    pub id: String,
    /// The tag keys that Windlass's earlier Terraform files may have set. Terraform must still see
    /// them, in order to remove them.
    pub earlier_keys: BTreeSet<String>,
    /// Terraform must also see every key that starts with one of these prefixes.
    pub earlier_prefixes: Vec<String>,
}

impl Module {
    /// Returns an empty module with one of HashiCorp's providers, in this major version. `extra`
    /// has the operator's settings for the provider.
    pub fn of(provider: &str, major: u32, mut settings: Value, extra: &Value) -> Self {
        if let Some(extra) = extra.as_object() {
            for (key, value) in extra {
                settings[key] = value.clone();
            }
        }
        let required = [
            provider.into(),
            format!("hashicorp/{provider}"),
            format!(">= {major}.0, < {}.0", major + 1),
        ];
        Self {
            required: vec![required],
            providers: vec![(provider.into(), settings)],
            ..Self::default()
        }
    }

    /// Requires at least version `major.minor` of the first provider, for a module that uses
    /// settings which earlier releases lack.
    pub fn require_provider(&mut self, major: u32, minor: u32) {
        if let Some([_, _, versions]) = self.required.first_mut() {
            *versions = format!(">= {major}.{minor}, < {}.0", major + 1);
        }
    }

    /// Adds a block whose identity is its type and its label, with a dot between them. `purpose`
    /// says why the cluster has the resource.
    pub fn add(&mut self, kind: &str, label: &str, body: Value, purpose: &str) -> &mut Block {
        let identity = format!("{kind}.{label}");
        let kind = kind.into();
        let label = label.into();
        let purpose = purpose.into();
        self.blocks.push_mut(Block {
            identity,
            kind,
            label,
            body,
            purpose,
            ..Block::default()
        })
    }
}
