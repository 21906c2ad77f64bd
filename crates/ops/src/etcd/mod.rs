//! Maintaining etcd through the control planes' agents, which check each order against etcd itself before they act.

mod defragment;
mod repair;

use anyhow::Result;
pub use defragment::{DefragmentPreview, DefragmentedMember};
pub use repair::EtcdRepair;
use windlass_plan::etcd_maintenance::Maintenance;
use windlass_state::documents::Duty;

use crate::roll::Commander;

/// Has the agent of `node` do something to its `member` of the etcd `cluster`, and returns its answer.
async fn order(
    commander: &Commander<'_>,
    node: &str,
    member: &str,
    cluster: &str,
    action: Maintenance,
) -> Result<String> {
    commander
        .assign(
            node,
            member,
            Duty::MaintainEtcd {
                cluster: cluster.into(),
                action,
            },
        )
        .await
}
