//! Security groups and their rules.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use windlass_addons::Traffic;
use windlass_protocol::{HEALTH_PORT, METRICS_PORTS, PUBLIC_PORT};
use windlass_spec::aws::MachineGroup;
use windlass_spec::{PodNetwork, Role};

use super::{Model, plural, reference_to};
use crate::kind::Kind;
use crate::properties::Read;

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
/// Client certificates work on this port if the load balancer terminates TLS on the usual one.
pub(crate) const CERTIFICATES_PORT: u16 = 8443;

impl Model<'_> {
    /// Returns the security group of the group's role, unless the manifest overrides it.
    pub(super) fn security_group(&self, group: &MachineGroup) -> String {
        group
            .spec
            .text("securityGroupOverride")
            .unwrap_or(reference_to(Kind::SecurityGroup, plural(group.role)))
    }

    pub(super) fn add_security_group(&mut self, name: &str) -> String {
        let properties = json!({ "name": self.named(name), "vpc_id": self.vpc() });
        self.add(
            Kind::SecurityGroup.id(name),
            &self.named(name),
            properties,
            "what may reach these machines",
        );
        reference_to(Kind::SecurityGroup, name)
    }

    pub(super) fn of_role(&self, role: Option<Role>) -> Vec<String> {
        let groups = self.aws.groups.iter().filter(|group| group.role == role);
        groups
            .map(|group| self.security_group(group))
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
                self.add(Kind::SecurityGroupRule.id(&name), &name, properties, why);
            }
        }
    }

    pub(super) fn security_groups(&mut self) {
        for group in self
            .aws
            .groups
            .iter()
            .filter(|group| group.spec["securityGroupOverride"].is_null())
        {
            self.add_security_group(plural(group.role));
        }
        let [masters, nodes, bastions] =
            [Some(Role::ControlPlane), Some(Role::Node), None].map(|role| self.of_role(role));
        let all = [masters.clone(), nodes.clone()].concat();
        let network = &self.cluster.network;
        self.allow(&masters, &all, &["all"], "control planes reach every node");
        self.allow(&nodes, &nodes, &["all"], "workers reach each other");
        let ports = self.needs.ports.clone();
        let has_vpc_pods = network.provider == PodNetwork::AmazonVpc
            || self.spec["networking"]["cilium"]["ipam"] == "eni";
        if ports.contains(&Traffic::FromPods) || has_vpc_pods || network.provider == PodNetwork::Cni
        {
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
                &Vec::from_iter(ports.iter().map(Traffic::to_string)),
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
            let balancer = [self.add_security_group("bastion-elb")];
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

        let access = self.spec.texts("kubernetesApiAccess");
        let [api, health, certificates] =
            [PUBLIC_PORT, HEALTH_PORT, CERTIFICATES_PORT].map(|port| format!("tcp/{port}"));
        let Some(balancer) = &self.aws.load_balancer else {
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
            .unwrap_or_else(|| self.add_security_group("api-elb"))
    }
}
