//! The tags of load balancers and target groups.

use std::collections::HashMap;

use anyhow::Result;
use aws_sdk_elasticloadbalancingv2::types as elb;
use futures::future::try_join_all;
use serde_json::Value;

use crate::api::cluster::ClusterClient;
use crate::properties::Properties;
use crate::tags;

/// The most resources whose tags one call can read.
pub(crate) const MAX_PER_CALL: usize = 20;

/// Returns the tags of each resource, by its ARN.
pub(crate) async fn read(
    client: &ClusterClient,
    arns: impl Iterator<Item = Option<String>>,
) -> Result<HashMap<String, Value>> {
    let arns: Vec<String> = arns.flatten().collect();
    let describe = async |arns: &[String]| {
        send!(
            client
                .api
                .elb
                .describe_tags()
                .set_resource_arns(Some(arns.into()))
        )
    };
    let pages = try_join_all(arns.chunks(MAX_PER_CALL).map(describe)).await?;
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

/// Changes the tags of a load balancer or target group from those in `have`, its observed
/// properties, to those in `want`, its desired ones.
pub(crate) async fn retag(client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
    let tags::Changes { to_set, to_remove } = tags::changes(want, have);
    if !to_remove.is_empty() {
        send!(
            client
                .api
                .elb
                .remove_tags()
                .resource_arns(have.text_or_empty("id"))
                .set_tag_keys(Some(to_remove))
        )?;
    }
    if !to_set.is_null() {
        send!(
            client
                .api
                .elb
                .add_tags()
                .resource_arns(have.text_or_empty("id"))
                .set_tags(elb_tags(&to_set))
        )?;
    }
    Ok(())
}
