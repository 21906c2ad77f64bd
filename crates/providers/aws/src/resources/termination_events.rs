//! The node termination handler's SQS queue, and the EventBridge rules that fill it.
//!
//! `want` holds a resource's desired properties as JSON, and `have` its observed ones.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use aws_sdk_eventbridge::types::{Rule, Tag, Target};
use aws_sdk_sqs::types::QueueAttributeName;
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_addons::{queue_name, shortened};
use windlass_plan::reference::reference;
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::api::errors::if_found;
use crate::kind::Kind;
use crate::properties::{Properties, normalize_policy};
use crate::resources::driver::{
    Driver, Found, Owner, as_resource, child_resource, created, created_without, differs, id,
};
use crate::tags;

/// The id of each rule's target, which is the queue.
const TARGET: &str = "windlass";

fn queue_tags(all: &Value) -> Option<HashMap<String, String>> {
    Some(
        tags::pairs(all)
            .map(|(key, value)| (key.into(), value.into()))
            .collect(),
    )
}

fn attributes(want: &Value) -> Option<HashMap<QueueAttributeName, String>> {
    let all = [
        (QueueAttributeName::Policy, "policy"),
        (
            QueueAttributeName::MessageRetentionPeriod,
            "message_retention_seconds",
        ),
    ];
    Some(all.map(|(name, key)| (name, want[key].to_string())).into())
}

pub(crate) struct Queue;

#[async_trait(?Send)]
impl Driver for Queue {
    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(
            &block,
            "aws_sqs_queue",
            &[],
            json!({ "policy": block.body["policy"].to_string() }),
        )]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let api = client.api.sqs();
        let name = queue_name(&client.cluster_name);
        let read = async {
            let url = send!(api.get_queue_url().queue_name(&name))?
                .queue_url
                .unwrap_or_default();
            let (attributes, listed) = tokio::try_join!(
                async {
                    send!(
                        api.get_queue_attributes()
                            .queue_url(&url)
                            .attribute_names(QueueAttributeName::All)
                    )
                },
                async { send!(api.list_queue_tags().queue_url(&url)) },
            )?;
            let attribute = |name| attributes.attributes()?.get(&name)?.parse::<Value>().ok();
            let mut tags = json!(listed.tags.unwrap_or_default());
            tags[tags::RESOURCE] = json!(name);
            let seconds = attribute(QueueAttributeName::MessageRetentionPeriod);
            Ok((
                Kind::Queue,
                json!({
                    "id": url,
                    "name": name,
                    "message_retention_seconds": seconds,
                    "policy": attribute(QueueAttributeName::Policy).map(normalize_policy),
                    "tags": tags,
                }),
            ))
        };
        Ok(if_found(read.await)?.into_iter().collect())
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        created(
            send!(
                client
                    .api
                    .sqs()
                    .create_queue()
                    .queue_name(want.text_or_empty("name"))
                    .set_attributes(attributes(want))
                    .set_tags(queue_tags(&want["tags"]))
            )?
            .queue_url,
            want,
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let api = client.api.sqs();
        let tags::Changes { to_set, to_remove } = tags::changes(want, have);
        if differs(want, have, &["policy", "message_retention_seconds"]) {
            send!(
                api.set_queue_attributes()
                    .queue_url(id(have))
                    .set_attributes(attributes(want))
            )?;
        }
        if !to_remove.is_empty() {
            send!(
                api.untag_queue()
                    .queue_url(id(have))
                    .set_tag_keys(Some(to_remove))
            )?;
        }
        if !to_set.is_null() {
            send!(
                api.tag_queue()
                    .queue_url(id(have))
                    .set_tags(queue_tags(&to_set))
            )?;
        }
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(client.api.sqs().delete_queue().queue_url(id(have)))?;
        Ok(())
    }
}

fn event_tags(all: &Value) -> Option<Vec<Tag>> {
    Some(
        tags::pairs(all)
            .filter_map(|(key, value)| Tag::builder().key(key).value(value).build().ok())
            .collect(),
    )
}

pub(crate) struct EventRule;

#[async_trait(?Send)]
impl Driver for EventRule {
    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let target = json!({
            "rule": reference(&block.identity),
            "target_id": TARGET,
            "arn": block.body["target"],
        });
        let pattern = json!({ "event_pattern": block.body["event_pattern"].to_string() });
        vec![
            as_resource(&block, "aws_cloudwatch_event_rule", &["target"], pattern),
            Block {
                needs: block.needs.clone(),
                ..child_resource(&block, "aws_cloudwatch_event_target", "", target)
            },
        ]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let api = client.api.events();
        let name_prefix = format!("{}-", shortened(client.cluster_name.as_str(), 40));
        let read_one = async |rule: Rule| {
            let name = rule.name().unwrap_or_default();
            let (targets, listed) = tokio::try_join!(
                async { send!(api.list_targets_by_rule().rule(name)) },
                async {
                    send!(
                        api.list_tags_for_resource()
                            .set_resource_arn(rule.arn.clone())
                    )
                },
            )?;
            let target = targets
                .targets()
                .iter()
                .find(|target| target.id() == TARGET)
                .map(Target::arn);
            let mut tags = tags_of!(listed.tags());
            tags[tags::RESOURCE] = json!(name.strip_prefix(&name_prefix));
            let pattern = rule
                .event_pattern()
                .and_then(|pattern| pattern.parse::<Value>().ok());
            anyhow::Ok((
                Kind::EventRule,
                json!({
                    "id": rule.arn,
                    "name": name,
                    "event_pattern": pattern,
                    "target": target,
                    "tags": tags,
                }),
            ))
        };
        let mut rules = Vec::new();
        let mut token = None;
        loop {
            let page = send!(
                api.list_rules()
                    .name_prefix(&name_prefix)
                    .set_next_token(token)
            )?;
            rules.extend(page.rules.unwrap_or_default());
            token = page.next_token;
            if token.is_none() {
                return try_join_all(rules.into_iter().map(read_one)).await;
            }
        }
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .events()
            .put_rule()
            .name(want.text_or_empty("name"))
            .event_pattern(want["event_pattern"].to_string());
        created_without(
            send!(request.set_tags(event_tags(&want["tags"])))?.rule_arn,
            want,
            &["target"],
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let api = client.api.events();
        let tags::Changes { to_set, to_remove } = tags::changes(want, have);
        if differs(want, have, &["event_pattern"]) {
            // PutRule also updates a rule that exists.
            self.create(client, want).await?;
        }
        if differs(want, have, &["target"]) {
            let reply = send!(
                api.put_targets().rule(want.text_or_empty("name")).targets(
                    Target::builder()
                        .id(TARGET)
                        .arn(want.text_or_empty("target"))
                        .build()?
                )
            )?;
            let cause = reply
                .failed_entries()
                .first()
                .and_then(|entry| entry.error_message());
            ensure!(
                reply.failed_entry_count == 0,
                "EventBridge PutTargets failed: {}",
                cause.unwrap_or_default()
            );
        }
        if !to_remove.is_empty() {
            send!(
                api.untag_resource()
                    .resource_arn(id(have))
                    .set_tag_keys(Some(to_remove))
            )?;
        }
        if !to_set.is_null() {
            send!(
                api.tag_resource()
                    .resource_arn(id(have))
                    .set_tags(event_tags(&to_set))
            )?;
        }
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        if !have["target"].is_null() {
            send!(
                client
                    .api
                    .events()
                    .remove_targets()
                    .rule(have.text_or_empty("name"))
                    .ids(TARGET)
            )?;
        }
        send!(
            client
                .api
                .events()
                .delete_rule()
                .name(have.text_or_empty("name"))
        )?;
        Ok(())
    }
}
