//! The order in which a roll takes its nodes, for a preview.

use serde::Serialize;

use super::scene::{Fate, Health, Node, Scene};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Bastions are no nodes, so they are replaced before the planner starts.
    Bastion,
    ControlPlane,
    Canary,
    /// Beside the other groups.
    Group,
}

/// The nodes that will be replaced or restarted, as long as none fails meanwhile.
pub fn order(scene: &Scene) -> Vec<(Phase, &Node)> {
    let goes = |node: &&Node| {
        node.is_selected && !node.is_spare && !matches!(node.destiny(), Fate::Keep | Fate::Remove)
    };
    let (mut first, mut workers): (Vec<&Node>, Vec<&Node>) = scene
        .nodes
        .iter()
        .filter(goes)
        .partition(|node| node.control_plane.is_some());
    first.sort_by_key(|node| (node.health != Health::Failed, node.rank()));
    workers.sort_by_key(|node| {
        (
            node.mark.is_none() && !node.is_cordoned,
            node.group,
            node.rank(),
        )
    });
    let phases = std::iter::once(Phase::Canary).chain(std::iter::repeat(Phase::Group));
    first
        .into_iter()
        .map(|node| (Phase::ControlPlane, node))
        .chain(phases.zip(workers))
        .collect()
}
