//! Security groups and their rules. A rule is ours by its own tags, so others' rules in any group stay.

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_ec2::types::{
    IpPermission, IpRange, Ipv6Range, NetworkInterface, PrefixListId, SecurityGroupRule,
    UserIdGroupPair,
};
use serde_json::{Value, json};
use windlass_plan::reference::reference;
use windlass_terraform::Block;

use super::{Found, Kind, Obstacle, Owner, Scope, id, made, part, shaped};
use crate::api::{filter, if_found, tags_for};
use crate::instances;
use crate::properties::Read;

pub(crate) const SECURITY_GROUP: &str = "security-group";
pub(crate) const RULE: &str = "rule";
const DESCRIPTION: &str = "Made by Windlass";
/// How the pod networks describe the interfaces that they make.
const OF_POD_NETWORKS: [&str; 2] = ["aws-K8S-", "Cilium-CNI"];

/// The deletion of a security group takes along those of these interfaces that no instance has any more.
pub(crate) fn is_of_pod_network(interface: &NetworkInterface) -> bool {
    interface
        .description()
        .is_some_and(|text| OF_POD_NETWORKS.iter().any(|start| text.starts_with(start)))
}

pub(crate) struct SecurityGroup;

#[async_trait(?Send)]
impl Kind for SecurityGroup {
    fn name(&self) -> &'static str {
        SECURITY_GROUP
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["name", "vpc_id"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        // Terraform takes away the rule that AWS gives every new group.
        let out = json!({ "security_group_id": reference(&block.identity), "ip_protocol": "-1", "cidr_ipv4": "0.0.0.0/0" });
        let out = part(&block, "aws_vpc_security_group_egress_rule", "", out);
        vec![
            shaped(
                &block,
                "aws_security_group",
                &[],
                json!({ "description": DESCRIPTION }),
            ),
            out,
        ]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let listed = all!(
            scope
                .api
                .ec2
                .describe_security_groups()
                .filters(scope.filter())
        )?
        .into_iter();
        let properties = |own: aws_sdk_ec2::types::SecurityGroup| json!({ "id": own.group_id, "name": own.group_name, "vpc_id": own.vpc_id, "tags": tags_of!(own.tags()) });
        Ok(listed
            .map(|own| (SECURITY_GROUP, properties(own)))
            .collect())
    }

    async fn obstacle(&self, scope: &Scope, want: &Value) -> Result<Option<Obstacle>> {
        let request = scope
            .api
            .ec2
            .describe_security_groups()
            .filters(filter("vpc-id", want.word("vpc_id")));
        Ok(
            all!(request.filters(filter("group-name", want.word("name"))))?
                .first()
                .map(|_| Obstacle::Foreign),
        )
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .create_security_group()
            .group_name(want.word("name"))
            .vpc_id(want.word("vpc_id"));
        made(
            send!(
                request
                    .description(DESCRIPTION)
                    .tag_specifications(tags_for("security-group", want))
            )?
            .group_id,
            want,
        )
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        let ec2 = &scope.api.ec2;
        let request = ec2
            .describe_network_interfaces()
            .filters(filter("group-id", id(have)))
            .filters(filter("status", "available"));
        for left in all!(request)? {
            if is_of_pod_network(&left) {
                if_found(send!(
                    ec2.delete_network_interface()
                        .set_network_interface_id(left.network_interface_id)
                ))?;
            }
        }
        send!(ec2.delete_security_group().group_id(id(have))).map(drop)
    }

    async fn blockers(&self, scope: &Scope, have: &Value) -> Result<Vec<String>> {
        let groups = all!(
            scope
                .api
                .ec2
                .describe_security_groups()
                .filters(filter("ip-permission.group-id", id(have)))
        )?;
        let theirs = groups.iter().filter(|own| {
            own.group_id() != Some(id(have)) && !scope.is_ours(&tags_of!(own.tags()))
        });
        let rules = theirs.map(|own| format!("a rule of {}", own.group_id().unwrap_or_default()));
        Ok(instances::users(scope, filter("group-id", id(have)))
            .await?
            .into_iter()
            .chain(rules)
            .collect())
    }
}

/// The protocol and the ports.
fn parse(traffic: &str) -> (&str, Option<i32>, Option<i32>) {
    match traffic.split_once('/') {
        Some(("ip", number)) => (number, None, None),
        Some((protocol, ports)) => {
            let (from, to) = ports.split_once('-').unwrap_or((ports, ports));
            (protocol, from.parse().ok(), to.parse().ok())
        }
        None if traffic == "icmp" => (traffic, Some(-1), Some(-1)),
        None => ("-1", None, None),
    }
}

/// Terraform's name for a rule's source.
fn source_key(source: &str) -> &'static str {
    match source {
        _ if source.starts_with("pl-") => "prefix_list_id",
        _ if source.contains(':') => "cidr_ipv6",
        _ if source.contains('/') => "cidr_ipv4",
        _ => "referenced_security_group_id",
    }
}

fn properties(rule: &SecurityGroupRule) -> Value {
    let traffic = match (
        rule.ip_protocol().unwrap_or_default(),
        rule.from_port.zip(rule.to_port),
    ) {
        ("-1", _) => "all".into(),
        ("icmp", _) => "icmp".into(),
        (protocol @ ("tcp" | "udp"), Some((from, to))) if from == to => {
            format!("{protocol}/{from}")
        }
        (protocol @ ("tcp" | "udp"), Some((from, to))) => format!("{protocol}/{from}-{to}"),
        (number, _) => format!("ip/{number}"),
    };
    let group = rule.referenced_group_info().and_then(|own| own.group_id());
    let source = rule
        .cidr_ipv4()
        .or(rule.cidr_ipv6())
        .or(rule.prefix_list_id())
        .or(group);
    json!({ "id": rule.security_group_rule_id, "group": rule.group_id, "source": source, "traffic": traffic, "tags": tags_of!(rule.tags()) })
}

pub(crate) struct Rule;

#[async_trait(?Send)]
impl Kind for Rule {
    fn name(&self) -> &'static str {
        RULE
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let ((protocol, from, to), source) =
            (parse(block.body.word("traffic")), block.body.word("source"));
        let more = json!({ "security_group_id": block.body["group"], "ip_protocol": protocol, "from_port": from, "to_port": to, source_key(source): source });
        vec![shaped(
            &block,
            "aws_vpc_security_group_ingress_rule",
            &["group", "source", "traffic"],
            more,
        )]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        Ok(all!(
            scope
                .api
                .ec2
                .describe_security_group_rules()
                .filters(scope.filter())
        )?
        .iter()
        .map(|own| (RULE, properties(own)))
        .collect())
    }

    async fn obstacle(&self, scope: &Scope, want: &Value) -> Result<Option<Obstacle>> {
        let rules = all!(
            scope
                .api
                .ec2
                .describe_security_group_rules()
                .filters(filter("group-id", want.word("group")))
        )?;
        let mut theirs = rules
            .iter()
            .filter(|own| own.is_egress != Some(true))
            .map(properties);
        Ok(theirs
            .any(|own| own["source"] == want["source"] && own["traffic"] == want["traffic"])
            .then_some(Obstacle::Serves))
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let ((protocol, from, to), source) = (parse(want.word("traffic")), want.word("source"));
        let rule = IpPermission::builder()
            .ip_protocol(protocol)
            .set_from_port(from)
            .set_to_port(to);
        let rule = match source_key(source) {
            "prefix_list_id" => {
                rule.prefix_list_ids(PrefixListId::builder().prefix_list_id(source).build())
            }
            "cidr_ipv6" => rule.ipv6_ranges(Ipv6Range::builder().cidr_ipv6(source).build()),
            "cidr_ipv4" => rule.ip_ranges(IpRange::builder().cidr_ip(source).build()),
            _ => rule.user_id_group_pairs(UserIdGroupPair::builder().group_id(source).build()),
        };
        let request = scope
            .api
            .ec2
            .authorize_security_group_ingress()
            .group_id(want.word("group"))
            .ip_permissions(rule.build());
        let answer = send!(request.tag_specifications(tags_for("security-group-rule", want)))?;
        made(
            answer
                .security_group_rules()
                .first()
                .and_then(|own| own.security_group_rule_id()),
            want,
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        if !super::differs(want, have, &["group", "source", "traffic"]) {
            return scope.api.retag(want, have).await;
        }
        if_found(self.delete(scope, have).await)?;
        self.create(scope, want).await.map(drop)
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .ec2
                .revoke_security_group_ingress()
                .group_id(have.word("group"))
                .security_group_rule_ids(id(have))
        )
        .map(drop)
    }
}
