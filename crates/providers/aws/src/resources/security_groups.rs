//! Security groups and their ingress rules. Each rule has ownership tags of its own, so the rules
//! that other people add to any group are left alone.
//!
//! `want` holds a resource's desired properties as JSON, and `have` its observed ones.

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_ec2::types::{
    IpPermission, IpRange, Ipv6Range, PrefixListId, SecurityGroupRule, UserIdGroupPair,
};
use serde_json::{Value, json};
use windlass_plan::reference::reference;
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{filter, tags_for};
use crate::api::errors::if_found;
use crate::kind::Kind;
use crate::properties::Properties;
use crate::resources::blockers;
use crate::resources::blockers::is_of_pod_network;
use crate::resources::driver::{
    Conflict, Driver, Found, Owner, as_resource, child_resource, created, differs, id,
};

const DESCRIPTION: &str = "Made by Windlass";

pub(crate) struct SecurityGroup;

#[async_trait(?Send)]
impl Driver for SecurityGroup {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["name", "vpc_id"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        // Terraform removes the egress rule that AWS gives every new group, so the module adds it
        // back.
        let egress = json!({
            "security_group_id": reference(&block.identity),
            "ip_protocol": "-1",
            "cidr_ipv4": "0.0.0.0/0",
        });
        let egress = child_resource(&block, "aws_vpc_security_group_egress_rule", "", egress);
        vec![
            as_resource(
                &block,
                "aws_security_group",
                &[],
                json!({ "description": DESCRIPTION }),
            ),
            egress,
        ]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let listed = all!(
            client
                .api
                .ec2
                .describe_security_groups()
                .filters(client.name_filter())
        )?
        .into_iter();
        let properties = |group: aws_sdk_ec2::types::SecurityGroup| {
            json!({
                "id": group.group_id,
                "name": group.group_name,
                "vpc_id": group.vpc_id,
                "tags": tags_of!(group.tags()),
            })
        };
        Ok(listed
            .map(|group| (Kind::SecurityGroup, properties(group)))
            .collect())
    }

    async fn find_conflict(
        &self,
        client: &ClusterClient,
        want: &Value,
    ) -> Result<Option<Conflict>> {
        let request = client
            .api
            .ec2
            .describe_security_groups()
            .filters(filter("vpc-id", want.text_or_empty("vpc_id")));
        Ok(
            all!(request.filters(filter("group-name", want.text_or_empty("name"))))?
                .first()
                .map(|_| Conflict::NameTaken),
        )
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .create_security_group()
            .group_name(want.text_or_empty("name"))
            .vpc_id(want.text_or_empty("vpc_id"));
        created(
            send!(
                request
                    .description(DESCRIPTION)
                    .tag_specifications(tags_for("security-group", want))
            )?
            .group_id,
            want,
        )
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        let ec2 = &client.api.ec2;
        // The unattached interfaces that a CNI plugin has left behind would block the deletion.
        let request = ec2
            .describe_network_interfaces()
            .filters(filter("group-id", id(have)))
            .filters(filter("status", "available"));
        for interface in all!(request)? {
            if is_of_pod_network(&interface) {
                if_found(send!(
                    ec2.delete_network_interface()
                        .set_network_interface_id(interface.network_interface_id)
                ))?;
            }
        }
        send!(ec2.delete_security_group().group_id(id(have)))?;
        Ok(())
    }

    async fn blockers(&self, client: &ClusterClient, have: &Value) -> Result<Vec<String>> {
        let groups = all!(
            client
                .api
                .ec2
                .describe_security_groups()
                .filters(filter("ip-permission.group-id", id(have)))
        )?;
        let foreign = groups.iter().filter(|group| {
            group.group_id() != Some(id(have)) && !client.is_ours(&tags_of!(group.tags()))
        });
        let rules = foreign.map(|group| {
            format!(
                "a rule of security group {}",
                group.group_id().unwrap_or_default()
            )
        });
        Ok(blockers::users(client, filter("group-id", id(have)))
            .await?
            .into_iter()
            .chain(rules)
            .collect())
    }
}

/// Parses traffic such as `tcp/1-9` into EC2's protocol, first port and last port.
fn parse_traffic(traffic: &str) -> (&str, Option<i32>, Option<i32>) {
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

/// Returns Terraform's attribute for this type of source.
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
    let group = rule
        .referenced_group_info()
        .and_then(|source| source.group_id());
    let source = rule
        .cidr_ipv4()
        .or(rule.cidr_ipv6())
        .or(rule.prefix_list_id())
        .or(group);
    json!({
        "id": rule.security_group_rule_id,
        "group": rule.group_id,
        "source": source,
        "traffic": traffic,
        "tags": tags_of!(rule.tags()),
    })
}

/// One ingress rule of a security group.
pub(crate) struct Rule;

#[async_trait(?Send)]
impl Driver for Rule {
    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let (protocol, from, to) = parse_traffic(block.body.text_or_empty("traffic"));
        let source = block.body.text_or_empty("source");
        let extra = json!({
            "security_group_id": block.body["group"],
            "ip_protocol": protocol,
            "from_port": from,
            "to_port": to,
            source_key(source): source,
        });
        vec![as_resource(
            &block,
            "aws_vpc_security_group_ingress_rule",
            &["group", "source", "traffic"],
            extra,
        )]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        Ok(all!(
            client
                .api
                .ec2
                .describe_security_group_rules()
                .filters(client.name_filter())
        )?
        .iter()
        .map(|rule| (Kind::SecurityGroupRule, properties(rule)))
        .collect())
    }

    async fn find_conflict(
        &self,
        client: &ClusterClient,
        want: &Value,
    ) -> Result<Option<Conflict>> {
        let rules = all!(
            client
                .api
                .ec2
                .describe_security_group_rules()
                .filters(filter("group-id", want.text_or_empty("group")))
        )?;
        let mut foreign = rules
            .iter()
            .filter(|rule| rule.is_egress != Some(true))
            .map(properties);
        let same = foreign
            .find(|rule| rule["source"] == want["source"] && rule["traffic"] == want["traffic"]);
        Ok(same.map(|_| Conflict::Equivalent))
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let (protocol, from, to) = parse_traffic(want.text_or_empty("traffic"));
        let source = want.text_or_empty("source");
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
        let request = client
            .api
            .ec2
            .authorize_security_group_ingress()
            .group_id(want.text_or_empty("group"))
            .ip_permissions(rule.build());
        let reply = send!(request.tag_specifications(tags_for("security-group-rule", want)))?;
        created(
            reply
                .security_group_rules()
                .first()
                .and_then(|rule| rule.security_group_rule_id()),
            want,
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        if !differs(want, have, &["group", "source", "traffic"]) {
            return client.api.retag(want, have).await;
        }
        if_found(self.delete(client, have).await)?;
        self.create(client, want).await?;
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(
            client
                .api
                .ec2
                .revoke_security_group_ingress()
                .group_id(have.text_or_empty("group"))
                .security_group_rule_ids(id(have))
        )?;
        Ok(())
    }
}
