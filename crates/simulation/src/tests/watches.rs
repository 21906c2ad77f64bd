//! A roll waits on watches, and decides on fresh lists.

use std::time::Duration;

use super::harness::{assert_converged, create, succeed};
use crate::command::Command;
use crate::manifest::{ClusterSpec, MachineKind};

const FORCED_ROLL: Command = Command::RollingUpdate {
    force: true,
    is_cloud_only: false,
};

#[test]
fn a_silent_watch_delays_a_roll_which_neither_fails_nor_lists_the_nodes_in_every_round() {
    let mut prompt = create(&ClusterSpec::new(MachineKind::Named, 3));
    let mut delayed = prompt.clone();
    succeed(&mut prompt, &FORCED_ROLL);

    delayed.are_node_watches_silent = true;
    succeed(&mut delayed, &FORCED_ROLL);
    let delay = delayed.now.saturating_sub(prompt.now);
    let extra_lists = delayed.node_lists.saturating_sub(prompt.node_lists);
    assert!(delay > Duration::from_secs(20), "{delay:?}");
    assert!(
        extra_lists as u64 <= delay.as_secs() / 5,
        "{extra_lists} more lists in {delay:?}"
    );

    delayed.are_node_watches_silent = false;
    assert_converged(&mut delayed);
}
