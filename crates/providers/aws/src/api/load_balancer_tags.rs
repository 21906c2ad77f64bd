//! The tags of load balancers and target groups.

use std::collections::HashMap;

use anyhow::Result;
use aws_sdk_elasticloadbalancingv2::types as elb;
use futures::future::try_join_all;
use serde_json::Value;

use crate::api::cluster::ClusterClient;
use crate::properties::Read;
use crate::tags;

/// Returns the tags of each resource, by its ARN.
pub(crate) async fn read(
    client: &ClusterClient,
    arns: impl Iterator<Item = Option<String>>,
) -> Result<HashMap<String, Value>> {
    let arns: Vec<String> = arns.flatten().collect();
    let some = async |arns: &[String]| {
        send!(
            client
                .api
                .balancing
                .describe_tags()
                .set_resource_arns(Some(arns.into()))
        )
    };
    let pages = try_join_all(arns.chunks(20).map(some)).await?;
    Ok(pages
        .iter()
        .flat_map(|page| page.tag_descriptions())
        .filter_map(|entry| Some((entry.resource_arn.clone()?, tags_of!(entry.tags()))))
        .collect())
}

pub(crate) fn elb_tags(all: &Value) -> Option<Vec<elb::Tag>> {
    Some(
        tags::pairs(all)
            .map(|(key, value)| elb::Tag::builder().key(key).value(value).build())
            .collect(),
    )
}

pub(crate) async fn retag(client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
    let (set, dropped) = tags::changes(want, have);
    if !dropped.is_empty() {
        send!(
            client
                .api
                .balancing
                .remove_tags()
                .resource_arns(have.text_or_empty("id"))
                .set_tag_keys(Some(dropped))
        )?;
    }
    if !set.is_null() {
        send!(
            client
                .api
                .balancing
                .add_tags()
                .resource_arns(have.text_or_empty("id"))
                .set_tags(elb_tags(&set))
        )?;
    }
    Ok(())
}
