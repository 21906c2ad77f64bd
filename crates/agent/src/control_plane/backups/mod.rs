//! Backups of etcd: taking them on a schedule or on request, and copying them between hosts.

mod copies;
mod taker;
mod timer;

pub(super) use copies::keep_copying;
pub(super) use taker::BackupTaker;
