//! Kernel settings: the defaults that busy nodes need, and the manifest's `sysctlParameters` over
//! them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::services::Node;
use crate::services::sysctls::FORWARDING;

pub(super) const ROOT: &str = "/proc/sys";

#[derive(Debug, Clone, Copy)]
enum Wanted {
    /// Each number is raised to this one, so a machine that is tuned higher stays so.
    AtLeast(&'static [u64]),
    Exactly(u64),
}

/// These minimums apply to every machine that has a kernel of its own.
const LIMITS: [(&str, &[u64]); 11] = [
    // Root's pods, their shims and kubelet all draw on one user's inotify limits, of 128 instances
    // by default.
    ("fs.inotify.max_user_instances", &[8192]),
    ("fs.inotify.max_user_watches", &[524_288]),
    ("fs.file-max", &[2_097_152]),
    ("vm.max_map_count", &[1_048_576]),
    ("net.core.somaxconn", &[32_768]),
    ("net.core.netdev_max_backlog", &[16_384]),
    ("net.core.rmem_max", &[16_777_216]),
    ("net.core.wmem_max", &[16_777_216]),
    ("net.ipv4.tcp_rmem", &[4096, 87_380, 16_777_216]),
    ("net.ipv4.tcp_wmem", &[4096, 87_380, 16_777_216]),
    ("net.ipv4.tcp_max_syn_backlog", &[8096]),
];

/// These change how the kernel behaves, which on an SSH host is for its owner to decide.
const CLOUD_SETTINGS: [(&str, u64); 5] = [
    // A machine that hangs reboots, and does not keep its pods and disks for ever.
    ("kernel.softlockup_panic", 1),
    ("kernel.softlockup_all_cpu_backtrace", 1),
    ("net.ipv4.tcp_slow_start_after_idle", 0),
    ("net.ipv4.tcp_tw_reuse", 1),
    // Clouds reuse addresses. With fewer ARP entries than this threshold, the kernel never drops
    // the stale ones.
    ("net.ipv4.neigh.default.gc_thresh1", 0),
];

fn defaults(node: &Node) -> Vec<(&'static str, Wanted)> {
    if node.facts.is_container {
        return Vec::new();
    }
    let mut defaults = Vec::from(LIMITS.map(|(key, least)| (key, Wanted::AtLeast(least))));
    if node.config.is_in_cloud {
        defaults.extend(CLOUD_SETTINGS.map(|(key, value)| (key, Wanted::Exactly(value))));
    }
    defaults
}

/// The keys that [`apply`] may change, besides the manifest's.
pub(super) fn default_keys(node: &Node) -> Vec<&'static str> {
    defaults(node).into_iter().map(|(key, _)| key).collect()
}

/// Sets the defaults and the manifest's values under `root`, which is [`ROOT`] outside tests.
pub(super) fn apply(node: &Node, root: &Path) -> Result<()> {
    let parameters = &node.config.settings.sysctl_parameters;
    for (key, wanted) in defaults(node) {
        let path = root.join(relative_path(key));
        if parameters
            .keys()
            .any(|other| relative_path(other) == relative_path(key))
        {
            continue;
        }
        // A kernel may be built without a setting, and a node works without any of the defaults.
        let Ok(current) = fs::read_to_string(&path) else {
            continue;
        };
        if let Some(value) = wanted.change_from(&current)
            && let Err(error) = fs::write(&path, &value)
        {
            tracing::warn!("can't set the sysctl {key} to {value}: {error}");
        }
    }
    for (key, value) in parameters {
        fs::write(root.join(relative_path(key)), value)
            .with_context(|| format!("can't set the sysctl {key} to {value}"))?;
    }
    Ok(())
}

impl Wanted {
    /// The value to write, unless the `current` one will do.
    fn change_from(self, current: &str) -> Option<String> {
        let current: Vec<u64> = current
            .split_whitespace()
            .map(|number| number.parse().ok())
            .collect::<Option<_>>()?;
        let wanted: Vec<u64> = match self {
            Self::AtLeast(least) => current
                .iter()
                .zip(least)
                .map(|(current, least)| *current.max(least))
                .collect(),
            Self::Exactly(value) => vec![value],
        };
        (wanted != current).then(|| {
            wanted
                .iter()
                .map(u64::to_string)
                .collect::<Vec<_>>()
                .join(" ")
        })
    }
}

pub(super) fn enable_forwarding() -> Result<()> {
    fs::write(path_of(FORWARDING), "1").context("can't turn on IP forwarding")
}

pub(super) fn path_of(key: &str) -> PathBuf {
    Path::new(ROOT).join(relative_path(key))
}

/// Turns a sysctl's key into its path. As for sysctl(8), the key's first separator says whether it
/// is written with dots or with slashes.
fn relative_path(key: &str) -> String {
    let is_path = key
        .find('/')
        .is_some_and(|slash| key.find('.').is_none_or(|dot| slash < dot));
    let swap = |character| match character {
        '.' if !is_path => '/',
        '/' if !is_path => '.',
        other => other,
    };
    key.chars().map(swap).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::services::tests::control_plane_with;

    const KERNEL: [(&str, &str); 5] = [
        ("fs.inotify.max_user_instances", "128\n"),
        ("fs.file-max", "9223372036854775807\n"),
        ("net.ipv4.tcp_rmem", "4096\t131072\t6291456\n"),
        ("net.core.somaxconn", "4096\n"),
        ("kernel.softlockup_panic", "0\n"),
    ];

    /// The values of [`KERNEL`] after a boot of this node.
    fn values_after_boot(node: &Node) -> [String; 5] {
        let root = tempfile::tempdir().unwrap();
        let path = |key: &str| root.path().join(relative_path(key));
        for (key, value) in KERNEL {
            fs::create_dir_all(path(key).parent().unwrap()).unwrap();
            fs::write(path(key), value).unwrap();
        }
        apply(node, root.path()).unwrap();
        KERNEL.map(|(key, _)| fs::read_to_string(path(key)).unwrap().trim().to_owned())
    }

    #[test]
    fn limits_are_raised_and_never_lowered_and_the_manifest_wins() {
        let mut node = control_plane_with("{sysctlParameters: [net/core/somaxconn=99]}");
        assert_eq!(
            values_after_boot(&node),
            [
                "8192",
                "9223372036854775807",
                "4096 131072 16777216",
                "99",
                "0"
            ]
        );
        node.config.is_in_cloud = true;
        assert_eq!(values_after_boot(&node)[4], "1");
    }

    #[test]
    fn a_container_leaves_the_shared_kernel_alone() {
        let mut node = control_plane_with("{}");
        node.facts.is_container = true;
        node.config.is_in_cloud = true;
        assert_eq!(
            values_after_boot(&node),
            KERNEL.map(|(_, value)| value.trim())
        );
    }
}
