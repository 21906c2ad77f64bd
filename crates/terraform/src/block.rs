//! One resource or data source of a module.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windlass_plan::reference::{each_text, pieces, reference};

use crate::hcl;

/// A resource or a data source.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Block {
    /// Windlass's name for the block, which references use. Unlike Terraform's address, it lasts as
    /// long as the cloud's resource.
    pub identity: String,
    /// Terraform's type, such as `aws_vpc` or `data.aws_ami`.
    pub kind: String,
    /// The text from which the second part of the address is derived.
    pub label: String,
    /// The block's attributes. An object is written as a nested block, and so is each object in a
    /// list, unless its key ends in `=`. Nulls are left out.
    pub body: Value,
    /// The identities of the blocks that this one depends on, besides those that its body refers
    /// to.
    pub needs: Vec<String>,
    /// Whether Terraform must never destroy the resource, not even after it has left the module.
    #[serde(rename = "isPrecious")]
    pub prevent_destroy: bool,
    /// Why the cluster has this resource. A plan shows it as the reason for creating it.
    pub purpose: String,
    /// The instance group that the resource is deleted with.
    pub group: Option<String>,
    /// Whether the resource lists instance groups, and so must be updated before one of them can be
    /// deleted.
    pub follows_groups: bool,
    /// How to import the resource if it exists and OpenTofu's state lacks it, as after a killed
    /// run. This is `None` if creating the resource again does no harm.
    #[serde(rename = "whereabouts")]
    pub import_by: Option<ImportBy>,
    /// The attribute that holds the resource's name in the cloud. It is set only by
    /// [`Block::replaced_by_renaming`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_attribute: Option<String>,
    /// Whether somebody may have created the resource by hand, as part of another resource that is
    /// known to be the cluster's. If it exists, it is imported.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_exist: bool,
    /// Whether the resource exists in a condition that the cloud can't repair. It is then destroyed
    /// and created again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_broken: bool,
}

/// How to find an existing resource's id, in order to import it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ImportBy {
    /// The id that `tofu import` takes.
    Id(String),
    /// The body of a data source of the same type, which finds the id.
    Search(Value),
}

/// Returns a reference to an attribute of a block that [`Module::add`](crate::Module::add) has
/// added. It is a placeholder inside a string, which becomes a Terraform expression when the file
/// is written.
pub fn attribute(kind: &str, label: &str, name: &str) -> String {
    reference(format!("{kind}.{label}#{name}"))
}

/// Returns a value that is written without quotes, such as a name in `ignore_changes`.
pub fn expression(text: &str) -> Value {
    json!({ hcl::EXPRESSION: text })
}

impl Block {
    pub fn imported_by(&mut self, id: impl Into<String>) -> &mut Self {
        self.import_by = Some(ImportBy::Id(id.into()));
        self
    }

    /// Marks the resource as one that is deleted with this instance group.
    pub fn of_group(&mut self, group: &str) -> &mut Self {
        self.group = Some(group.into());
        self
    }

    /// Makes Terraform ignore changes to these attributes.
    pub fn ignoring(&mut self, attributes: &[&str]) -> &mut Self {
        self.body["lifecycle"]["ignore_changes"] =
            attributes.iter().map(|name| expression(name)).collect();
        self
    }

    /// Makes Terraform create the replacement before it destroys the old resource. This suits a
    /// resource that gets a new label whenever it can't be updated.
    pub fn create_before_destroy(&mut self) -> &mut Self {
        self.body["lifecycle"]["create_before_destroy"] = json!(true);
        self
    }

    /// Marks a resource whose name, in `attribute`, has a hash of every setting that the cloud
    /// can't change. Its address stays the same, because Terraform creates a replacement before it
    /// destroys the old resource only if both have one address.
    pub fn replaced_by_renaming(&mut self, attribute: &str) -> &mut Self {
        self.name_attribute = Some(attribute.into());
        self.create_before_destroy()
    }

    /// Returns the identities of the blocks that must exist before this one.
    pub fn prerequisites(&self) -> BTreeSet<String> {
        let mut all = BTreeSet::from_iter(self.needs.clone());
        each_text(&mut self.body.clone(), &mut |text| {
            all.extend(
                pieces(text)
                    .filter_map(|(_, target)| target?.split('#').next())
                    .map(str::to_owned),
            );
        });
        all
    }
}
