//! Maintaining etcd through the control planes' agents, which check each task against etcd itself
//! before they act.

mod defragment;
mod repair;

pub use self::defragment::{DefragmentPreview, DefragmentedMember, defragment, dry_run_defragment};
pub use self::repair::EtcdRepair;
pub(crate) use self::repair::{find_repairs, repair_etcd};
