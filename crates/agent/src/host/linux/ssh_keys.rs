//! The manifest's SSH keys, in root's `authorized_keys`.

use anyhow::Result;
use windlass_spec::NodeConfig;

use super::files::FILES;

pub(super) const AUTHORIZED_KEYS: &str = "/root/.ssh/authorized_keys";

pub(super) fn missing(config: &NodeConfig) -> Vec<String> {
    let present = FILES.read(AUTHORIZED_KEYS).unwrap_or_default();
    config
        .ssh_keys
        .iter()
        .filter(|key| !present.lines().any(|line| line == *key))
        .cloned()
        .collect()
}

pub(super) fn authorize(config: &NodeConfig) -> Result<()> {
    let missing = missing(config);
    if missing.is_empty() {
        return Ok(());
    }
    let present = FILES.read(AUTHORIZED_KEYS).unwrap_or_default();
    let lines = present.lines().chain(missing.iter().map(String::as_str));
    let text: String = lines.map(|line| format!("{line}\n")).collect();
    FILES.write_durably(AUTHORIZED_KEYS, text.as_bytes())
}
