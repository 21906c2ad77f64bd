use super::*;
use crate::upgrade::{Check, Finding};

fn gke(minor: &str) -> Cluster {
    let spec = format!(
        "cloudProvider: gke, project: p, subnets: [{{name: a, region: us-east1}}], \
         kubernetesVersion: '{minor}'"
    );
    cluster(&spec, &[TWO_WORKERS])
}

#[test]
fn the_api_is_asked_only_about_an_allowed_upgrade_that_has_not_begun() {
    // The version in the lockfile, that of the control plane, and the check that fails for 1.35.
    let cases = [
        (None, None, None),
        (Some("1.35.0"), Some("1.35.0"), None),
        (Some("1.34.0"), Some("1.34.0"), Some(Check::RemovedApi)),
        (Some("1.35.0"), Some("1.34.0"), None),
        (Some("1.33.0"), Some("1.33.0"), Some(Check::Version)),
        (Some("1.36.0"), Some("1.36.0"), Some(Check::Version)),
    ];
    let cluster = gke("1.35");
    for (locked, running, expected) in cases {
        let mut snapshot = Snapshot::Managed(ManagedSnapshot {
            locked_version: locked.map(|version| version.parse().unwrap()),
            control_plane_version: running.map(|version| version.parse().unwrap()),
            ..ManagedSnapshot::default()
        });
        let is_asked = upgrade_question(&cluster, &snapshot).unwrap().is_some();
        assert_eq!(
            is_asked,
            expected == Some(Check::RemovedApi),
            "{locked:?} {running:?}"
        );
        snapshot.set_upgrade_answer(UpgradeAnswer {
            findings: vec![Finding::new(Check::RemovedApi, "in use", "")],
            ..UpgradeAnswer::default()
        });
        let findings = plan(&cluster, &snapshot).unwrap().findings;
        let checks: Vec<Check> = findings.iter().map(|finding| finding.check).collect();
        assert_eq!(checks, Vec::from_iter(expected), "{locked:?} {running:?}");
    }
}

#[test]
fn a_replaced_pool_is_drained_after_its_successor_exists_and_says_why_it_goes() {
    let pool = |name: &str| ResourceId::terraform("google_container_node_pool", name);
    let mut new = Desired::new(pool("new"), json!({}), "the group needs it");
    new.set_group("nodes");
    let mut old = Observed::new(pool("old"), json!({}));
    old.set_group("nodes");
    let old_nodes = Observed::pool_nodes("old", Some("nodes"), "pool").needs([pool("old")]);
    let snapshot = Snapshot::Managed(ManagedSnapshot {
        resources: Resources {
            desired: vec![new],
            observed: vec![old, old_nodes],
        },
        ..ManagedSnapshot::default()
    });
    let planned = plan(&gke("1.35"), &snapshot).unwrap();
    assert!(planned.nodes.is_none());
    let reasons: Vec<&str> = planned
        .plan
        .steps
        .iter()
        .map(|step| step.reason.as_str())
        .collect();
    assert_eq!(
        reasons,
        [
            "the group needs it",
            "the pool's nodes are drained first, one at a time, respecting PodDisruptionBudgets",
            "a new pool of group nodes replaces it",
        ]
    );
    assert_eq!(
        waits_for(&planned.plan, "pool-nodes old"),
        ["google_container_node_pool new"]
    );
}
