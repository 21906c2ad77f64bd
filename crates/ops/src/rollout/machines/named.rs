//! Rolling the machines that Windlass names, such as local containers.
//!
//! A rolling update (a *roll*) terminates the machine and launches another under the same name. The
//! new machine downloads its agent from the *discovery prefix*, the part of the state that nodes
//! may read, and then fetches its own config.

use anyhow::Result;
use windlass_provider::NamedMachines;
use windlass_state::documents::discovery;

use super::launch::{self, NewMachine};
use crate::rollout::context::LeasedCluster;

/// Checks that a machine can be launched, and stores this Windlass's agent binary under its
/// checksum. The last apply may have been run by another version of Windlass, so the binary may not
/// be in the discovery prefix yet.
pub(super) async fn prepare_launches(
    cluster: &LeasedCluster<'_>,
    machines: &dyn NamedMachines,
    agent_checksum: &str,
) -> Result<()> {
    machines.check_can_launch().await?;
    let binary = cluster.session.cache.agent_file()?;
    Ok(cluster
        .state
        .discovery()
        .put_file(&discovery::agent(agent_checksum), &binary)
        .await?)
}

pub(super) async fn launch(
    cluster: &LeasedCluster<'_>,
    machines: &dyn NamedMachines,
    machine: NewMachine<'_>,
) -> Result<()> {
    launch::launch(cluster, machines, machine, None).await
}
