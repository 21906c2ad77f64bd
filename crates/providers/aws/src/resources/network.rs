//! The VPC with its CIDR ranges, its internet gateway, and the NAT gateways with their Elastic IPs.
//!
//! `want` holds a resource's desired properties as JSON, and `have` its observed ones. `blockers`
//! lists other people's resources that keep a resource from being deleted.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use aws_sdk_ec2::types::{AttributeBooleanValue, DomainType, NatGatewayState, VpcAttributeName};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_retry::{Pace, Poller};
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{filter, tags_for};
use crate::api::errors::if_found;
use crate::kind::Kind;
use crate::properties::Properties;
use crate::resources::driver::{
    Driver, Found, Owner, as_resource, created, created_without, differs, id,
};

const NAT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub(crate) struct Vpc;

#[async_trait(?Send)]
impl Driver for Vpc {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["cidr_block"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(&block, "aws_vpc", &[], json!({}))]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let ec2 = &client.api.ec2;
        let mut found = Vec::new();
        for vpc in all!(ec2.describe_vpcs().filters(client.name_filter()))? {
            let tags = tags_of!(vpc.tags());
            let hostnames = send!(
                ec2.describe_vpc_attribute()
                    .set_vpc_id(vpc.vpc_id.clone())
                    .attribute(VpcAttributeName::EnableDnsHostnames)
            )?;
            let has_dns_hostnames = hostnames
                .enable_dns_hostnames
                .and_then(|attribute| attribute.value);
            for range in vpc
                .cidr_block_association_set()
                .iter()
                .filter(|range| range.cidr_block != vpc.cidr_block && client.is_ours(&tags))
            {
                if range
                    .cidr_block_state()
                    .and_then(|status| status.state())
                    .is_some_and(|state| state.as_str().starts_with("assoc"))
                {
                    let tags = client.implied_tags(range.cidr_block().unwrap_or_default());
                    found.push((
                        Kind::VpcRange,
                        json!({
                            "id": range.association_id,
                            "vpc_id": vpc.vpc_id,
                            "cidr_block": range.cidr_block,
                            "tags": tags,
                        }),
                    ));
                }
            }
            found.push((
                Kind::Vpc,
                json!({
                    "id": vpc.vpc_id,
                    "cidr_block": vpc.cidr_block,
                    "enable_dns_hostnames": has_dns_hostnames,
                    "tags": tags,
                }),
            ));
        }
        Ok(found)
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .create_vpc()
            .cidr_block(want.text_or_empty("cidr_block"))
            .tag_specifications(tags_for("vpc", want));
        created_without(
            send_once!(request)?.vpc.and_then(|vpc| vpc.vpc_id),
            want,
            &["enable_dns_hostnames"],
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        if differs(want, have, &["enable_dns_hostnames"]) {
            let enabled = AttributeBooleanValue::builder().value(true).build();
            send!(
                client
                    .api
                    .ec2
                    .modify_vpc_attribute()
                    .vpc_id(id(have))
                    .enable_dns_hostnames(enabled)
            )?;
        }
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(client.api.ec2.delete_vpc().vpc_id(id(have)))?;
        Ok(())
    }

    async fn blockers(&self, client: &ClusterClient, have: &Value) -> Result<Vec<String>> {
        let ec2 = &client.api.ec2;
        let in_vpc = || filter("vpc-id", id(have));
        let id_if_foreign = |id: &Option<String>, tags: &[aws_sdk_ec2::types::Tag]| {
            id.clone().filter(|_| !client.is_ours(&tags_of!(tags)))
        };
        let mut blockers: Vec<String> = all!(ec2.describe_subnets().filters(in_vpc()))?
            .iter()
            .filter_map(|subnet| id_if_foreign(&subnet.subnet_id, subnet.tags()))
            .collect();
        let groups = all!(ec2.describe_security_groups().filters(in_vpc()))?;
        blockers.extend(
            groups
                .iter()
                .filter(|group| group.group_name() != Some("default"))
                .filter_map(|group| id_if_foreign(&group.group_id, group.tags())),
        );
        let tables = all!(ec2.describe_route_tables().filters(in_vpc()))?;
        let tables = tables.iter().filter(|table| {
            table
                .associations()
                .iter()
                .all(|association| association.main != Some(true))
        });
        blockers
            .extend(tables.filter_map(|table| id_if_foreign(&table.route_table_id, table.tags())));
        let endpoints = all!(ec2.describe_vpc_endpoints().filters(in_vpc()))?;
        blockers.extend(
            endpoints
                .into_iter()
                .filter(|endpoint| {
                    endpoint
                        .state()
                        .is_none_or(|state| !state.as_str().eq_ignore_ascii_case("deleted"))
                })
                .filter_map(|endpoint| endpoint.vpc_endpoint_id),
        );
        for peering in all!(ec2.describe_vpc_peering_connections())? {
            let involves_vpc = [peering.requester_vpc_info(), peering.accepter_vpc_info()]
                .iter()
                .flatten()
                .any(|side| side.vpc_id() == Some(id(have)));
            let state = peering
                .status()
                .and_then(|status| status.code())
                .map_or("", |code| code.as_str());
            blockers.extend(
                peering
                    .vpc_peering_connection_id
                    .clone()
                    .filter(|_| involves_vpc && ["active", "pending-acceptance"].contains(&state)),
            );
        }
        Ok(blockers)
    }
}

/// An additional CIDR block of the VPC. It has no tags, and is observed together with the VPC.
pub(crate) struct VpcRange;

#[async_trait(?Send)]
impl Driver for VpcRange {
    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(
            &block,
            "aws_vpc_ipv4_cidr_block_association",
            &[],
            json!({}),
        )]
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .associate_vpc_cidr_block()
            .vpc_id(want.text_or_empty("vpc_id"))
            .cidr_block(want.text_or_empty("cidr_block"));
        created(
            send!(request)?
                .cidr_block_association
                .and_then(|association| association.association_id),
            want,
        )
    }

    async fn update(&self, _: &ClusterClient, _: &Value, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(
            client
                .api
                .ec2
                .disassociate_vpc_cidr_block()
                .association_id(id(have))
        )?;
        Ok(())
    }
}

pub(crate) struct InternetGateway;

#[async_trait(?Send)]
impl Driver for InternetGateway {
    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(&block, "aws_internet_gateway", &[], json!({}))]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let found = all!(
            client
                .api
                .ec2
                .describe_internet_gateways()
                .filters(client.name_filter())
        )?
        .into_iter()
        .map(|gateway| {
            let vpc = gateway
                .attachments()
                .first()
                .and_then(|attachment| attachment.vpc_id());
            (
                Kind::InternetGateway,
                json!({
                    "id": gateway.internet_gateway_id,
                    "vpc_id": vpc,
                    "tags": tags_of!(gateway.tags()),
                }),
            )
        });
        Ok(found.collect())
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let reply = send_once!(
            client
                .api
                .ec2
                .create_internet_gateway()
                .tag_specifications(tags_for("internet-gateway", want))
        )?;
        created_without(
            reply
                .internet_gateway
                .and_then(|gateway| gateway.internet_gateway_id),
            want,
            &["vpc_id"],
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        if differs(want, have, &["vpc_id"]) {
            send!(
                client
                    .api
                    .ec2
                    .attach_internet_gateway()
                    .internet_gateway_id(id(have))
                    .vpc_id(want.text_or_empty("vpc_id"))
            )?;
        }
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        let ec2 = &client.api.ec2;
        for gateway in all!(
            ec2.describe_internet_gateways()
                .internet_gateway_ids(id(have))
        )? {
            for attachment in gateway.attachments.unwrap_or_default() {
                if_found(send!(
                    ec2.detach_internet_gateway()
                        .internet_gateway_id(id(have))
                        .set_vpc_id(attachment.vpc_id)
                ))?;
            }
        }
        send!(ec2.delete_internet_gateway().internet_gateway_id(id(have)))?;
        Ok(())
    }
}

pub(crate) struct ElasticIp;

#[async_trait(?Send)]
impl Driver for ElasticIp {
    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(
            &block,
            "aws_eip",
            &[],
            json!({ "domain": "vpc" }),
        )]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let listed = send!(
            client
                .api
                .ec2
                .describe_addresses()
                .filters(client.name_filter())
        )?;
        Ok(listed
            .addresses()
            .iter()
            .map(|address| {
                (
                    Kind::ElasticIp,
                    json!({ "id": address.allocation_id, "tags": tags_of!(address.tags()) }),
                )
            })
            .collect())
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .allocate_address()
            .domain(DomainType::Vpc)
            .tag_specifications(tags_for("elastic-ip", want));
        created(send_once!(request)?.allocation_id, want)
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(client.api.ec2.release_address().allocation_id(id(have)))?;
        Ok(())
    }
}

pub(crate) struct NatGateway;

impl NatGateway {
    /// Waits until the gateway is in the state `wanted`. AWS takes minutes to create or delete one,
    /// and keeps listing it after its deletion.
    async fn await_state(
        &self,
        client: &ClusterClient,
        id: &str,
        wanted: NatGatewayState,
    ) -> Result<()> {
        let mut poller = Poller::new(NAT_TIMEOUT, Pace::Cloud);
        loop {
            let listed = all!(client.api.ec2.describe_nat_gateways().nat_gateway_ids(id))?;
            let gateway = listed.first();
            match gateway.and_then(|gateway| gateway.state()) {
                Some(state) if *state == wanted => return Ok(()),
                None | Some(NatGatewayState::Failed) if wanted == NatGatewayState::Deleted => {
                    return Ok(());
                }
                Some(NatGatewayState::Failed | NatGatewayState::Deleted) => {
                    let cause = gateway
                        .and_then(|gateway| gateway.failure_message())
                        .unwrap_or_default();
                    bail!(hinted(
                        format!("NAT gateway {id} has failed: {cause}"),
                        "fix the cause, and run the command again to create a new gateway"
                    ))
                }
                _ => ensure!(
                    poller
                        .wait(&format!("NAT gateway {id} is not {wanted} yet"))
                        .await,
                    hinted(
                        format!(
                            "NAT gateway {id} is not {wanted} after {} minutes",
                            NAT_TIMEOUT.as_secs() / 60
                        ),
                        "run the command again"
                    )
                ),
            }
        }
    }
}

#[async_trait(?Send)]
impl Driver for NatGateway {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["subnet_id", "allocation_id"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(&block, "aws_nat_gateway", &[], json!({}))]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let listed = all!(
            client
                .api
                .ec2
                .describe_nat_gateways()
                .filter(client.name_filter())
        )?;
        let existing = listed.iter().filter(|gateway| {
            matches!(
                gateway.state,
                Some(NatGatewayState::Pending | NatGatewayState::Available)
            )
        });
        let found = existing.map(|gateway| {
            let address = gateway
                .nat_gateway_addresses()
                .first()
                .and_then(|address| address.allocation_id());
            (
                Kind::NatGateway,
                json!({
                    "id": gateway.nat_gateway_id,
                    "subnet_id": gateway.subnet_id,
                    "allocation_id": address,
                    "tags": tags_of!(gateway.tags()),
                }),
            )
        });
        Ok(found.collect())
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .create_nat_gateway()
            .subnet_id(want.text_or_empty("subnet_id"))
            .allocation_id(want.text_or_empty("allocation_id"));
        created(
            send!(request.tag_specifications(tags_for("natgateway", want)))?
                .nat_gateway
                .and_then(|gateway| gateway.nat_gateway_id),
            want,
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        self.await_state(client, id(have), NatGatewayState::Available)
            .await?;
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(client.api.ec2.delete_nat_gateway().nat_gateway_id(id(have)))?;
        self.await_state(client, id(have), NatGatewayState::Deleted)
            .await
    }
}
