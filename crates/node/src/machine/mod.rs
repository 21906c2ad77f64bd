//! What the manifest asks of the machine itself: files, packages, kernel settings and hooks.

mod packages;
pub(crate) mod sysctls;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use windlass_spec::{HookAction, NodeConfig, Secret};

use crate::files::{self, File};
use crate::services::{Node, shutdown};
use crate::status::Status;
use crate::{paths, systemd};

pub(crate) const AUTHORIZED_KEYS: &str = "/root/.ssh/authorized_keys";

/// The files come first, since they may name the sources of the packages.
pub(crate) async fn prepare(node: &Node) -> Result<()> {
    let config = &node.config;
    for (path, asset) in &config.settings.file_assets {
        let bytes = if asset.is_base64 {
            STANDARD_NO_PAD.decode(&*asset.content)?
        } else {
            asset.content.as_bytes().into()
        };
        files::write(
            Path::new(path),
            &bytes,
            u32::from_str_radix(&asset.mode, 8)?,
        )?;
    }
    packages::install(&config.settings).await?;
    for module in &config.settings.kernel_modules {
        crate::process::run("modprobe", &[module])
            .await
            .with_context(|| format!("an addon needs the kernel module {module}"))?;
    }
    sysctls::apply(node, Path::new(sysctls::ROOT))?;
    let missing = missing_keys(config);
    if !missing.is_empty() {
        let present = fs::read_to_string(AUTHORIZED_KEYS).unwrap_or_default();
        let lines = present.lines().chain(missing.iter().map(String::as_str));
        files::keep(
            AUTHORIZED_KEYS,
            lines
                .map(|line| format!("{line}\n"))
                .collect::<String>()
                .as_bytes(),
        )?;
    }
    Ok(())
}

/// The paths that a config's programs and files take outside the agent's own folders, besides its units'.
pub(crate) fn files_of(config: &NodeConfig) -> impl Iterator<Item = String> {
    let plugins = config
        .assets
        .get("cni-plugins")
        .into_iter()
        .flat_map(|asset| &asset.programs);
    (config.settings.file_assets.keys().cloned())
        .chain(plugins.map(|program| format!("{}/{program}", paths::CNI_BIN)))
        .chain(
            config
                .settings
                .update_policy
                .map(|_| packages::UPGRADES.into()),
        )
        .chain([shutdown::KUBELETS_LOGIND_DROP_IN.into()])
}

pub(crate) fn missing_keys(config: &NodeConfig) -> Vec<String> {
    let present = fs::read_to_string(AUTHORIZED_KEYS).unwrap_or_default();
    config
        .ssh_keys
        .iter()
        .filter(|key| !present.lines().any(|line| line == *key))
        .cloned()
        .collect()
}

/// Has logind read its drop-ins again. A machine where it does not run has nothing to reload.
pub(crate) async fn reload_logind() {
    let _ = systemd::systemctl("kill", &["--signal=HUP", "systemd-logind.service"]).await;
}

pub(crate) fn keep_logins(logins: Option<&Secret>) -> Result<()> {
    logins.map_or(Ok(()), |logins| {
        files::keep(paths::REGISTRY_LOGINS, logins.expose().as_bytes())
    })
}

/// Starts the hooks that run `in_containers`, or the others, once for each boot. It does not wait for them: systemd
/// holds back the units that they come before.
pub(crate) async fn start_hooks(
    status: &Status,
    config: &NodeConfig,
    in_containers: bool,
) -> Result<()> {
    let hooks = config.settings.hooks.iter().filter(|(_, hook)| {
        matches!(hook.action, HookAction::ExecContainer { .. }) == in_containers
    });
    let (disabled, enabled): (Vec<_>, Vec<_>) =
        hooks.partition(|(_, hook)| hook.action == HookAction::Disabled {});
    let names: Vec<&str> = enabled.iter().map(|(name, _)| name.as_str()).collect();
    let mark = File::new(format!("/run/windlass/hooks-started-{in_containers}"), "");
    if !Path::new(&mark.path).exists() {
        for (name, _) in disabled {
            // Most of these name a unit that this machine's image never had.
            let _ = systemd::systemctl("disable", &["--now", name]).await;
        }
        if !names.is_empty() {
            systemd::systemctl("start", &[&["--no-block"], &names[..]].concat()).await?;
        }
        mark.write()?;
    }
    status.add_hooks(&names);
    Ok(())
}
