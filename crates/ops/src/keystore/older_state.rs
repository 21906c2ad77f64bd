//! Comparing the state with a copy of it, to notice that the state was rolled back, as when a
//! bucket is restored.
//!
//! A *stamp* is a serial number and a hash, by which the state is compared with its copies. The
//! state's stamp is in its *inventory*, the document that lists the cluster's keys and secrets.

use anyhow::Result;
use windlass_hint::hinted;
use windlass_pki::{Keyring, Rotated};
use windlass_state::documents::checkpoint::Stamp;
use windlass_state::documents::{Inventory, Rotation, RotationStage};

use super::inventory::key_inventory;
use crate::session::Session;

/// Builds the error for a state that is older than the cluster. `evidence` says how that is known.
pub(crate) fn older_state(session: &Session, evidence: &str) -> anyhow::Error {
    let state = session.state();
    let name = &session.name;
    hinted(
        format!(
            "the state in {state} is older than the cluster, so nothing was changed: {evidence}"
        ),
        format!("`windlass state recover --name {name} --yes` recovers the newer state"),
    )
    .into()
}

/// Fails if the stamp of a copy is ahead of the state's. `holder` says in the error who has the
/// copy. It is a plural, such as "the backups".
pub(crate) fn require_not_behind(
    session: &Session,
    theirs: Option<&Stamp>,
    ours: &Inventory,
    holder: &str,
) -> Result<()> {
    match theirs.filter(|theirs| theirs.is_ahead_of(ours.stamp.as_ref())) {
        Some(theirs) => Err(older_state(
            session,
            &format!(
                "the state is at serial {}, and {holder} have seen serial {} with other contents",
                ours.stamp.as_ref().map_or(0, |stamp| stamp.serial),
                theirs.serial
            ),
        )),
        None => Ok(()),
    }
}

/// Fails if `copy` has a key that the state has never had.
pub(crate) async fn require_all_keys_of(
    session: &Session,
    copy: &Keyring,
    holder: &str,
) -> Result<()> {
    let Some(keyring) = unless_lost(super::keyring::keyring(session).await)? else {
        return Err(older_state(
            session,
            &format!("the keyring that the state names is lost, and {holder} have one"),
        ));
    };
    match lacking_keys(&keyring, &key_inventory(session).await?, copy).first() {
        Some(kind) => Err(older_state(
            session,
            &format!("{holder} have a newer {kind}"),
        )),
        None => Ok(()),
    }
}

/// Returns the kinds of key that `copy` has, and that a state with this keyring and inventory has
/// never had.
pub(crate) fn lacking_keys(
    keyring: &Keyring,
    inventory: &Inventory,
    copy: &Keyring,
) -> Vec<Rotated> {
    let mut dropped = inventory.dropped_keys();
    // A state in the first storage format has no list of dropped service-account keys. In a
    // rotation's last stage, a copy that is one stage behind shows which key that is.
    if let Some(Rotation {
        of,
        stage: RotationStage::DropOld,
        ..
    }) = inventory.rotation
    {
        let mut advanced = copy.clone();
        advanced.drop_old(of);
        if advanced == *keyring {
            dropped.record(copy, keyring);
        }
    }
    keyring.would_lose(copy, &dropped)
}

/// Turns a missing or damaged document into `None`. A store that fails, or a wrong passphrase, is
/// still an error.
pub(crate) fn unless_lost<T>(result: Result<T, impl Into<anyhow::Error>>) -> Result<Option<T>> {
    use windlass_state::Error::{Damaged, Missing};
    match result.map_err(Into::into) {
        Err(error) if matches!(error.downcast_ref(), Some(Missing(_) | Damaged { .. })) => Ok(None),
        result => result.map(Some),
    }
}
