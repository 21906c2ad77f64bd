//! Reading and switching the keyring, which holds the cluster's CAs and its other keys.

use anyhow::Result;
use windlass_pki::Keyring;
use windlass_spec::Secret;
use windlass_state::Lease;
use windlass_state::documents::Inventory;

use super::documents::{open, put_away_checked};
use super::inventory::change_inventory;
use crate::manifest::stored::{manifest, not_applied};
use crate::session::Session;

pub(crate) fn text_of(keyring: &Keyring) -> Result<Secret> {
    Ok(Secret::new(String::from_utf8(windlass_state::encode(
        keyring,
    ))?))
}

pub(crate) async fn keyring(session: &Session) -> Result<Keyring> {
    if let Some(keyring) = session.keyring.borrow().clone() {
        return Ok(keyring);
    }
    let Some(item) = super::inventory::inventory(session).await?.keyring else {
        return Err(not_applied(session).await);
    };
    let keyring = windlass_state::decode(
        "the keyring",
        open(session, &item).await?.expose().as_bytes(),
    )?;
    Ok(session.keyring.borrow_mut().insert(keyring).clone())
}

/// The write of [`Session::replace_keyring`] alone. It needs no old keyring that can be opened.
pub(crate) async fn switch_keyring(
    session: &Session,
    keyring: &Keyring,
    lease: &Lease,
    change: impl Fn(&mut Inventory),
) -> Result<()> {
    let new = match super::inventory::inventory(session).await?.keyring {
        Some(old) => {
            put_away_checked(session, text_of(keyring)?, None, &old.store, (&old).into()).await?
        }
        None => {
            let settings = manifest(session).await?.key_settings()?;
            put_away_checked(
                session,
                text_of(keyring)?,
                None,
                &settings.key_store,
                (&settings).into(),
            )
            .await?
        }
    };
    lease.confirm().await?;
    change_inventory(session, |inventory| {
        inventory.authority = Some(keyring.bundle());
        inventory
            .retired
            .extend(inventory.keyring.replace(new.clone()));
        change(inventory);
    })
    .await?;
    session.keyring.replace(Some(keyring.clone()));
    Ok(())
}
