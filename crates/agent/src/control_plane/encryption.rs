//! Builds the API server's EncryptionConfiguration, for encryption at rest.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use windlass_pki::EncryptionKey;
use windlass_spec::Secret;

/// Returns the operator's configuration, if there is one, with the cluster's own keys as the last
/// providers for Secrets. Secrets that were stored before the operator added a configuration are
/// encrypted with those keys.
pub(super) fn configuration(
    cluster_keys: &[EncryptionKey],
    from_operator: Option<&Secret>,
) -> Result<Value> {
    // Each key gets a provider, because the keys of different clusters may have one name.
    let providers: Vec<Value> = cluster_keys
        .iter()
        .map(|key| json!({ "secretbox": { "keys": [key] } }))
        .collect();
    let mut configuration = match from_operator {
        Some(text) => windlass_spec::yaml::from_str(text.expose())?,
        None => {
            json!({ "apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": [] })
        }
    };
    let rules = configuration
        .get_mut("resources")
        .and_then(Value::as_array_mut)
        .context("the secret encryptionconfig has no list of resources")?;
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
            .context(
                "the rule for Secrets in the secret encryptionconfig has no list of providers",
            )?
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
            let from_operator = Secret::new(format!(
                "resources: [{{resources: ['{resource}'], providers: [aescbc: {{}}]}}]"
            ));
            configuration(
                &[EncryptionKey {
                    name: "a".into(),
                    secret: Secret::new("cluster key".into()),
                }],
                Some(&from_operator),
            )
            .unwrap()["resources"]
                .take()
        };
        for resource in ["secrets", "*.*"] {
            assert_eq!(
                rules(resource)[0]["providers"][1]["secretbox"]["keys"][0]["secret"],
                "cluster key"
            );
        }
        assert_eq!(rules("configmaps")[1]["resources"][0], "secrets");
    }
}
