//! The filters and tags of requests to EC2.

use anyhow::Result;
use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};
use serde_json::Value;

use crate::api::clients::Api;
use crate::properties::Read;
use crate::tags;

/// EC2 takes no more values in one call's filters.
pub(crate) const MAX_FILTER_VALUES: usize = 200;

pub(crate) fn filter(name: &str, value: &str) -> Filter {
    Filter::builder().name(name).values(value).build()
}

/// Matches any of `values`, of which one call takes at most [`MAX_FILTER_VALUES`].
pub(crate) fn any_of(name: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Filter {
    Filter::builder()
        .name(name)
        .set_values(Some(values.into_iter().map(Into::into).collect()))
        .build()
}

pub(crate) fn tagged(key: &str, value: &str) -> Filter {
    filter(&format!("tag:{key}"), value)
}

pub(crate) fn ec2_tags(all: &Value) -> Vec<Tag> {
    tags::pairs(all)
        .map(|(key, value)| Tag::builder().key(key).value(value).build())
        .collect()
}

/// Tags a resource in the call that creates it, so that it never exists without proof of its owner.
pub(crate) fn tags_for(kind: &str, want: &Value) -> TagSpecification {
    TagSpecification::builder()
        .resource_type(ResourceType::from(kind))
        .set_tags(Some(ec2_tags(&want["tags"])))
        .build()
}

impl Api {
    /// Gives any resource of EC2 the wanted tags.
    pub async fn retag(&self, want: &Value, have: &Value) -> Result<()> {
        let (set, dropped) = tags::changes(want, have);
        if !dropped.is_empty() {
            let keys = dropped
                .into_iter()
                .map(|key| Tag::builder().key(key).build())
                .collect();
            send!(
                self.ec2
                    .delete_tags()
                    .resources(have.text_or_empty("id"))
                    .set_tags(Some(keys))
            )?;
        }
        if !set.is_null() {
            send!(
                self.ec2
                    .create_tags()
                    .resources(have.text_or_empty("id"))
                    .set_tags(Some(ec2_tags(&set)))
            )?;
        }
        Ok(())
    }
}
