//! The clusters of `variants.yaml`, which between them have every addon in each of its modes.

use std::sync::LazyLock;

use serde_json::{Value, json};
use windlass_spec::{Cluster, Diagnostics, Manifest, Shape};

/// The default local cluster. It is generated once, because the tests of the fields start from it
/// thousands of times.
static DEFAULT_DOCUMENTS: LazyLock<Vec<Value>> = LazyLock::new(|| {
    Shape::default()
        .generate(&"dev".parse().expect("a name"), "local")
        .expect("a cluster")
        .values()
});

/// Returns each variant's `spec`, with the words that must appear in its addons. A word after `!`
/// must not appear.
pub fn all() -> Vec<(Value, String)> {
    let all: Vec<Value> =
        windlass_spec::yaml::from_str(include_str!("../variants.yaml")).expect("the variants");
    all.iter()
        .map(|variant| {
            (
                variant["spec"].clone(),
                variant["has"].as_str().expect("its words").into(),
            )
        })
        .collect()
}

/// Returns the documents of the default cluster with these fields. On a cloud, it also gets a zone
/// and a machine type.
pub fn documents(spec: Value) -> Vec<Value> {
    let mut documents = DEFAULT_DOCUMENTS.clone();
    let subnet = json!({ "name": "a", "zone": "us-east-1a", "cidr": "172.20.32.0/19" });
    let (cluster_fields, group_fields) = match spec["cloudProvider"].as_str() {
        Some("aws") => (
            json!({ "subnets": [subnet], "kubernetesApiAccess": ["192.0.2.0/24"] }),
            json!({ "machineType": "m5.large" }),
        ),
        Some("gce") => (
            json!({ "project": "p", "subnets": [{ "name": "a", "region": "us-east1" }] }),
            json!({ "zones": ["us-east1-b"] }),
        ),
        Some("eks") => (
            json!({ "subnets": [subnet, { "name": "z", "zone": "us-east-1c" }] }),
            json!({}),
        ),
        Some("gke") => (
            json!({ "project": "p", "subnets": [{ "name": "a", "region": "us-east1" }] }),
            json!({}),
        ),
        Some("aks") => {
            let azure = json!({ "subscriptionId": "00000000-0000-4000-8000-000000000001" });
            (
                json!({ "cloudConfig": { "azure": azure }, "subnets": [{ "name": "a", "region": "westeurope" }] }),
                json!({}),
            )
        }
        _ => (json!({}), json!({})),
    };
    for document in &mut documents {
        let fields = if document["kind"] == "Cluster" {
            &cluster_fields
        } else {
            &group_fields
        };
        windlass_addons::merge(&mut document["spec"], fields.clone());
        if spec["cloudProvider"] == "metal" && document["kind"] != "Cluster" {
            document["spec"] = json!({ "role": document["spec"]["role"], "hosts": [{ "name": document["metadata"]["name"] }] });
        }
    }
    if ["eks", "gke", "aks"]
        .iter()
        .any(|cloud| spec["cloudProvider"] == *cloud)
    {
        documents.retain(|document| document["spec"]["role"] != "ControlPlane");
    }
    windlass_addons::merge(&mut documents[0]["spec"], spec);
    documents
}

pub fn resolve(documents: &[Value]) -> Result<Cluster, Diagnostics> {
    Ok(Manifest::from_values("sample", documents)?.resolve(None)?.0)
}
