//! The balancers of the API and of the bastions, and their DNS records.

use serde_json::{Value, json};
use windlass_node::{HEALTH_PORT, PUBLIC_PORT};
use windlass_plan::ResourceId;
use windlass_plan::reference::reference;
use windlass_spec::Role;

use super::firewall::CERTIFICATES_PORT;
use super::{Model, to};
use crate::properties::{Read, reshaped};
use crate::resources::balancers::{BALANCER, LISTENER, TARGET_GROUP, mark};
use crate::resources::dns::RECORD;
use crate::resources::firewall::SECURITY_GROUP;
use crate::resources::network::GATEWAY;

/// The start of a balancer's name.
pub(crate) const API: &str = "api";
pub(crate) const BASTION: &str = "bastion";
const DEFAULT_TLS_POLICY: &str = "ELBSecurityPolicy-TLS13-1-2-2021-06";

/// A balancer can't change its scheme, and a target group serves one balancer, so the other scheme has other names.
fn variant(name: &str, is_internal: bool) -> String {
    format!("{name}{}", if is_internal { "-int" } else { "" })
}

impl Model<'_> {
    pub(super) fn balancers(&mut self) {
        let section = self.api_section().clone();
        let mut target = None;
        if let Some(own) = &self.aws.balancer {
            let mapping = |name: &String| {
                let given = section
                    .items("subnets")
                    .iter()
                    .find(|item| item["name"] == *name)
                    .unwrap_or(&Value::Null);
                json!({ "subnet_id": self.subnet(name), "allocation_id": given["allocationId"], "private_ipv4_address": given["privateIPv4Address"] })
            };
            let (mappings, log) = (
                own.subnets.iter().map(mapping).collect::<Vec<_>>(),
                &section["accessLog"],
            );
            let properties = json!({
                "subnet_mapping": mappings,
                "security_groups": ([vec![self.api_security_group()], section.texts("additionalSecurityGroups")].concat()),
                "enable_cross_zone_load_balancing": section["crossZoneLoadBalancing"] != false,
                "access_logs": { "bucket": log["bucket"], "prefix": log["bucketPrefix"] },
            });
            let name = self.balancer(API, own.is_internal, properties);
            let plain = if own.has_certificate {
                CERTIFICATES_PORT
            } else {
                PUBLIC_PORT
            };
            self.listener(&name, plain, "tcp", own.is_internal, json!({}));
            if own.has_certificate {
                let policy = section
                    .text("sslPolicy")
                    .unwrap_or(DEFAULT_TLS_POLICY.into());
                let more =
                    json!({ "certificate_arn": section["sslCertificate"], "ssl_policy": policy });
                self.listener(&name, PUBLIC_PORT, "tls", own.is_internal, more);
            }
            target = Some(name);
        }
        self.record(self.aws.api_name.as_deref(), target, "the API's name");

        if !self.aws.bastion_subnets.is_empty() {
            let section = &self.spec["topology"]["bastion"];
            let (is_internal, groups) = (
                section["loadBalancer"]["type"] == "Internal",
                section["loadBalancer"].texts("additionalSecurityGroups"),
            );
            let properties = json!({
                "subnet_mapping": self.aws.bastion_subnets.iter().map(|name| json!({ "subnet_id": self.subnet(name) })).collect::<Vec<_>>(),
                "security_groups": ([vec![to(SECURITY_GROUP, "bastion-elb")], groups].concat()),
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

    /// Within 32 characters.
    fn short_name(&self, name: &str) -> String {
        let cluster = format!("{:.12}", self.cluster.name.as_str().replace('.', "-"));
        format!(
            "{name}-{}{}",
            cluster.trim_end_matches('-'),
            mark(&self.lock.id)
        )
    }

    fn balancer(&mut self, name: &str, is_internal: bool, properties: Value) -> String {
        let (name, gateway) = (variant(name, is_internal), self.ids(&[GATEWAY]));
        let properties = reshaped(
            &properties,
            &[],
            json!({ "name": self.short_name(&name), "internal": is_internal }),
        );
        self.add(
            ResourceId::new(BALANCER, &name),
            &self.named(&name),
            properties,
            "the way in",
        )
        .needs
        .extend(gateway);
        name
    }

    fn listener(&mut self, balancer: &str, port: u16, kind: &str, is_internal: bool, more: Value) {
        let (name, protocol) = (
            variant(kind, is_internal),
            if kind == "tls" { "TLS" } else { "TCP" },
        );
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
            ResourceId::new(TARGET_GROUP, &name),
            &self.named(&name),
            properties,
            "the machines behind a balancer",
        );
        let properties = json!({
            "load_balancer_arn": to(BALANCER, balancer), "port": port, "protocol": protocol, "target_group": to(TARGET_GROUP, &name),
            "certificate_arn": more["certificate_arn"], "ssl_policy": more["ssl_policy"],
        });
        self.add_untagged(
            ResourceId::new(LISTENER, format!("{balancer}:{port}")),
            properties,
            "a balancer's port",
        );
    }

    /// Without a balancer it is only claimed, and the control planes fill it in.
    fn record(&mut self, name: Option<&str>, balancer: Option<String>, purpose: &str) {
        let target =
            balancer.map(|name| reference(format!("{}#dns_name", ResourceId::new(BALANCER, name))));
        if let Some(name) = name {
            self.add_untagged(
                ResourceId::new(RECORD, name),
                json!({ "name": name, "zone_id": self.facts.zone, "target": target }),
                purpose,
            );
        }
    }

    pub(super) fn target_groups(&self, role: Option<Role>) -> Vec<String> {
        let is_its = |id: &&ResourceId| {
            role != Some(Role::Node) && id.name.starts_with("ssh") == role.is_none()
        };
        self.ids(&[TARGET_GROUP])
            .iter()
            .filter(is_its)
            .map(reference)
            .collect()
    }
}
