//! Restarting services in place. The agent schedules the units and exits, and its next boot
//! restarts them.
//!
//! A restart is scheduled before the change that calls for it, so a crash in between costs a
//! needless restart and never a missing one.

use std::collections::BTreeSet;

use anyhow::Result;
use windlass_protocol::requests::Restart;
use windlass_spec::Revision;

use crate::host::{Files, Host, UnitAction};
use crate::paths;

const PENDING: &str = "/run/windlass/restarts.json";
/// The keys that a control plane runs with. It takes newer ones only when it is asked to, or when
/// its machine boots.
pub(crate) const KEYS_IN_USE: &str = "/run/windlass/keyring.json";
/// The units that must restart for new certificates. etcd is not among them: it reads its
/// certificate for each connection, and its restart could cost the quorum.
pub(crate) const CERTIFICATE_USERS: &str = "kube*.service";

fn pending(files: &Files) -> BTreeSet<String> {
    files.read_document(PENDING).unwrap_or_default()
}

pub(crate) fn schedule(
    files: &Files,
    units: impl IntoIterator<Item = impl Into<String>>,
) -> Result<()> {
    let mut scheduled = pending(files);
    scheduled.extend(units.into_iter().map(Into::<String>::into));
    files.write_document(PENDING, &scheduled)
}

/// Restarts the scheduled units. Units that are not running are left to the boot, which starts each
/// when it is safe to.
pub(crate) async fn carry_out(host: &dyn Host) -> Result<()> {
    let units = pending(host.files());
    if units.is_empty() {
        return Ok(());
    }
    let units: Vec<&str> = units.iter().map(String::as_str).collect();
    host.services()
        .control_units(UnitAction::RestartIfRunning, &units)
        .await?;
    Ok(host.files().remove(PENDING)?)
}

/// Returns the id of the last restart request that the agent has accepted.
pub(crate) fn last_request(files: &Files) -> Option<Revision> {
    files.read_document(paths::data("restarted.json")).ok()
}

/// Schedules a request's restarts, and records its id. The caller must then end the agent.
pub(crate) fn accept(files: &Files, request: &Restart) -> Result<()> {
    schedule(files, &request.units)?;
    if request.takes_keys {
        let _ = files.remove(KEYS_IN_USE);
    }
    files.write_document(paths::data("restarted.json"), &request.id)
}
