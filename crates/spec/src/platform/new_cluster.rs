//! Generates the manifest of a new cluster in a cloud from the flags of `create cluster`.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;
use serde_json::{Value, json};

use super::Platform;
use super::definition::NewClusterRules;
use crate::diagnostic::{Code, Diagnostic, Diagnostics};
use crate::kind::Kind;
use crate::manifest::{Manifest, Shape, set};
use crate::names::ClusterName;
use crate::network::DEFAULT_NODE_RANGE;

const WORLD_IPV4: &str = "0.0.0.0/0";
const WORLD_IPV6: &str = "::/0";
/// The network is cut into eighths: one for each zone's machines, and the first for all utility
/// subnets.
const MAX_ZONES: usize = 7;

/// The values of fields, by dotted path. A null sets nothing.
type Fields = BTreeMap<&'static str, Value>;

/// The values of the flags that apply only to clouds, such as `--zones` and `--topology`.
#[derive(Debug, Clone, Default)]
pub struct CloudShape {
    pub zones: Vec<String>,
    pub region: Option<String>,
    pub control_plane_zones: Vec<String>,
    /// Whether the machines are in private subnets, if `--topology` says.
    pub is_private: Option<bool>,
    pub has_bastion: bool,
    /// The value of `--network-cidr`.
    pub network: Option<Ipv4Net>,
    /// The ids of shared subnets, one for each zone.
    pub subnets: Vec<String>,
    pub utility_subnets: Vec<String>,
    /// The ranges that may reach the API. The list is empty if the flag was not given.
    pub admin_access: Vec<String>,
    pub ssh_access: Vec<String>,
    pub has_ssh_key: bool,
    /// The fields that other flags set below the Cluster's `spec`. The next two members do the same
    /// for the groups of control planes and of workers.
    pub cluster_fields: Fields,
    pub control_plane_fields: Fields,
    pub worker_fields: Fields,
}

struct NewGroup {
    name: String,
    spec: Value,
}

impl CloudShape {
    /// Returns the new cluster's manifest. `shape` has the sizes and the version, whose flags apply
    /// to every platform.
    pub fn generate(
        &self,
        platform: Platform,
        name: &ClusterName,
        shape: &Shape,
    ) -> Result<Manifest, Diagnostics> {
        let invalid = |message: &str| Diagnostics::from(Diagnostic::new(Code::Invalid, message));
        let Some(rules) = &platform.definition().new_cluster else {
            return Err(invalid(&format!(
                "cloud flags such as --zones do not apply to --cloud {platform}"
            )));
        };
        self.check(platform, rules, shape).map_err(invalid)?;
        let mut spec = json!({
            "cloudProvider": platform,
            "kubernetesVersion": shape.kubernetes_version,
            "networkCIDR": rules.has_zonal_subnets.then(|| self.range()),
            "subnets": if rules.has_zonal_subnets { self.zonal_subnets(rules) } else { vec![self.regional_subnet(rules)] },
        });
        let mut groups = if platform.is_managed() {
            self.fill_managed(&mut spec, rules, shape)
        } else {
            self.fill_self_hosted(&mut spec, rules, shape)
        };
        if self.has_bastion {
            groups.push(NewGroup {
                name: "bastions".into(),
                spec: json!({ "role": "Bastion", "minSize": 1, "subnets": self.zones }),
            });
        }
        let cluster = json!({
            "apiVersion": "windlass/v1",
            "kind": Kind::Cluster,
            "metadata": { "name": name },
            "spec": with_fields(spec, &self.cluster_fields),
        });
        let mut manifest = Manifest::from_values("flags", &[cluster])?;
        for group in groups {
            manifest.append(Manifest::part(
                name,
                Kind::InstanceGroup,
                &group.name,
                group.spec,
            )?);
        }
        Ok(manifest)
    }

    /// Completes the cluster's `spec`, and returns its one pool.
    fn fill_managed(
        &self,
        spec: &mut Value,
        rules: &NewClusterRules,
        shape: &Shape,
    ) -> Vec<NewGroup> {
        spec["kubernetesVersion"] = match &shape.kubernetes_version {
            Some(version) => json!(format!("1.{}", version.minor())),
            None => json!("portable"),
        };
        // These null keys reserve the positions of fields that flags may add, so that all manifests
        // list their fields in the same order.
        spec["topology"] = Value::Null;
        spec["api"] = Value::Null;
        spec["sshAccess"] = list_or(&self.ssh_access, Value::Null);
        spec["kubernetesApiAccess"] = list_or(&self.admin_access, json!([WORLD_IPV4]));
        let size = shape.node_count.unwrap_or(2) as usize;
        vec![NewGroup {
            name: "nodes".into(),
            spec: with_fields(
                group_spec(rules, "Node", size, &self.zones),
                &self.worker_fields,
            ),
        }]
    }

    /// Completes the cluster's `spec`, and returns a group for each control plane and one of
    /// workers for each zone.
    fn fill_self_hosted(
        &self,
        spec: &mut Value,
        rules: &NewClusterRules,
        shape: &Shape,
    ) -> Vec<NewGroup> {
        let mut groups = self.control_planes(rules, shape);
        let member = |group: &NewGroup| json!({ "name": group.name.trim_start_matches("control-plane-"), "instanceGroup": group.name });
        let api_access = list_or(&self.admin_access, json!([WORLD_IPV4, WORLD_IPV6]));
        spec["topology"] = json!({ "dns": { "type": "None" } });
        spec["api"] = json!({ "loadBalancer": { "type": "Public" } });
        spec["sshAccess"] = list_or(&self.ssh_access, self.default_ssh_access(&api_access));
        spec["kubernetesApiAccess"] = api_access;
        spec["etcdClusters"] = json!([{ "name": "main", "etcdMembers": groups.iter().map(member).collect::<Vec<_>>() }]);

        let zone_count = self.zones.len();
        let workers = shape.node_count.map_or(zone_count, |count| count as usize);
        for (index, zone) in self.zones.iter().enumerate() {
            // The first zones get the remainder.
            let size = (workers + zone_count - 1 - index) / zone_count;
            let spec = group_spec(rules, "Node", size, std::slice::from_ref(zone));
            groups.push(NewGroup {
                name: format!("nodes-{zone}"),
                spec: with_fields(spec, &self.worker_fields),
            });
        }
        groups
    }

    /// Returns a group of size 1 for each control plane, spread over the zones.
    fn control_planes(&self, rules: &NewClusterRules, shape: &Shape) -> Vec<NewGroup> {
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
        // Eight are enough for the manifest's checks to report that there are more than seven.
        for (index, zone) in zones.iter().cycle().take(count.min(8)).enumerate() {
            let number = if count > zones.len() {
                format!("-{}", index / zones.len() + 1)
            } else {
                String::new()
            };
            let spec = group_spec(rules, "ControlPlane", 1, std::slice::from_ref(zone));
            groups.push(NewGroup {
                name: format!("control-plane-{zone}{number}"),
                spec: with_fields(spec, &self.control_plane_fields),
            });
        }
        groups
    }

    /// Whether the nodes go in private subnets. Without `--topology`, they do only if the platform
    /// needs that for an API that `--admin-access` restricts.
    fn has_private_nodes(&self, rules: &NewClusterRules) -> bool {
        let is_restricted = !self.admin_access.is_empty()
            && self.admin_access.iter().all(|range| range != WORLD_IPV4);
        self.is_private
            .unwrap_or(rules.restricted_api_needs_private_nodes && is_restricted)
    }

    fn subnet_type(&self, rules: &NewClusterRules) -> &'static str {
        if self.has_private_nodes(rules) {
            "Private"
        } else {
            "Public"
        }
    }

    /// The value of `sshAccess` without `--ssh-access`. With an SSH key, it is the same as
    /// `api_access`. Without a key, it leaves out the ranges that cover the whole internet.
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

    /// Returns an error for the first flag, or combination of flags, that can't work.
    fn check(
        &self,
        platform: Platform,
        rules: &NewClusterRules,
        shape: &Shape,
    ) -> Result<(), &'static str> {
        (rules.check_location)(self)?;
        let is_zonal = rules.has_zonal_subnets;
        let fits = |ids: &Vec<String>| ids.is_empty() || ids.len() == self.zones.len();
        let sizes_control_plane = shape.control_plane_count.is_some()
            || !self.control_plane_zones.is_empty()
            || self.control_plane_fields.iter().any(|(path, value)| {
                !value.is_null() && self.worker_fields.get(path) != Some(value)
            });
        let problems = [
            (
                platform.is_managed() && sizes_control_plane,
                "the control-plane flags do not apply, because the cloud runs this cluster's control plane",
            ),
            (
                self.zones.len() > MAX_ZONES,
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
                "on this cloud a subnet spans the region, so --subnets takes one name, and --utility-subnets does not apply",
            ),
            (
                !self.has_private_nodes(rules)
                    && (self.has_bastion || !self.utility_subnets.is_empty()),
                "--bastion and --utility-subnets need --topology private",
            ),
            (
                self.range().prefix_len() > 22,
                "--network-cidr must be a /22 or larger",
            ),
        ];
        match problems.into_iter().find(|(applies, _)| *applies) {
            Some((_, message)) => Err(message),
            None => Ok(()),
        }
    }

    fn regional_subnet(&self, rules: &NewClusterRules) -> Value {
        let region_of_zone = self.zones.first().map(|zone| {
            zone.rsplit_once('-')
                .map_or(zone.as_str(), |(region, _)| region)
        });
        let region = self.region.as_deref().or(region_of_zone);
        let kind = self.subnet_type(rules);
        with_fields(
            json!({ "name": region, "region": region, "type": kind, "id": self.subnets.first() }),
            &BTreeMap::new(),
        )
    }

    fn range(&self) -> Ipv4Net {
        self.network.unwrap_or(DEFAULT_NODE_RANGE)
    }

    /// Returns a subnet for each zone and, if the nodes are private, a utility subnet for each too.
    fn zonal_subnets(&self, rules: &NewClusterRules) -> Vec<Value> {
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
        let mut subnets = of_kind(self.subnet_type(rules), "", &parts[1..], &self.subnets);
        if self.has_private_nodes(rules) {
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

fn group_spec(rules: &NewClusterRules, role: &str, size: usize, zones: &[String]) -> Value {
    // A zonal subnet is named after its zone.
    let key = if rules.has_zonal_subnets {
        "subnets"
    } else {
        "zones"
    };
    json!({ "role": role, "machineType": rules.machine_type, "minSize": size, "maxSize": size, key: list_or(zones, Value::Null) })
}

fn list_or(list: &[String], default: Value) -> Value {
    if list.is_empty() {
        default
    } else {
        json!(list)
    }
}

/// Sets `fields` in `spec`, and drops the keys that are still null.
fn with_fields(mut spec: Value, fields: &Fields) -> Value {
    for (path, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        set(&mut spec, path, value.clone());
    }
    if let Some(entries) = spec.as_object_mut() {
        entries.retain(|_, value| !value.is_null());
    }
    spec
}
