//! The tags of IAM's resources, each of which has calls of its own for them.

use aws_sdk_iam::types::Tag;
use serde_json::Value;

use crate::tags;

pub(super) fn to_sdk(all: &Value) -> Option<Vec<Tag>> {
    Some(
        tags::pairs(all)
            .filter_map(|(key, value)| Tag::builder().key(key).value(value).build().ok())
            .collect(),
    )
}

macro_rules! retag {
    ($tag:expr, $untag:expr, $want:expr, $have:expr) => {
        let (set, dropped) = $crate::tags::changes($want, $have);
        if !dropped.is_empty() {
            send!($untag.set_tag_keys(Some(dropped)))?;
        }
        if !set.is_null() {
            send!($tag.set_tags($crate::resources::iam_tags::to_sdk(&set)))?;
        }
    };
}

pub(super) use retag;
