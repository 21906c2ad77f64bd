//! The association of the cluster's own VPC with its private Route 53 zone, without which nothing
//! in the VPC resolves the API's name. An association has no tags. It counts as the cluster's if
//! the VPC is tagged with the cluster's id.

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_sdk_route53::types::{Vpc, VpcRegion};
use serde_json::{Value, json};
use windlass_terraform::Block;

use crate::api::cluster::{ClusterClient, HostedZone};
use crate::kind::Kind;
use crate::lookups::dns_zone::hosted_zone;
use crate::properties::Properties;
use crate::resources::driver::{Driver, Found, Owner, as_resource, created};

pub(crate) struct ZoneAssociation;

fn vpc_of(client: &ClusterClient, association: &Value) -> Vpc {
    Vpc::builder()
        .vpc_id(association.text_or_empty("vpc_id"))
        .vpc_region(VpcRegion::from(client.location.region.as_str()))
        .build()
}

async fn associated_vpcs(client: &ClusterClient, zone: &str) -> Result<Vec<Vpc>> {
    Ok(send!(client.api.dns.get_hosted_zone().id(zone))?
        .vpcs
        .unwrap_or_default())
}

#[async_trait(?Send)]
impl Driver for ZoneAssociation {
    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(
            &block,
            "aws_route53_zone_association",
            &[],
            json!({}),
        )]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        if client.location.network_id.is_some()
            || client
                .location
                .dns
                .as_ref()
                .is_none_or(|zone| !zone.is_private)
        {
            return Ok(Vec::new());
        }
        let HostedZone { id: zone, .. } = hosted_zone(client)
            .await?
            .context("the cluster has no DNS zone")?;
        let associated = associated_vpcs(client, zone).await?;
        let mut found = Vec::new();
        for vpc in all!(client.api.ec2.describe_vpcs().filters(client.name_filter()))? {
            let tags = tags_of!(vpc.tags());
            if client.is_ours(&tags) && associated.iter().any(|other| other.vpc_id == vpc.vpc_id) {
                let tags = client.implied_tags(client.cluster_name.as_str());
                let id = format!("{zone}:{}", vpc.vpc_id().unwrap_or_default());
                found.push((
                    Kind::ZoneAssociation,
                    json!({ "id": id, "zone_id": zone, "vpc_id": vpc.vpc_id, "tags": tags }),
                ));
            }
        }
        Ok(found)
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let zone = want.text_or_empty("zone_id");
        let request = client
            .api
            .dns
            .associate_vpc_with_hosted_zone()
            .hosted_zone_id(zone)
            .vpc(vpc_of(client, want));
        // A request that is sent again after a lost reply conflicts with its own first attempt.
        if let Err(error) = send!(request)
            && !associated_vpcs(client, zone)
                .await?
                .iter()
                .any(|vpc| vpc.vpc_id() == Some(want.text_or_empty("vpc_id")))
        {
            return Err(error);
        }
        created(
            Some(format!("{zone}:{}", want.text_or_empty("vpc_id"))),
            want,
        )
    }

    async fn update(&self, _: &ClusterClient, _: &Value, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        let zone = have.text_or_empty("zone_id");
        // Route 53 refuses to remove a private zone's last VPC, and the association does not keep
        // the VPC from being deleted.
        if associated_vpcs(client, zone).await?.len() < 2 {
            return Ok(());
        }
        send!(
            client
                .api
                .dns
                .disassociate_vpc_from_hosted_zone()
                .hosted_zone_id(zone)
                .vpc(vpc_of(client, have))
        )?;
        Ok(())
    }
}
