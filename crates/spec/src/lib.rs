//! What a cluster is meant to be: manifests, diagnostics, defaults and the version catalog.
//!
//! Everything here is pure. Time, randomness and I/O belong to the callers.

mod asset;
pub mod catalog;
mod cluster;
mod diagnostic;
mod lock;
mod manifest;
mod names;
mod node_config;
mod resolve;
mod taint;
pub mod yaml;

pub use asset::{Architecture, Asset, AssetSource, Origin};
pub use cluster::{AssetSettings, CgroupDriver, Cloud, Cluster, Group, Instance, Kubelet, Local, Network, Role};
pub use diagnostic::{Code, Diagnostic, Diagnostics, Severity};
pub use lock::Lock;
pub use manifest::{Document, Kind, Manifest, Shape, field_reference};
pub use names::{ClusterId, ClusterName, InvalidValue, KubernetesVersion, Revision, Secret};
pub use node_config::{Flags, MachineTraits, NodeConfig};
pub use taint::Taint;
