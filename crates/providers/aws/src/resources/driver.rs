//! What a kind of resource must be able to do, and the helpers that its drivers share.

use anyhow::{Result, bail};
use async_trait::async_trait;
use serde_json::{Value, json};
use windlass_spec::{ClusterId, ClusterName};
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::kind::Kind;
use crate::properties::{Read, reshaped};

/// Why a resource that is wanted, and is not ours, can't be made.
pub(crate) enum Obstacle {
    /// Somebody else's resource has its name.
    Foreign,
    /// It is somebody else's, and does just as well.
    Serves,
}

/// A resource as it was found: its type, and its properties with `id` and `tags`.
pub(crate) type Found = (Kind, Value);

/// Observes, creates, changes and deletes one kind of resource, and writes it for Terraform. `want`
/// has the desired properties and `have` the observed ones, both with AWS's ids.
#[async_trait(?Send)]
pub(crate) trait Driver {
    /// The properties that AWS can't change.
    fn fixed(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether others name it by an id that AWS chooses.
    fn is_referred_to(&self) -> bool {
        false
    }

    /// `block` has the properties as its body, and no type yet. The first that is returned keeps
    /// its identity.
    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block>;

    /// Lists all that have the cluster's name. A kind that is observed with another lists nothing.
    async fn observe(&self, _client: &ClusterClient) -> Result<Vec<Found>> {
        Ok(Vec::new())
    }

    /// This is asked only about a desired resource that was not observed.
    async fn obstacle(&self, _client: &ClusterClient, _want: &Value) -> Result<Option<Obstacle>> {
        Ok(None)
    }

    /// Creates and tags it in one call. Returns its `id` and the properties that it has so far, and
    /// `update` then adds the rest.
    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value>;

    /// This must be safe to repeat. By default only the tags can differ.
    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()>;

    /// What others have made that keeps it from being deleted, and will not go by itself.
    async fn blockers(&self, _client: &ClusterClient, _have: &Value) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// The cluster, as Terraform's forms need it.
pub(crate) struct Owner<'a> {
    pub name: &'a ClusterName,
    pub id: &'a ClusterId,
}

/// What `create` returns for a resource that has all its properties.
pub(super) fn created(id: Option<impl Into<String>>, want: &Value) -> Result<Value> {
    let Some(id) = id else {
        bail!("AWS gave it no id")
    };
    Ok(reshaped(want, &[], json!({ "id": id.into() })))
}

/// What `create` returns for a resource that does not have the properties `keys` yet.
pub(super) fn created_without(
    id: Option<impl Into<String>>,
    want: &Value,
    keys: &[&str],
) -> Result<Value> {
    created(id, &reshaped(want, keys, json!({})))
}

/// The block as a resource of this type, without some properties and with others.
pub(crate) fn as_resource(block: &Block, kind: &str, without: &[&str], more: Value) -> Block {
    let mut body = reshaped(&block.body, &[without, &["tags"]].concat(), more);
    if !without.contains(&"tags") {
        body["tags="] = block.body["tags"].clone();
    }
    Block {
        kind: kind.into(),
        body,
        ..block.clone()
    }
}

/// A resource that Terraform has for a part of this one.
pub(super) fn companion(block: &Block, kind: &str, name: &str, body: Value) -> Block {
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

pub(super) fn differs(want: &Value, have: &Value, keys: &[&str]) -> bool {
    let tidy = |properties: &Value| {
        let mut kept: Value = keys
            .iter()
            .map(|key| (*key, properties[key].clone()))
            .collect();
        crate::properties::tidy(&mut kept);
        kept
    };
    tidy(want) != tidy(have)
}

pub(super) fn id(have: &Value) -> &str {
    have.text_or_empty("id")
}
