//! Updates an SSH host in place, in memory.

use windlass_protocol::{Assignment, Stage};
use windlass_spec::Revision;

use super::cluster::TestCluster;
use crate::paths;

const KUBELET_UNIT: &str = "/etc/systemd/system/kubelet.service";

#[tokio::test]
async fn a_host_rolls_back_to_its_last_healthy_config_when_a_new_one_fails() {
    let cluster = TestCluster::new().await;
    let worker = cluster.worker_in_place().await;
    let files = worker.files();
    let good = Assignment {
        id: Revision::of(&"good"),
        config: cluster.worker_config.clone(),
        registry_logins: None,
        restarts_all: false,
    };
    let mut bad = Assignment {
        id: Revision::of(&"bad"),
        ..good.clone()
    };
    let kubelet = bad.config.settings.component_mut("kubelet");
    kubelet.flags.insert("no-such-flag".into(), "1".into());

    let test = async {
        files.write_document(paths::ASSIGNMENT, &good).unwrap();
        let is_accepted = worker.report_when(|report| !report.is_validating);
        worker.while_running(is_accepted).await;
        assert_eq!(worker.changes()[0], "network: begin the ledger");

        files.write_document(paths::ASSIGNMENT, &bad).unwrap();
        worker.host.make_crash("kubelet");
        worker.run_agent().await;
        assert!(files.read(KUBELET_UNIT).unwrap().contains("no-such-flag"));

        let report = worker
            .while_running(worker.report_when(|report| report.stage == Stage::Running))
            .await;
        let assignment_failure = report.assignment_failure.unwrap();
        assert!(assignment_failure.has_rolled_back && assignment_failure.assignment == bad.id);
        assert_eq!(assignment_failure.cause, "kubelet exited");
    };
    cluster.with_control_plane(test).await;

    assert!(!files.read(KUBELET_UNIT).unwrap().contains("no-such-flag"));
    assert!(
        worker
            .changes()
            .contains(&"services: RestartIfRunning kubelet.service".into())
    );
}
