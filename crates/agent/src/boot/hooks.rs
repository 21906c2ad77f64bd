//! Starts the manifest's `hooks`, once for each boot of the machine.

use anyhow::Result;
use windlass_spec::{HookAction, NodeConfig};

use crate::core::Agent;
use crate::host::UnitAction;
use crate::services::File;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HookKind {
    OnHost,
    /// Hooks in containers need containerd and the images, so they start later.
    InContainer,
}

/// Starts the hooks of one kind, and disables the units that the manifest turns off. This does not
/// wait for the hooks: systemd itself delays the units that a hook must run before.
pub(super) async fn start(agent: &Agent, config: &NodeConfig, kind: HookKind) -> Result<()> {
    let in_containers = kind == HookKind::InContainer;
    let mut enabled: Vec<&str> = Vec::new();
    let mut disabled: Vec<&str> = Vec::new();
    for (name, hook) in &config.settings.hooks {
        if matches!(hook.action, HookAction::ExecContainer { .. }) != in_containers {
            continue;
        }
        match hook.action {
            HookAction::Disabled {} => disabled.push(name),
            _ => enabled.push(name),
        }
    }
    let marker = File::new(format!("/run/windlass/hooks-started-{in_containers}"), "");
    if !agent.files().exists(&marker.path) {
        let services = agent.host.services();
        for name in disabled {
            // Most of these name a unit that this machine's image never had.
            let _ = services.control_units(UnitAction::Disable, &[name]).await;
        }
        if !enabled.is_empty() {
            services
                .control_units(UnitAction::StartInBackground, &enabled)
                .await?;
        }
        agent.files().write_generated(&marker)?;
    }
    agent.status.add_hooks(&enabled);
    Ok(())
}
