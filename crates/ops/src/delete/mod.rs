//! Deleting a cluster. [`windlass_plan::deletion`] decides what goes, and in which order.

mod execute;
mod preview;
mod volumes;

use anyhow::Result;
use windlass_state::{Lease, LeaseTerm};

pub use self::preview::{DeletionPreview, Extent, preview};
use crate::lease::{leased, leased_as_it_is};
use crate::session::Session;

/// Makes the plan, shows it and carries it out, all under one lease. Returns how many backups stay.
pub async fn run(
    session: &Session,
    extent: Extent,
    show: impl FnOnce(&DeletionPreview) -> Result<()>,
) -> Result<usize> {
    let work = async |lease: &Lease| {
        let preview = preview(session, extent).await?;
        show(&preview)?;
        Box::pin(execute::delete(session, &preview, extent, lease)).await
    };
    // Unregistering is the way out for a state that can't be recovered, or whose machines are
    // unreachable.
    if extent.unregister {
        leased_as_it_is(session, LeaseTerm::LONG, work).await
    } else {
        leased(session, LeaseTerm::LONG, work).await
    }
}
