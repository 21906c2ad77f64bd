//! Carrying out what commands ask of this node, at any stage of its boot.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};
use tokio::time::timeout;
use windlass_state::documents::exec::ExecRequest;
use windlass_state::documents::requests::{self, Dump};

use super::Agent;
use crate::{bundle, exec, restarts};

const POLL: Duration = Duration::from_millis(500);
const MAX_EXEC_SESSIONS: usize = 16;

/// Returns when the agent must start over.
pub(super) async fn serve(agent: &Agent) -> Result<()> {
    let (execs, requested) = mpsc::unbounded();
    let sessions =
        requested.for_each_concurrent(MAX_EXEC_SESSIONS, async |request: ExecRequest| {
            let session = async {
                let dumps = super::open(&agent.boot.dumps, &agent.access)?;
                exec::serve(&request, &agent.discovery, &dumps, agent.cloud.as_deref()).await
            };
            if let Err(error) = session.await {
                eprintln!("windlass exec {} has failed: {error:#}", request.id);
            }
        });
    // The sessions never end by themselves, because `execs` stays open.
    tokio::select! { result = follow_requests(agent, &execs) => result, () = sessions => Ok(()) }
}

async fn follow_requests(agent: &Agent, execs: &UnboundedSender<ExecRequest>) -> Result<()> {
    let mut started_execs = HashSet::new();
    let (name, mut heard, mut dumped) = (&agent.boot.name, agent.heard.subscribe(), HashSet::new());
    let last = restarts::last_request();
    loop {
        let _ = timeout(agent.discovery.pace(POLL), heard.changed()).await;
        let known = heard.borrow_and_update().clone();
        let requests = match known {
            Some(requests) => requests,
            None => agent
                .discovery
                .read(&requests::key())
                .await
                .ok()
                .flatten()
                .unwrap_or_default(),
        };
        for request in requests
            .execs
            .iter()
            .filter(|request| request.node == *name)
        {
            if started_execs.insert(request.id.clone()) {
                execs.unbounded_send(request.clone())?;
            }
        }
        let is_ours = |dump: &&Dump| dump.nodes.as_ref().is_none_or(|nodes| nodes.contains(name));
        for dump in requests
            .dumps
            .iter()
            .filter(is_ours)
            .filter(|dump| dumped.insert(dump.id.clone()))
        {
            let dumps = super::open(&agent.boot.dumps, &agent.access)?;
            if let Err(error) = bundle::upload(
                &dumps,
                &dump.id,
                name,
                agent.cloud.as_deref(),
                agent.status.report(),
                agent.config.get(),
            )
            .await
            {
                eprintln!("can't upload a dump: {error:#}");
            }
        }
        if let Some(restart) = requests
            .restarts
            .get(name)
            .filter(|restart| Some(&restart.id) != last.as_ref())
        {
            let accepted = restarts::accept(restart);
            if accepted.is_ok() {
                return accepted;
            }
            agent.status.duty("restart", accepted);
        }
    }
}
