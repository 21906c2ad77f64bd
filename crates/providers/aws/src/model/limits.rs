//! AWS's fixed limits on tags and names. Breaking one would otherwise stop an apply halfway.

use anyhow::{Result, ensure};
use windlass_plan::Desired;

use crate::properties::Read;
use crate::resources::balancers::{BALANCER, TARGET_GROUP};
use crate::resources::iam::{ISSUER, PROFILE, ROLE};
use crate::resources::templates::TEMPLATE;
use crate::resources::volumes::VOLUME;
use crate::tags;

const MOST_TAGS: usize = 50;
const LONGEST_KEY: usize = 128;
const LONGEST_VALUE: usize = 256;
const LONGEST_TEMPLATE_NAME: usize = 128;
/// EC2 and Auto Scaling take any character in a tag. IAM and Elastic Load Balancing don't.
const WITH_STRICT_TAGS: [&str; 5] = [ROLE, PROFILE, ISSUER, BALANCER, TARGET_GROUP];
const PUNCTUATION: &str = "_.:/=+-@";

fn is_allowed(character: char) -> bool {
    character.is_alphanumeric()
        || (character.is_whitespace() && !character.is_control())
        || PUNCTUATION.contains(character)
}

pub(super) fn check(resource: &Desired) -> Result<()> {
    let Desired { id, properties, .. } = resource;
    for set in ["tags", "instance_tags", "volume_tags"] {
        // An agent adds one tag to each instance, and one to each of etcd's disks.
        let added_later =
            usize::from(set == "instance_tags" || (id.kind == VOLUME && set == "tags"));
        let count = tags::pairs(&properties[set]).count() + added_later;
        ensure!(
            count <= MOST_TAGS,
            "{id} needs {count} tags, and AWS allows {MOST_TAGS}\n\
             hint: use fewer cloudLabels; each additional route, and each label and taint of an autoscaled group, takes a tag too"
        );
        for (key, value) in tags::pairs(&properties[set]) {
            ensure!(
                key.chars().count() <= LONGEST_KEY && value.chars().count() <= LONGEST_VALUE,
                "the tag {key} of {id} is too long: AWS allows {LONGEST_KEY} characters in a key, and {LONGEST_VALUE} in a value\n\
                 hint: shorten the name, label or taint that it is made from"
            );
            ensure!(
                !WITH_STRICT_TAGS.contains(&id.kind)
                    || key.chars().chain(value.chars()).all(is_allowed),
                "{id} can't have the tag {key}={value}: IAM and Elastic Load Balancing allow only letters, digits, spaces and {PUNCTUATION}\n\
                 hint: change it in spec.cloudLabels, or move it to the cloudLabels of the instance groups"
            );
        }
    }
    ensure!(
        id.kind != TEMPLATE || properties.word("name").len() <= LONGEST_TEMPLATE_NAME,
        "the name of {id} would be {}, and EC2 allows {LONGEST_TEMPLATE_NAME} characters\nhint: give the group a shorter name",
        properties.word("name")
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use windlass_plan::ResourceId;

    use super::*;
    use crate::resources::groups::GROUP;

    #[test]
    fn what_aws_would_refuse_is_refused_by_the_plan() {
        let many = |count: usize| {
            (0..count)
                .map(|number| (number.to_string(), ""))
                .collect::<Value>()
        };
        let long_key: Value = [("k".repeat(129), "")].into_iter().collect();
        let cases = [
            (GROUP, json!({ "tags": many(50) }), ""),
            (GROUP, json!({ "tags": many(51) }), "needs 51 tags"),
            (VOLUME, json!({ "tags": many(50) }), "needs 51 tags"),
            (
                TEMPLATE,
                json!({ "instance_tags": many(50) }),
                "needs 51 tags",
            ),
            (GROUP, json!({ "tags": long_key }), "is too long"),
            (GROUP, json!({ "tags": { "owners": "ann, bob" } }), ""),
            (
                ROLE,
                json!({ "tags": { "owners": "ann, bob" } }),
                "can't have the tag owners=ann, bob",
            ),
            (
                BALANCER,
                json!({ "tags": { "owner": "Zoë Lee+ops@example.com" } }),
                "",
            ),
            (TEMPLATE, json!({ "name": "n".repeat(129) }), "shorter name"),
        ];
        for (kind, properties, expected) in cases {
            let outcome = check(&Desired::new(ResourceId::new(kind, "a"), properties, ""));
            let message = outcome
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default();
            assert!(
                message.contains(expected) && message.is_empty() == expected.is_empty(),
                "{kind}: {message}"
            );
        }
    }
}
