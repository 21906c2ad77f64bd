//! `windlass node`: the commands that run on a node. Its systemd units call them, and an operator
//! never does.

use anyhow::{Context, Result};
use windlass_protocol::Boot;

use crate::args::Node;
use crate::environment::Environment;
use crate::{output, platforms};

pub async fn run(environment: &Environment, command: Node) -> Result<()> {
    match command {
        Node::Agent => {
            let boot = Boot::read()?;
            let access = platforms::access_of_machine(&boot, environment.access())?;
            let cloud = platforms::cloud_of(&boot, &access).await?;
            windlass_agent::run_agent(boot, cloud, access).await?
        }
        Node::Forwarder => windlass_agent::run_forwarder().await?,
        Node::Postrender { wishes } => output::print_exactly(&windlass_helm::postrender(
            &std::io::read_to_string(std::io::stdin())?,
            &wishes,
        )?)?,
        Node::RegistryLogin => {
            let cloud = platforms::cloud_of(&Boot::read()?, &environment.access()).await?;
            let cloud =
                cloud.context("can't get registry credentials: this machine is not in a cloud")?;
            output::print(
                &windlass_agent::registry_login(
                    &std::io::read_to_string(std::io::stdin())?,
                    &*cloud,
                )
                .await?,
            )?
        }
        Node::Keys => output::print(&serde_json::to_string(
            &windlass_agent::public_keys().await?,
        )?)?,
        Node::Reset => windlass_agent::reset().await?,
        Node::Smoke => windlass_agent::run_smoke_server().await?,
        Node::BeforeProxy => windlass_agent::delete_emptied_chains().await?,
        Node::Examine { etcd, snapshot } => output::print(&serde_json::to_string(
            &windlass_agent::examine_snapshot(etcd, snapshot).await?,
        )?)?,
    }
    Ok(())
}
