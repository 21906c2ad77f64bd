//! Route 53 records. They have no tags, so a TXT record under the cluster's id claims each.

use anyhow::{Context, Result};
use async_trait::async_trait;
use aws_sdk_route53::types::{
    AliasTarget, Change, ChangeAction, ChangeBatch, ResourceRecord, ResourceRecordSet, RrType,
};
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_plan::reference::reference;
use windlass_spec::{ClusterId, Revision};
use windlass_terraform::Block;

use crate::api::clients::Api;
use crate::api::cluster::{ClusterClient, HostedZone};
use crate::kind::Kind;
use crate::lookups::dns_zone::hosted_zone;
use crate::properties::Read;
use crate::resources::driver::{Driver, Found, Obstacle, Owner, companion, created};

/// The identity of the zone's data source.
pub(crate) const ZONE: &str = "zone";
const TTL: i64 = 60;

fn claims(cluster: &ClusterId, zone: &str) -> String {
    format!("_windlass-{cluster}.{zone}")
}

fn claim(cluster: &ClusterId, zone: &str, name: &str) -> String {
    format!("{:.8}.{}", Revision::of(&name), claims(cluster, zone))
}

pub(crate) fn plain(
    name: &str,
    kind: RrType,
    values: impl IntoIterator<Item = String>,
) -> Result<ResourceRecordSet> {
    let values = values
        .into_iter()
        .map(|value| ResourceRecord::builder().value(value).build())
        .collect::<Result<_, _>>()?;
    Ok(ResourceRecordSet::builder()
        .name(name)
        .r#type(kind)
        .ttl(TTL)
        .set_resource_records(Some(values))
        .build()?)
}

/// Route 53 lists from a name on, and what is below a name comes right after it.
async fn from(api: &Api, zone: &str, name: &str) -> Result<Vec<ResourceRecordSet>> {
    Ok(send!(
        api.dns
            .list_resource_record_sets()
            .hosted_zone_id(zone)
            .start_record_name(name)
            .max_items(20)
    )?
    .resource_record_sets)
}

pub(crate) async fn address_record(
    api: &Api,
    zone: &str,
    name: &str,
) -> Result<Option<ResourceRecordSet>> {
    let is_it = |set: &ResourceRecordSet| {
        set.name.trim_end_matches('.') == name && [RrType::A, RrType::Cname].contains(&set.r#type)
    };
    Ok(from(api, zone, name).await?.into_iter().find(is_it))
}

/// Route 53 makes either all of the changes or none.
pub(crate) async fn change(
    api: &Api,
    zone: &str,
    changes: impl IntoIterator<Item = (ChangeAction, ResourceRecordSet)>,
) -> Result<()> {
    let changes = changes.into_iter().map(|(action, set)| {
        Change::builder()
            .action(action)
            .resource_record_set(set)
            .build()
    });
    let changes: Vec<Change> = changes.collect::<Result<_, _>>()?;
    if !changes.is_empty() {
        send!(
            api.dns
                .change_resource_record_sets()
                .hosted_zone_id(zone)
                .change_batch(ChangeBatch::builder().set_changes(Some(changes)).build()?)
        )?;
    }
    Ok(())
}

fn alias(client: &ClusterClient, want: &Value) -> Result<Option<ResourceRecordSet>> {
    let Some(target) = want.text("target") else {
        return Ok(None);
    };
    let zone = client
        .known
        .borrow()
        .values()
        .find(|resource| resource["dns_name"] == target)
        .and_then(|balancer| balancer.text("zone_id"));
    let target = AliasTarget::builder()
        .dns_name(target)
        .hosted_zone_id(zone.context("its balancer is not known")?)
        .evaluate_target_health(false);
    Ok(Some(
        ResourceRecordSet::builder()
            .name(want.text_or_empty("name"))
            .r#type(RrType::A)
            .alias_target(target.build()?)
            .build()?,
    ))
}

pub(crate) struct DnsRecord;

#[async_trait(?Send)]
impl Driver for DnsRecord {
    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block> {
        let name = block.body.text_or_empty("name");
        let zone = &block.body["zone_id"];
        let claim_name = claim(owner.id, &reference(format!("{ZONE}#name")), name);
        let body = json!({ "zone_id": zone, "name": claim_name, "type": "TXT", "ttl": TTL, "records": [name] });
        let alias = block.body.text("target").map(|target| {
            let alias = json!({ "name": target, "zone_id": target.replace("#dns_name", "#zone_id"), "evaluate_target_health": false });
            companion(&block, "aws_route53_record", "", json!({ "zone_id": zone, "name": name, "type": "A", "alias": alias }))
        });
        [Block {
            kind: "aws_route53_record".into(),
            label: format!("claim-{name}"),
            body,
            ..block
        }]
        .into_iter()
        .chain(alias)
        .collect()
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let Some(HostedZone {
            id: zone,
            name: zone_name,
        }) = hosted_zone(client).await?
        else {
            return Ok(Vec::new());
        };
        let one = async |name: &str| {
            let record = address_record(&client.api, zone, name).await?;
            let target = record
                .as_ref()
                .and_then(|set| set.alias_target())
                .map(|alias| alias.dns_name().trim_end_matches('.').to_lowercase());
            anyhow::Ok((
                Kind::DnsRecord,
                json!({ "id": name, "name": name, "zone_id": zone, "target": target, "tags": client.implied_tags(name) }),
            ))
        };
        let root = claims(&client.cluster_id, zone_name);
        let listed = from(&client.api, zone, &root).await?;
        let ours = listed
            .iter()
            .filter(|set| set.name.trim_end_matches('.').ends_with(&root));
        try_join_all(
            ours.flat_map(|set| set.resource_records())
                .map(|record| one(record.value().trim_matches('"'))),
        )
        .await
    }

    async fn obstacle(&self, client: &ClusterClient, want: &Value) -> Result<Option<Obstacle>> {
        Ok(address_record(
            &client.api,
            want.text_or_empty("zone_id"),
            want.text_or_empty("name"),
        )
        .await?
        .map(|_| Obstacle::Foreign))
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let HostedZone {
            id: zone,
            name: zone_name,
        } = hosted_zone(client).await?.context("there is no zone")?;
        let name = want.text_or_empty("name");
        let claim_record = plain(
            &claim(&client.cluster_id, zone_name, name),
            RrType::Txt,
            [format!("{name:?}")],
        )?;
        change(
            &client.api,
            zone,
            alias(client, want)?
                .map(|set| (ChangeAction::Create, set))
                .into_iter()
                .chain([(ChangeAction::Upsert, claim_record)]),
        )
        .await?;
        created(Some(name), want)
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let zone = want.text_or_empty("zone_id");
        match alias(client, want)? {
            _ if want["target"] == have["target"] => Ok(()),
            Some(set) => change(&client.api, zone, [(ChangeAction::Upsert, set)]).await,
            None => {
                change(
                    &client.api,
                    zone,
                    address_record(&client.api, zone, want.text_or_empty("name"))
                        .await?
                        .map(|set| (ChangeAction::Delete, set)),
                )
                .await
            }
        }
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        let HostedZone {
            id: zone,
            name: zone_name,
        } = hosted_zone(client).await?.context("there is no zone")?;
        let name = have.text_or_empty("name");
        let claim_name = claim(&client.cluster_id, zone_name, name);
        let Some(claimed) = from(&client.api, zone, &claim_name)
            .await?
            .into_iter()
            .find(|set| set.name.trim_end_matches('.') == claim_name)
        else {
            return Ok(());
        };
        let sets = address_record(&client.api, zone, name)
            .await?
            .into_iter()
            .chain([claimed]);
        change(
            &client.api,
            zone,
            sets.map(|set| (ChangeAction::Delete, set)),
        )
        .await
    }
}
