//! The manifest's SSH keys, in root's `authorized_keys`.

use anyhow::Result;
use windlass_spec::NodeConfig;

use crate::host::Files;

pub(super) const AUTHORIZED_KEYS: &str = "/root/.ssh/authorized_keys";

pub(super) fn missing(config: &NodeConfig, files: &Files) -> Vec<String> {
    let present = files.read(AUTHORIZED_KEYS).unwrap_or_default();
    config
        .ssh_keys
        .iter()
        .filter(|key| !present.lines().any(|line| line == *key))
        .cloned()
        .collect()
}

pub(super) fn authorize(config: &NodeConfig, files: &Files) -> Result<()> {
    let missing = missing(config, files);
    if missing.is_empty() {
        return Ok(());
    }
    let present = files.read(AUTHORIZED_KEYS).unwrap_or_default();
    let lines = present.lines().chain(missing.iter().map(String::as_str));
    let text: String = lines.map(|line| format!("{line}\n")).collect();
    files.write_durably(AUTHORIZED_KEYS, text.as_bytes())
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_spec::{MachineTraits, Manifest, Shape};

    use super::*;
    use crate::fixtures::cluster_with;

    const KEY: &str =
        "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB me@home";

    #[test]
    fn the_manifests_key_is_authorized_once_beside_the_machines_own() {
        let manifest = Shape::default().generate(&"dev".parse().unwrap(), "local");
        let mut documents = manifest.unwrap().values();
        documents.push(json!({ "apiVersion": "windlass/v1", "kind": "SSHCredential", "spec": { "publicKey": KEY } }));
        let manifest = Manifest::from_values("test", &documents).unwrap();
        let (cluster, _) = manifest.resolve(None).unwrap();
        let (_, lockfile) = cluster_with("{}");
        let config = NodeConfig::new(
            &cluster,
            &cluster.groups[0],
            &lockfile,
            MachineTraits::default(),
            &[].into(),
        );

        let root = tempfile::tempdir().unwrap();
        let files = Files {
            root: Some(root.path().into()),
        };
        files.write(AUTHORIZED_KEYS, b"another key", 0o600).unwrap();
        for _ in 0..2 {
            authorize(&config, &files).unwrap();
            assert_eq!(
                files.read(AUTHORIZED_KEYS).unwrap(),
                format!("another key\n{KEY}\n")
            );
        }
    }
}
