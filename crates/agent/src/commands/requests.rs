//! Following the requests for restarts, dumps and `windlass exec`. The operator's commands write
//! them to the discovery prefix, the part of the state that nodes may read. A worker hears of them
//! from the join service while that answers.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};
use tokio::time::timeout;
use windlass_protocol::exec::ExecRequest;
use windlass_protocol::requests::{self, Requests};
use windlass_protocol::serve_exec;

use super::dump;
use crate::core::{Agent, BackgroundTask, restarts};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_EXEC_SESSIONS: usize = 16;

/// Carries out the requests for this node. Returns when the agent must exit to restart services.
pub(crate) async fn serve(agent: &Agent) -> Result<()> {
    let (execs, requested) = mpsc::unbounded();
    let sessions =
        requested.for_each_concurrent(MAX_EXEC_SESSIONS, async |request: ExecRequest| {
            if let Err(error) = run_exec_session(agent, &request).await {
                tracing::warn!(
                    "session {} of `windlass exec` failed: {error:#}",
                    request.id
                );
            }
        });
    // The sessions never end by themselves, because `execs` stays open.
    tokio::select! {
        result = follow_requests(agent, &execs) => result,
        () = sessions => Ok(()),
    }
}

async fn run_exec_session(agent: &Agent, request: &ExecRequest) -> Result<()> {
    let dumps = agent.open_store(&agent.boot.dumps)?;
    let start = |command: &[String]| agent.host.binaries().start_command(command);
    serve_exec(
        request,
        &agent.discovery,
        &dumps,
        agent.cloud.as_deref(),
        start,
    )
    .await
}

async fn follow_requests(agent: &Agent, execs: &UnboundedSender<ExecRequest>) -> Result<()> {
    let name = &agent.boot.name;
    let mut relayed = agent.relayed_requests.subscribe();
    let mut started_execs = HashSet::new();
    let mut started_dumps = HashSet::new();
    let last_restart = restarts::last_request(agent.files());
    loop {
        let _ = timeout(agent.discovery.pace(POLL_INTERVAL), relayed.changed()).await;
        let known = relayed.borrow_and_update().clone();
        let requests = match known {
            Some(requests) => requests,
            None => read_from_store(agent).await,
        };
        for request in requests.execs {
            if request.node == *name && started_execs.insert(request.id.clone()) {
                execs.unbounded_send(request)?;
            }
        }
        for request in &requests.dumps {
            let is_for_this_node = request
                .nodes
                .as_ref()
                .is_none_or(|nodes| nodes.contains(name));
            if is_for_this_node && started_dumps.insert(request.id.clone()) {
                let dumps = agent.open_store(&agent.boot.dumps)?;
                if let Err(error) = dump::upload(agent, &dumps, &request.id).await {
                    tracing::warn!("can't upload this node's logs for a dump: {error:#}");
                }
            }
        }
        if let Some(restart) = requests.restarts.get(name)
            && Some(&restart.id) != last_restart.as_ref()
        {
            match restarts::accept(agent.files(), restart) {
                Ok(()) => return Ok(()),
                Err(error) => agent.status.record(BackgroundTask::Restart, Err(error)),
            }
        }
    }
}

/// A store that can't be read counts as having no requests, because the next round reads it again.
async fn read_from_store(agent: &Agent) -> Requests {
    let stored = agent.discovery.read(&requests::key()).await;
    stored.ok().flatten().unwrap_or_default()
}
