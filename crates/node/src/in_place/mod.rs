//! A machine that is never replaced. It is handed each config, tries it out, and can be given back as it was.

mod ledger;
mod reset;
mod trial;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use ledger::Ledger;
pub use reset::reset;
use serde::{Deserialize, Serialize};
pub use trial::Setback;
pub(crate) use trial::Trial;
use windlass_plan::Swap;
use windlass_spec::{HookAction, NodeConfig, Revision, Secret};

use crate::services::{Node, Service};
use crate::{credentials, files, machine, paths, restarts, systemd};

/// The assignment whose files were written last.
const APPLIED: &str = "/var/lib/windlass/applied.json";
/// kubelet does not start with these if its policies have changed.
const KUBELET_STATE: [&str; 2] = ["cpu_manager_state", "memory_manager_state"];

/// What a command has put at [`paths::ASSIGNMENT`], before it restarts the agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Assignment {
    /// Random, so that a config which has failed can be tried again.
    pub id: Revision,
    pub config: NodeConfig,
    /// The secret `dockerconfig`.
    pub registry_logins: Option<Secret>,
    /// Otherwise only the services whose config has changed restart.
    pub restarts_all: bool,
}

/// Makes a worker's keys unless it has them, and returns the public ones for its admission.
pub async fn public_keys() -> Result<BTreeMap<String, String>> {
    Ledger::open().await?;
    credentials::public_keys()
}

impl Assignment {
    fn swap_from(&self, earlier: &NodeConfig) -> Swap {
        if self.restarts_all {
            Swap::whole()
        } else {
            Swap::between(earlier, &self.config)
        }
    }

    fn earlier(&self) -> Option<NodeConfig> {
        files::read_document::<Self>(APPLIED)
            .ok()
            .filter(|applied| applied.id != self.id)
            .map(|applied| applied.config)
    }

    /// Before anything is written: notes what must restart and what the host has, and undoes what the config has dropped.
    pub(crate) async fn begin(&self, node: &Node) -> Result<()> {
        let (earlier, own) = (self.earlier(), node.files());
        if let Some(earlier) = &earlier {
            let swap = self.swap_from(earlier);
            let restarts = own.iter().filter_map(|file| {
                let unit = paths::unit_at(&file.path)
                    .filter(|unit| !node.config.settings.hooks.contains_key(*unit))?;
                let is_new = files::read(&file.path).is_ok_and(|found| found != file.text);
                (is_new || swap.restarts.contains(unit.trim_end_matches(".service")))
                    .then_some(unit)
            });
            restarts::note(restarts.collect::<Vec<_>>())?;
            for name in KUBELET_STATE.iter().filter(|_| swap.drains) {
                let _ = std::fs::remove_file(Path::new(&node.kubelet_folder()).join(name));
            }
        }
        let written = own
            .into_iter()
            .map(|file| file.path)
            .chain(machine::files_of(&node.config));
        let written: BTreeSet<String> = written
            .chain(
                self.registry_logins
                    .as_ref()
                    .map(|_| paths::REGISTRY_LOGINS.into()),
            )
            .collect();
        Ledger::open().await?.follow(node, &written).await?;
        machine::keep_logins(self.registry_logins.as_ref())
    }

    /// Once the units are written. Hooks otherwise start only with the machine.
    pub(crate) async fn finish(&self, node: &Node) -> Result<()> {
        if let Some(earlier) = self.earlier() {
            let hooks = self.config.settings.hooks.iter();
            for (name, hook) in hooks.filter(|(name, hook)| {
                self.restarts_all || earlier.settings.hooks.get(*name) != Some(hook)
            }) {
                match hook.action {
                    HookAction::Disabled {} => {
                        drop(systemd::systemctl("disable", &["--now", name]).await)
                    }
                    _ => systemd::systemctl("restart", &["--no-block", name]).await?,
                }
            }
            let had_proxy = earlier
                .settings
                .components
                .get(Service::KubeProxy.name())
                .is_none_or(|own| !own.disabled);
            if had_proxy && node.component(Service::KubeProxy).disabled {
                systemd::systemctl("stop", &[Service::KubeProxy.name()]).await?;
                crate::process::run(&paths::program(Service::KubeProxy.name()), &["--cleanup"])
                    .await
                    .ok();
            }
        }
        files::keep(APPLIED, &windlass_state::encode(self))
    }
}

/// Before anything but the agent's own folder is touched.
pub(crate) async fn note_host() -> Result<()> {
    Ledger::open().await.map(drop)
}

/// Once containerd runs, and before it gets any image.
pub(crate) async fn note_images(node: &Node) -> Result<()> {
    Ledger::open().await?.note_images(node).await
}
