//! Each group's launch template and auto scaling group, and the etcd disks.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use windlass_plan::ResourceId;
use windlass_spec::aws::{MachineGroup, SubnetKind};
use windlass_spec::{Revision, Role, SshKey};

use super::{Model, reference_to};
use crate::kind::Kind;
use crate::properties::{Read, drop_nulls, reshaped, tidy};
use crate::tags;

fn or(value: &Value, default: impl Into<Value>) -> Value {
    if value.is_null() {
        default.into()
    } else {
        value.clone()
    }
}

/// `fields` are the size, type, IOPS, throughput, encryption and key. What AWS would fill in is
/// filled in here.
fn disk(section: &Value, fields: [&str; 6], size: u32) -> [Value; 6] {
    let [given, kind, iops, throughput, is_encrypted, key] = fields.map(|field| &section[field]);
    let is_gp3 = kind.is_null() || kind == "gp3";
    [
        or(given, size),
        or(kind, "gp3"),
        or(iops, is_gp3.then_some(3000)),
        or(throughput, is_gp3.then_some(125)),
        or(is_encrypted, true),
        key.clone(),
    ]
}

fn mapping(
    device: &str,
    [size, kind, iops, throughput, is_encrypted, key]: [Value; 6],
    goes: bool,
) -> Value {
    let ebs = json!({
        "volume_size": size, "volume_type": kind, "iops": iops, "throughput": throughput,
        "encrypted": is_encrypted, "kms_key_id": key, "delete_on_termination": goes,
    });
    json!({ "device_name": device, "ebs": ebs })
}

impl Model<'_> {
    pub(super) fn groups(&mut self) -> Result<()> {
        let key = self.key_pair()?;
        for group in &self.aws.groups {
            let title = self.named(&if group.role == Some(Role::ControlPlane) {
                format!("{}.masters", group.name)
            } else {
                group.name.clone()
            });
            let labels = self.group_labels(group);
            let disks = self.etcd_disks(group);
            let properties = self.template(group, &title, &labels, &key)?;
            let (_, profile) = self.profile(group);
            let needs = profile
                .into_iter()
                .chain(self.ids(&[Kind::KeyPair]))
                .collect::<Vec<_>>();
            self.add(
                Kind::LaunchTemplate.id(&group.name),
                &title,
                properties,
                "how the group's machines are made",
            )
            .needs
            .extend(needs);

            let of_addons = json!(self.needs.group_tags.get(&group.name));
            let of_addons = reshaped(
                &of_addons,
                &[&tags::owned(self.cluster.name.as_str())],
                json!({}),
            );
            let properties = reshaped(
                &self.group(group),
                &[],
                json!({ "name": title, "tags": reshaped(&of_addons, &[], labels) }),
            );
            // A machine that starts before its rules only waits longer, and one before its record
            // can't fill it in.
            let needs = [disks, self.ids(&[Kind::SecurityGroupRule, Kind::DnsRecord])].concat();
            self.add(
                Kind::AutoScalingGroup.id(&group.name),
                &title,
                properties,
                "the group's machines",
            )
            .needs
            .extend(needs);
        }
        Ok(())
    }

    fn key_pair(&mut self) -> Result<Option<String>> {
        let shared_key = self.spec.text("sshKeyName");
        let first = self.cluster.ssh_keys.first();
        let Some(key) = first.filter(|_| shared_key.is_none()) else {
            return Ok(shared_key);
        };
        let name = format!(
            "kubernetes.{}-{}",
            self.cluster.name,
            key.parse::<SshKey>()?.fingerprint()
        );
        let properties = json!({ "key_name": name, "public_key": key.split(' ').take(2).collect::<Vec<_>>().join(" ") });
        self.add(
            Kind::KeyPair.id(&name),
            &name,
            properties,
            "the login of the image's own user",
        );
        Ok(Some(name))
    }

    fn group_labels(&self, group: &MachineGroup) -> Value {
        let roles: &[&str] = match group.role {
            Some(Role::ControlPlane) => &["control-plane", "master"],
            Some(Role::Node) => &["node"],
            None => &["bastion"],
        };
        let mut labels = reshaped(
            &group.spec["cloudLabels"],
            &[],
            json!({ tags::GROUP: group.name }),
        );
        roles
            .iter()
            .for_each(|role| labels[format!("k8s.io/role/{role}")] = json!("1"));
        labels
    }

    fn etcd_disks(&mut self, group: &MachineGroup) -> Vec<ResourceId> {
        let Some(member) = self.member(group).cloned() else {
            return Vec::new();
        };
        let zone = group
            .subnets
            .first()
            .and_then(|name| self.aws.subnet(name))
            .map(|subnet| &subnet.zone);
        let section = |name: &str| {
            self.spec
                .items("etcdClusters")
                .iter()
                .find(|etcd| etcd["name"] == name)
        };
        let mut ids = Vec::new();
        for (name, section) in [
            ("main", Some(section("main").unwrap_or(&Value::Null))),
            ("events", section("events")),
        ] {
            let Some(section) = section else { continue };
            let settings = section
                .items("etcdMembers")
                .iter()
                .find(|listed| listed["instanceGroup"] == group.name)
                .unwrap_or(&Value::Null);
            let fields = [
                "volumeSize",
                "volumeType",
                "volumeIops",
                "volumeThroughput",
                "encryptedVolume",
                "kmsKeyId",
            ];
            let [size, kind, iops, throughput, is_encrypted, key] = disk(settings, fields, 20);
            let mut properties = json!({
                "availability_zone": zone, "size": size, "type": kind, "iops": iops, "throughput": throughput, "encrypted": is_encrypted,
                "kms_key_id": key, "tags": { tags::MEMBER: member, tags::GROUP: group.name, "k8s.io/role/control-plane": "1" },
            });
            // AWS fills in the rest.
            drop_nulls(&mut properties);
            let id = Kind::Volume.id(format!("{member}.etcd-{name}"));
            self.add(
                id.clone(),
                &self.named(&id.name),
                properties,
                "etcd's data, which outlives its machine",
            );
            ids.push(id);
        }
        ids
    }

    fn template(
        &self,
        group: &MachineGroup,
        title: &str,
        labels: &Value,
        key: &Option<String>,
    ) -> Result<Value> {
        let spec = &group.spec;
        let is_control_plane = group.role == Some(Role::ControlPlane);
        let (image, root_device) = self
            .looked_up
            .images
            .get(&group.image)
            .context("an image was not looked up")?;
        let of_root = [
            "Size",
            "Type",
            "Iops",
            "Throughput",
            "Encryption",
            "EncryptionKey",
        ]
        .map(|end| format!("rootVolume{end}"));
        let root = disk(
            spec,
            of_root.each_ref().map(String::as_str),
            if is_control_plane {
                64
            } else {
                group.role.map_or(32, |_| 128)
            },
        );
        let more = spec.items("volumes").iter().map(|volume| {
            mapping(
                volume.text_or_empty("device"),
                disk(
                    volume,
                    ["size", "type", "iops", "throughput", "encrypted", "key"],
                    0,
                ),
                volume["deleteOnTermination"] != false,
            )
        });
        let mut groups = [
            vec![self.security_group(group)],
            spec.texts("additionalSecurityGroups"),
        ]
        .concat();
        groups.extend(
            self.api_section()
                .texts("additionalSecurityGroups")
                .into_iter()
                .filter(|_| is_control_plane),
        );
        let is_private = group
            .subnets
            .iter()
            .filter_map(|name| self.aws.subnet(name))
            .any(|subnet| subnet.kind == SubnetKind::Private);
        let is_public = !is_private && spec["associatePublicIp"] != false;

        let shared = reshaped(&self.labels(title), &[], labels.clone());
        let mut identifying_tags =
            json!({ tags::ID: self.lock.id, tags::MEMBER: self.member(group) });
        if is_control_plane {
            let is_private_zone = self
                .aws
                .location
                .dns
                .as_ref()
                .is_some_and(|zone| zone.is_private);
            let record = |name| {
                format!(
                    "{} {name} {}",
                    self.looked_up.zone,
                    if is_public && !is_private_zone {
                        "public"
                    } else {
                        "private"
                    }
                )
            };
            identifying_tags[tags::RECORD] = json!(
                self.aws
                    .api_name
                    .as_ref()
                    .filter(|_| self.aws.load_balancer.is_none())
                    .map(record)
            );
            identifying_tags[tags::ISSUER] =
                json!(self.aws.issuer.as_ref().map(|issuer| &issuer.store));
        }
        let of_addons = self.needs.group_tags.get(&group.name).into_iter().flatten();
        let of_addons: Value = of_addons
            .filter(|(key, _)| !key.starts_with("k8s.io/cluster-autoscaler/"))
            .map(|(key, value)| (key, value.as_str()))
            .collect();
        let mut properties = json!({
            "name": title,
            "key_name": key,
            "iam_instance_profile": { "name": self.profile(group).0 },
            "block_device_mappings": more.chain([mapping("root", root, true)]).collect::<Vec<_>>(),
            "network_interfaces": { "associate_public_ip_address": is_public, "security_groups": groups },
            "metadata_options": {
                "http_tokens": or(&spec["instanceMetadata"]["httpTokens"], "required"),
                "http_put_response_hop_limit": or(&spec["instanceMetadata"]["httpPutResponseHopLimit"], 1),
            },
            "monitoring": { "enabled": spec["detailedInstanceMonitoring"] == true },
            "ebs_optimized": spec["rootVolumeOptimization"],
            "credit_specification": { "cpu_credits": spec["cpuCredits"] },
            "placement": { "tenancy": spec["tenancy"] },
            "spot_price": spec.text("maxPrice").filter(|_| spec["mixedInstancesPolicy"].is_null()),
            "instance_tags": reshaped(&reshaped(&of_addons, &[], shared.clone()), &[], identifying_tags),
            "volume_tags": shared,
            "tags": { tags::GROUP: group.name },
        });
        tidy(&mut properties);

        // The hash covers neither the agent nor what was looked up, so that neither a new Windlass
        // nor a switch to or from Terraform makes a machine stale.
        let mut settings = properties.clone();
        settings["instance_tags"][tags::RECORD] = json!(
            settings["instance_tags"][tags::RECORD]
                .as_str()
                .map(|record| record.rsplit(' ').take(2).collect::<Vec<_>>())
        );
        let subnets: Vec<_> = group.subnets.iter().map(|name| self.subnet(name)).collect();
        let settings = Revision::of(&json!([
            settings,
            subnets,
            spec["additionalUserData"],
            spec["volumeMounts"],
            self.boot(group)
        ]));
        properties["instance_tags"][tags::MACHINE] =
            json!(format!("{} {settings}", group.machine_type));
        for mapping in properties["block_device_mappings"]
            .as_array_mut()
            .into_iter()
            .flatten()
            .filter(|mapping| mapping["device_name"] == "root")
        {
            mapping["device_name"] = json!(root_device);
        }
        Ok(reshaped(
            &properties,
            &[],
            json!({ "image_id": image, "instance_type": group.machine_type, "user_data": self.user_data(group)? }),
        ))
    }

    /// It has no desired size, which is the autoscaler's.
    fn group(&self, group: &MachineGroup) -> Value {
        let spec = &group.spec;
        let policy = &group.spec["mixedInstancesPolicy"];
        let external = |key| {
            spec.items("externalLoadBalancers")
                .iter()
                .filter_map(|balancer| balancer.text(key))
                .collect::<Vec<_>>()
        };
        let strategy = or(
            &policy["spotAllocationStrategy"],
            if policy["spotInstancePools"].is_null() {
                "price-capacity-optimized"
            } else {
                "lowest-price"
            },
        );
        let types = Some(policy.texts("instances").join(" "))
            .filter(|types| !types.is_empty())
            .unwrap_or(group.machine_type.clone());
        let mixed = json!({
            // As one text, since their order counts.
            "types": types,
            "on_demand_allocation_strategy": or(&policy["onDemandAllocationStrategy"], "prioritized"),
            "on_demand_base_capacity": or(&policy["onDemandBase"], 0),
            "on_demand_percentage_above_base_capacity": or(&policy["onDemandAboveBase"], if spec["maxPrice"].is_null() { 100 } else { 0 }),
            "spot_instance_pools": (strategy == "lowest-price").then(|| or(&policy["spotInstancePools"], 2)),
            "spot_allocation_strategy": strategy,
            "spot_max_price": spec["maxPrice"],
        });
        json!({
            "min_size": group.size,
            "max_size": group.max_size,
            "vpc_zone_identifier": group.subnets.iter().filter_map(|name| self.subnet(name)).collect::<Vec<_>>(),
            "template": reference_to(Kind::LaunchTemplate, &group.name),
            "mixed": (!policy.is_null()).then_some(mixed),
            "capacity_rebalance": spec["capacityRebalance"] == true,
            "max_instance_lifetime": group.max_lifetime_seconds,
            "protect_from_scale_in": spec["instanceProtection"] == true,
            "suspended_processes": spec["suspendProcesses"],
            "load_balancers": external("loadBalancerName"),
            "target_group_arns": ([external("targetGroupArn"), self.target_groups(group.role)].concat()),
            // The handler runs on the control planes, so nobody might be there to let one of them
            // go.
            "waits_for_drain": self.needs.queue.is_some() && group.role == Some(Role::Node),
        })
    }
}
