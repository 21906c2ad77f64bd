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
    /// The name that references use. Unlike the address, it lasts as long as the cloud's resource.
    pub identity: String,
    /// Terraform's type, such as `aws_vpc` or `data.aws_ami`.
    pub kind: String,
    /// The second part of its address is made from this.
    pub label: String,
    /// A mapping is a nested block, and so is each mapping in a list, unless its key ends in `=`.
    /// Nulls are left out.
    pub body: Value,
    /// The identities that it depends on, besides those that its body refers to.
    pub needs: Vec<String>,
    /// Terraform must never destroy it, not even once it has left the module.
    #[serde(rename = "isPrecious")]
    pub prevent_destroy: bool,
    /// Why the cluster has it.
    pub purpose: String,
    /// The instance group that it goes with.
    pub group: Option<String>,
    /// It lists groups, so it must change before one of them can go.
    pub follows_groups: bool,
    /// How to import it if it exists and no state has it. This is absent if creating it again
    /// does no harm.
    #[serde(rename = "whereabouts")]
    pub import_by: Option<ImportBy>,
    /// The attribute with its name in the cloud, if it is replaced by being given another name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_attribute: Option<String>,
    /// It is part of a resource that is known to be ours, and somebody may have created it by hand.
    /// If so, it is imported.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_exist: bool,
    /// It exists, and the cloud can't repair it. It is destroyed and created again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_broken: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ImportBy {
    /// The id that `tofu import` takes.
    Id(String),
    /// The body of a data source of the same type, which finds the id.
    Search(Value),
}

/// A reference to an attribute of what [`Module::add`] has added.
pub fn attribute(kind: &str, label: &str, name: &str) -> String {
    reference(format!("{kind}.{label}#{name}"))
}

/// A value that is written as it is, such as a name in `ignore_changes`.
pub fn expression(text: &str) -> Value {
    json!({ hcl::EXPRESSION: text })
}

impl Block {
    pub fn imported_by(&mut self, id: impl Into<String>) -> &mut Self {
        self.import_by = Some(ImportBy::Id(id.into()));
        self
    }

    pub fn of_group(&mut self, group: &str) -> &mut Self {
        self.group = Some(group.into());
        self
    }

    pub fn ignoring(&mut self, attributes: &[&str]) -> &mut Self {
        self.body["lifecycle"]["ignore_changes"] =
            attributes.iter().map(|name| expression(name)).collect();
        self
    }

    /// This suits a resource that gets a new label whenever it can't be changed. Its successor is
    /// created and put to use before it is destroyed.
    pub fn create_before_destroy(&mut self) -> &mut Self {
        self.body["lifecycle"]["create_before_destroy"] = json!(true);
        self
    }

    /// This suits a resource whose name, in `attribute`, has a hash of all that the cloud can't
    /// change. Its address stays the same, because Terraform creates a successor before it destroys
    /// the old resource only if both have one address.
    pub fn replaced_by_renaming(&mut self, attribute: &str) -> &mut Self {
        self.name_attribute = Some(attribute.into());
        self.create_before_destroy()
    }

    /// The identities of the blocks that must exist before this one.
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
