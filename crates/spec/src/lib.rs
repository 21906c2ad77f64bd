//! What a cluster is meant to be: manifests, diagnostics, defaults and the version catalog.
//!
//! Everything here is pure. Time, randomness and I/O belong to the callers.

mod addons;
mod asset;
pub mod aws;
pub mod catalog;
mod cluster;
mod diagnostic;
mod fields;
pub mod gce;
mod issuer;
mod lock;
mod machine_settings;
pub mod managed;
mod manifest;
mod metal;
mod names;
mod node_config;
mod partition;
mod place;
mod resolve;
mod settings;
mod ssh_key;
mod taint;
pub mod yaml;

pub use addons::{ACCOUNT, AddonItem, Addons, PodNetwork};
pub use asset::{Architecture, Asset, AssetSource, Origin};
pub use cluster::{
    AssetSettings, CgroupDriver, Cloud, Cluster, Download, Group, Instance, KeySettings, Local,
    Network, Role, RollingUpdate, Upkeep,
};
pub use diagnostic::{Code, Diagnostic, Diagnostics, Severity};
pub use fields::{field_reference, parse_amount, parse_duration, schema};
pub use lock::Lock;
pub use manifest::{CloudShape, Document, Kind, LeftOut, Manifest, Settings, Shape, decode, lint};
pub use metal::{Host, Login, Metal};
pub use names::{
    ClusterId, ClusterName, InvalidValue, KubernetesVersion, Revision, Secret, shortened,
};
pub use node_config::{KUBELET_SYSCTLS, MachineTraits, NodeConfig};
pub use place::{DnsZone, Place, RegionalSubnet, Share};
pub use settings::{
    Component, Containerd, FileAsset, Hook, HookAction, NodeSettings, SecretName, UpdatePolicy,
};
pub use ssh_key::SshKey;
pub use taint::Taint;
