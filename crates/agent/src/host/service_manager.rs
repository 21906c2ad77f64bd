//! Starting and stopping a node's services, and asking how they are.

use anyhow::Result;
use async_trait::async_trait;

use crate::services::Service;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum UnitAction {
    Start,
    /// Returns at once, although the unit may have to wait for others.
    StartInBackground,
    Stop,
    /// Leaves a unit alone if it is not running.
    RestartIfRunning,
    RestartInBackground,
    /// Stops the unit, and keeps it from starting with the machine.
    Disable,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum UnitPhase {
    Starting,
    Running,
    Stopped,
    /// It has exited, and will be started again.
    Restarting,
    /// It has exited, and will not be started again.
    Failed,
    /// This holds the service manager's own word for the state.
    Other(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct UnitState {
    pub phase: UnitPhase,
    /// How often it was restarted after an exit. Stopping and starting it resets the count.
    pub restarts: u32,
    pub has_last_run_failed: bool,
}

/// A unit is one of our [`Service`]s, a hook, or a unit of the operating system.
#[async_trait(?Send)]
pub(crate) trait ServiceManager {
    /// A name may be a pattern with `*`.
    async fn control_units(&self, action: UnitAction, units: &[&str]) -> Result<()>;

    async fn control(&self, action: UnitAction, services: &[Service]) -> Result<()> {
        let units: Vec<&str> = services.iter().map(|service| service.name()).collect();
        self.control_units(action, &units).await
    }

    /// Reads the units' files again.
    async fn reload_units(&self) -> Result<()>;

    /// Reads again how long kubelet may delay a shutdown.
    async fn reload_shutdown_settings(&self);

    async fn is_active(&self, unit: &str) -> bool;

    /// Returns the state of each unit, in the order given.
    async fn states(&self, units: &[&str]) -> Result<Vec<UnitState>>;

    /// Returns the last lines of a unit's log, without time stamps.
    async fn log(&self, unit: &str, lines: u32) -> Result<String>;
}
