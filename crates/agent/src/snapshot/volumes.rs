//! Reading a PersistentVolume as etcd stores it, for a restore that has no API server to ask.
//!
//! The messages have only the fields that say where the data is, under their numbers in Kubernetes'
//! `generated.proto`.

use prost::Message;
use serde::Serialize;
use serde_json::{Value, json};

/// What precedes an object in protobuf. An object that is encrypted starts with `k8s:enc:` instead.
const MAGIC: &[u8] = b"k8s\0";

#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = "2")]
    volume: Option<Volume>,
}

#[derive(Message, Serialize)]
struct Volume {
    #[prost(message, optional, tag = "1")]
    metadata: Option<Metadata>,
    #[prost(message, optional, tag = "2")]
    spec: Option<Spec>,
    #[prost(message, optional, tag = "3")]
    status: Option<Status>,
}

#[derive(Message, Serialize)]
struct Metadata {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Message, Serialize)]
struct Status {
    #[prost(string, tag = "1")]
    phase: String,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    #[prost(message, optional, tag = "2")]
    #[serde(flatten)]
    source: Option<Source>,
    #[prost(message, optional, tag = "4")]
    claim_ref: Option<Reference>,
    #[prost(string, tag = "5")]
    persistent_volume_reclaim_policy: String,
    #[prost(message, optional, tag = "9")]
    node_affinity: Option<Affinity>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Source {
    #[prost(message, optional, tag = "3")]
    host_path: Option<Folder>,
    #[prost(message, optional, tag = "20")]
    local: Option<Folder>,
    #[prost(message, optional, tag = "22")]
    csi: Option<Csi>,
}

#[derive(Message, Serialize)]
struct Folder {
    #[prost(string, tag = "1")]
    path: String,
}

#[derive(Message, Serialize)]
struct Csi {
    #[prost(string, tag = "1")]
    driver: String,
}

#[derive(Message, Serialize)]
struct Reference {
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(string, tag = "3")]
    name: String,
}

#[derive(Message, Serialize)]
struct Affinity {
    #[prost(message, optional, tag = "1")]
    required: Option<Selector>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Selector {
    #[prost(message, repeated, tag = "1")]
    node_selector_terms: Vec<Term>,
}

#[derive(Message, Serialize)]
#[serde(rename_all = "camelCase")]
struct Term {
    #[prost(message, repeated, tag = "1")]
    match_expressions: Vec<Requirement>,
    #[prost(message, repeated, tag = "2")]
    match_fields: Vec<Requirement>,
}

#[derive(Message, Serialize)]
struct Requirement {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    operator: String,
    #[prost(string, repeated, tag = "3")]
    values: Vec<String>,
}

/// Returns the volume as the API would give it in JSON, or `None` if it is encrypted or damaged,
/// which must not stop a restore.
pub(crate) fn decode(stored: &[u8]) -> Option<Value> {
    Some(json!(
        Envelope::decode(stored.strip_prefix(MAGIC)?).ok()?.volume?
    ))
}
