//! A cloud's control planes move to a new agent one after another, each once the one before it runs that agent.

use std::collections::BTreeMap;

use anyhow::Result;
use windlass_spec::Revision;
use windlass_state::{Key, Prefix};

use crate::join::View;

/// By etcd member, the hash of the published agents with which its control plane has finished a boot. It is in a
/// folder that the control planes' role may write.
fn key() -> Key<BTreeMap<String, Revision>> {
    Key::new("etcd/agents.json")
}

pub(crate) async fn note_running(state: &Prefix, view: &View, member: &str) -> Result<()> {
    let agents = Revision::of(&view.agents);
    let noted = |running: Option<BTreeMap<String, Revision>>| {
        let mut running = running.unwrap_or_default();
        (running.insert(member.into(), agents.clone()).as_ref() != Some(&agents)).then_some(running)
    };
    Ok(state.update(&key(), noted).await?)
}

pub(crate) async fn is_turn_of(state: &Prefix, view: &View, member: &str) -> Result<bool> {
    let Some(previous) = view
        .control_planes
        .keys()
        .rfind(|other| other.as_str() < member)
    else {
        return Ok(true);
    };
    let running = state.read(&key()).await?.unwrap_or_default();
    Ok(running.get(previous) == Some(&Revision::of(&view.agents)))
}

#[cfg(test)]
mod tests {
    use windlass_spec::Architecture;
    use windlass_state::documents::AgentBuild;

    use super::*;

    #[tokio::test]
    async fn an_agent_that_does_not_boot_stops_at_the_first_control_plane() {
        let folder = tempfile::tempdir().unwrap();
        let state = Prefix::in_folder(folder.path());
        let view = |sha256: &str| View {
            control_planes: ["a", "b", "c"]
                .map(|member| (member.into(), [10, 0, 0, 1].into()))
                .into(),
            agents: [(
                Architecture::Amd64,
                AgentBuild {
                    sha256: sha256.into(),
                    url: None,
                },
            )]
            .into(),
            ..View::default()
        };
        let turns = async || {
            let mut turns = Vec::new();
            for member in ["a", "b", "c"] {
                turns.push(is_turn_of(&state, &view("new"), member).await.unwrap());
            }
            turns
        };
        for member in ["a", "b", "c"] {
            note_running(&state, &view("old"), member).await.unwrap();
        }
        assert_eq!(turns().await, [true, false, false]);
        note_running(&state, &view("new"), "a").await.unwrap();
        assert_eq!(turns().await, [true, true, false]);
    }
}
