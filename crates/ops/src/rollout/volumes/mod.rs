//! PersistentVolumes whose data is on a node's own disk, and is lost with the node's machine.
//!
//! A preview lists them, and a command refuses before it changes anything. A claim can be bound at
//! any time, and the API may have been down for the preview, so `guard` checks each machine again
//! before its drain and its termination.

mod check;
pub(crate) mod guard;
mod locate;
mod plan;

pub use self::check::VolumeCheck;
pub(crate) use self::check::check_volumes;
pub(crate) use self::locate::keeps_files_when_replaced;
pub use self::locate::{NodeVolume, VolumeKind};
pub(crate) use self::plan::check_volumes_of_plan;
