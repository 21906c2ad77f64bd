//! Property tests: no input makes parsing, checking or printing diagnostics panic.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngAlgorithm, RngSeed};
use serde_json::{Value, json};
use windlass_spec::*;

const EXAMPLE: &str = include_str!("../../../examples/shaped.yaml");
const WORDS: [&str; 26] = [
    "",
    "local",
    "main",
    "events",
    "Node",
    "ControlPlane",
    "1.34.3",
    "0.0.0.0/0",
    "10.0.0.0/8",
    "100.64.0.1/32",
    "255.255.255.254/31",
    "/",
    "/é",
    "é😀",
    "${A}",
    "{{",
    "a=b",
    "a:NoSchedule",
    "1e999",
    "9999999999999h",
    "-1",
    "ETCD_",
    "vault://",
    "\"a\".b",
    "a\nb",
    "true",
];

fn check(bytes: &[u8]) -> Result<(), TestCaseError> {
    let found = lint(&[("file".into(), bytes.into())]);
    prop_assert!(found.0.iter().all(|finding| finding.line().is_some()
        && !finding.hint.is_empty()
        && finding.to_string().contains("file")));
    if let Ok(manifest) = Manifest::parse("file", bytes) {
        let _ = (
            manifest.groups(),
            manifest.cluster_name(),
            manifest.with_defaults(None),
        );
    }
    Ok(())
}

/// Documents with the schema's own names, so that the values reach the code that reads them.
fn of_schema(schema: &Value) -> BoxedStrategy<Value> {
    let number = prop_oneof![-2..300i64, any::<i64>(), Just(u32::MAX.into())].prop_map(Value::from);
    let word = || select(&WORDS[..]).prop_map(Value::from);
    let odd = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        number,
        Just(json!([null, []])),
        Just(json!({ "": {} }))
    ];
    let fitting = match (
        schema["properties"]
            .as_object()
            .filter(|fields| !fields.is_empty()),
        schema.get("items"),
        schema.get("additionalProperties"),
    ) {
        (Some(fields), ..) => {
            let honoured = fields
                .iter()
                .filter(|(_, field)| field["x-windlass-class"] == "honoured")
                .collect::<Vec<_>>();
            let chosen = if honoured.is_empty() {
                fields.iter().take(1).collect()
            } else {
                honoured
            };
            let field =
                |(name, field): (&String, &Value)| (Just(name.clone()), of_schema(field)).boxed();
            prop::collection::vec(
                prop::strategy::Union::new(chosen.into_iter().map(field)),
                0..6,
            )
            .prop_map(|fields| Value::Object(fields.into_iter().collect()))
            .boxed()
        }
        (_, Some(item), _) => prop::collection::vec(of_schema(item), 0..3)
            .prop_map(Value::from)
            .boxed(),
        (_, _, Some(entry)) => (select(&WORDS[..]), of_schema(entry))
            .prop_map(|(key, value)| json!({ key: value }))
            .boxed(),
        _ => word().boxed(),
    };
    prop_oneof![4 => fitting, 1 => odd].boxed()
}

fn documents() -> impl Strategy<Value = Vec<Value>> {
    let schema = schema();
    let document = |kind: &'static str, name: &'static str, first: Value| {
        of_schema(&schema["definitions"][kind]["properties"]["spec"]).prop_map(move |mut spec| {
            if let (Some(spec), Some(first)) = (spec.as_object_mut(), first.as_object()) {
                first.iter().for_each(|(key, value)| _ = spec.entry(key).or_insert(value.clone()));
            }
            json!({ "apiVersion": "windlass/v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
        })
    };
    let group = |name, role| document("InstanceGroup", name, json!({ "role": role }));
    (
        document("Cluster", "dev", json!({ "cloudProvider": "local" })),
        group("main", "Master"),
        group("nodes", "Node"),
    )
        .prop_map(|(a, b, c)| vec![a, b, c])
}

fn config() -> ProptestConfig {
    ProptestConfig {
        // Each choice in a document seeds a new generator, and the default one is slow to seed in a
        // debug build.
        rng_algorithm: RngAlgorithm::XorShift,
        rng_seed: RngSeed::Fixed(1),
        cases: 1500,
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_bytes(bytes in prop::collection::vec(prop_oneof![any::<u8>(), select(&b"-:[]{}&*!|>'\"#%?,\t\r\n a0\0\xff\xfe"[..])], 0..60)) {
        check(&bytes)?;
    }

    #[test]
    fn a_damaged_manifest(at in any::<Index>(), cut in 0..12usize, junk in "[-:\\[\\]{}&*!|>'\"#<$\t\r\n a0é😀\u{a0}\u{feff}\u{85}]{0,6}") {
        let mut text = EXAMPLE.to_owned();
        let start = at.index(text.len());
        text.replace_range(start..(start + cut).min(text.len()), &junk);
        check(text.as_bytes())?;
    }

    #[test]
    fn odd_values_in_real_fields(documents in documents()) {
        check(Value::from(documents).to_string().as_bytes())?;
    }

    #[test]
    fn any_flag_to_set(path in "(spec|metadata)(\\.(kubelet|hooks|name|labels|taints|featureGates|é)|\\[[0-9*]{0,2}\\]?){0,4}(=[a=,\"]{0,3})?", unset in any::<bool>()) {
        let settings = if unset { Settings { unset: vec![path], set: vec![] } } else { Settings { set: vec![path], unset: vec![] } };
        if let Ok(manifest) = settings.apply(&Manifest::parse("file", EXAMPLE.as_bytes()).unwrap(), Kind::Cluster) {
            check(manifest.to_yaml().unwrap().as_bytes())?;
        }
    }
}
