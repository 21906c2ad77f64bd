//! The load balancers of the API and of the bastions, and their DNS records.

use serde_json::{Value, json};
use windlass_plan::ResourceId;
use windlass_plan::reference::reference;
use windlass_protocol::{HEALTH_PORT, PUBLIC_PORT};
use windlass_spec::Role;

use super::{Model, reference_to};
use crate::kind::Kind;
use crate::model::CERTIFICATES_PORT;
use crate::names;
use crate::names::{API, BASTION};
use crate::properties::{Read, reshaped};

const DEFAULT_TLS_POLICY: &str = "ELBSecurityPolicy-TLS13-1-2-2021-06";

/// A load balancer can't change its scheme, and a target group serves only one, so the other scheme
/// has other names.
fn variant(name: &str, is_internal: bool) -> String {
    format!("{name}{}", if is_internal { "-int" } else { "" })
}

impl Model<'_> {
    pub(super) fn load_balancers(&mut self) {
        let section = self.api_section().clone();
        let mut target = None;
        if let Some(settings) = &self.aws.load_balancer {
            let mapping = |name: &String| {
                let given = section
                    .items("subnets")
                    .iter()
                    .find(|item| item["name"] == *name)
                    .unwrap_or(&Value::Null);
                json!({ "subnet_id": self.subnet(name), "allocation_id": given["allocationId"], "private_ipv4_address": given["privateIPv4Address"] })
            };
            let mappings = settings.subnets.iter().map(mapping).collect::<Vec<_>>();
            let log = &section["accessLog"];
            let properties = json!({
                "subnet_mapping": mappings,
                "security_groups": ([vec![self.api_security_group()], section.texts("additionalSecurityGroups")].concat()),
                "enable_cross_zone_load_balancing": section["crossZoneLoadBalancing"] != false,
                "access_logs": { "bucket": log["bucket"], "prefix": log["bucketPrefix"] },
            });
            let name = self.balancer(API, settings.is_internal, properties);
            let plain = if settings.has_certificate {
                CERTIFICATES_PORT
            } else {
                PUBLIC_PORT
            };
            self.listener(&name, plain, "tcp", settings.is_internal, json!({}));
            if settings.has_certificate {
                let policy = section
                    .text("sslPolicy")
                    .unwrap_or(DEFAULT_TLS_POLICY.into());
                let more =
                    json!({ "certificate_arn": section["sslCertificate"], "ssl_policy": policy });
                self.listener(&name, PUBLIC_PORT, "tls", settings.is_internal, more);
            }
            target = Some(name);
        }
        self.record(self.aws.api_name.as_deref(), target, "the API's name");

        if !self.aws.bastion_subnets.is_empty() {
            let section = &self.spec["topology"]["bastion"];
            let is_internal = section["loadBalancer"]["type"] == "Internal";
            let groups = section["loadBalancer"].texts("additionalSecurityGroups");
            let properties = json!({
                "subnet_mapping": self.aws.bastion_subnets.iter().map(|name| json!({ "subnet_id": self.subnet(name) })).collect::<Vec<_>>(),
                "security_groups": ([vec![reference_to(Kind::SecurityGroup, "bastion-elb")], groups].concat()),
                "enable_cross_zone_load_balancing": true,
            });
            let name = self.balancer(BASTION, is_internal, properties);
            self.listener(&name, 22, "ssh", is_internal, json!({}));
            self.record(
                section["bastionPublicName"]
                    .as_str()
                    .filter(|_| self.aws.api_name.is_some()),
                Some(name),
                "the bastions' name",
            );
        }
    }

    /// AWS allows 32 characters in the name of a load balancer or a target group.
    fn short_name(&self, name: &str) -> String {
        let cluster = format!("{:.12}", self.cluster.name.as_str().replace('.', "-"));
        format!(
            "{name}-{}{}",
            cluster.trim_end_matches('-'),
            names::load_balancer_suffix(&self.lock.id)
        )
    }

    fn balancer(&mut self, name: &str, is_internal: bool, properties: Value) -> String {
        let name = variant(name, is_internal);
        let gateway = self.ids(&[Kind::InternetGateway]);
        let properties = reshaped(
            &properties,
            &[],
            json!({ "name": self.short_name(&name), "internal": is_internal }),
        );
        self.add(
            Kind::LoadBalancer.id(&name),
            &self.named(&name),
            properties,
            "the way in",
        )
        .needs
        .extend(gateway);
        name
    }

    fn listener(&mut self, balancer: &str, port: u16, kind: &str, is_internal: bool, more: Value) {
        let name = variant(kind, is_internal);
        let protocol = if kind == "tls" { "TLS" } else { "TCP" };
        let (target, health) = if kind == "ssh" {
            (22, 22)
        } else {
            (PUBLIC_PORT, HEALTH_PORT)
        };
        let properties = json!({
            "name": self.short_name(&name), "vpc_id": self.vpc(), "port": target, "protocol": protocol,
            "health_check": { "protocol": "TCP", "port": health.to_string(), "interval": 5, "timeout": 3, "healthy_threshold": 2, "unhealthy_threshold": 2 },
            "deregistration_delay": "30",
        });
        self.add(
            Kind::TargetGroup.id(&name),
            &self.named(&name),
            properties,
            "the machines behind a balancer",
        );
        let properties = json!({
            "load_balancer_arn": reference_to(Kind::LoadBalancer, balancer), "port": port, "protocol": protocol, "target_group": reference_to(Kind::TargetGroup, &name),
            "certificate_arn": more["certificate_arn"], "ssl_policy": more["ssl_policy"],
        });
        self.add_untagged(
            Kind::Listener.id(format!("{balancer}:{port}")),
            properties,
            "a balancer's port",
        );
    }

    /// Without a load balancer the record is only claimed, and the control planes fill it in.
    fn record(&mut self, name: Option<&str>, balancer: Option<String>, purpose: &str) {
        let target =
            balancer.map(|name| reference(format!("{}#dns_name", Kind::LoadBalancer.id(name))));
        if let Some(name) = name {
            self.add_untagged(
                Kind::DnsRecord.id(name),
                json!({ "name": name, "zone_id": self.looked_up.zone, "target": target }),
                purpose,
            );
        }
    }

    pub(super) fn target_groups(&self, role: Option<Role>) -> Vec<String> {
        let is_its = |id: &&ResourceId| {
            role != Some(Role::Node) && id.name.starts_with("ssh") == role.is_none()
        };
        self.ids(&[Kind::TargetGroup])
            .iter()
            .filter(is_its)
            .map(reference)
            .collect()
    }
}
