//! Tagging for IAM, which has separate calls for each kind of resource.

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

/// Changes a resource's tags from those in `$have`, its observed properties, to those in `$want`,
/// its desired ones. `$tag` and `$untag` are the requests for that kind of resource.
macro_rules! retag {
    ($tag:expr, $untag:expr, $want:expr, $have:expr) => {
        let $crate::tags::Changes { to_set, to_remove } = $crate::tags::changes($want, $have);
        if !to_remove.is_empty() {
            send!($untag.set_tag_keys(Some(to_remove)))?;
        }
        if !to_set.is_null() {
            send!($tag.set_tags($crate::resources::iam_tags::to_sdk(&to_set)))?;
        }
    };
}

pub(super) use retag;
