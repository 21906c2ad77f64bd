//! From resources to Terraform's language. Everything here is pure.

mod addresses;
mod foreign_tags;
mod hcl;

use std::collections::{BTreeSet, HashMap};

pub use addresses::Addresses;
pub use foreign_tags::AwsTagOwnership;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windlass_plan::reference::{each_text, pieces, reference};

/// A resource or a data source.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Block {
    /// What references call it. It stays the same for as long as the cloud's resource does.
    pub identity: String,
    /// Such as `aws_vpc`, or `data.aws_ami`.
    pub kind: String,
    /// Its address is made from this.
    pub label: String,
    /// A mapping is a nested block, and so is each mapping in a list, unless its key ends in `=`. Nulls are left out.
    pub body: Value,
    /// Identities, besides those that its body refers to.
    pub needs: Vec<String>,
    /// Terraform must never destroy it, not even once it has left the module.
    pub is_precious: bool,
    /// Why the cluster has it.
    pub purpose: String,
    /// The instance group that it goes with.
    pub group: Option<String>,
    /// It lists groups, so it must change before one of them can go.
    pub follows_groups: bool,
    /// How to find it if it exists and no state has it. Absent if making it again does no harm.
    pub whereabouts: Option<Whereabouts>,
    /// The attribute with its name in the cloud, if it is replaced by being given another name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name_attribute: Option<String>,
    /// It is part of a resource that is known to be ours, and somebody may have created it by hand. If so, it is imported.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_exist: bool,
    /// It exists, and the cloud can't repair it. It is destroyed and created again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_broken: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Whereabouts {
    /// What it is imported by.
    Id(String),
    /// The body of a data source of its own kind.
    Search(Value),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Module {
    /// Each provider's name, source and versions.
    pub required: Vec<[String; 3]>,
    /// Each configuration, under its provider's name.
    pub providers: Vec<(String, Value)>,
    pub blocks: Vec<Block>,
    pub outputs: Vec<(String, Value)>,
    /// Labels and kinds of what is now borrowed. If the module made one before, it lets go of it.
    pub borrowed: Vec<(String, String)>,
    /// Identities, each with what it is imported by.
    pub imports: Vec<(String, String)>,
    /// With this, the text has the AWS provider leave other people's tags alone. It is only for files that are handed out.
    #[serde(skip)]
    pub aws_tags: Option<AwsTagOwnership>,
}

/// A reference to an attribute of what [`Module::add`] has added.
pub fn attribute(kind: &str, label: &str, name: &str) -> String {
    reference(format!("{kind}.{label}#{name}"))
}

impl Block {
    pub fn found_by(&mut self, id: impl Into<String>) -> &mut Self {
        self.whereabouts = Some(Whereabouts::Id(id.into()));
        self
    }

    pub fn of_group(&mut self, group: &str) -> &mut Self {
        self.group = Some(group.into());
        self
    }

    pub fn ignoring(&mut self, attributes: &[&str]) -> &mut Self {
        self.body["lifecycle"]["ignore_changes"] =
            attributes.iter().map(|own| expression(own)).collect();
        self
    }

    /// For one that gets a new label whenever it can't be changed: its successor is made, and put to use, before it goes.
    pub fn made_first(&mut self) -> &mut Self {
        self.body["lifecycle"]["create_before_destroy"] = json!(true);
        self
    }

    /// For one whose name, in `attribute`, has a hash of all that the cloud can't change. Its address stays the same,
    /// because Terraform creates a successor before it destroys the old resource only if both have one address.
    pub fn replaced_by_renaming(&mut self, attribute: &str) -> &mut Self {
        self.name_attribute = Some(attribute.into());
        self.made_first()
    }

    /// The identities that must exist before it.
    pub fn prerequisites(&self) -> BTreeSet<String> {
        let mut all = BTreeSet::from_iter(self.needs.clone());
        each_text(&mut self.body.clone(), &mut |text| {
            all.extend(
                pieces(text)
                    .filter_map(|(_, target)| target?.split('#').next())
                    .map(str::to_owned),
            );
        });
        all
    }
}

/// A value that is written as it is, such as a name in `ignore_changes`.
pub fn expression(text: &str) -> Value {
    json!({ hcl::EXPRESSION: text })
}

impl Module {
    /// With one of HashiCorp's providers, in this major version. `extra` are the operator's settings for it.
    pub fn of(provider: &str, major: u32, mut settings: Value, extra: &Value) -> Self {
        extra
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| settings[key] = value.clone());
        let required = [
            provider.into(),
            format!("hashicorp/{provider}"),
            format!(">= {major}.0, < {}.0", major + 1),
        ];
        Self {
            required: vec![required],
            providers: vec![(provider.into(), settings)],
            ..Self::default()
        }
    }

    /// For a module with settings that the first releases of its provider's major version lack.
    pub fn require_provider(&mut self, major: u32, minor: u32) {
        if let Some([_, _, versions]) = self.required.first_mut() {
            *versions = format!(">= {major}.{minor}, < {}.0", major + 1);
        }
    }

    /// Its identity is its kind and its label, with a dot between.
    pub fn add(&mut self, kind: &str, label: &str, body: Value, purpose: &str) -> &mut Block {
        let (identity, kind, label, purpose) = (
            format!("{kind}.{label}"),
            kind.into(),
            label.into(),
            purpose.into(),
        );
        self.blocks.push_mut(Block {
            identity,
            kind,
            label,
            body,
            purpose,
            ..Block::default()
        })
    }

    /// The text of one file. `addresses` holds those of earlier texts, and gets this one's.
    pub fn render(&self, addresses: &mut Addresses) -> String {
        if let Some(ownership) = &self.aws_tags {
            return ownership.applied_to(self).render(addresses);
        }
        let mut blocks: Vec<&Block> = self.blocks.iter().collect();
        blocks.sort_by_key(|block| (&block.kind, &block.label, &block.identity));
        addresses.assign(&blocks, &self.borrowed);
        let known: HashMap<&str, &str> = blocks
            .iter()
            .map(|own| (own.identity.as_str(), addresses.of(&own.identity)))
            .collect();
        let mut file = hcl::Writer {
            text: "# Written by Windlass. Change the manifest, and not this file.\n".into(),
            known: &known,
        };

        let required = self.required.iter().map(|[name, source, version]| {
            (
                format!("{name}="),
                json!({ "source": source, "version": version }),
            )
        });
        // The first that has `removed` blocks with a `lifecycle`, in Terraform and in OpenTofu alike.
        file.block(
            "terraform",
            &json!({ "required_version": ">= 1.10", "required_providers": Value::Object(required.collect()) }),
        );
        for (name, body) in &self.providers {
            file.block(&format!("provider \"{name}\""), body);
        }
        for block in &blocks {
            let mut body = block.body.clone();
            let needs = block
                .needs
                .iter()
                .filter_map(|need| known.get(need.as_str()));
            let needs: std::collections::BTreeSet<_> = needs.collect();
            body["depends_on"] = needs
                .into_iter()
                .map(|address| expression(address))
                .collect();
            if block.is_precious {
                body["lifecycle"]["prevent_destroy"] = json!(true);
            }
            let label = known[block.identity.as_str()]
                .rsplit('.')
                .next()
                .unwrap_or_default();
            let (word, kind) = block
                .kind
                .strip_prefix("data.")
                .map_or(("resource", &*block.kind), |kind| ("data", kind));
            file.block(&format!("{word} \"{kind}\" \"{label}\""), &body);
        }
        for (identity, id) in &self.imports {
            file.block(
                "import",
                &json!({ "to": expression(addresses.of(identity)), "id": id }),
            );
        }
        for (from, to) in addresses.moves() {
            file.block(
                "moved",
                &json!({ "from": expression(from), "to": expression(to) }),
            );
        }
        for from in addresses.released() {
            file.block(
                "removed",
                &json!({ "from": expression(from), "lifecycle": { "destroy": false } }),
            );
        }
        for (name, value) in &self.outputs {
            file.block(&format!("output \"{name}\""), &json!({ "value=": value }));
        }
        file.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn block(identity: &str, label: &str, body: Value) -> Block {
        Block {
            identity: identity.into(),
            kind: "thing".into(),
            label: label.into(),
            body,
            ..Block::default()
        }
    }

    fn render(blocks: Vec<Block>, addresses: &mut Addresses) -> String {
        Module {
            blocks,
            ..Module::default()
        }
        .render(addresses)
    }

    #[test]
    fn any_text_reads_back_as_it_was_and_only_known_references_are_followed() {
        let texts = [
            "${a} %{if} $${b} %%{c}",
            "\"\\\n\t\u{1}é",
            "«nothing» »",
            "$",
            "$$",
        ];
        let body = json!({ "texts": texts, "tags=": { "${a}": "«a»", "b": "$«a#arn»{" } });
        let text = render(
            vec![block("a", "1.a", json!({})), block("b", "b", body)],
            &mut Addresses::default(),
        );
        let (mut context, parsed) = (::hcl::eval::Context::new(), ::hcl::parse(&text).unwrap());
        context.declare_var(
            "thing",
            ::hcl::to_value(json!({ "_1-a": { "id": "I", "arn": "R" } })).unwrap(),
        );
        let read: Value =
            ::hcl::from_body(::hcl::eval::Evaluate::evaluate(&parsed, &context).unwrap()).unwrap();
        let own = &read["resource"]["thing"]["b"];
        assert_eq!(
            (&own["texts"], &own["tags"]),
            (&json!(texts), &json!({ "${a}": "I", "b": "$R{" })),
            "{text}"
        );
    }

    #[test]
    fn a_new_label_is_a_move_and_no_address_ever_passes_to_another_resource() {
        let mut addresses = Addresses::default();
        let mut with = |labels: [&str; 2]| {
            render(
                vec![
                    block("a", labels[0], json!({})),
                    block("b", labels[1], json!({})),
                ],
                &mut addresses,
            )
        };
        assert!(!with(["x", "y"]).contains("moved"));
        assert!(with(["z", "y"]).contains("moved {\n  from = thing.x\n  to   = thing.z\n}"));
        let text = with(["x", "z"]);
        assert!(
            text.contains("from = thing.z\n  to   = thing.x\n")
                && text.contains("from = thing.y\n  to   = thing.z-"),
            "{text}"
        );
        assert_eq!(
            (text.matches("moved").count(), &text),
            (2, &with(["x", "z"]))
        );
    }

    #[test]
    fn a_resource_moves_to_its_stable_address_from_each_that_had_a_hash() {
        let mut addresses = Addresses::default();
        let named = |label: &str| block(&format!("thing.{label}"), label, json!({}));
        render(
            vec![named("pool-bbbbbb"), named("pool-gpu-cccccc")],
            &mut addresses,
        );
        render(
            vec![named("pool-aaaaaa"), named("pool-gpu-cccccc")],
            &mut addresses,
        );

        let mut stable = vec![named("pool"), named("pool-gpu")];
        for block in &mut stable {
            block.replaced_by_renaming("name");
        }
        let text = render(stable.clone(), &mut addresses);
        for (from, to) in [
            ("pool-bbbbbb", "pool-aaaaaa"),
            ("pool-aaaaaa", "pool"),
            ("pool-gpu-cccccc", "pool-gpu"),
        ] {
            assert!(
                text.contains(&format!("from = thing.{from}\n  to   = thing.{to}\n")),
                "{text}"
            );
        }
        assert_eq!(text.matches("moved").count(), 3);
        assert_eq!(render(stable, &mut addresses), text);
    }

    #[test]
    fn what_is_precious_is_released_and_the_rest_is_left_to_be_destroyed() {
        let mut addresses = Addresses::default();
        let both = vec![
            Block {
                is_precious: true,
                ..block("a", "a", json!({}))
            },
            block("b", "b", json!({})),
        ];
        assert_eq!(
            render(both.clone(), &mut addresses)
                .matches("prevent_destroy = true")
                .count(),
            1
        );
        let text = render(Vec::new(), &mut addresses);
        assert!(
            text.contains("removed {\n  from = thing.a\n") && !text.contains("thing.b"),
            "{text}"
        );
        assert!(!render(both, &mut addresses).contains("removed"));
    }
}
