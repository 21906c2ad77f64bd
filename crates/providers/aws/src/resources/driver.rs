//! The trait that each kind of resource implements, and the helpers that its implementations share.

use anyhow::{Result, bail};
use async_trait::async_trait;
use serde_json::{Value, json};
use windlass_spec::{ClusterId, ClusterName};
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::kind::Kind;
use crate::properties::{Properties, merged, without_keys};

/// Why a desired resource must not be created.
pub(crate) enum Conflict {
    /// Somebody else's resource has its name.
    NameTaken,
    /// Somebody else's resource does the same job, such as an identical security group rule.
    Equivalent,
}

/// A resource as it was found: its kind, and its properties with `id` and `tags`.
pub(crate) type Found = (Kind, Value);

/// Observes, creates, changes and deletes one kind of resource, and writes it for Terraform. `want`
/// has the desired properties and `have` the observed ones, both with AWS's ids.
#[async_trait(?Send)]
pub(crate) trait Driver {
    /// Returns the properties that AWS can't change on an existing resource.
    fn immutable_properties(&self) -> &'static [&'static str] {
        &[]
    }

    /// Returns whether other resources refer to this kind by an id that AWS chooses.
    fn is_referred_to(&self) -> bool {
        false
    }

    /// Returns the Terraform blocks for one resource. `block` has the properties as its body, and
    /// no type yet. The first block that is returned must keep `block`'s identity, the name by
    /// which other blocks refer to it.
    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block>;

    /// Lists the resources that are tagged with the cluster's name. A kind that is observed
    /// together with another kind lists nothing.
    async fn observe(&self, _client: &ClusterClient) -> Result<Vec<Found>> {
        Ok(Vec::new())
    }

    /// Looks for somebody else's resource that conflicts with a desired one that was not observed.
    async fn find_conflict(
        &self,
        _client: &ClusterClient,
        _want: &Value,
    ) -> Result<Option<Conflict>> {
        Ok(None)
    }

    /// Creates and tags the resource in one call. Returns its `id` and the properties that it has
    /// so far. `update` then sets the rest.
    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value>;

    /// Changes the resource from `have` to `want`, and must be safe to repeat. By default, only the
    /// tags can differ.
    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()>;

    /// Lists other people's resources that keep this one from being deleted, and will not disappear
    /// by themselves.
    async fn blockers(&self, _client: &ClusterClient, _have: &Value) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// The name and id of the cluster that a Terraform block is written for.
pub(crate) struct Owner<'a> {
    pub name: &'a ClusterName,
    pub id: &'a ClusterId,
}

/// Returns the result of `create` for a resource that has all its properties.
pub(super) fn created(id: Option<impl Into<String>>, want: &Value) -> Result<Value> {
    let Some(id) = id else {
        bail!("AWS returned no id for the new resource")
    };
    Ok(merged(want, json!({ "id": id.into() })))
}

/// Returns the result of `create` for a resource that does not have the properties `keys` yet.
pub(super) fn created_without(
    id: Option<impl Into<String>>,
    want: &Value,
    keys: &[&str],
) -> Result<Value> {
    created(id, &without_keys(want, keys))
}

/// Returns the block as a Terraform resource of type `kind`, without the properties `without` and
/// with those of `extra`.
pub(crate) fn as_resource(block: &Block, kind: &str, without: &[&str], extra: Value) -> Block {
    let mut body = merged(
        &without_keys(&block.body, &[without, &["tags"]].concat()),
        extra,
    );
    if !without.contains(&"tags") {
        // A key that ends in `=` is written as an attribute, and not as a nested block.
        body["tags="] = block.body["tags"].clone();
    }
    Block {
        kind: kind.into(),
        body,
        ..block.clone()
    }
}

/// Returns a separate Terraform resource for something that is only a property in the model, such
/// as a route of a route table.
pub(super) fn child_resource(block: &Block, kind: &str, name: &str, body: Value) -> Block {
    let label = if name.is_empty() {
        block.label.clone()
    } else {
        format!("{name}-{}", block.label)
    };
    Block {
        identity: format!("{}+{kind} {name}", block.identity),
        kind: kind.into(),
        label,
        body,
        ..Block::default()
    }
}

/// Returns whether any of the properties `keys` differs, ignoring order and empty values.
pub(super) fn differs(want: &Value, have: &Value, keys: &[&str]) -> bool {
    let selected = |properties: &Value| {
        let mut kept: Value = keys
            .iter()
            .map(|key| (*key, properties[key].clone()))
            .collect();
        crate::properties::normalize(&mut kept);
        kept
    };
    selected(want) != selected(have)
}

/// Returns AWS's id of an observed resource.
pub(super) fn id(have: &Value) -> &str {
    have.text_or_empty("id")
}
