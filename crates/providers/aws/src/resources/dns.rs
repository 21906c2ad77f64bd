//! Route 53 records. They can't have tags, so Windlass proves that it owns one with a *claim*: a
//! TXT record below `_windlass-CLUSTER_ID`, whose value is the name of the claimed record.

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
use crate::properties::Properties;
use crate::resources::driver::{Conflict, Driver, Found, Owner, child_resource, created};

/// The name by which other Terraform blocks refer to the data source of the Route 53 zone.
pub(crate) const ZONE: &str = "zone";
const TTL: i64 = 60;

/// Returns the domain below which all of the cluster's claims are.
fn claims_domain(cluster: &ClusterId, zone: &str) -> String {
    format!("_windlass-{cluster}.{zone}")
}

/// Returns the name of the claim for the record `name`.
fn name_of_claim(cluster: &ClusterId, zone: &str, name: &str) -> String {
    format!(
        "{:.8}.{}",
        Revision::of(&name),
        claims_domain(cluster, zone)
    )
}

/// Returns a record with values, as opposed to an alias.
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

/// Lists up to 20 records, starting at `name`. Route 53 sorts the subdomains of a name right after
/// it.
async fn records_from(api: &Api, zone: &str, name: &str) -> Result<Vec<ResourceRecordSet>> {
    Ok(send!(
        api.dns
            .list_resource_record_sets()
            .hosted_zone_id(zone)
            .start_record_name(name)
            .max_items(20)
    )?
    .resource_record_sets)
}

/// Returns the A or CNAME record with this name.
pub(crate) async fn address_record(
    api: &Api,
    zone: &str,
    name: &str,
) -> Result<Option<ResourceRecordSet>> {
    let is_address_record = |set: &ResourceRecordSet| {
        set.name.trim_end_matches('.') == name && [RrType::A, RrType::Cname].contains(&set.r#type)
    };
    Ok(records_from(api, zone, name)
        .await?
        .into_iter()
        .find(is_address_record))
}

/// Sends the changes in one batch. Route 53 makes either all of the changes or none.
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

/// Returns the alias to the record's load balancer, or `None` if there is no load balancer and the
/// control planes write their own addresses into the record. `want` holds the record's desired
/// properties.
fn alias(client: &ClusterClient, want: &Value) -> Result<Option<ResourceRecordSet>> {
    let Some(target) = want.text("target") else {
        return Ok(None);
    };
    let zone = client
        .known
        .borrow()
        .values()
        .find(|resource| resource["dns_name"] == target)
        .and_then(|load_balancer| load_balancer.text("zone_id"));
    let zone = zone.with_context(|| format!("the load balancer {target} was not found"))?;
    let target = AliasTarget::builder()
        .dns_name(target)
        .hosted_zone_id(zone)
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
        let claim_name = name_of_claim(owner.id, &reference(format!("{ZONE}#name")), name);
        let body = json!({
            "zone_id": zone,
            "name": claim_name,
            "type": "TXT",
            "ttl": TTL,
            "records": [name],
        });
        let mut blocks = vec![Block {
            kind: "aws_route53_record".into(),
            label: format!("claim-{name}"),
            body,
            ..block.clone()
        }];
        if let Some(target) = block.body.text("target") {
            let alias = json!({
                "name": target,
                "zone_id": target.replace("#dns_name", "#zone_id"),
                "evaluate_target_health": false,
            });
            let body = json!({ "zone_id": zone, "name": name, "type": "A", "alias": alias });
            blocks.push(child_resource(&block, "aws_route53_record", "", body));
        }
        blocks
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let Some(HostedZone {
            id: zone,
            name: zone_name,
        }) = hosted_zone(client).await?
        else {
            return Ok(Vec::new());
        };
        let read_one = async |name: &str| {
            let record = address_record(&client.api, zone, name).await?;
            let target = record
                .as_ref()
                .and_then(|set| set.alias_target())
                .map(|alias| alias.dns_name().trim_end_matches('.').to_lowercase());
            anyhow::Ok((
                Kind::DnsRecord,
                json!({
                    "id": name,
                    "name": name,
                    "zone_id": zone,
                    "target": target,
                    "tags": client.implied_tags(name),
                }),
            ))
        };
        let root = claims_domain(&client.cluster_id, zone_name);
        let listed = records_from(&client.api, zone, &root).await?;
        let ours = listed
            .iter()
            .filter(|set| set.name.trim_end_matches('.').ends_with(&root));
        try_join_all(
            ours.flat_map(|set| set.resource_records())
                .map(|record| read_one(record.value().trim_matches('"'))),
        )
        .await
    }

    async fn find_conflict(
        &self,
        client: &ClusterClient,
        want: &Value,
    ) -> Result<Option<Conflict>> {
        Ok(address_record(
            &client.api,
            want.text_or_empty("zone_id"),
            want.text_or_empty("name"),
        )
        .await?
        .map(|_| Conflict::NameTaken))
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let HostedZone {
            id: zone,
            name: zone_name,
        } = hosted_zone(client)
            .await?
            .context("the cluster has no DNS zone")?;
        let name = want.text_or_empty("name");
        let claim_record = plain(
            &name_of_claim(&client.cluster_id, zone_name, name),
            RrType::Txt,
            [format!("{name:?}")],
        )?;
        let mut changes = Vec::new();
        if let Some(alias) = alias(client, want)? {
            changes.push((ChangeAction::Create, alias));
        }
        changes.push((ChangeAction::Upsert, claim_record));
        change(&client.api, zone, changes).await?;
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
        } = hosted_zone(client)
            .await?
            .context("the cluster has no DNS zone")?;
        let name = have.text_or_empty("name");
        let claim_name = name_of_claim(&client.cluster_id, zone_name, name);
        let Some(claimed) = records_from(&client.api, zone, &claim_name)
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
