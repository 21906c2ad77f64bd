//! The manifest of a new cluster in a cloud, from the flags of `create cluster`.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::shape::{Shape, set};
use super::{Kind, Manifest};
use crate::cluster::Cloud;
use crate::diagnostic::{Code, Diagnostic, Diagnostics};
use crate::names::ClusterName;

const WORLD: [&str; 2] = ["0.0.0.0/0", "::/0"];
/// The network is cut into eighths: one for each zone's machines, and the first for all utility subnets.
const MOST_ZONES: usize = 7;

#[derive(Debug, Clone, Default)]
pub struct CloudShape {
    pub zones: Vec<String>,
    pub region: Option<String>,
    pub control_plane_zones: Vec<String>,
    pub is_private: bool,
    pub has_bastion: bool,
    pub network: Option<Ipv4Net>,
    /// Ids of subnets to borrow, one for each zone.
    pub subnets: Vec<String>,
    pub utility_subnets: Vec<String>,
    pub admin_access: Vec<String>,
    pub ssh_access: Vec<String>,
    pub has_ssh_key: bool,
    /// By dotted path: for the `Cluster`, the control planes and the workers.
    pub fields: [BTreeMap<&'static str, Value>; 3],
}

impl CloudShape {
    pub fn generate(
        &self,
        cloud: Cloud,
        name: &ClusterName,
        shape: &Shape,
    ) -> Result<Manifest, Diagnostics> {
        self.check(cloud, shape)?;
        let (is_zonal, is_managed) = (matches!(cloud, Cloud::Aws | Cloud::Eks), cloud.is_managed());
        let or = |list: &[String], other: Value| if list.is_empty() { other } else { json!(list) };
        let api_access = or(
            &self.admin_access,
            json!(WORLD[..if is_managed { 1 } else { 2 }]),
        );
        let group = |role: &str, size: usize, zones: &[String]| {
            let (machine_type, key) = (
                (cloud == Cloud::Aws).then_some("t3.medium"),
                if is_zonal { "subnets" } else { "zones" },
            );
            let spec = json!({ "role": role, "machineType": machine_type, "minSize": size, "maxSize": size, key: or(zones, Value::Null) });
            with(spec, &self.fields[if role == "Node" { 2 } else { 1 }])
        };
        let zones = if self.control_plane_zones.is_empty() {
            &self.zones
        } else {
            &self.control_plane_zones
        };
        let count = shape
            .control_plane_count
            .map_or(self.control_plane_zones.len().max(1), |count| {
                count as usize
            });
        let mut groups = Vec::new();
        for (index, zone) in zones
            .iter()
            .cycle()
            .take(if is_managed { 0 } else { count.min(8) })
            .enumerate()
        {
            let number = if count > zones.len() {
                format!("-{}", index / zones.len() + 1)
            } else {
                String::new()
            };
            groups.push((
                format!("control-plane-{zone}{number}"),
                group("ControlPlane", 1, std::slice::from_ref(zone)),
            ));
        }
        let member = |(name, _): &(String, _)| json!({ "name": name.trim_start_matches("control-plane-"), "instanceGroup": name });
        let mut spec = json!({
            "cloudProvider": cloud,
            "kubernetesVersion": shape.kubernetes_version,
            "networkCIDR": is_zonal.then(|| self.range()),
            "subnets": if is_zonal { self.subnets() } else { vec![self.regional_subnet()] },
            "topology": { "dns": { "type": "None" } },
            "api": { "loadBalancer": { "type": "Public" } },
            "sshAccess": or(&self.ssh_access, if is_managed { Value::Null } else { self.default_ssh_access(&api_access) }),
            "kubernetesApiAccess": api_access,
            "etcdClusters": [{ "name": "main", "etcdMembers": groups.iter().map(member).collect::<Vec<_>>() }],
        });
        let workers = shape.node_count.map(|count| count as usize);
        if is_managed {
            spec["kubernetesVersion"] = json!(
                shape
                    .kubernetes_version
                    .as_ref()
                    .map_or("portable".into(), |own| format!("1.{}", own.minor()))
            );
            ["topology", "api", "etcdClusters"]
                .iter()
                .for_each(|key| spec[key] = Value::Null);
            groups.push((
                "nodes".into(),
                group("Node", workers.unwrap_or(2), &self.zones),
            ));
        }
        for (index, zone) in self.zones.iter().enumerate().filter(|_| !is_managed) {
            let size = (workers.unwrap_or(self.zones.len()) + self.zones.len() - 1 - index)
                / self.zones.len();
            groups.push((
                format!("nodes-{zone}"),
                group("Node", size, std::slice::from_ref(zone)),
            ));
        }
        groups.extend(self.has_bastion.then(|| {
            (
                "bastions".into(),
                json!({ "role": "Bastion", "minSize": 1, "subnets": self.zones }),
            )
        }));
        let cluster = json!({ "apiVersion": "windlass/v1", "kind": Kind::Cluster, "metadata": { "name": name }, "spec": with(spec, &self.fields[0]) });
        let mut manifest = Manifest::from_values("flags", &[cluster])?;
        for (group, spec) in groups {
            manifest.append(Manifest::part(name, Kind::InstanceGroup, &group, spec)?);
        }
        Ok(manifest)
    }

    /// SSH is open to the world only for somebody who has given a key, even if the API is.
    fn default_ssh_access(&self, api_access: &Value) -> Value {
        if self.has_ssh_key {
            return api_access.clone();
        }
        let ranges: Vec<&String> = self
            .admin_access
            .iter()
            .filter(|range| !range.ends_with("/0"))
            .collect();
        if ranges.is_empty() {
            Value::Null
        } else {
            json!(ranges)
        }
    }

    fn check(&self, cloud: Cloud, shape: &Shape) -> Result<(), Diagnostics> {
        let is_zonal = matches!(cloud, Cloud::Aws | Cloud::Eks);
        let fits = |ids: &Vec<String>| ids.is_empty() || ids.len() == self.zones.len();
        let sizes_control_plane = shape.control_plane_count.is_some()
            || !self.control_plane_zones.is_empty()
            || self.fields[1]
                .iter()
                .any(|(path, value)| !value.is_null() && self.fields[2].get(path) != Some(value));
        let faults = [
            (
                is_zonal && self.zones.is_empty(),
                "--zones is required, as in --zones us-east-1a,us-east-1b",
            ),
            (
                cloud == Cloud::Gce && self.zones.is_empty(),
                "--zones is required, as in --zones us-central1-a",
            ),
            (
                cloud == Cloud::Gke && self.zones.is_empty() && self.region.is_none(),
                "--region or --zones is required",
            ),
            (
                cloud == Cloud::Aks && self.region.is_none(),
                "--region is required, as in --region westeurope",
            ),
            (
                is_zonal && self.region.is_some(),
                "--region follows from --zones here",
            ),
            (
                cloud.is_managed() && sizes_control_plane,
                "the cloud runs this cluster's control plane, so no flag shapes it",
            ),
            (
                self.zones.len() > MOST_ZONES,
                "--zones takes at most 7 zones",
            ),
            (
                !self
                    .control_plane_zones
                    .iter()
                    .all(|zone| self.zones.contains(zone)),
                "--control-plane-zones must be among --zones",
            ),
            (
                is_zonal && (!fits(&self.subnets) || !fits(&self.utility_subnets)),
                "--subnets and --utility-subnets take one id for each of --zones, in their order",
            ),
            (
                !is_zonal && self.subnets.len() + 2 * self.utility_subnets.len() > 1,
                "a subnet spans the region here, so --subnets takes one name, and --utility-subnets none",
            ),
            (
                !self.is_private && (self.has_bastion || !self.utility_subnets.is_empty()),
                "--bastion and --utility-subnets need --topology private",
            ),
            (
                self.range().prefix_len() > 22,
                "--network-cidr must be a /22 or larger",
            ),
        ];
        faults
            .iter()
            .find(|(is_so, _)| *is_so)
            .map_or(Ok(()), |(_, message)| {
                Err(Diagnostic::new(Code::Invalid, *message).into())
            })
    }

    fn regional_subnet(&self) -> Value {
        let region = self.region.as_deref().or(self
            .zones
            .first()
            .map(|zone| zone.rsplit_once('-').map_or(&**zone, |(own, _)| own)));
        let kind = if self.is_private { "Private" } else { "Public" };
        with(
            json!({ "name": region, "region": region, "type": kind, "id": self.subnets.first() }),
            &BTreeMap::new(),
        )
    }

    fn range(&self) -> Ipv4Net {
        self.network.unwrap_or(crate::resolve::DEFAULT_NODES)
    }

    fn subnets(&self) -> Vec<Value> {
        let eighths = |range: Ipv4Net| {
            range
                .subnets(range.prefix_len() + 3)
                .into_iter()
                .flatten()
                .collect::<Vec<_>>()
        };
        let parts = eighths(self.range());
        let of_kind =
            |kind: &str, prefix: &str, ranges: &[Ipv4Net], ids: &[String]| -> Vec<Value> {
                let one = |(index, zone): (usize, &String)| {
                    let mut subnet =
                        json!({ "name": format!("{prefix}{zone}"), "type": kind, "zone": zone });
                    match ids.get(index) {
                        Some(id) => subnet["id"] = json!(id),
                        None => subnet["cidr"] = json!(ranges[index]),
                    }
                    subnet
                };
                self.zones.iter().enumerate().map(one).collect()
            };
        let mut subnets = of_kind(
            if self.is_private { "Private" } else { "Public" },
            "",
            &parts[1..],
            &self.subnets,
        );
        if self.is_private {
            subnets.extend(of_kind(
                "Utility",
                "utility-",
                &eighths(parts[0]),
                &self.utility_subnets,
            ));
        }
        subnets
    }
}

fn with(mut spec: Value, fields: &BTreeMap<&str, Value>) -> Value {
    for (path, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        set(&mut spec, path, value.clone());
    }
    spec.as_object_mut()
        .into_iter()
        .for_each(|fields| fields.retain(|_, value| !value.is_null()));
    spec
}
