//! Recovering a state store that was restored from an older copy.

use std::fs;
use std::process::Command;

use windlass_testkit::{Rig, run, suggested_command};

use crate::restoring::{assert_secret_is_back, back_up};
use crate::rig;

const STORE: &str = ".local/share/windlass/state";

fn shell(rig: &Rig, script: &str) -> String {
    run(
        Command::new("sh")
            .args(["-euc", script])
            .current_dir(rig.path("")),
        "",
    )
    .ok()
}

/// Returns the checksums of the control planes' copy of the keys, and of the recovery bundles.
fn key_copies(rig: &Rig) -> String {
    let folders = format!(
        "{}/keys {STORE}/windlass/_backups/{}/kits",
        rig.folder().display(),
        rig.name
    );
    shell(
        rig,
        &format!("find {folders} -type f -exec sha256sum {{}} + | sort"),
    )
}

fn refuse_and_recover(rig: &Rig, evidence: &str) {
    let before = key_copies(rig);
    for command in ["rolling-update cluster --force --yes", "rotate ca --yes"] {
        rig.windlass(command)
            .fails_with(&["is older than the cluster", evidence]);
    }
    let refusal = rig
        .windlass("up --yes")
        .fails_with(&["is older than the cluster", evidence]);
    assert_eq!(key_copies(rig), before);
    run(&mut rig.bare(&suggested_command(&refusal.stderr)), "").ok();
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_state_from_before_a_rotation_changes_nothing_and_is_recovered() {
    let rig = rig("older");
    let state = format!("{STORE}/windlass/older");
    rig.windlass("up --node-count 1 --isolated --yes").ok();
    shell(&rig, &format!("cp -a {STORE} copy"));
    rig.windlass("up --node-count 2 --yes").ok();
    rig.windlass("rotate encryption-key --yes").ok();
    rig.kubectl("create secret generic kept --from-literal=a=before")
        .ok();
    let backup = back_up(&rig);
    let addresses = rig.instances("address");

    // The machines still have the deleted directory mounted.
    shell(
        &rig,
        &format!("rm -r {state}; cp -a copy/windlass/older {state}"),
    );
    refuse_and_recover(&rig, "the control planes have seen serial");
    rig.windlass("up --yes").ok();
    assert_eq!(
        rig.instances("address"),
        addresses,
        "no machine may be replaced, and the second worker must stay"
    );
    rig.windlass(&format!("backup verify {backup}")).ok();

    // The first release leaves no checkpoint and no newer recovery bundle, so only the machines
    // have the new key.
    shell(
        &rig,
        &format!(
            "cp -a copy/windlass/older/inventory.json {state}; cp -a copy/windlass/older/private/*.json {state}/private"
        ),
    );
    shell(
        &rig,
        &format!("cp -a copy/windlass/_backups/older/kits {STORE}/windlass/_backups/older"),
    );
    for name in ["checkpoint.json", "stamp.json"] {
        fs::remove_file(rig.folder().join("keys").join(name)).unwrap();
    }
    refuse_and_recover(&rig, "the control planes have a newer encryption-key");
    rig.windlass(&format!("backup verify {backup}")).ok();

    for lost in ["lock.json", "publication.json"] {
        fs::remove_file(rig.state().join(lost)).unwrap();
        let refusal = rig
            .windlass("up --yes")
            .fails_with(&[&format!("{lost} is missing")]);
        run(&mut rig.bare(&suggested_command(&refusal.stderr)), "").ok();
    }
    rig.windlass("delete instance control-plane-1 --yes").ok();
    rig.windlass("validate cluster --wait 2m").ok();
    assert_secret_is_back(&rig);
}
