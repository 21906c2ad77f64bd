//! Boots a control plane whose disk has the data of a member that etcd may no longer have.

use std::fs;

use windlass_plan::etcd::{Phase, Stamp};
use windlass_plan::roll::Mark;
use windlass_protocol::{Report, Stage};
use windlass_spec::Role;
use windlass_state::documents::{self, JoinState, NodeRecord};

use super::cluster::{Machine, TestCluster};
use crate::fixtures::{cluster_id, config_with};

const LOG: &str = "/disk/main/data/member/wal/0.wal";

/// Returns a cluster with the control planes `a` and `b`, and the machine of `a`, whose disk has
/// data. `listed` is etcd's member list, or `None` if there is no quorum without `a`.
async fn with_old_disk(
    is_in_cloud: bool,
    listed: Option<&[&'static str]>,
) -> (TestCluster, Machine) {
    let cluster = TestCluster::new().await;
    cluster.set_etcd_phase(Phase::Initialized).await;
    cluster.network.etcd_members.replace(listed.map(Vec::from));

    let mut config = config_with(Role::ControlPlane, "{}");
    config.is_in_cloud = is_in_cloud;
    let revision = config.revision();
    let state = &cluster.state;
    state
        .overwrite(&documents::node_config(&revision), &config)
        .await
        .unwrap();
    let mut active = documents::require_active_revisions(state).await.unwrap();
    active.pins = ["a", "b"]
        .map(|member| (member.into(), revision.clone()))
        .into();
    state
        .overwrite(&documents::active_revisions(), &active)
        .await
        .unwrap();

    let machine = cluster.control_plane();
    let stamp = Stamp {
        cluster_id: cluster_id().to_string(),
        member: "a".into(),
        epoch: 1,
        has_served: true,
    };
    let files = machine.files();
    files.write(LOG, b"old data", 0o600).unwrap();
    files
        .write_document("/disk/main/stamp.json", &stamp)
        .unwrap();
    (cluster, machine)
}

async fn mark(cluster: &TestCluster, node: &str, member: &str, mark: Mark) {
    let record = NodeRecord {
        member: Some(member.into()),
        mark: Some(mark),
        ..NodeRecord::new(member, Role::ControlPlane, JoinState::Closed)
    };
    let key = documents::node_record(node);
    cluster.state.overwrite(&key, &record).await.unwrap();
}

async fn boot_past_etcd(machine: &Machine) {
    let has_etcd = |report: &Report| report.stage > Stage::Etcd;
    machine.while_running(machine.report_when(has_etcd)).await;
}

async fn until_waiting_for(machine: &Machine, reason: &str) {
    let waits = |report: &Report| {
        report
            .waiting
            .as_ref()
            .is_some_and(|text| text.contains(reason))
    };
    machine.report_when(waits).await;
}

#[tokio::test]
async fn a_removed_member_sets_its_files_aside_and_joins_the_others() {
    let (cluster, machine) = with_old_disk(true, Some(&["b"])).await;
    mark(&cluster, "earlier-machine", "a", Mark::Terminating).await;
    mark(&cluster, "other-machine", "c", Mark::Removing).await;
    boot_past_etcd(&machine).await;

    assert_eq!(*cluster.network.etcd_members.borrow(), Some(vec!["b", "a"]));
    assert!(!machine.files().exists(LOG));
    let folders = fs::read_dir(machine.files().locate("/disk/main")).unwrap();
    let logs = folders.map(|folder| folder.unwrap().path().join("member/wal/0.wal"));
    let kept: Vec<String> = logs.flat_map(fs::read_to_string).collect();
    assert_eq!(kept, ["old data"]);
}

#[tokio::test]
async fn a_member_keeps_its_files_unless_a_quorum_says_that_it_was_removed() {
    for listed in [Some(["a", "b"].as_slice()), None] {
        let (_cluster, machine) = with_old_disk(true, listed).await;
        boot_past_etcd(&machine).await;
        assert!(machine.files().exists(LOG), "{listed:?}");
    }
}

#[tokio::test]
async fn a_member_stays_out_while_it_is_being_removed_or_its_machine_replaced() {
    let cases = [
        (
            "control-plane-1",
            Mark::Removing,
            "removal of control-plane-1",
        ),
        (
            "earlier-machine",
            Mark::Removing,
            "removal of earlier-machine",
        ),
        ("control-plane-1", Mark::Terminating, "about to be replaced"),
    ];
    for (node, stored_mark, reason) in cases {
        let (cluster, machine) = with_old_disk(true, Some(&["b"])).await;
        mark(&cluster, node, "a", stored_mark).await;
        machine
            .while_running(until_waiting_for(&machine, reason))
            .await;

        assert_eq!(*cluster.network.etcd_members.borrow(), Some(vec!["b"]));
        assert!(machine.files().exists(LOG));
    }
}

#[tokio::test]
async fn a_member_stays_out_once_its_removal_is_finished() {
    let (cluster, machine) = with_old_disk(true, Some(&["b"])).await;
    mark(&cluster, "earlier-machine", "a", Mark::Removing).await;
    let finish_removal = async {
        until_waiting_for(&machine, "is not finished").await;
        let state = &cluster.state;
        let mut active = documents::require_active_revisions(state).await.unwrap();
        active.pins.remove("a");
        state
            .overwrite(&documents::active_revisions(), &active)
            .await
            .unwrap();
        state
            .remove(&documents::node_record("earlier-machine"))
            .await
            .unwrap();
        until_waiting_for(&machine, "no longer lists it").await;
    };
    machine.while_running(finish_removal).await;
    assert!(machine.files().exists(LOG));
}

#[tokio::test]
async fn outside_a_cloud_a_removed_member_does_not_join_by_itself() {
    let (_cluster, machine) = with_old_disk(false, Some(&["b"])).await;
    machine
        .while_running(until_waiting_for(&machine, "to be a healthy voter"))
        .await;
    assert!(machine.files().exists(LOG));
}
