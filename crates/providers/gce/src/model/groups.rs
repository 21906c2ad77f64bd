//! Templates, a managed group for each zone of a group, and etcd's disks.

use anyhow::Result;
use serde_json::{Value, json};
use windlass_spec::gce::{self, Fleet};
use windlass_spec::{PodNetwork, Revision, Role, Share, shortened};
use windlass_terraform::attribute;

use super::{Inputs, MANAGER, Model, TEMPLATE, labels};
use crate::api::{items, word};
use crate::names;

/// These have accelerators built in, so their machines can't be moved for maintenance.
const ACCELERATED: [&str; 6] = ["a2-", "a3-", "a4-", "a4x-", "g2-", "g4-"];

pub(super) fn manager_label(fleet: &Fleet, share: &Share) -> String {
    format!("{}-{}", fleet.name, share.letter())
}

/// A control plane's disk for its member of one etcd cluster.
pub(crate) struct EtcdDisk<'a> {
    etcd: &'static str,
    pub disk_type: &'a str,
    /// In GiB.
    pub size: u64,
    /// The member, as the manifest lists it.
    settings: &'a Value,
}

/// `spec` is the cluster's, and `fleet` a control plane's group.
pub(crate) fn etcd_disks<'a>(spec: &'a Value, gce: &gce::Gce, fleet: &Fleet) -> Vec<EtcdDisk<'a>> {
    let mut disks = Vec::new();
    for etcd in ["main", "events"] {
        let listed = items(&spec["etcdClusters"]).find(|cluster| cluster["name"] == etcd);
        if etcd == "main" || listed.is_some() {
            let mut members = listed
                .into_iter()
                .flat_map(|cluster| items(&cluster["etcdMembers"]));
            let settings = members
                .find(|member| member["instanceGroup"] == fleet.name)
                .unwrap_or(&Value::Null);
            let disk_type = settings["volumeType"].as_str().unwrap_or("pd-ssd");
            let size = settings["volumeSize"]
                .as_u64()
                .unwrap_or(gce.etcd_size.into());
            disks.push(EtcdDisk {
                etcd,
                disk_type,
                size,
                settings,
            });
        }
    }
    disks
}

impl Model<'_> {
    pub(super) fn member(&self, fleet: &Fleet) -> Option<&String> {
        self.given
            .cluster
            .etcd_members
            .get(&format!("{}-1", fleet.name))
            .filter(|_| fleet.role == Role::ControlPlane)
    }

    pub(super) fn groups(&mut self) -> Result<()> {
        // A machine that started sooner would only wait, but one whose way out has gone could not end in order.
        let is_ground = |kind: &str| {
            kind.contains("_iam_")
                || ["_router_nat", "_firewall"]
                    .iter()
                    .any(|end| kind.ends_with(end))
        };
        let ground: Vec<String> = self
            .module
            .blocks
            .iter()
            .filter(|own| is_ground(&own.kind))
            .map(|own| own.identity.clone())
            .collect();
        for fleet in &self.given.gce.groups {
            let (template, needs) = (
                self.template(fleet)?,
                [ground.clone(), self.disks(fleet)].concat(),
            );
            for share in &fleet.shares {
                self.manager(fleet, share, &template)
                    .needs
                    .clone_from(&needs);
            }
        }
        Ok(())
    }

    fn manager(
        &mut self,
        fleet: &Fleet,
        share: &Share,
        template: &str,
    ) -> &mut windlass_terraform::Block {
        let Inputs {
            cluster,
            lock,
            sizes,
            ..
        } = self.given;
        let name = gce::manager_name(&cluster.name, &fleet.name, &share.zone);
        // A group that shrinks picks its machines itself, undrained. So no apply lowers a size, or undoes an autoscaler's.
        let is_left_alone = match sizes {
            Some(sizes) => sizes
                .get(&name)
                .is_some_and(|size| *size >= share.size.into()),
            None => share.max_size > share.size,
        };
        let body = json!({
            "name": name, "zone": share.zone, "base_instance_name": names::base(&lock.id, &fleet.name), "target_size": share.size,
            "list_managed_instances_results": "PAGINATED", "version": { "instance_template": template },
            "update_policy": { "type": "OPPORTUNISTIC", "minimal_action": "REPLACE", "max_unavailable_fixed": 1 },
        });
        let (collection, purpose) = (
            format!("zones/{}/instanceGroupManagers", share.zone),
            format!("group {} in {}", fleet.name, share.zone),
        );
        // The ingress controller names ports.
        let ignored = ["named_port", "target_size"];
        self.add(
            MANAGER,
            &manager_label(fleet, share),
            &collection,
            body,
            &purpose,
        )
        .of_group(&fleet.name)
        .ignoring(&ignored[..1 + usize::from(is_left_alone)])
    }

    /// Returns their identities.
    fn disks(&mut self, fleet: &Fleet) -> Vec<String> {
        let (
            Some(member),
            Inputs {
                cluster, lock, gce, ..
            },
        ) = (self.member(fleet).cloned(), self.given)
        else {
            return Vec::new();
        };
        let zone = &fleet.shares[0].zone;
        let disks = etcd_disks(self.spec, gce, fleet);
        let add_disk = |EtcdDisk {
                            etcd,
                            disk_type,
                            size,
                            settings,
                        }: EtcdDisk<'_>| {
            let mut labels = labels(cluster, &lock.id, &Value::Null);
            labels[names::MEMBER] = json!(member);
            let body = json!({
                "name": names::disk(&cluster.name, &member, etcd), "zone": zone, "labels=": labels,
                "size": size, "type": disk_type,
                "provisioned_iops": settings["volumeIops"], "provisioned_throughput": settings["volumeThroughput"],
            });
            let block = self.add(
                "google_compute_disk",
                &format!("{member}-etcd-{etcd}"),
                &format!("zones/{zone}/disks"),
                body,
                "etcd's data, which outlives its machine",
            );
            block.of_group(&fleet.name).is_precious = true;
            block.identity.clone()
        };
        disks.into_iter().map(add_disk).collect()
    }

    /// Whether the agent of the group's new machines signs its reports. One that `spec.assets.agents` names may be from before
    /// signatures. It is taken to be so for as long as it is the very one that a template without the label has run.
    fn agent_signs(&self, fleet: &Fleet) -> bool {
        let Some(pinned) = self.given.gce.agents.get(&fleet.architecture) else {
            return true;
        };
        !self
            .given
            .previous
            .blocks
            .iter()
            .filter(|block| block.kind == TEMPLATE)
            .any(|template| {
                template.body["labels="][names::SIGNS].is_null()
                    && word(&template.body["metadata="]["startup-script"])
                        .contains(pinned.sha256.as_str())
            })
    }

    /// A template can't change, so its name holds a hash of it. Returns how a group names it.
    fn template(&mut self, fleet: &Fleet) -> Result<String> {
        let (
            Inputs {
                cluster, lock, gce, ..
            },
            spec,
        ) = (self.given, &fleet.spec);
        let (project, image) = fleet.image.split_once('/').unwrap_or_default();
        let root = json!({
            "boot": true, "auto_delete": true, "source_image": format!("projects/{project}/global/images/{image}"),
            "disk_size_gb": fleet.root_size, "disk_type": fleet.root_type,
            "provisioned_iops": spec["rootVolumeIops"], "provisioned_throughput": spec["rootVolumeThroughput"],
        });
        let local = json!({ "type": "SCRATCH", "disk_type": "local-ssd", "interface": "NVME", "disk_size_gb": 375, "auto_delete": true });
        let disks: Vec<Value> = [root]
            .into_iter()
            .chain(std::iter::repeat_n(
                local,
                spec["localSSDs"].as_u64().unwrap_or(0) as usize,
            ))
            .collect();
        let accelerators: Vec<Value> = items(&spec["guestAccelerators"])
            .map(|own| json!({ "type": own["acceleratorType"], "count": own["acceleratorCount"] }))
            .collect();
        let (is_spot, has_aliases) = (
            spec["gcpProvisioningModel"] == "SPOT",
            cluster.network.provider == PodNetwork::Gce,
        );
        let stays = is_spot
            || !accelerators.is_empty()
            || ACCELERATED
                .iter()
                .any(|start| fleet.machine_type.starts_with(start));
        let is_public = !fleet.subnet.is_private && spec["associatePublicIp"] != false;
        let alias = json!({ "subnetwork_range_name": gce::name("pods", &cluster.name), "ip_cidr_range": format!("/{}", cluster.network.node_prefix) });

        let (mut labels, role) = (
            labels(cluster, &lock.id, &spec["cloudLabels"]),
            gce::role_word(fleet.role),
        );
        (
            labels[names::GROUP],
            labels[format!("k8s-io-role-{role}")],
            labels[names::MEMBER],
        ) = (json!(fleet.name), json!(role), json!(self.member(fleet)));
        let ssh_keys = |user: &str| {
            let lines: Vec<String> = gce
                .ssh_keys
                .iter()
                .map(|key| format!("{user}:{key}"))
                .collect();
            (!lines.is_empty()).then(|| lines.join("\n"))
        };
        let mut body = json!({
            "machine_type": fleet.machine_type, "can_ip_forward": !has_aliases, "tags": [gce::tag(&cluster.name, fleet.role)], "labels=": labels,
            "metadata=": { "ssh-keys": ssh_keys("admin"), "cos-update-strategy": fleet.is_container_optimized().then_some("update_disabled") },
            "disk": disks, "guest_accelerator": accelerators,
            "network_interface": { "subnetwork": self.links.subnets[&fleet.subnet.name], "access_config": is_public.then(|| json!({ "network_tier": "PREMIUM" })), "alias_ip_range": has_aliases.then_some(alias) },
            "scheduling": {
                "provisioning_model": if is_spot { "SPOT" } else { "STANDARD" }, "preemptible": is_spot, "automatic_restart": !is_spot,
                "on_host_maintenance": if stays { "TERMINATE" } else { "MIGRATE" }, "instance_termination_action": is_spot.then_some("STOP"),
            },
            "service_account": { "email": self.account(fleet.role), "scopes": ["https://www.googleapis.com/auth/cloud-platform"] },
        });
        // Neither a new agent nor what only the autoscaler reads makes a machine stale.
        body["labels="][names::MACHINE] = json!(Revision::of(&(&body, self.boot(fleet))));
        // Ubuntu has a group `admin`, so Google's guest agent can't create that user. The keys are in the hash already.
        if image.contains("ubuntu") {
            body["metadata="]["ssh-keys"] = json!(ssh_keys("ubuntu"));
        }
        if self.agent_signs(fleet) {
            body["labels="][names::SIGNS] = json!("true");
        }
        body["metadata="]["startup-script"] = json!(self.script(fleet)?);
        for (key, value) in self.needs.group_tags.get(&fleet.name).into_iter().flatten() {
            body["metadata="][key] = json!(value);
        }
        let hash = format!("{:.8}", Revision::of(&body));
        body["name"] = json!(format!(
            "{}-{hash}",
            shortened(&gce::name(&fleet.name, &cluster.name), 54)
        ));
        let (label, purpose) = (
            format!("{}-{hash}", fleet.name),
            format!(
                "group {} has {} machines of {}",
                fleet.name,
                word(&body["machine_type"]),
                fleet.image
            ),
        );
        let block = self
            .add(TEMPLATE, &label, "global/instanceTemplates", body, &purpose)
            .of_group(&fleet.name)
            .made_first();
        block.body["lifecycle"]["ignore_changes"] = windlass_terraform::expression("all");
        Ok(attribute(TEMPLATE, &label, "self_link"))
    }
}
