//! What the host had before the agent changed it. Each entry is stored before the change that it is about.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use windlass_spec::{HookAction, KUBELET_SYSCTLS, Revision};

use super::containerd::listed;
use super::files::{FILES, remove_lines};
use super::process::run;
use super::systemd::{reload_logind, systemctl};
use super::{ssh_keys, sysctls};
use crate::host::Ledger;
use crate::paths;
use crate::services::{Node, Service, containerd, shutdown};

pub(super) const LEDGER: &str = "/var/lib/windlass/ledger.json";
pub(super) const NAMESPACES: &str = "/run/netns";
const ORIGINALS: &str = "/var/lib/windlass/originals";

/// What kubelet, the control plane and the pod networks fill.
const FOLDERS: &str = "/etc/kubernetes /etc/cni/net.d /opt/cni/bin /var/lib/kubelet /var/lib/cni /var/log/pods /var/log/containers \
    /usr/libexec/kubernetes /run/kubernetes /run/cni-ipam /var/lib/calico /var/log/calico /run/calico /run/flannel /run/cilium";
const CONTAINERD_FOLDERS: &str = "/etc/containerd /opt/containerd /run/nri";
/// Those that the agent and kube-proxy set, besides kubelet's.
const SYSCTLS: &str = "net.ipv4.ip_forward net.netfilter.nf_conntrack_max net.netfilter.nf_conntrack_tcp_timeout_established \
    net.netfilter.nf_conntrack_tcp_timeout_close_wait net.ipv4.conf.all.route_localnet";

#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct OriginalState {
    /// The entries that each folder had.
    pub folders: BTreeMap<PathBuf, BTreeSet<PathBuf>>,
    /// The folders' permissions, which containerd and kubelet narrow.
    pub modes: BTreeMap<PathBuf, u32>,
    /// The folders that did not exist.
    pub made: BTreeSet<PathBuf>,
    /// The files that the agent writes. One that has no copy among the originals did not exist.
    pub files: BTreeSet<String>,
    pub sysctls: BTreeMap<String, String>,
    pub mounts: Vec<PathBuf>,
    pub links: BTreeSet<String>,
    pub tables: BTreeSet<String>,
    /// The lines that were added to root's authorized keys.
    pub ssh_keys: BTreeSet<String>,
    /// The operator's units that a hook has disabled, and whether each was enabled and ran.
    pub disabled: BTreeMap<String, [bool; 2]>,
    /// How to reach containerd.
    pub ctr: Vec<String>,
    /// The images are recorded only if containerd is the operator's own.
    pub images: Option<BTreeSet<String>>,
    pub pods: Option<ipnet::Ipv4Net>,
}

pub(super) fn entries(folder: &Path) -> BTreeSet<PathBuf> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect()
}

/// Every mount point, the later after the earlier.
pub(super) fn mounts() -> Result<Vec<PathBuf>> {
    let table = FILES.read("/proc/self/mounts")?;
    let escapes = [
        ("\\040", " "),
        ("\\011", "\t"),
        ("\\012", "\n"),
        ("\\134", "\\"),
    ];
    let plain = |place: &str| {
        escapes
            .iter()
            .fold(place.to_owned(), |text, (from, to)| text.replace(from, to))
            .into()
    };
    Ok(table
        .lines()
        .filter_map(|line| line.split(' ').nth(1))
        .map(plain)
        .collect())
}

pub(super) async fn links() -> Result<BTreeSet<String>> {
    let listed: Vec<Value> = serde_json::from_str(&run("ip", &["-json", "link"]).await?)?;
    Ok(listed
        .iter()
        .filter_map(|link| link["ifname"].as_str())
        .map(str::to_owned)
        .collect())
}

/// As `table FAMILY NAME`. The manifest may be about to install nft.
pub(super) async fn tables() -> BTreeSet<String> {
    run("nft", &["list", "tables"])
        .await
        .unwrap_or_default()
        .lines()
        .map(str::to_owned)
        .collect()
}

fn original(path: &str) -> String {
    format!("{ORIGINALS}/{}", Revision::of(&path))
}

fn exists(path: impl AsRef<Path>) -> bool {
    fs::symlink_metadata(path).is_ok()
}

pub(super) struct LinuxLedger;

#[async_trait(?Send)]
impl Ledger for LinuxLedger {
    async fn begin(&self) -> Result<()> {
        OriginalState::open().await.map(drop)
    }

    async fn record_config(&self, node: &Node, written: &BTreeSet<String>) -> Result<()> {
        OriginalState::open()
            .await?
            .record_config(node, written)
            .await
    }

    async fn record_images(&self, node: &Node) -> Result<()> {
        OriginalState::open().await?.record_images(node).await
    }
}

impl OriginalState {
    pub async fn open() -> Result<Self> {
        if Path::new(LEDGER).exists() {
            return FILES.read_document(LEDGER);
        }
        let mut ledger = Self {
            mounts: mounts()?,
            links: links().await?,
            tables: tables().await,
            ..Self::default()
        };
        FOLDERS
            .split_whitespace()
            .for_each(|folder| ledger.record_folder(folder));
        ledger.record_parents(Path::new(NAMESPACES));
        ledger.store().map(|()| ledger)
    }

    fn store(&self) -> Result<()> {
        FILES.write_document(LEDGER, self)
    }

    fn record_parents(&mut self, path: &Path) {
        self.made.extend(
            path.ancestors()
                .filter(|folder| !exists(folder))
                .map(Path::to_owned),
        );
    }

    fn record_folder(&mut self, folder: &str) {
        self.record_parents(Path::new(folder));
        if !self.folders.contains_key(Path::new(folder)) {
            self.folders
                .insert(folder.into(), entries(Path::new(folder)));
            self.modes.extend(
                fs::metadata(folder).map(|found| (folder.into(), found.permissions().mode())),
            );
        }
    }

    async fn record_config(mut self, node: &Node, written: &BTreeSet<String>) -> Result<()> {
        let before = self.clone();
        let settings = &node.config.settings;
        self.ctr = containerd::ctr(node);
        self.pods = Some(node.config.network.pods);
        self.record_folder(&node.kubelet_folder());
        if !settings.containerd.skip_install {
            let component = node.component(Service::Containerd);
            let places = [
                ("root", "/var/lib/containerd"),
                ("state", "/run/containerd"),
            ];
            let places =
                places.map(|(flag, default)| [component.flag(flag).unwrap_or(default), default]);
            CONTAINERD_FOLDERS
                .split(' ')
                .chain(places.concat())
                .for_each(|folder| self.record_folder(folder));
        }
        for path in written.difference(&before.files) {
            if exists(path) {
                fs::create_dir_all(ORIGINALS)?;
                run(
                    "cp",
                    &[
                        "--archive",
                        "--no-target-directory",
                        "--remove-destination",
                        path,
                        &original(path),
                    ],
                )
                .await?;
                run("sync", &["--file-system", ORIGINALS]).await?;
            }
            self.record_parents(Path::new(path).parent().context("a file has no folder")?);
            self.files.insert(path.clone());
        }
        let mut always: Vec<&str> = SYSCTLS
            .split_whitespace()
            .chain(KUBELET_SYSCTLS.map(|(key, _)| key))
            .collect();
        always.extend(sysctls::default_keys(node));
        for key in always
            .iter()
            .copied()
            .chain(settings.sysctl_parameters.keys().map(String::as_str))
        {
            if let Ok(value) = fs::read_to_string(sysctls::path_of(key)) {
                self.sysctls.entry(key.into()).or_insert(value);
            }
        }
        if !node.config.ssh_keys.is_empty() {
            self.record_parents(Path::new(ssh_keys::AUTHORIZED_KEYS));
            self.ssh_keys.extend(ssh_keys::missing(&node.config));
        }
        let is_disabled = |name: &String| {
            settings
                .hooks
                .get(name)
                .is_some_and(|hook| hook.action == HookAction::Disabled {})
        };
        for name in settings
            .hooks
            .keys()
            .filter(|name| is_disabled(name) && !before.disabled.contains_key(*name))
        {
            let was = [
                systemctl("is-enabled", &[name]).await.is_ok(),
                systemctl("is-active", &[name]).await.is_ok(),
            ];
            self.disabled.insert(name.clone(), was);
        }

        let mut dropped = Self {
            files: self
                .files
                .extract_if(.., |path| !written.contains(path))
                .collect(),
            ssh_keys: self
                .ssh_keys
                .extract_if(.., |key| !node.config.ssh_keys.contains(key))
                .collect(),
            disabled: self
                .disabled
                .extract_if(.., |name, _| !is_disabled(name))
                .collect(),
            ..Self::default()
        };
        let is_dropped = |key: &String| {
            !always.contains(&key.as_str()) && !settings.sysctl_parameters.contains_key(key)
        };
        dropped.sysctls = self
            .sysctls
            .extract_if(.., |key, _| is_dropped(key))
            .collect();
        dropped.restore().await?;
        if self != before {
            self.store()?;
        }
        dropped
            .files
            .iter()
            .for_each(|path| drop(fs::remove_file(original(path))));
        Ok(())
    }

    async fn record_images(mut self, node: &Node) -> Result<()> {
        if node.config.settings.containerd.skip_install && self.images.is_none() {
            self.images = Some(listed(&self.ctr, "images").await?.into_iter().collect());
            self.store()?;
        }
        Ok(())
    }

    pub fn units(&self) -> impl Iterator<Item = &str> {
        self.files.iter().filter_map(|path| paths::unit_at(path))
    }

    /// Puts back its files, kernel settings, keys and units.
    pub async fn restore(&self) -> Result<()> {
        for unit in self.units() {
            // One that was never loaded is unknown to systemd.
            let _ = (
                systemctl("stop", &[unit]).await,
                systemctl("reset-failed", &[unit]).await,
            );
        }
        for path in &self.files {
            if exists(original(path)) {
                run(
                    "cp",
                    &[
                        "--archive",
                        "--no-target-directory",
                        "--remove-destination",
                        &original(path),
                        path,
                    ],
                )
                .await?;
            } else if exists(path) {
                fs::remove_file(path).with_context(|| format!("can't remove {path}"))?;
            }
        }
        // A module may have gone since, and its settings with it.
        self.sysctls
            .iter()
            .for_each(|(key, value)| drop(fs::write(sysctls::path_of(key), value)));
        if !self.ssh_keys.is_empty() {
            remove_lines(ssh_keys::AUTHORIZED_KEYS, |line| {
                self.ssh_keys.contains(line)
            })?;
        }
        if self.units().next().is_some() {
            systemctl("daemon-reload", &[]).await?;
        }
        if self.files.contains(shutdown::LOGIND_DROP_IN) {
            reload_logind().await;
        }
        for (unit, was) in &self.disabled {
            for (verb, _) in ["enable", "start"]
                .into_iter()
                .zip(was)
                .filter(|(_, was)| **was)
            {
                systemctl(verb, &["--no-block", unit]).await?;
            }
        }
        Ok(())
    }
}
