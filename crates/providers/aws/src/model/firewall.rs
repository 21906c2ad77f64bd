//! Security groups and their rules.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use windlass_node::{HEALTH_PORT, METRICS_PORTS, PUBLIC_PORT};
use windlass_plan::ResourceId;
use windlass_spec::aws::Fleet;
use windlass_spec::{PodNetwork, Role};

use super::{Model, plural, to};
use crate::properties::Read;
use crate::resources::firewall::{RULE, SECURITY_GROUP};

/// The join service, the API, and kubelet for metrics-server.
const TO_CONTROL_PLANES: [&str; 3] = ["tcp/3988", "tcp/6443", "tcp/10250"];
/// For a pod network whose ports are not known, and for pods' own packets.
/// etcd's metrics port, 2381, is the one between its client and peer ports that stays open.
const ALL_BUT_ETCD: [&str; 6] = [
    "tcp/1-2378",
    "tcp/2381",
    "tcp/2384-65535",
    "udp/1-65535",
    "icmp",
    "ip/4",
];
/// Where client certificates work if the balancer ends TLS on the other port.
pub(crate) const CERTIFICATES_PORT: u16 = 8443;

impl Model<'_> {
    /// The role's own, unless one is borrowed.
    pub(super) fn security_group(&self, fleet: &Fleet) -> String {
        fleet
            .spec
            .text("securityGroupOverride")
            .unwrap_or(to(SECURITY_GROUP, plural(fleet.role)))
    }

    pub(super) fn own_security_group(&mut self, name: &str) -> String {
        let properties = json!({ "name": self.named(name), "vpc_id": self.vpc() });
        self.add(
            ResourceId::new(SECURITY_GROUP, name),
            &self.named(name),
            properties,
            "what may reach these machines",
        );
        to(SECURITY_GROUP, name)
    }

    pub(super) fn of_role(&self, role: Option<Role>) -> Vec<String> {
        let fleets = self.aws.groups.iter().filter(|fleet| fleet.role == role);
        fleets
            .map(|fleet| self.security_group(fleet))
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// Each of `traffic` is `all`, `icmp`, `ip/4`, `tcp/22` or `udp/1-9`.
    pub(super) fn allow(
        &mut self,
        sources: &[String],
        groups: &[String],
        traffic: &[impl AsRef<str>],
        why: &str,
    ) {
        let plain = |text: &str| {
            text.trim_end_matches('»')
                .rsplit(' ')
                .next()
                .unwrap_or_default()
                .to_owned()
        };
        for (group, source) in groups
            .iter()
            .flat_map(|group| sources.iter().map(move |source| (group, source)))
        {
            for traffic in traffic.iter().map(AsRef::as_ref) {
                let name = format!("{} to {} {traffic}", plain(source), plain(group));
                let properties = json!({ "group": group, "source": source, "traffic": traffic });
                self.add(ResourceId::new(RULE, &name), &name, properties, why);
            }
        }
    }

    pub(super) fn firewall(&mut self) {
        for fleet in self
            .aws
            .groups
            .iter()
            .filter(|fleet| fleet.spec["securityGroupOverride"].is_null())
        {
            self.own_security_group(plural(fleet.role));
        }
        let [masters, nodes, bastions] =
            [Some(Role::ControlPlane), Some(Role::Node), None].map(|role| self.of_role(role));
        let (all, network) = (
            [masters.clone(), nodes.clone()].concat(),
            &self.cluster.network,
        );
        self.allow(&masters, &all, &["all"], "control planes reach every node");
        self.allow(&nodes, &nodes, &["all"], "workers reach each other");
        let ports = self.needs.ports.clone();
        let has_vpc_pods = network.provider == PodNetwork::AmazonVpc
            || self.spec["networking"]["cilium"]["ipam"] == "eni";
        if ports.contains("pods") || has_vpc_pods || network.provider == PodNetwork::Cni {
            self.allow(&nodes, &masters, &ALL_BUT_ETCD, "the pod network needs it");
        } else {
            self.allow(
                &nodes,
                &masters,
                &TO_CONTROL_PLANES,
                "workers join, and reach the API",
            );
            let metrics = METRICS_PORTS.map(|port| format!("tcp/{port}"));
            self.allow(
                &nodes,
                &masters,
                &metrics,
                "Prometheus scrapes the control planes",
            );
            self.allow(
                &nodes,
                &masters,
                &Vec::from_iter(&ports),
                "an addon needs it",
            );
        }
        if network.provider == PodNetwork::Kubenet {
            self.allow(
                &[network.pods.to_string()],
                &nodes,
                &["all"],
                "pods keep their addresses",
            );
            self.allow(
                &[network.pods.to_string()],
                &masters,
                &ALL_BUT_ETCD,
                "pods keep their addresses",
            );
        }

        let range = self.spec["kubeAPIServer"]["serviceNodePortRange"]
            .as_str()
            .unwrap_or("30000-32767");
        let node_ports = ["tcp", "udp"].map(|protocol| format!("{protocol}/{range}"));
        self.allow(
            &self.spec.texts("nodePortAccess"),
            &nodes,
            &node_ports,
            "it is in nodePortAccess",
        );
        if bastions.is_empty() {
            self.allow(
                &self.spec.texts("sshAccess"),
                &all,
                &["tcp/22"],
                "it is in sshAccess",
            );
        } else {
            let balancer = [self.own_security_group("bastion-elb")];
            self.allow(
                &self.spec.texts("sshAccess"),
                &balancer,
                &["tcp/22"],
                "it is in sshAccess",
            );
            self.allow(
                &balancer,
                &bastions,
                &["tcp/22"],
                "the balancer reaches the bastions",
            );
            self.allow(&bastions, &all, &["tcp/22"], "bastions reach every node");
        }

        let (access, [api, health, certificates]) = (
            self.spec.texts("kubernetesApiAccess"),
            [PUBLIC_PORT, HEALTH_PORT, CERTIFICATES_PORT].map(|port| format!("tcp/{port}")),
        );
        let Some(balancer) = &self.aws.balancer else {
            return self.allow(&access, &masters, &[api], "it is in kubernetesApiAccess");
        };
        let ports = [api.clone(), certificates];
        let group = [self.api_security_group()];
        self.allow(
            &access,
            &group,
            &ports[..1 + usize::from(balancer.has_certificate)],
            "it is in kubernetesApiAccess",
        );
        self.allow(
            &group,
            &masters,
            &[api, health],
            "the balancer reaches the API",
        );
    }

    pub(super) fn api_section(&self) -> &Value {
        &self.spec["api"]["loadBalancer"]
    }

    pub(super) fn api_security_group(&mut self) -> String {
        self.api_section()
            .text("securityGroupOverride")
            .unwrap_or_else(|| self.own_security_group("api-elb"))
    }
}
