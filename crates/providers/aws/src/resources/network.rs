//! The VPC with its ranges, and the gateways.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use aws_sdk_ec2::types::{AttributeBooleanValue, DomainType, NatGatewayState, VpcAttributeName};
use serde_json::{Value, json};
use windlass_terraform::Block;

use super::{Found, Kind, Owner, Scope, differs, id, made, made_without, shaped};
use crate::api::{filter, if_found, tags_for};
use crate::properties::Read;

pub(crate) const VPC: &str = "vpc";
pub(crate) const RANGE: &str = "vpc-range";
pub(crate) const GATEWAY: &str = "internet-gateway";
pub(crate) const ADDRESS: &str = "address";
pub(crate) const NAT: &str = "nat-gateway";
const NAT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

pub(crate) struct Vpc;

#[async_trait(?Send)]
impl Kind for Vpc {
    fn name(&self) -> &'static str {
        VPC
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["cidr_block"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(&block, "aws_vpc", &[], json!({}))]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let (ec2, mut found) = (&scope.api.ec2, Vec::new());
        for vpc in all!(ec2.describe_vpcs().filters(scope.filter()))? {
            let tags = tags_of!(vpc.tags());
            let names = send!(
                ec2.describe_vpc_attribute()
                    .set_vpc_id(vpc.vpc_id.clone())
                    .attribute(VpcAttributeName::EnableDnsHostnames)
            )?;
            let has_names = names.enable_dns_hostnames.and_then(|own| own.value);
            for range in vpc
                .cidr_block_association_set()
                .iter()
                .filter(|own| own.cidr_block != vpc.cidr_block && scope.is_ours(&tags))
            {
                if range
                    .cidr_block_state()
                    .and_then(|own| own.state())
                    .is_some_and(|own| own.as_str().starts_with("assoc"))
                {
                    let tags = scope.claim(range.cidr_block().unwrap_or_default());
                    found.push((RANGE, json!({ "id": range.association_id, "vpc_id": vpc.vpc_id, "cidr_block": range.cidr_block, "tags": tags })));
                }
            }
            found.push((VPC, json!({ "id": vpc.vpc_id, "cidr_block": vpc.cidr_block, "enable_dns_hostnames": has_names, "tags": tags })));
        }
        Ok(found)
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .create_vpc()
            .cidr_block(want.word("cidr_block"))
            .tag_specifications(tags_for("vpc", want));
        made_without(
            send_once!(request)?.vpc.and_then(|own| own.vpc_id),
            want,
            &["enable_dns_hostnames"],
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        if differs(want, have, &["enable_dns_hostnames"]) {
            let on = AttributeBooleanValue::builder().value(true).build();
            send!(
                scope
                    .api
                    .ec2
                    .modify_vpc_attribute()
                    .vpc_id(id(have))
                    .enable_dns_hostnames(on)
            )?;
        }
        scope.api.retag(want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(scope.api.ec2.delete_vpc().vpc_id(id(have))).map(drop)
    }

    async fn blockers(&self, scope: &Scope, have: &Value) -> Result<Vec<String>> {
        let (ec2, inside) = (&scope.api.ec2, || filter("vpc-id", id(have)));
        let theirs = |id: &Option<String>, tags: &[aws_sdk_ec2::types::Tag]| {
            id.clone().filter(|_| !scope.is_ours(&tags_of!(tags)))
        };
        let mut names: Vec<String> = all!(ec2.describe_subnets().filters(inside()))?
            .iter()
            .filter_map(|own| theirs(&own.subnet_id, own.tags()))
            .collect();
        let groups = all!(ec2.describe_security_groups().filters(inside()))?;
        names.extend(
            groups
                .iter()
                .filter(|own| own.group_name() != Some("default"))
                .filter_map(|own| theirs(&own.group_id, own.tags())),
        );
        let tables = all!(ec2.describe_route_tables().filters(inside()))?;
        let tables = tables
            .iter()
            .filter(|own| own.associations().iter().all(|own| own.main != Some(true)));
        names.extend(tables.filter_map(|own| theirs(&own.route_table_id, own.tags())));
        let endpoints = all!(ec2.describe_vpc_endpoints().filters(inside()))?;
        names.extend(
            endpoints
                .into_iter()
                .filter(|own| {
                    own.state()
                        .is_none_or(|own| !own.as_str().eq_ignore_ascii_case("deleted"))
                })
                .filter_map(|own| own.vpc_endpoint_id),
        );
        for peering in all!(ec2.describe_vpc_peering_connections())? {
            let has_it = [peering.requester_vpc_info(), peering.accepter_vpc_info()]
                .iter()
                .flatten()
                .any(|own| own.vpc_id() == Some(id(have)));
            let state = peering
                .status()
                .and_then(|own| own.code())
                .map_or("", |own| own.as_str());
            names.extend(
                peering
                    .vpc_peering_connection_id
                    .clone()
                    .filter(|_| has_it && ["active", "pending-acceptance"].contains(&state)),
            );
        }
        Ok(names)
    }
}

pub(crate) struct Range;

#[async_trait(?Send)]
impl Kind for Range {
    fn name(&self) -> &'static str {
        RANGE
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(
            &block,
            "aws_vpc_ipv4_cidr_block_association",
            &[],
            json!({}),
        )]
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .associate_vpc_cidr_block()
            .vpc_id(want.word("vpc_id"))
            .cidr_block(want.word("cidr_block"));
        made(
            send!(request)?
                .cidr_block_association
                .and_then(|own| own.association_id),
            want,
        )
    }

    async fn update(&self, _: &Scope, _: &Value, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .ec2
                .disassociate_vpc_cidr_block()
                .association_id(id(have))
        )
        .map(drop)
    }
}

pub(crate) struct Gateway;

#[async_trait(?Send)]
impl Kind for Gateway {
    fn name(&self) -> &'static str {
        GATEWAY
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(&block, "aws_internet_gateway", &[], json!({}))]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let found = all!(scope.api.ec2.describe_internet_gateways().filters(scope.filter()))?.into_iter().map(|own| {
            let vpc = own.attachments().first().and_then(|own| own.vpc_id());
            (GATEWAY, json!({ "id": own.internet_gateway_id, "vpc_id": vpc, "tags": tags_of!(own.tags()) }))
        });
        Ok(found.collect())
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let answer = send_once!(
            scope
                .api
                .ec2
                .create_internet_gateway()
                .tag_specifications(tags_for("internet-gateway", want))
        )?;
        made_without(
            answer
                .internet_gateway
                .and_then(|own| own.internet_gateway_id),
            want,
            &["vpc_id"],
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        if differs(want, have, &["vpc_id"]) {
            send!(
                scope
                    .api
                    .ec2
                    .attach_internet_gateway()
                    .internet_gateway_id(id(have))
                    .vpc_id(want.word("vpc_id"))
            )?;
        }
        scope.api.retag(want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        let ec2 = &scope.api.ec2;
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
        send!(ec2.delete_internet_gateway().internet_gateway_id(id(have))).map(drop)
    }
}

pub(crate) struct Address;

#[async_trait(?Send)]
impl Kind for Address {
    fn name(&self) -> &'static str {
        ADDRESS
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(&block, "aws_eip", &[], json!({ "domain": "vpc" }))]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let listed = send!(scope.api.ec2.describe_addresses().filters(scope.filter()))?;
        Ok(listed
            .addresses()
            .iter()
            .map(|own| {
                (
                    ADDRESS,
                    json!({ "id": own.allocation_id, "tags": tags_of!(own.tags()) }),
                )
            })
            .collect())
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .allocate_address()
            .domain(DomainType::Vpc)
            .tag_specifications(tags_for("elastic-ip", want));
        made(send_once!(request)?.allocation_id, want)
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(scope.api.ec2.release_address().allocation_id(id(have))).map(drop)
    }
}

pub(crate) struct Nat;

impl Nat {
    /// AWS takes minutes to make or delete one, and goes on listing one that is deleted.
    async fn await_state(&self, scope: &Scope, id: &str, wanted: NatGatewayState) -> Result<()> {
        let start = Instant::now();
        loop {
            let listed = all!(scope.api.ec2.describe_nat_gateways().nat_gateway_ids(id))?;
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
                    bail!(
                        "NAT gateway {id} has failed: {cause}\nhint: fix that, and the same command makes another"
                    )
                }
                _ => ensure!(
                    start.elapsed() < NAT_TIMEOUT,
                    "NAT gateway {id} is not {wanted} after {} minutes\nhint: run the command again",
                    NAT_TIMEOUT.as_secs() / 60
                ),
            }
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
    }
}

#[async_trait(?Send)]
impl Kind for Nat {
    fn name(&self) -> &'static str {
        NAT
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["subnet_id", "allocation_id"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(&block, "aws_nat_gateway", &[], json!({}))]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let listed = all!(scope.api.ec2.describe_nat_gateways().filter(scope.filter()))?;
        let living = listed.iter().filter(|own| {
            matches!(
                own.state,
                Some(NatGatewayState::Pending | NatGatewayState::Available)
            )
        });
        let found = living.map(|own| {
            let address = own.nat_gateway_addresses().first().and_then(|own| own.allocation_id());
            (NAT, json!({ "id": own.nat_gateway_id, "subnet_id": own.subnet_id, "allocation_id": address, "tags": tags_of!(own.tags()) }))
        });
        Ok(found.collect())
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .ec2
            .create_nat_gateway()
            .subnet_id(want.word("subnet_id"))
            .allocation_id(want.word("allocation_id"));
        made(
            send!(request.tag_specifications(tags_for("natgateway", want)))?
                .nat_gateway
                .and_then(|own| own.nat_gateway_id),
            want,
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        self.await_state(scope, id(have), NatGatewayState::Available)
            .await?;
        scope.api.retag(want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(scope.api.ec2.delete_nat_gateway().nat_gateway_id(id(have)))?;
        self.await_state(scope, id(have), NatGatewayState::Deleted)
            .await
    }
}
