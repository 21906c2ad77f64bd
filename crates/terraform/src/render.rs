//! Writes a module as the text of one Terraform file.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use crate::addresses::Addresses;
use crate::block::{Block, expression};
use crate::hcl;
use crate::module::Module;

impl Module {
    /// Returns the text of the file. `addresses` holds the resource addresses that earlier files
    /// used, and is updated with the addresses in this file.
    pub fn render(&self, addresses: &mut Addresses) -> String {
        if let Some(ownership) = &self.aws_tags {
            return ownership.applied_to(self).render(addresses);
        }
        let mut blocks: Vec<&Block> = self.blocks.iter().collect();
        blocks.sort_by_key(|block| (&block.kind, &block.label, &block.identity));
        addresses.assign(&blocks, &self.shared);
        let known: HashMap<&str, &str> = blocks
            .iter()
            .map(|block| (block.identity.as_str(), addresses.of(&block.identity)))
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
        // 1.10 is the first version that has `removed` blocks with a `lifecycle`, in Terraform and
        // in OpenTofu alike.
        file.block(
            "terraform",
            &json!({
                "required_version": ">= 1.10",
                "required_providers": Value::Object(required.collect()),
            }),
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
            let needs: BTreeSet<_> = needs.collect();
            body["depends_on"] = needs
                .into_iter()
                .map(|address| expression(address))
                .collect();
            if block.prevent_destroy {
                body["lifecycle"]["prevent_destroy"] = json!(true);
            }
            let label = known[block.identity.as_str()]
                .rsplit('.')
                .next()
                .unwrap_or_default();
            let (keyword, kind) = block
                .kind
                .strip_prefix("data.")
                .map_or(("resource", &*block.kind), |kind| ("data", kind));
            file.block(&format!("{keyword} \"{kind}\" \"{label}\""), &body);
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
        let mut context = ::hcl::eval::Context::new();
        let parsed = ::hcl::parse(&text).unwrap();
        context.declare_var(
            "thing",
            ::hcl::to_value(json!({ "_1-a": { "id": "I", "arn": "R" } })).unwrap(),
        );
        let read: Value =
            ::hcl::from_body(::hcl::eval::Evaluate::evaluate(&parsed, &context).unwrap()).unwrap();
        let thing = &read["resource"]["thing"]["b"];
        assert_eq!(
            (&thing["texts"], &thing["tags"]),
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
    fn a_protected_resource_is_released_and_the_rest_is_left_to_be_destroyed() {
        let mut addresses = Addresses::default();
        let both = vec![
            Block {
                prevent_destroy: true,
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
