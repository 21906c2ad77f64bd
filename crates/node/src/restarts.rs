//! Restarting services in place. The agent notes the units and ends, and its next boot restarts them in its stride.
//!
//! The note comes before whatever calls for it, so a crash in between costs a needless restart and never a missing one.

use std::collections::BTreeSet;

use anyhow::Result;
use windlass_spec::Revision;
use windlass_state::documents::requests::Restart;

use crate::{files, paths, systemd};

const PENDING: &str = "/run/windlass/restarts.json";
/// The keys that a control plane runs with. It takes newer ones only when it is asked to, or its machine boots.
pub(crate) const KEYS_IN_USE: &str = "/run/windlass/keyring.json";
/// Not etcd, which reads its certificate for each connection, and whose restart could cost the quorum.
pub(crate) const CERTIFIED: &str = "kube*.service";

fn pending() -> BTreeSet<String> {
    files::read_document(PENDING).unwrap_or_default()
}

pub(crate) fn note(units: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
    let units: BTreeSet<String> = units.into_iter().map(Into::into).chain(pending()).collect();
    files::keep(PENDING, &windlass_state::encode(&units))
}

/// Those that are not running are left to the boot, which starts each when it is safe to.
pub(crate) async fn carry_out() -> Result<()> {
    let units = pending();
    if !units.is_empty() {
        systemd::systemctl(
            "try-restart",
            &units.iter().map(String::as_str).collect::<Vec<_>>(),
        )
        .await?;
        std::fs::remove_file(PENDING)?;
    }
    Ok(())
}

pub(crate) fn last_request() -> Option<Revision> {
    files::read_document(paths::data("restarted.json")).ok()
}

pub(crate) fn accept(request: &Restart) -> Result<()> {
    note(&request.units)?;
    if request.takes_keys {
        let _ = std::fs::remove_file(KEYS_IN_USE);
    }
    files::keep(
        paths::data("restarted.json"),
        &windlass_state::encode(&request.id),
    )
}
