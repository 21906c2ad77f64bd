//! The filters and tags of requests to EC2.

use anyhow::Result;
use aws_sdk_ec2::types::{Filter, ResourceType, Tag, TagSpecification};
use serde_json::Value;

use crate::api::clients::Api;
use crate::properties::Properties;
use crate::tags;

/// The most values that EC2 accepts in the filters of one call.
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

/// Returns the tags of `want`, the desired properties, for the call that creates a resource of
/// EC2's type `kind`. A resource that is tagged in that call never exists without proof of its
/// owner.
pub(crate) fn tags_for(kind: &str, want: &Value) -> TagSpecification {
    TagSpecification::builder()
        .resource_type(ResourceType::from(kind))
        .set_tags(Some(ec2_tags(&want["tags"])))
        .build()
}

impl Api {
    /// Changes the tags of any EC2 resource from those in `have`, its observed properties, to those
    /// in `want`, its desired ones.
    pub async fn retag(&self, want: &Value, have: &Value) -> Result<()> {
        let tags::Changes { to_set, to_remove } = tags::changes(want, have);
        if !to_remove.is_empty() {
            let keys = to_remove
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
        if !to_set.is_null() {
            send!(
                self.ec2
                    .create_tags()
                    .resources(have.text_or_empty("id"))
                    .set_tags(Some(ec2_tags(&to_set)))
            )?;
        }
        Ok(())
    }
}
