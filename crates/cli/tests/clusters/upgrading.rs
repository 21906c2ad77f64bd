//! Upgrades of Kubernetes and etcd, and the checks before them.

use serde_json::{Value, json};
use windlass_testkit::{Load, Mirror, Rig, Tally, eventually, link_cache, run};

use crate::security::etcd;
use crate::{reaches, rig};

/// Deploys two replicas without a PodDisruptionBudget, which keep serving while their endpoints are
/// removed.
pub fn serve(rig: &Rig) {
    rig.load_busybox();
    rig.deploy("web", 2, json!({ "terminationGracePeriodSeconds": 4 }));
    reaches(rig, "web", "web");
}

/// Asserts that no request failed and no acknowledged write was lost. With `has_quorum`, no write
/// to the API may have failed either.
pub fn assert_unharmed(rig: &Rig, tally: &Tally, has_quorum: bool) {
    let Tally {
        seconds,
        requests,
        failed_requests,
        acknowledged,
        retried_writes,
        failed_writes,
        skews,
    } = tally;
    eprintln!(
        "{seconds:.0}s, {requests} requests, {} writes, retried: {retried_writes:?}",
        acknowledged.len()
    );
    assert_eq!(failed_requests, &[""; 0]);
    assert!(failed_writes.is_empty() || !has_quorum, "{failed_writes:?}");
    assert!(
        !skews.is_empty() && skews.iter().all(|(kubelet, api)| kubelet <= api),
        "{skews:?}"
    );
    let kept = rig.kubectl("get configmaps -o name").ok();
    let kept: std::collections::HashSet<&str> = kept
        .lines()
        .filter_map(|line| line.strip_prefix("configmap/"))
        .collect();
    assert!(
        !acknowledged.is_empty() && acknowledged.iter().all(|name| kept.contains(name.as_str()))
    );
}

fn kubelets(rig: &Rig) -> String {
    rig.kubectl("get nodes -o jsonpath={.items[*].status.nodeInfo.kubeletVersion}")
        .ok()
}

fn apply(rig: &Rig, object: Value) {
    eventually(|| run(&mut rig.kubectl_command("apply -f -"), &object.to_string()).result());
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_highly_available_cluster_upgrades_under_load_without_dropping_a_request() {
    let rig = rig("upgrade").with_version("1.33.4");
    rig.windlass(
        "up --control-plane-count 3 --node-count 2 --kubernetes-version 1.33.4 --isolated --yes",
    )
    .ok();
    serve(&rig);
    assert!(
        rig.windlass("upgrade cluster --yes")
            .ok()
            .contains("1.33.4 -> 1.34.3")
    );

    let load = Load::start(&rig, "web");
    let outcome = rig.windlass("reconcile cluster --yes -o json");
    let tally = load.stop();
    let lines: Vec<Value> = outcome
        .ok()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_unharmed(&rig, &tally, true);
    let rates =
        [tally.requests, tally.acknowledged.len()].map(|count| count as f64 / tally.seconds);
    assert!(
        rates[0] >= 20.0 && rates[1] >= 5.0,
        "the load was too light: {rates:?}"
    );
    assert!(tally.skews.contains(&(33, 33)) && tally.skews.contains(&(34, 34)));
    assert_eq!(kubelets(&rig), ["v1.34.3"; 5].join(" "));

    let finished = |step: &str| -> Vec<&Value> {
        lines
            .iter()
            .filter(|line| line["type"] == "finished" && line["step"] == step)
            .collect()
    };
    let terminated: Vec<&str> = finished("terminate")
        .iter()
        .map(|event| event["node"].as_str().unwrap())
        .collect();
    let first = [
        "control-plane-1",
        "control-plane-2",
        "control-plane-3",
        "control-plane-1",
        "control-plane-2",
    ];
    assert_eq!(terminated, [&first[..], &["nodes-1", "nodes-2"]].concat());
    assert_eq!(lines[1]["step"], "snapshot");
    let backup = finished("snapshot")[0]["message"]
        .as_str()
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap();
    assert!(
        rig.windlass(&format!("backup verify {backup} -o json"))
            .json()["objects"]
            .as_u64()
            .unwrap()
            > 100
    );
    assert!(
        !rig.kubectl("get nodes -o json")
            .ok()
            .contains("scheduled-for-update")
    );
    assert_eq!(rig.windlass("up").ok(), "No changes.\n");
    rig.windlass("up --kubernetes-version 1.33.4 --yes")
        .fails_with(&["has already run Kubernetes 1.34.3", "nothing was changed"]);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_preflight_holds_an_upgrade_until_each_action_is_taken_and_new_workers_start_on_the_old_version()
 {
    let rig = rig("preflight")
        .with_version("1.32.3")
        .with_version("1.33.4");
    let gates = "spec.kubeAPIServer.featureGates";
    let served = "spec.kubeAPIServer.runtimeConfig";
    let set = format!("--set {gates}=WatchBookmark=true --set {served}=api/beta=true");
    rig.windlass(&format!(
        "create cluster --cloud local --kubernetes-version 1.32.3 --node-count 1 --isolated {set}"
    ))
    .ok();
    rig.windlass("up --yes").ok();
    rig.load_busybox();
    rig.deploy("web", 1, Value::Null);
    rig.kubectl("create pdb keep-web --selector app=web --min-available 1")
        .ok();
    let review =
        json!({ "apiVersion": "authentication.k8s.io/v1beta1", "kind": "SelfSubjectReview" })
            .to_string();
    run(
        &mut rig.kubectl_command(
            "create --raw /apis/authentication.k8s.io/v1beta1/selfsubjectreviews -f -",
        ),
        &review,
    )
    .ok();

    let findings = [
        "feature gate WatchBookmark was removed",
        "selfsubjectreviews of authentication.k8s.io/v1beta1",
        "default/keep-web",
    ];
    rig.windlass("upgrade cluster --kubernetes-version 1.34 --yes")
        .fails_with(&["skips 1.33"]);
    rig.windlass("upgrade cluster --yes").fails_with(&findings);
    assert!(rig.windlass("get cluster -o yaml").ok().contains("1.32.3"));
    rig.windlass(&format!(
        "edit cluster --set spec.kubernetesVersion=1.33.4 --unset {gates}"
    ))
    .ok();
    rig.windlass("update cluster --yes")
        .fails_with(&findings[1..]);
    rig.kubectl("delete pdb keep-web").ok();

    rig.windlass("edit ig nodes --set spec.minSize=2").ok();
    rig.windlass("update cluster --yes --ignore-findings removed-api")
        .ok();
    rig.windlass("validate cluster --wait 3m").ok();
    assert!(
        rig.windlass("rolling-update cluster --instance-group nodes --yes")
            .ok()
            .contains("workers keep the old version")
    );
    assert_eq!(kubelets(&rig), ["v1.32.3"; 3].join(" "));
    let listed = rig.windlass("get instances -o json").json();
    assert!(
        listed[2]["needsUpdate"] == true
            && listed[2]["reasons"]
                .to_string()
                .contains("spec.kubernetesVersion")
    );

    let versions = |storage: &str| {
        let schema = json!({ "openAPIV3Schema": { "type": "object" } });
        let versions = ["v1", "v2"]
            .map(|name| json!({ "name": name, "served": true, "storage": name == storage, "schema": schema }));
        let spec = json!({ "group": "example.test", "scope": "Cluster", "names": { "kind": "Widget", "plural": "widgets" }, "versions": versions });
        json!({ "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": { "name": "widgets.example.test" }, "spec": spec })
    };
    apply(&rig, versions("v1"));
    apply(
        &rig,
        json!({ "apiVersion": "example.test/v1", "kind": "Widget", "metadata": { "name": "a" } }),
    );
    apply(&rig, versions("v2"));

    assert!(
        rig.windlass("rolling-update cluster --yes")
            .ok()
            .contains("the API will be down")
    );
    assert_eq!(kubelets(&rig), ["v1.33.4"; 3].join(" "));
    reaches(&rig, "web", "web");

    let stored = || {
        rig.on(
            "control-plane-1",
            &etcd("get --print-value-only /registry/example.test/widgets/a"),
        )
        .ok()
    };
    assert!(
        rig.windlass("upgrade storage")
            .ok()
            .contains("widgets.example.test")
            && stored().starts_with(r#"{"apiVersion":"example.test/v1""#)
    );
    rig.windlass("upgrade storage --yes").ok();
    assert!(stored().starts_with(r#"{"apiVersion":"example.test/v2""#));
    assert_eq!(
        rig.kubectl("get crd widgets.example.test -o jsonpath={.status.storedVersions}")
            .ok(),
        r#"["v2"]"#
    );

    // Restoring an older backup is the way to undo an upgrade.
    let backups = crate::restoring::backups(&rig);
    let old = backups
        .iter()
        .find(|backup| backup["reason"] == "before-roll")
        .unwrap()["id"]
        .as_str()
        .unwrap();
    rig.windlass("edit cluster --set spec.kubernetesVersion=1.32.3")
        .ok();
    rig.windlass("backup restore latest --yes")
        .fails_with(&["the backup is of Kubernetes 1.33.4"]);
    assert!(
        rig.windlass(&format!("backup restore {old} --yes"))
            .ok()
            .contains("newer than the backup's Kubernetes: nodes-1, nodes-2")
    );
    assert_eq!(kubelets(&rig), ["v1.32.3"; 3].join(" "));
    reaches(&rig, "web", "web");
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn etcd_moves_from_3_4_to_3_5_under_load() {
    let rig = rig("etcd");
    let mirror = Mirror::start().with_etcd_3_4();
    let cache = rig.path("cache");
    link_cache(&cache, &["images"], 0);
    let rig = rig
        .with("WINDLASS_CACHE", &cache)
        .with("WINDLASS_OFFLINE", "");
    let declare = |version: &str| {
        let mut spec = mirror.spec();
        spec["etcdClusters"][0]["version"] = json!(version);
        rig.write_manifest(
            spec,
            &[
                ("cp", json!({ "role": "ControlPlane", "minSize": 3 })),
                ("nodes", json!({ "role": "Node" })),
            ],
        );
    };
    let version = |node| {
        rig.on(
            node,
            "busybox wget -qO- http://127.0.0.1:2381/metrics | grep '^etcd_cluster_version.* 1$'",
        )
        .ok()
    };
    declare("3.4.16");
    rig.windlass("up -f cluster.yaml --yes").ok();
    assert!(version("cp-1").contains("\"3.4"), "{}", version("cp-1"));
    serve(&rig);

    declare("3.5.16");
    let load = Load::start(&rig, "web");
    let workers = rig.instances("address").split_off(3);
    assert!(
        rig.windlass("up -f cluster.yaml --yes")
            .ok()
            .contains("for etcd: 3.4.16 -> 3.5.16")
    );
    assert_unharmed(&rig, &load.stop(), true);
    eventually(|| {
        Some(version("cp-3"))
            .filter(|text| text.contains("\"3.5"))
            .ok_or("still 3.4")
    });
    assert_eq!(rig.instances("address")[3..], workers);

    declare("3.4.16");
    rig.windlass("up -f cluster.yaml --yes")
        .fails_with(&["etcd 3.4.16 can't read the data of 3.5.16"]);
}
