//! The types of resource.

pub(crate) mod balancers;
pub(crate) mod dns;
pub(crate) mod firewall;
pub(crate) mod groups;
pub(crate) mod iam;
pub(crate) mod network;
pub(crate) mod notices;
pub(crate) mod subnets;
pub(crate) mod templates;
pub(crate) mod volumes;
pub(crate) mod zone_associations;

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use aws_sdk_ec2::types::Filter;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use windlass_plan::ResourceId;
use windlass_spec::aws::Place;
use windlass_spec::{ClusterId, ClusterName};
use windlass_terraform::Block;

use crate::api::{Api, tagged};
use crate::properties::{Read, reshaped};
use crate::tags;

/// One cluster's part of an account.
pub(crate) struct Scope {
    pub api: Api,
    pub name: ClusterName,
    pub id: ClusterId,
    pub place: Place,
    /// The id and the name.
    pub zone: OnceCell<(String, String)>,
    /// What was observed or made, by identity, with AWS's own ids in it.
    pub known: RefCell<HashMap<String, Value>>,
}

impl Scope {
    /// By name and not by id, so that what another cluster of this name has made is seen too.
    pub fn filter(&self) -> Filter {
        tagged(tags::CLUSTER, self.name.as_str())
    }

    pub fn is_ours(&self, tags: &Value) -> bool {
        tags[tags::ID] == self.id.as_str()
    }

    /// For what can't have tags, and is known to be ours in another way.
    pub fn claim(&self, name: &str) -> Value {
        json!({ tags::ID: self.id, tags::RESOURCE: name })
    }
}

/// Why a resource that is wanted, and is not ours, can't be made.
pub(crate) enum Obstacle {
    Foreign,
    /// It is somebody else's, and does just as well.
    Serves,
}

/// A resource as it was found: its type, and its properties with `id` and `tags`.
pub(crate) type Found = (&'static str, Value);

#[async_trait(?Send)]
pub(crate) trait Kind {
    fn name(&self) -> &'static str;

    /// The properties that AWS can't change.
    fn fixed(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether others name it by an id that AWS chooses.
    fn is_referred_to(&self) -> bool {
        false
    }

    /// `block` has the properties as its body, and no type yet. The first that is returned keeps its identity.
    fn terraform(&self, block: Block, scope: &Owner) -> Vec<Block>;

    /// All that have the cluster's name. One type may observe its parts too.
    async fn observe(&self, _scope: &Scope) -> Result<Vec<Found>> {
        Ok(Vec::new())
    }

    /// Asked only of one that was not observed.
    async fn obstacle(&self, _scope: &Scope, _want: &Value) -> Result<Option<Obstacle>> {
        Ok(None)
    }

    /// One call, which gives it its tags too. Returns its `id`, and those properties that `update` must know it has.
    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value>;

    /// Safe to repeat. By default only the tags can differ.
    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        scope.api.retag(want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()>;

    /// What others have made that keeps it from being deleted, and will not go by itself.
    async fn blockers(&self, _scope: &Scope, _have: &Value) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

/// The cluster, as Terraform's forms need it.
pub(crate) struct Owner<'a> {
    pub name: &'a ClusterName,
    pub id: &'a ClusterId,
}

pub(crate) const KINDS: [&dyn Kind; 24] = [
    &network::Vpc,
    &network::Range,
    &network::Gateway,
    &network::Address,
    &network::Nat,
    &subnets::RouteTable,
    &subnets::Subnet,
    &firewall::SecurityGroup,
    &firewall::Rule,
    &iam::Issuer,
    &iam::Role,
    &iam::Profile,
    &balancers::TargetGroup,
    &balancers::Balancer,
    &balancers::Listener,
    &crate::leftovers::ClassicBalancer,
    &dns::Record,
    &zone_associations::ZoneAssociation,
    &notices::Queue,
    &notices::EventRule,
    &volumes::Volume,
    &templates::KeyPair,
    &templates::Template,
    &groups::Group,
];

pub(crate) fn kind_of(id: &ResourceId) -> Result<&'static dyn Kind> {
    KINDS
        .into_iter()
        .find(|kind| kind.name() == id.kind)
        .with_context(|| format!("AWS has no {}", id.kind))
}

/// What `create` returns for one that needs no more.
fn made(id: Option<impl Into<String>>, want: &Value) -> Result<Value> {
    let Some(id) = id else {
        bail!("AWS gave it no id")
    };
    Ok(reshaped(want, &[], json!({ "id": id.into() })))
}

/// The same, for one that does not have these properties yet.
fn made_without(id: Option<impl Into<String>>, want: &Value, keys: &[&str]) -> Result<Value> {
    made(id, &reshaped(want, keys, json!({})))
}

/// The block as a resource of this type, without some properties and with others.
pub(crate) fn shaped(block: &Block, kind: &str, without: &[&str], more: Value) -> Block {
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
fn part(block: &Block, kind: &str, name: &str, body: Value) -> Block {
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

fn differs(want: &Value, have: &Value, keys: &[&str]) -> bool {
    let tidy = |own: &Value| {
        let mut kept: Value = keys.iter().map(|key| (*key, own[key].clone())).collect();
        crate::properties::tidy(&mut kept);
        kept
    };
    tidy(want) != tidy(have)
}

fn id(have: &Value) -> &str {
    have.word("id")
}
