//! The association of the cluster's own VPC with its private Route 53 zone, without which nothing in the VPC resolves the
//! API's name. It has no tags, and is the cluster's because the VPC is.

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_sdk_route53::types::{Vpc, VpcRegion};
use serde_json::{Value, json};
use windlass_terraform::Block;

use super::{Found, Kind, Owner, Scope, made, shaped};
use crate::properties::Read;

pub(crate) const ZONE_ASSOCIATION: &str = "zone-association";

pub(crate) struct ZoneAssociation;

fn vpc_of(scope: &Scope, association: &Value) -> Vpc {
    Vpc::builder()
        .vpc_id(association.word("vpc_id"))
        .vpc_region(VpcRegion::from(scope.place.region.as_str()))
        .build()
}

async fn associated_vpcs(scope: &Scope, zone: &str) -> Result<Vec<Vpc>> {
    Ok(send!(scope.api.dns.get_hosted_zone().id(zone))?
        .vpcs
        .unwrap_or_default())
}

#[async_trait(?Send)]
impl Kind for ZoneAssociation {
    fn name(&self) -> &'static str {
        ZONE_ASSOCIATION
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(
            &block,
            "aws_route53_zone_association",
            &[],
            json!({}),
        )]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        if scope.place.network_id.is_some()
            || scope.place.dns.as_ref().is_none_or(|zone| !zone.is_private)
        {
            return Ok(Vec::new());
        }
        let (zone, _) = crate::borrowed::zone(scope)
            .await?
            .context("there is no zone")?;
        let associated = associated_vpcs(scope, zone).await?;
        let mut found = Vec::new();
        for vpc in all!(scope.api.ec2.describe_vpcs().filters(scope.filter()))? {
            let tags = tags_of!(vpc.tags());
            if scope.is_ours(&tags) && associated.iter().any(|other| other.vpc_id == vpc.vpc_id) {
                let tags = scope.claim(scope.name.as_str());
                let id = format!("{zone}:{}", vpc.vpc_id().unwrap_or_default());
                found.push((
                    ZONE_ASSOCIATION,
                    json!({ "id": id, "zone_id": zone, "vpc_id": vpc.vpc_id, "tags": tags }),
                ));
            }
        }
        Ok(found)
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let zone = want.word("zone_id");
        let request = scope
            .api
            .dns
            .associate_vpc_with_hosted_zone()
            .hosted_zone_id(zone)
            .vpc(vpc_of(scope, want));
        // A request that is sent again after a lost reply conflicts with its own first attempt.
        if let Err(error) = send!(request)
            && !associated_vpcs(scope, zone)
                .await?
                .iter()
                .any(|vpc| vpc.vpc_id() == Some(want.word("vpc_id")))
        {
            return Err(error);
        }
        made(Some(format!("{zone}:{}", want.word("vpc_id"))), want)
    }

    async fn update(&self, _: &Scope, _: &Value, _: &Value) -> Result<()> {
        Ok(())
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        let zone = have.word("zone_id");
        // AWS lets no private zone lose its last VPC, and the association does not keep the VPC from being deleted.
        if associated_vpcs(scope, zone).await?.len() < 2 {
            return Ok(());
        }
        send!(
            scope
                .api
                .dns
                .disassociate_vpc_from_hosted_zone()
                .hosted_zone_id(zone)
                .vpc(vpc_of(scope, have))
        )
        .map(drop)
    }
}
