//! Checks AWS's fixed limits on tags and names. Breaking one would otherwise stop an apply halfway.

use anyhow::{Result, ensure};
use windlass_hint::hinted;
use windlass_plan::Desired;

use crate::kind::{Kind, is_one_of};
use crate::properties::Properties;
use crate::tags;

const MAX_TAGS: usize = 50;
const LONGEST_KEY: usize = 128;
const LONGEST_VALUE: usize = 256;
const LONGEST_TEMPLATE_NAME: usize = 128;
/// The kinds whose tags may hold only letters, digits, spaces and `PUNCTUATION`. EC2 and Auto
/// Scaling take any character in a tag. IAM and Elastic Load Balancing don't.
const WITH_STRICT_TAGS: [Kind; 5] = [
    Kind::Role,
    Kind::InstanceProfile,
    Kind::OidcProvider,
    Kind::LoadBalancer,
    Kind::TargetGroup,
];
const PUNCTUATION: &str = "_.:/=+-@";

fn is_allowed(character: char) -> bool {
    character.is_alphanumeric()
        || (character.is_whitespace() && !character.is_control())
        || PUNCTUATION.contains(character)
}

/// Fails if the resource has too many tags, or a tag or a name that AWS would reject.
pub(super) fn check(resource: &Desired) -> Result<()> {
    let Desired { id, properties, .. } = resource;
    for property in ["tags", "instance_tags", "volume_tags"] {
        // An agent adds one tag to each instance, and one to each of etcd's disks.
        let added_later = usize::from(
            property == "instance_tags" || (id.kind == Kind::Volume && property == "tags"),
        );
        let count = tags::pairs(&properties[property]).count() + added_later;
        ensure!(
            count <= MAX_TAGS,
            hinted(
                format!("{id} needs {count} tags, and AWS allows {MAX_TAGS}"),
                "use fewer cloudLabels; each additional route, and each label and taint of an \
                 autoscaled group, takes a tag too"
            )
        );
        for (key, value) in tags::pairs(&properties[property]) {
            ensure!(
                key.chars().count() <= LONGEST_KEY && value.chars().count() <= LONGEST_VALUE,
                hinted(
                    format!(
                        "the tag {key} of {id} is too long: AWS allows {LONGEST_KEY} characters \
                         in a key, and {LONGEST_VALUE} in a value"
                    ),
                    "shorten the name, label or taint that the tag comes from"
                )
            );
            ensure!(
                !is_one_of(id.kind, &WITH_STRICT_TAGS)
                    || key.chars().chain(value.chars()).all(is_allowed),
                hinted(
                    format!(
                        "{id} can't have the tag {key}={value}: IAM and Elastic Load Balancing \
                         allow only letters, digits, spaces and {PUNCTUATION}"
                    ),
                    "change the label in spec.cloudLabels, or move it to the cloudLabels of the \
                     instance groups"
                )
            );
        }
    }
    let name = properties.text_or_empty("name");
    ensure!(
        id.kind != Kind::LaunchTemplate || name.len() <= LONGEST_TEMPLATE_NAME,
        hinted(
            format!(
                "the name of {id} would be {name}, and EC2 allows {LONGEST_TEMPLATE_NAME} \
                 characters"
            ),
            "give the instance group a shorter name"
        )
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn what_aws_would_refuse_is_refused_by_the_plan() {
        let many = |count: usize| {
            (0..count)
                .map(|number| (number.to_string(), ""))
                .collect::<Value>()
        };
        let long_key: Value = [("k".repeat(129), "")].into_iter().collect();
        let cases = [
            (Kind::AutoScalingGroup, json!({ "tags": many(50) }), ""),
            (
                Kind::AutoScalingGroup,
                json!({ "tags": many(51) }),
                "needs 51 tags",
            ),
            (Kind::Volume, json!({ "tags": many(50) }), "needs 51 tags"),
            (
                Kind::LaunchTemplate,
                json!({ "instance_tags": many(50) }),
                "needs 51 tags",
            ),
            (
                Kind::AutoScalingGroup,
                json!({ "tags": long_key }),
                "is too long",
            ),
            (
                Kind::AutoScalingGroup,
                json!({ "tags": { "owners": "ann, bob" } }),
                "",
            ),
            (
                Kind::Role,
                json!({ "tags": { "owners": "ann, bob" } }),
                "can't have the tag owners=ann, bob",
            ),
            (
                Kind::LoadBalancer,
                json!({ "tags": { "owner": "Zoë Lee+ops@example.com" } }),
                "",
            ),
            (
                Kind::LaunchTemplate,
                json!({ "name": "n".repeat(129) }),
                "shorter name",
            ),
        ];
        for (kind, properties, expected) in cases {
            let outcome = check(&Desired::new(kind.id("a"), properties, ""));
            let message = outcome
                .err()
                .map(|error| windlass_protocol::Explanation::of(&error).to_string())
                .unwrap_or_default();
            assert!(
                message.contains(expected) && message.is_empty() == expected.is_empty(),
                "{kind:?}:  {message}"
            );
        }
    }
}
