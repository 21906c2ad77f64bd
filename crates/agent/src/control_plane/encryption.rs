//! How the API server encrypts what it stores.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use windlass_pki::EncryptionKey;
use windlass_spec::Secret;

/// The operator's configuration, if there is one, with the cluster's own key as the last way to read a Secret. Secrets
/// that were stored before the operator brought theirs have that key.
pub(super) fn configuration(
    cluster_keys: &[EncryptionKey],
    operators: Option<&Secret>,
) -> Result<Value> {
    // Each key gets a provider, because the keys of different clusters may have one name.
    let providers: Vec<Value> = cluster_keys
        .iter()
        .map(|key| json!({ "secretbox": { "keys": [key] } }))
        .collect();
    let mut configuration = match operators {
        Some(text) => windlass_spec::yaml::from_str(text.expose())?,
        None => {
            json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [] })
        }
    };
    let rules = configuration
        .get_mut("resources")
        .and_then(Value::as_array_mut)
        .context("encryptionconfig has no resources")?;
    let covers_secrets = |rule: &&mut Value| {
        rule["resources"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|name| ["secrets", "*.", "*.*"].iter().any(|wanted| name == wanted))
    };
    match rules.iter_mut().find(covers_secrets) {
        Some(rule) => rule["providers"]
            .as_array_mut()
            .context("a rule of encryptionconfig has no providers")?
            .extend(providers),
        None => rules.push(json!({ "resources": ["secrets"], "providers": providers })),
    }
    Ok(configuration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clusters_own_key_always_reads_secrets() {
        let rules = |resource: &str| {
            let operators = Secret::new(format!(
                "resources: [{{resources: ['{resource}'], providers: [aescbc: {{}}]}}]"
            ));
            configuration(
                &[EncryptionKey {
                    name: "a".into(),
                    secret: Secret::new("own".into()),
                }],
                Some(&operators),
            )
            .unwrap()["resources"]
                .take()
        };
        for resource in ["secrets", "*.*"] {
            assert_eq!(
                rules(resource)[0]["providers"][1]["secretbox"]["keys"][0]["secret"],
                "own"
            );
        }
        assert_eq!(rules("configmaps")[1]["resources"][0], "secrets");
    }
}
