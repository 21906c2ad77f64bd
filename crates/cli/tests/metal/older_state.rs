//! Updating the hosts' agents, and recovering a state that was restored from an old copy.

use std::process::Command;

use serde_json::json;
use windlass_testkit::{run, suggested_command};

use crate::{metal, of_nodes, up};

#[test]
#[ignore = "needs root: see scripts/test"]
fn hosts_update_their_agents_and_an_older_state_is_recovered_from_them() {
    let mut metal = metal("older", &["a", "w"]);
    let state = metal.rig.state().display().to_string();
    let shell = |script: String| run(Command::new("sh").args(["-euc", &script]), "").ok();
    let copy = metal.rig.path("copy").display().to_string();
    metal.write_manifest(json!({}), &["a"], &[]);
    up(&metal).ok();
    shell(format!("cp -a {state} {copy}"));

    let kubelet = "systemctl show --value --property=MainPID kubelet";
    let before = metal.on("a", kubelet).ok();
    let checksum = metal.rig.use_another_build();
    metal.write_manifest(json!({}), &["a"], &["w"]);
    up(&metal).ok();
    metal.rig.await_agents(&checksum);
    assert_eq!(metal.on("a", kubelet).ok(), before);

    let rig = &metal.rig;
    rig.windlass("rotate encryption-key --yes").ok();
    rig.kubectl("create secret generic kept --from-literal=a=before")
        .ok();
    let nodes = of_nodes(&metal, "metadata.uid");
    shell(format!("rm -r {state}; cp -a {copy} {state}"));
    let keys = || {
        metal
            .on("a", "sha256sum /var/lib/windlass/keys/keyring.json")
            .ok()
    };
    let before = keys();
    let refusal = up(&metal).fails_with(&["is older than the cluster"]);
    assert_eq!(keys(), before);

    run(&mut rig.bare(&suggested_command(&refusal.stderr)), "").ok();
    rig.windlass("up --yes --wait 3m").ok();
    shell(format!("rm {state}/hosts.json"));
    let refusal = rig
        .windlass("delete cluster --yes")
        .fails_with(&["hosts.json is missing"]);
    run(&mut rig.bare(&suggested_command(&refusal.stderr)), "").ok();
    rig.windlass("restart --service windlass-agent --yes").ok();
    assert_eq!(of_nodes(&metal, "metadata.uid"), nodes);
    assert_eq!(
        rig.kubectl("get secret kept -o jsonpath={.data.a}").ok(),
        "YmVmb3Jl"
    );
    rig.windlass("backup verify latest").ok();
}
