//! What the agent finds out about its machine.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use windlass_spec::Architecture;

use crate::{files, paths, process};

const CAP_SYS_RESOURCE: u32 = 24;
/// systemd writes this file when it boots in a container.
const CONTAINER_MARK: &str = "/run/systemd/container";
const RESOLVED_UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";

/// The architecture that this program was built for.
pub fn architecture() -> Architecture {
    if cfg!(target_arch = "aarch64") {
        Architecture::Arm64
    } else {
        Architecture::Amd64
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupVersion {
    V1,
    V2,
}

impl CgroupVersion {
    /// From the text of `/proc/self/mounts`. A hybrid host counts as v1, because its controllers are there.
    pub fn detect(mounts: &str) -> Option<Self> {
        let mounts = mounts.lines().filter_map(|line| {
            let mut words = line.split(' ').skip(1);
            Some((words.next()?, words.next()?))
        });
        // A later mount hides an earlier one.
        mounts.fold(None, |found, (place, kind)| match (place, kind) {
            ("/sys/fs/cgroup", "cgroup2") => Some(Self::V2),
            ("/sys" | "/sys/fs/cgroup", _) => None,
            (_, "cgroup") if place.starts_with("/sys/fs/cgroup/") => Some(Self::V1),
            _ => found,
        })
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Host {
    pub address: Ipv4Addr,
    /// The name of the network interface that has the address.
    pub interface: String,
    pub mtu: u64,
    pub memory_bytes: u64,
    /// A container shares its kernel, so it must leave global sysctls alone. It is also never shut down through logind.
    pub is_container: bool,
    /// Whether kubelet has run here with all memory allocatable. It would end the pods that no longer fit into less.
    pub has_run_without_reserved_memory: bool,
    pub cgroups: CgroupVersion,
    /// Without `CAP_SYS_RESOURCE`, nothing can make itself less likely to be killed for memory.
    pub can_lower_oom_score: bool,
    /// Whether kubelet can tell how full its disk is.
    pub can_measure_disk: bool,
    /// The resolver file for pods, which can't reach a resolver on the node's loopback.
    pub resolver: &'static str,
}

impl Host {
    /// Without an `address`, it takes that of the default route's link.
    pub async fn detect(address: Option<Ipv4Addr>) -> Result<Self> {
        let ip = async |arguments: &[&str]| -> Result<Value> {
            Ok(serde_json::from_str(
                &process::run("ip", &[&["-json", "-4"], arguments].concat()).await?,
            )?)
        };
        let links = match address {
            Some(address) => ip(&["address", "show", "to", &address.to_string()]).await?,
            None => {
                let routes = ip(&["route", "show", "default"]).await?;
                ip(&[
                    "address",
                    "show",
                    "dev",
                    routes[0]["dev"]
                        .as_str()
                        .context("the machine has no default route")?,
                ])
                .await?
            }
        };
        let mut found = links.as_array().into_iter().flatten().flat_map(|link| {
            link["addr_info"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(move |own| Some((link, own["local"].as_str()?)))
        });
        let (link, address) = found.next().with_context(|| match address {
            Some(address) => format!("no link has the address {address}"),
            None => "the link of the default route has no address".into(),
        })?;
        let status = files::read("/proc/self/status")?;
        let capabilities = status.lines().find_map(|line| line.strip_prefix("CapBnd:"));
        let capabilities = u64::from_str_radix(capabilities.unwrap_or_default().trim(), 16)?;
        let mounts = files::read("/proc/self/mounts")?;
        let kubelet_config = files::read(paths::config("kubelet.json")).unwrap_or_default();
        Ok(Self {
            address: address.parse()?,
            interface: link["ifname"]
                .as_str()
                .context("the machine's network interface has no name")?
                .into(),
            memory_bytes: total_memory(&files::read("/proc/meminfo")?)
                .context("/proc/meminfo has no MemTotal")?,
            is_container: Path::new(CONTAINER_MARK).exists(),
            has_run_without_reserved_memory: !kubelet_config.is_empty()
                && !kubelet_config.contains("kubeReserved"),
            mtu: link["mtu"].as_u64().unwrap_or(1500),
            cgroups: CgroupVersion::detect(&mounts).context("no cgroups are mounted")?,
            can_measure_disk: can_measure_disk(&mounts, |device| Path::new(device).exists()),
            can_lower_oom_score: capabilities & (1 << CAP_SYS_RESOURCE) != 0,
            resolver: if Path::new(RESOLVED_UPSTREAMS).exists() {
                RESOLVED_UPSTREAMS
            } else {
                "/etc/resolv.conf"
            },
        })
    }
}

fn total_memory(meminfo: &str) -> Option<u64> {
    let amount = meminfo
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:"))?;
    let kibibytes: u64 = amount.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes * 1024)
}

/// On Btrfs and ZFS, kubelet needs the device to do so, and a container has none. It would not start.
fn can_measure_disk(mounts: &str, exists: impl Fn(&str) -> bool) -> bool {
    !mounts
        .lines()
        .any(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [device, "/var/lib/kubelet", "btrfs", ..] => !exists(device),
            [_, "/var/lib/kubelet", "zfs", ..] => !exists("/dev/zfs"),
            _ => false,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_btrfs_disk_is_measured_only_through_its_device() {
        let mounts = |kind| format!("/dev/vda3 /var/lib/kubelet {kind} rw 0 0\n");
        assert!(
            can_measure_disk(&mounts("ext4"), |_| false)
                && can_measure_disk(&mounts("btrfs"), |_| true)
        );
        assert!(!can_measure_disk(&mounts("btrfs"), |_| false));
    }

    #[test]
    fn cgroup_versions_are_told_apart() {
        let v2 = "sysfs /sys sysfs rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n";
        let hybrid = "tmpfs /sys/fs/cgroup tmpfs rw 0 0\ncgroup /sys/fs/cgroup/memory cgroup rw 0 0\n\
                      cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0\n";
        assert_eq!(CgroupVersion::detect(v2), Some(CgroupVersion::V2));
        assert_eq!(CgroupVersion::detect(hybrid), Some(CgroupVersion::V1));
        assert_eq!(
            CgroupVersion::detect(&format!("{v2}sysfs /sys sysfs rw 0 0\n")),
            None
        );
    }
}
