//! Preserves the tags that other people have added, in files for Terraform's AWS provider.
//!
//! That provider removes every tag that the file lacks, unless its key is in `ignore_tags`.
//! Windlass writes the files without calling the cloud, so the files look the keys up themselves,
//! through a second configuration of the provider.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::block::{Block, expression};
use crate::hcl::quoted;
use crate::json::items;
use crate::module::{AwsTagOwnership, Module};

/// The alias of the second provider configuration, and the label of the data sources that use it.
const LOOKUP: &str = "tag_lookup";
/// The type of the data source that lists resources by tag.
const RESOURCES: &str = "data.aws_resourcegroupstaggingapi_resources";

fn hcl_list(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    format!(
        "[{}]",
        texts
            .into_iter()
            .map(|text| quoted(text.as_ref()))
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// The keys of the tags that Windlass sets in a block.
fn keys_set_by(block: &Block) -> impl Iterator<Item = &str> {
    let in_map = block.body["tags="]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, _)| key.as_str());
    // An Auto Scaling group has a block for each tag.
    in_map.chain(items(&block.body["tag"]).filter_map(|tag| tag["key"].as_str()))
}

/// Adds a data source of type `kind` that uses the second provider configuration.
fn add_lookup(module: &mut Module, kind: &str, mut body: Value) {
    body["provider"] = expression(&format!("aws.{LOOKUP}"));
    module.add(kind, LOOKUP, body, "");
}

impl AwsTagOwnership {
    /// Returns the module with data sources that find its resources' tags, and with its first
    /// provider set to ignore the keys that are not Windlass's.
    pub(crate) fn applied_to(&self, module: &Module) -> Module {
        let mut result = Module {
            aws_tags: None,
            ..module.clone()
        };
        let Some((name, mut settings)) = module.providers.first().cloned() else {
            return result;
        };
        settings["alias"] = json!(LOOKUP);
        result.providers.push((name, settings));

        add_lookup(
            &mut result,
            RESOURCES,
            json!({ "tag_filter": { "key": self.id_key, "values": [self.id] } }),
        );
        let mut found = vec![format!(
            "[for found in {RESOURCES}.{LOOKUP}.resource_tag_mapping_list : keys(found.tags)]"
        )];
        // AWS's tagging API lists neither IAM roles nor Auto Scaling groups, so they need data
        // sources of their own.
        let roles = module
            .blocks
            .iter()
            .filter(|block| block.kind == "aws_iam_role");
        let roles: Vec<String> = roles
            .filter_map(|role| Some(role.body["name"].as_str()?.replace('.', "[.]")))
            .collect();
        if !roles.is_empty() {
            add_lookup(
                &mut result,
                "data.aws_iam_roles",
                json!({ "name_regex": format!("^({})$", roles.join("|")) }),
            );
            let names = expression(&format!("data.aws_iam_roles.{LOOKUP}.names"));
            add_lookup(
                &mut result,
                "data.aws_iam_role",
                json!({ "for_each": names, "name": expression("each.key") }),
            );
            found.push(format!(
                "[for found in data.aws_iam_role.{LOOKUP} : keys(found.tags)]"
            ));
        }
        if module
            .blocks
            .iter()
            .any(|block| block.kind == "aws_autoscaling_group")
        {
            let filter = json!({
                "filter": { "name": format!("tag:{}", self.id_key), "values": [self.id] },
            });
            add_lookup(&mut result, "data.aws_autoscaling_groups", filter);
            let names = expression(&format!(
                "toset(data.aws_autoscaling_groups.{LOOKUP}.names)"
            ));
            let per_group = json!({ "for_each": names, "name": expression("each.key") });
            add_lookup(&mut result, "data.aws_autoscaling_group", per_group);
            found.push(format!(
                "[for found in data.aws_autoscaling_group.{LOOKUP} : found.tag[*].key]"
            ));
        }

        let earlier = self.earlier_keys.iter().map(String::as_str);
        let ours: BTreeSet<&str> = module
            .blocks
            .iter()
            .flat_map(keys_set_by)
            .chain(earlier)
            .collect();
        let keys = format!(
            "[for key in flatten([{}]) : key if !contains({}, key) && !anytrue([for prefix in {} \
             : startswith(key, prefix)])]",
            found.join(", "),
            hcl_list(ours),
            hcl_list(&self.earlier_prefixes),
        );
        result.providers[0].1["ignore_tags"] = json!({ "keys": expression(&keys) });
        result
    }
}
