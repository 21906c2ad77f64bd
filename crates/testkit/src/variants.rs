//! Clusters that between them have every addon in each of its modes.

use serde_json::{Value, json};
use windlass_spec::{Cluster, Diagnostics, Manifest, Shape};

/// Each one's `spec`, and the words of `variants.yaml`.
pub fn all() -> Vec<(Value, String)> {
    let all: Vec<Value> = windlass_spec::yaml::from_str(include_str!("../variants.yaml")).expect("the variants");
    all.iter().map(|own| (own["spec"].clone(), own["has"].as_str().expect("its words").into())).collect()
}

/// The default cluster, with these fields. On a cloud it has a zone and a machine type.
pub fn documents(spec: Value) -> Vec<Value> {
    let mut documents =
        Shape::default().generate(&"dev".parse().expect("a name"), "local").expect("a cluster").values();
    let zone = match spec["cloudProvider"].as_str() {
        Some("aws") => Some("us-east-1a"),
        Some("gce") => Some("us-east1-b"),
        _ => None,
    };
    for (document, zone) in documents.iter_mut().zip(zone.into_iter().cycle()) {
        let own = if document["kind"] == "Cluster" {
            json!({ "subnets": [{ "zone": zone }] })
        } else {
            json!({ "machineType": "m5.large", "zones": [zone] })
        };
        windlass_addons::merge(&mut document["spec"], own);
    }
    windlass_addons::merge(&mut documents[0]["spec"], spec);
    documents
}

/// On a cloud, the fields that only its provider would take don't count.
pub fn resolve(documents: &[Value]) -> Result<Cluster, Diagnostics> {
    let manifest = Manifest::from_values("sample", documents)?;
    if documents[0]["spec"]["cloudProvider"] == "local" {
        Ok(manifest.resolve(None)?.0)
    } else {
        manifest.resolve_for_addons()
    }
}
