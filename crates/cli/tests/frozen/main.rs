//! What earlier versions stored must open in this one. Each directory here was written by a real
//! `up`, and never changes.
//!
//! Its keys belong to a cluster that is gone. The agent's binary is left out.

mod damaged;

use std::path::Path;
use std::process::Command;

use windlass_state::{Access, Store, documents};
use windlass_testkit::{Home, run};

fn format_1() -> Home {
    let mut home = Home::new(env!("CARGO_BIN_EXE_windlass"));
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/frozen/format-1/.");
    run(
        Command::new("cp").arg("-R").arg(sample).arg(home.path("")),
        "",
    )
    .ok();
    let store = home.path("store").display().to_string();
    let variables = [
        ("KOPS_STATE_STORE", &*store),
        ("KOPS_CLUSTER_NAME", "shaped"),
        ("WINDLASS_PASSPHRASE", "frozen"),
    ];
    home.variables
        .extend(variables.map(|(name, value)| (name.into(), value.into())));
    home
}

#[test]
fn every_document_of_format_1_can_be_read() {
    let home = format_1();
    let store = home.path("store").display().to_string();
    assert_eq!(
        home.windlass("get all -o json")
            .json()
            .as_array()
            .unwrap()
            .len(),
        4
    );
    assert!(
        home.windlass("history")
            .ok()
            .contains("InstanceGroup/nodes.spec.minSize: 2 -> 1")
    );
    assert_eq!(
        home.windlass("get secret dockerconfig -o plaintext").ok(),
        "{\"auths\": {}}\n"
    );
    home.windlass("export kubeconfig --admin").ok();
    assert!(
        home.windlass("unlock --yes")
            .stderr
            .contains("It was held by frozen@sample")
    );

    // Its machines are gone, so the plan creates them. No key and no node config may differ.
    let plan = home.windlass("update cluster -o json").json();
    for step in plan["steps"].as_array().unwrap() {
        let is_addons =
            |change: &serde_json::Value| change["path"].as_str().unwrap().starts_with("addons.");
        assert!(
            step["kind"] != "keys" && step["changes"].as_array().unwrap().iter().all(is_addons),
            "{step}"
        );
    }
    // The saved plan's hashes of the manifest and the lockfile still match, so a step is named.
    home.windlass(&format!("update cluster --plan plan.json --state {store}"))
        .fails_with(&[
            "the saved plan is stale: the step ",
            "Windlass 0.1.0 saved this plan",
        ]);
    home.windlass("history restore 1").ok();

    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
        .block_on(async {
            let state = Store::open(&store, Access::default())
                .unwrap()
                .cluster(&"shaped".parse().unwrap());
            assert_eq!(documents::node_records(&state).await.unwrap().len(), 2);
            assert_eq!(
                state
                    .require(&documents::etcd("events"))
                    .await
                    .unwrap()
                    .phase,
                windlass_plan::etcd::Phase::Initialized
            );
            assert_eq!(
                state
                    .discovery()
                    .require(&documents::discovery::control_planes())
                    .await
                    .unwrap()
                    .len(),
                1
            );
            for revision in state
                .require(&documents::active_revisions())
                .await
                .unwrap()
                .groups
                .values()
            {
                assert_eq!(
                    state
                        .require(&documents::node_config(revision))
                        .await
                        .unwrap()
                        .revision(),
                    *revision
                );
            }
        });
}
