//! Subnets and route tables.
//!
//! `want` holds a resource's desired properties as JSON, and `have` its observed ones. *Ours* means
//! that Windlass has created it for this cluster.

use anyhow::Result;
use async_trait::async_trait;
use serde_json::{Value, json};
use windlass_plan::reference::reference;
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{filter, tags_for};
use crate::api::errors::{ErrorKind, error_kind, if_found};
use crate::kind::Kind;
use crate::properties::Properties;
use crate::resources::driver::{
    Driver, Found, Owner, as_resource, child_resource, created_without, differs, id,
};
use crate::resources::{blockers, vpc_contents};
use crate::tags;

/// Returns Terraform's attribute for a route's target, which is an id or a reference.
fn target_key(target: &str) -> &'static str {
    match target.trim_start_matches('«').split('-').next() {
        Some("nat") => "nat_gateway_id",
        Some("tgw") => "transit_gateway_id",
        Some("pcx") => "vpc_peering_connection_id",
        Some("eni") => "network_interface_id",
        _ => "gateway_id",
    }
}

/// A route can't have tags, so the table has a tag for each route that is ours. The cloud
/// controller and the operator may add other routes.
pub(crate) struct RouteTable;

#[async_trait(?Send)]
impl Driver for RouteTable {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["vpc_id"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let routes = tags::pairs(&block.body["routes"]).map(|(range, target)| {
            let body = json!({
                "route_table_id": reference(&block.identity),
                "destination_cidr_block": range,
                target_key(target): target,
            });
            child_resource(&block, "aws_route", &format!("to-{range}"), body)
        });
        [as_resource(
            &block,
            "aws_route_table",
            &["routes"],
            json!({}),
        )]
        .into_iter()
        .chain(routes)
        .collect()
    }

    /// This lists the subnets too, because only a route table says which subnets use it.
    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let ec2 = &client.api.ec2;
        let (tables, subnets) = tokio::try_join!(
            async { all!(ec2.describe_route_tables().filters(client.name_filter())) },
            async { all!(ec2.describe_subnets().filters(client.name_filter())) },
        )?;
        let mut found = Vec::new();
        for table in &tables {
            let tags = tags_of!(table.tags());
            let ours = table.routes().iter().filter_map(|route| {
                let range = route
                    .destination_cidr_block()
                    .filter(|range| tags.get(format!("{}{range}", tags::ROUTE)).is_some())?;
                let targets = [
                    &route.nat_gateway_id,
                    &route.transit_gateway_id,
                    &route.vpc_peering_connection_id,
                    &route.network_interface_id,
                    &route.gateway_id,
                ];
                Some((range, targets.into_iter().flatten().next()?.as_str()))
            });
            found.push((
                Kind::RouteTable,
                json!({
                    "id": table.route_table_id,
                    "vpc_id": table.vpc_id,
                    "routes": ours.collect::<Value>(),
                    "tags": tags,
                }),
            ));
        }
        for subnet in subnets {
            let table = tables.iter().find(|table| {
                table
                    .associations()
                    .iter()
                    .any(|association| association.subnet_id == subnet.subnet_id)
            });
            let properties = json!({
                "id": subnet.subnet_id,
                "vpc_id": subnet.vpc_id,
                "cidr_block": subnet.cidr_block,
                "availability_zone": subnet.availability_zone,
                "route_table": table.and_then(|table| table.route_table_id()),
                "tags": tags_of!(subnet.tags()),
            });
            found.push((Kind::Subnet, properties));
        }
        Ok(found)
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .create_route_table()
            .vpc_id(want.text_or_empty("vpc_id"))
            .tag_specifications(tags_for("route-table", want));
        created_without(
            send!(request)?
                .route_table
                .and_then(|table| table.route_table_id),
            want,
            &["routes"],
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let ec2 = &client.api.ec2;
        // A route is deleted before its tag and created after it, so that an interruption never
        // leaves a route of ours without its tag.
        for (range, _) in
            tags::pairs(&have["routes"]).filter(|(range, _)| want["routes"].get(range).is_none())
        {
            if_found(send!(
                ec2.delete_route()
                    .route_table_id(id(have))
                    .destination_cidr_block(range)
            ))?;
        }
        client.api.retag(want, have).await?;
        for (range, target) in
            tags::pairs(&want["routes"]).filter(|(range, target)| have["routes"][range] != *target)
        {
            let via = |key: &str| (target_key(target) == key).then(|| target.to_owned());
            macro_rules! route {
                ($request:expr) => {
                    send!(
                        $request
                            .route_table_id(id(have))
                            .destination_cidr_block(range)
                            .set_gateway_id(via("gateway_id"))
                            .set_nat_gateway_id(via("nat_gateway_id"))
                            .set_transit_gateway_id(via("transit_gateway_id"))
                            .set_vpc_peering_connection_id(via("vpc_peering_connection_id"))
                            .set_network_interface_id(via("network_interface_id"))
                    )
                    .map(|_reply| ())
                };
            }
            match route!(ec2.create_route()) {
                Err(error) if error_kind(&error) == ErrorKind::Exists => {
                    route!(ec2.replace_route())?
                }
                result => result?,
            }
        }
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        let ec2 = &client.api.ec2;
        // A subnet of ours whose egress has become `External` is still associated. Somebody else's
        // subnet is left alone, and blocks the deletion.
        let is_ours = |subnet: &str| {
            client
                .known
                .borrow()
                .values()
                .any(|resource| resource["id"] == subnet)
        };
        for table in all!(ec2.describe_route_tables().route_table_ids(id(have)))? {
            for association in table
                .associations()
                .iter()
                .filter(|association| association.subnet_id().is_some_and(is_ours))
            {
                if_found(send!(ec2.disassociate_route_table().set_association_id(
                    association.route_table_association_id.clone()
                )))?;
            }
        }
        send!(ec2.delete_route_table().route_table_id(id(have)))?;
        Ok(())
    }

    async fn blockers(&self, client: &ClusterClient, have: &Value) -> Result<Vec<String>> {
        let tables = all!(
            client
                .api
                .ec2
                .describe_route_tables()
                .route_table_ids(id(have))
        )?;
        Ok(tables
            .iter()
            .flat_map(|table| table.associations())
            .filter_map(|association| association.subnet_id.clone())
            .collect())
    }
}

/// Subnets are observed together with the route tables.
pub(crate) struct Subnet;

#[async_trait(?Send)]
impl Driver for Subnet {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["vpc_id", "availability_zone"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let mut blocks = vec![as_resource(
            &block,
            "aws_subnet",
            &["route_table"],
            json!({}),
        )];
        if let Some(table) = block.body.text("route_table") {
            let body = json!({ "subnet_id": reference(&block.identity), "route_table_id": table });
            blocks.push(child_resource(
                &block,
                "aws_route_table_association",
                "",
                body,
            ));
        }
        blocks
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .ec2
            .create_subnet()
            .vpc_id(want.text_or_empty("vpc_id"))
            .cidr_block(want.text_or_empty("cidr_block"));
        let request = request
            .availability_zone(want.text_or_empty("availability_zone"))
            .tag_specifications(tags_for("subnet", want));
        created_without(
            send!(request)?.subnet.and_then(|subnet| subnet.subnet_id),
            want,
            &["route_table"],
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        if let Some(table) = want.text("route_table")
            && differs(want, have, &["route_table"])
        {
            let ec2 = &client.api.ec2;
            let tables = all!(
                ec2.describe_route_tables()
                    .filters(filter("association.subnet-id", id(have)))
            )?;
            let association = tables
                .iter()
                .flat_map(|table| table.associations())
                .find(|association| association.subnet_id() == Some(id(have)));
            match association.and_then(|association| association.route_table_association_id()) {
                Some(association) => {
                    send!(
                        ec2.replace_route_table_association()
                            .association_id(association)
                            .route_table_id(table)
                    )?;
                }
                None => {
                    send!(
                        ec2.associate_route_table()
                            .subnet_id(id(have))
                            .route_table_id(table)
                    )?;
                }
            }
        }
        client.api.retag(want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(client.api.ec2.delete_subnet().subnet_id(id(have)))?;
        Ok(())
    }

    async fn blockers(&self, client: &ClusterClient, have: &Value) -> Result<Vec<String>> {
        let users = blockers::users(client, filter("subnet-id", id(have))).await?;
        Ok([
            users,
            vpc_contents::foreign_load_balancers_in(client, have).await?,
        ]
        .concat())
    }
}
