//! Running a command on a node.

use std::io::IsTerminal;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use tokio::fs::File;
use windlass_node::{ExecClient, ExecStreams};
use windlass_spec::{Lock, Revision};

use crate::provider::Provider;
use crate::session::Session;

/// A session through the agent has no terminal, so this one leaves the editing of lines to the operator's.
const SHELL_WITHOUT_TERMINAL: [&str; 3] = ["bash", "--noediting", "-i"];

impl Session {
    /// Runs a command on a node, or a shell if the command is empty, and returns its exit code.
    pub async fn exec(&self, node: &str, command: &[String]) -> Result<u8> {
        let lock = self.lock().await?;
        let provider = self.provider(lock.cloud)?;
        let machines = provider.machines(&lock).await?;
        let machine = machines
            .iter()
            .find(|machine| machine.instance.name == node)
            .with_context(|| {
                let names: Vec<&str> = machines
                    .iter()
                    .map(|machine| machine.instance.name.as_str())
                    .collect();
                format!(
                    "cluster {} has no node {node:?}\nhint: its nodes are: {}",
                    self.name,
                    names.join(", ")
                )
            })?;
        let stopped = || {
            format!(
                "{node} is stopped\nhint: `windlass up --name {} --yes` starts it",
                self.name
            )
        };
        machine.address.with_context(stopped)?;

        let command = match command {
            [] if provider.shell().is_none() && std::io::stdin().is_terminal() => {
                SHELL_WITHOUT_TERMINAL.map(String::from).to_vec()
            }
            [] => vec!["bash".to_owned()],
            command => command.to_vec(),
        };
        match provider.shell() {
            Some(shell) => shell.exec(&lock, node, &command).await,
            None => {
                self.exec_through_agent(&*provider, &lock, node, &command)
                    .await
            }
        }
    }

    async fn exec_through_agent(
        &self,
        provider: &dyn Provider,
        lock: &Lock,
        node: &str,
        command: &[String],
    ) -> Result<u8> {
        let open = |stream: BorrowedFd<'_>| {
            anyhow::Ok(Box::new(File::from_std(
                stream.try_clone_to_owned()?.into(),
            )))
        };
        let streams = ExecStreams {
            stdin: open(std::io::stdin().as_fd())?,
            stdout: open(std::io::stdout().as_fd())?,
            stderr: open(std::io::stderr().as_fd())?,
        };
        let client = ExecClient {
            discovery: &self.machines_state(lock)?.discovery(),
            dumps: &provider.site(lock).dumps,
            node,
            is_interrupted: &|| self.ui.is_interrupted(),
        };
        let verify = async |id: &Revision, greeting: &[u8]| {
            provider.verify_bundle(lock, id, node, greeting).await
        };
        self.ui.catch_interrupt(true);
        let code = client.run(command, streams, verify).await;
        self.ui.catch_interrupt(false);
        code
    }
}
