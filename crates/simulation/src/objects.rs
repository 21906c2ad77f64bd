//! The Kubernetes objects in etcd, and their JSON.
//!
//! Every cluster has a ReplicaSet under a PodDisruptionBudget, a critical DaemonSet and a Secret,
//! all in one namespace. The controllers work on small structs, since they run at every tick.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};
use windlass_pki::EncryptionKey;

use crate::keys::ControlPlaneKeys;

pub const NAMESPACE: &str = "default";
pub const WEB_REPLICAS: usize = 2;
pub const WEB_MIN_AVAILABLE: usize = 1;
pub const FIRST_SECRET: &str = "password";
/// Taints and annotations with this prefix are Windlass's, and last only as long as a roll.
const OUR_PREFIX: &str = "windlass/";

#[derive(Clone, PartialEq)]
pub struct Objects {
    pub nodes: BTreeMap<String, Node>,
    pub pods: BTreeMap<String, Pod>,
    /// The key that each Secret is encrypted with.
    pub secrets: BTreeMap<String, EncryptionKey>,
    /// The node that has the data of each local PersistentVolume.
    pub local_volumes: BTreeMap<String, String>,
    pub root_ca: RootCa,
}

#[derive(Debug, Clone, PartialEq, Default)]
pub struct Node {
    pub uid: u32,
    pub annotations: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub is_cordoned: bool,
    pub is_ready: bool,
    pub address: Option<Ipv4Addr>,
}

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Taint {
    pub key: String,
    pub effect: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// The ReplicaSet, which has the PodDisruptionBudget.
    Web,
    /// The DaemonSet.
    Daemon,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Pod {
    pub workload: Workload,
    pub node: Option<String>,
    pub is_ready: bool,
    pub created_at: Timestamp,
    pub deleted_at: Option<Timestamp>,
}

/// The ConfigMap `kube-root-ca.crt`, from which a pod reads the CAs when it starts.
#[derive(Clone, PartialEq)]
pub struct RootCa {
    pub bundle: Arc<str>,
    pub ca_names: Vec<String>,
    pub created_at: Timestamp,
    pub written_at: Timestamp,
}

/// An object of any kind, as the API serves it.
#[derive(Clone, PartialEq)]
pub enum Object {
    Node(Node),
    Pod(Pod),
    Controller(Workload),
    DisruptionBudget { healthy: usize },
    Secret(EncryptionKey),
    LocalVolume { node: String },
    RootCa(RootCa),
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Web => "web",
            Self::Daemon => "daemon",
        }
    }

    fn controller_kind(self) -> &'static str {
        match self {
            Self::Web => "ReplicaSet",
            Self::Daemon => "DaemonSet",
        }
    }

    fn pod_spec(self) -> Value {
        let token = json!({ "serviceAccountToken": { "path": "token" } });
        let mut spec = json!({
            "containers": [{ "name": "main" }],
            "volumes": [{ "name": "api", "projected": { "sources": [token] } }],
        });
        if self == Self::Daemon {
            spec["priorityClassName"] = json!("system-node-critical");
        }
        spec
    }
}

impl Node {
    pub fn has_our_annotation(&self) -> bool {
        self.annotations
            .keys()
            .any(|key| key.starts_with(OUR_PREFIX))
    }

    pub fn has_our_taint(&self) -> bool {
        self.taints
            .iter()
            .any(|taint| taint.key.starts_with(OUR_PREFIX))
    }
}

impl Pod {
    pub fn is_healthy_replica(&self) -> bool {
        self.workload == Workload::Web && self.is_ready && self.deleted_at.is_none()
    }
}

impl Objects {
    pub fn new(keys: &ControlPlaneKeys, now: Timestamp) -> Self {
        Self {
            nodes: BTreeMap::new(),
            pods: BTreeMap::new(),
            secrets: [(FIRST_SECRET.into(), keys.encryption_keys[0].clone())].into(),
            local_volumes: BTreeMap::new(),
            root_ca: RootCa {
                bundle: keys.ca_bundle.as_str().into(),
                ca_names: keys.tls.trusted_cas.clone(),
                created_at: now,
                written_at: now,
            },
        }
    }

    pub fn healthy_replicas(&self) -> usize {
        let pods = self.pods.values();
        pods.filter(|pod| pod.is_healthy_replica()).count()
    }

    /// Returns every object with its name.
    pub fn all(&self) -> Vec<(&str, Object)> {
        let healthy = self.healthy_replicas();
        let mut all = vec![
            ("web", Object::Controller(Workload::Web)),
            ("daemon", Object::Controller(Workload::Daemon)),
            ("web", Object::DisruptionBudget { healthy }),
            ("kube-root-ca.crt", Object::RootCa(self.root_ca.clone())),
        ];
        for (name, node) in &self.nodes {
            all.push((name, Object::Node(node.clone())));
        }
        for (name, pod) in &self.pods {
            all.push((name, Object::Pod(pod.clone())));
        }
        for (name, key) in &self.secrets {
            all.push((name, Object::Secret(key.clone())));
        }
        for (name, node) in &self.local_volumes {
            all.push((name, Object::LocalVolume { node: node.clone() }));
        }
        all
    }
}

impl Object {
    /// Returns the name of its collection in a URL.
    pub fn resource(&self) -> &'static str {
        match self {
            Self::Node(_) => "nodes",
            Self::Pod(_) => "pods",
            Self::Controller(Workload::Web) => "replicasets",
            Self::Controller(Workload::Daemon) => "daemonsets",
            Self::DisruptionBudget { .. } => "poddisruptionbudgets",
            Self::Secret(_) => "secrets",
            Self::LocalVolume { .. } => "persistentvolumes",
            Self::RootCa(_) => "configmaps",
        }
    }

    pub fn to_json(&self, name: &str) -> Value {
        let mut object = match self {
            Self::Node(node) => node_json(name, node),
            Self::Pod(pod) => pod_json(name, pod),
            Self::Controller(workload) => controller_json(*workload),
            Self::DisruptionBudget { healthy } => disruption_budget_json(*healthy),
            Self::Secret(_) => json!({ "apiVersion": "v1", "kind": "Secret", "type": "Opaque" }),
            Self::LocalVolume { node } => local_volume_json(name, node),
            Self::RootCa(root_ca) => json!({
                "metadata": {
                    "creationTimestamp": in_seconds(root_ca.created_at),
                    "managedFields": [{ "time": in_seconds(root_ca.written_at) }],
                },
                "data": { "ca.crt": &*root_ca.bundle },
            }),
        };
        object["metadata"]["name"] = json!(name);
        if !matches!(self, Self::Node(_) | Self::LocalVolume { .. }) {
            object["metadata"]["namespace"] = json!(NAMESPACE);
        }
        object
    }
}

/// Rounds a time down to whole seconds, as the API does. That matters to code that compares such
/// times.
pub fn in_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).expect("a time in range")
}

fn ready_condition(is_ready: bool) -> Value {
    json!([{ "type": "Ready", "status": if is_ready { "True" } else { "False" } }])
}

fn node_json(name: &str, node: &Node) -> Value {
    let mut status = json!({ "conditions": ready_condition(node.is_ready) });
    if let Some(address) = node.address {
        status["addresses"] = json!([{ "type": "InternalIP", "address": address }]);
    }
    json!({
        "metadata": {
            "uid": node.uid.to_string(),
            "labels": { "kubernetes.io/hostname": name },
            "annotations": node.annotations,
        },
        "spec": { "unschedulable": node.is_cordoned, "taints": node.taints },
        "status": status,
    })
}

fn pod_json(name: &str, pod: &Pod) -> Value {
    let workload = pod.workload.name();
    let mut spec = pod.workload.pod_spec();
    spec["nodeName"] = json!(pod.node);
    json!({
        "metadata": {
            "uid": name,
            "creationTimestamp": in_seconds(pod.created_at),
            "deletionTimestamp": pod.deleted_at.map(in_seconds),
            "labels": { "app": workload, "pod-template-hash": workload },
            "ownerReferences": [{
                "apiVersion": "apps/v1",
                "kind": pod.workload.controller_kind(),
                "name": workload,
                "uid": workload,
                "controller": true,
            }],
        },
        "spec": spec,
        "status": {
            "phase": if pod.node.is_some() { "Running" } else { "Pending" },
            "conditions": ready_condition(pod.is_ready),
        },
    })
}

fn controller_json(workload: Workload) -> Value {
    let mut spec = json!({
        "selector": { "matchLabels": { "app": workload.name() } },
        "template": { "spec": workload.pod_spec() },
    });
    if workload == Workload::Web {
        spec["replicas"] = json!(WEB_REPLICAS);
    }
    json!({
        "apiVersion": "apps/v1",
        "kind": workload.controller_kind(),
        "metadata": { "uid": workload.name() },
        "spec": spec,
    })
}

fn disruption_budget_json(healthy: usize) -> Value {
    json!({
        "spec": {
            "minAvailable": WEB_MIN_AVAILABLE,
            "selector": { "matchLabels": { "app": Workload::Web.name() } },
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
        "status": {
            "currentHealthy": healthy,
            "desiredHealthy": WEB_MIN_AVAILABLE,
            "expectedPods": WEB_REPLICAS,
            "disruptionsAllowed": healthy.saturating_sub(WEB_MIN_AVAILABLE),
        },
    })
}

fn local_volume_json(name: &str, node: &str) -> Value {
    let on_node = json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": [node] });
    json!({
        "metadata": { "name": name },
        "spec": {
            "claimRef": { "namespace": NAMESPACE, "name": name },
            "local": { "path": "/data" },
            "nodeAffinity": {
                "required": { "nodeSelectorTerms": [{ "matchExpressions": [on_node] }] },
            },
        },
        "status": { "phase": "Bound" },
    })
}
