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

use super::{Found, Kind, Obstacle, Owner, Scope, made, part};
use crate::api::Api;
use crate::properties::Read;

pub(crate) const RECORD: &str = "record";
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
        .map(|own| ResourceRecord::builder().value(own).build())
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
    let is_it = |own: &ResourceRecordSet| {
        own.name.trim_end_matches('.') == name && [RrType::A, RrType::Cname].contains(&own.r#type)
    };
    Ok(from(api, zone, name).await?.into_iter().find(is_it))
}

/// All or none.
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

fn alias(scope: &Scope, want: &Value) -> Result<Option<ResourceRecordSet>> {
    let Some(target) = want.text("target") else {
        return Ok(None);
    };
    let zone = scope
        .known
        .borrow()
        .values()
        .find(|own| own["dns_name"] == target)
        .and_then(|own| own.text("zone_id"));
    let target = AliasTarget::builder()
        .dns_name(target)
        .hosted_zone_id(zone.context("its balancer is not known")?)
        .evaluate_target_health(false);
    Ok(Some(
        ResourceRecordSet::builder()
            .name(want.word("name"))
            .r#type(RrType::A)
            .alias_target(target.build()?)
            .build()?,
    ))
}

pub(crate) struct Record;

#[async_trait(?Send)]
impl Kind for Record {
    fn name(&self) -> &'static str {
        RECORD
    }

    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block> {
        let (name, zone) = (block.body.word("name"), &block.body["zone_id"]);
        let own = claim(owner.id, &reference(format!("{ZONE}#name")), name);
        let body =
            json!({ "zone_id": zone, "name": own, "type": "TXT", "ttl": TTL, "records": [name] });
        let alias = block.body.text("target").map(|target| {
            let alias = json!({ "name": target, "zone_id": target.replace("#dns_name", "#zone_id"), "evaluate_target_health": false });
            part(&block, "aws_route53_record", "", json!({ "zone_id": zone, "name": name, "type": "A", "alias": alias }))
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

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let Some((zone, zone_name)) = crate::borrowed::zone(scope).await? else {
            return Ok(Vec::new());
        };
        let one = async |name: &str| {
            let record = address_record(&scope.api, zone, name).await?;
            let target = record
                .as_ref()
                .and_then(|own| own.alias_target())
                .map(|own| own.dns_name().trim_end_matches('.').to_lowercase());
            anyhow::Ok((
                RECORD,
                json!({ "id": name, "name": name, "zone_id": zone, "target": target, "tags": scope.claim(name) }),
            ))
        };
        let root = claims(&scope.id, zone_name);
        let listed = from(&scope.api, zone, &root).await?;
        let ours = listed
            .iter()
            .filter(|own| own.name.trim_end_matches('.').ends_with(&root));
        try_join_all(
            ours.flat_map(|own| own.resource_records())
                .map(|own| one(own.value().trim_matches('"'))),
        )
        .await
    }

    async fn obstacle(&self, scope: &Scope, want: &Value) -> Result<Option<Obstacle>> {
        Ok(
            address_record(&scope.api, want.word("zone_id"), want.word("name"))
                .await?
                .map(|_| Obstacle::Foreign),
        )
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let ((zone, zone_name), name) = (
            crate::borrowed::zone(scope)
                .await?
                .context("there is no zone")?,
            want.word("name"),
        );
        let own = plain(
            &claim(&scope.id, zone_name, name),
            RrType::Txt,
            [format!("{name:?}")],
        )?;
        change(
            &scope.api,
            zone,
            alias(scope, want)?
                .map(|set| (ChangeAction::Create, set))
                .into_iter()
                .chain([(ChangeAction::Upsert, own)]),
        )
        .await?;
        made(Some(name), want)
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let zone = want.word("zone_id");
        match alias(scope, want)? {
            _ if want["target"] == have["target"] => Ok(()),
            Some(set) => change(&scope.api, zone, [(ChangeAction::Upsert, set)]).await,
            None => {
                change(
                    &scope.api,
                    zone,
                    address_record(&scope.api, zone, want.word("name"))
                        .await?
                        .map(|set| (ChangeAction::Delete, set)),
                )
                .await
            }
        }
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        let ((zone, zone_name), name) = (
            crate::borrowed::zone(scope)
                .await?
                .context("there is no zone")?,
            have.word("name"),
        );
        let own = claim(&scope.id, zone_name, name);
        let Some(claimed) = from(&scope.api, zone, &own)
            .await?
            .into_iter()
            .find(|set| set.name.trim_end_matches('.') == own)
        else {
            return Ok(());
        };
        let sets = address_record(&scope.api, zone, name)
            .await?
            .into_iter()
            .chain([claimed]);
        change(
            &scope.api,
            zone,
            sets.map(|set| (ChangeAction::Delete, set)),
        )
        .await
    }
}
