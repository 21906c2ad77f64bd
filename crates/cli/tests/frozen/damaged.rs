//! A state that has lost a document stops every command that would guess, and names the command
//! that repairs it.

use std::fs;

use serde_json::{Value, json};
use windlass_testkit::{Home, suggested_command};

use crate::format_1;

const STATE: &str = "store/windlass/shaped";

/// The frozen cluster, with its lease released.
fn cluster() -> Home {
    let home = format_1();
    home.windlass("unlock --yes").ok();
    home
}

fn remove(home: &Home, path: &str) {
    fs::remove_file(home.path(&format!("{STATE}/{path}"))).unwrap();
}

fn data(home: &Home, path: &str) -> Value {
    serde_json::from_slice::<Value>(&fs::read(home.path(&format!("{STATE}/{path}"))).unwrap())
        .unwrap()["data"]
        .take()
}

/// Writes the recovery bundle that an apply leaves beside the backups. `inventory` is laid over the
/// state's.
fn write_bundle(home: &Home, inventory: Value) {
    let mut bundle = json!({
        "manifest": data(home, "manifest.json")["documents"],
        "lock": data(home, "lock.json"),
        "inventory": data(home, "inventory.json"),
        "private": {},
        "formerStores": [],
        "isDeleted": false,
    });
    let copy = bundle["inventory"]["keyring"]["copy"]
        .as_str()
        .unwrap()
        .to_owned();
    bundle["private"][&copy] = data(home, &format!("private/{copy}.json"));
    windlass_addons::merge(&mut bundle["inventory"], inventory);
    let id = bundle["lock"]["id"].as_str().unwrap();
    home.write(
        &format!("store/windlass/_backups/shaped/kits/{id}.json"),
        windlass_state::encode(&bundle),
    );
}

#[test]
fn a_missing_manifest_is_never_replaced_by_the_default_cluster() {
    let home = cluster();
    home.windlass("edit instancegroup nodes --set spec.maxSize=9")
        .ok();
    let manifest = home.windlass("get all -o yaml").ok();
    remove(&home, "manifest.json");
    let before = home.files("store");

    for command in [
        "up --name shaped --yes",
        "create cluster --cloud local",
        "update cluster",
        "get clusters",
    ] {
        assert_eq!(
            home.windlass(command)
                .fails_with(&["manifest.json is missing"])
                .code,
            Some(1),
            "{command}"
        );
    }
    let refusal = home
        .windlass("up --name shaped")
        .fails_with(&["windlass history restore 5 --name shaped"]);
    assert_eq!(home.files("store"), before);
    home.windlass(&suggested_command(&refusal.stderr)).ok();
    assert_eq!(home.windlass("get all -o yaml").ok(), manifest);
}

#[test]
fn the_newest_revision_that_format_1_has_only_beside_the_backups_is_restored() {
    let home = cluster();
    let manifest = home.windlass("get all -o yaml").ok();
    write_bundle(&home, json!({}));
    remove(&home, "manifest.json");
    let refusal = home
        .windlass("up --name shaped")
        .fails_with(&["history restore 4"]);
    home.windlass(&suggested_command(&refusal.stderr)).ok();
    assert_eq!(home.windlass("get all -o yaml").ok(), manifest);
}

#[test]
fn an_empty_manifest_can_be_replaced_and_its_cluster_deleted() {
    let home = cluster();
    let manifest = home.windlass("get all -o yaml").ok();
    home.write("cluster.yaml", &manifest);
    home.write(&format!("{STATE}/manifest.json"), "");
    home.windlass("update cluster")
        .fails_with(&["manifest.json is damaged", "history restore"]);
    home.windlass("replace -f cluster.yaml").ok();
    assert_eq!(home.windlass("get all -o yaml").ok(), manifest);

    home.write(&format!("{STATE}/manifest.json"), "");
    home.windlass("delete cluster --yes").ok();
    assert_eq!(home.files("store"), "");
}

#[test]
fn a_damaged_revision_hides_no_other() {
    let home = cluster();
    home.write(&format!("{STATE}/history/000002.json"), "{ \"format\": ");
    let history = home.windlass("history -o json");
    assert!(
        history.stderr.contains("000002.json is damaged"),
        "{history:?}"
    );
    let numbers: Vec<Value> = history
        .json()
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["revision"].clone())
        .collect();
    assert_eq!(numbers, [1, 3, 4]);
    home.windlass("history restore 1").ok();
}

#[test]
fn a_missing_lock_stops_every_command_before_it_writes_and_comes_back_from_the_bundle() {
    let home = cluster();
    let lockfile = data(&home, "lock.json");
    write_bundle(&home, json!({}));
    remove(&home, "lock.json");
    let before = home.files("store");

    let commands = [
        "delete cluster --yes",
        "delete cluster --unregister --yes",
        "backup restore latest --yes",
        "up --name shaped --yes",
    ];
    let refusals =
        commands.map(|command| home.windlass(command).fails_with(&["lock.json is missing"]));
    assert!(
        home.windlass("state recover")
            .ok()
            .contains("write lock.json")
    );
    assert_eq!(home.files("store"), before);
    home.windlass(&suggested_command(&refusals[0].stderr)).ok();
    assert_eq!(data(&home, "lock.json"), lockfile);
}

#[test]
fn a_state_that_is_older_than_its_backups_changes_nothing_until_it_is_recovered() {
    let home = cluster();
    let (manifest, older) = (
        home.path(&format!("{STATE}/manifest.json")),
        home.path("older.json"),
    );
    fs::copy(&manifest, &older).unwrap();
    home.windlass("edit instancegroup nodes --set spec.maxSize=9")
        .ok();
    write_bundle(
        &home,
        json!({ "stamp": { "serial": 7, "digest": "0123456789abcdef", "documents": [] } }),
    );
    fs::copy(&older, &manifest).unwrap();
    let before = home.files("store");

    let commands = [
        "update cluster",
        "up --name shaped --yes",
        "rotate ca --yes",
        "delete cluster --yes",
    ];
    let refusals = commands.map(|command| {
        home.windlass(command)
            .fails_with(&["is older than the cluster"])
    });
    assert_eq!(home.files("store"), before);
    home.windlass(&suggested_command(&refusals[0].stderr)).ok();
    assert!(home.windlass("get all -o yaml").ok().contains("maxSize: 9"));
    home.windlass("update cluster").ok();
    assert!(
        home.windlass("state recover")
            .ok()
            .contains("The state is complete")
    );
}

#[test]
fn a_copy_of_a_key_that_a_killed_command_left_in_a_key_store_is_removed() {
    let home = cluster();
    let mut inventory = data(&home, "inventory.json");
    let mut left = inventory["keyring"].clone();
    (left["copy"], left["store"]) = (json!("0123456789abcdef"), json!(home.path("keys")));
    inventory["pending"] = json!([left]);
    home.write(
        &format!("{STATE}/inventory.json"),
        windlass_state::encode(&inventory),
    );
    home.write(
        "keys/windlass/_keys/shaped/private/0123456789abcdef.json",
        "{}",
    );
    assert!(
        home.windlass("update cluster")
            .ok()
            .contains("unused copies of keys are still stored")
    );
    home.windlass("delete secret dockerconfig --yes").ok();
    assert_eq!(home.files("keys"), "");
}

#[test]
fn a_state_of_format_1_is_older_than_a_bundle_with_a_manifest_that_it_has_never_had() {
    let home = cluster();
    let (manifest, older) = (
        home.path(&format!("{STATE}/manifest.json")),
        home.path("older.json"),
    );
    fs::copy(&manifest, &older).unwrap();
    home.windlass("edit instancegroup nodes --set spec.maxSize=9")
        .ok();
    write_bundle(&home, json!({}));
    fs::copy(&older, &manifest).unwrap();
    remove(&home, "history/000005.json");

    let refusal = home
        .windlass("up --name shaped")
        .fails_with(&["is older than the cluster", "not in the state's history"]);
    home.windlass(&suggested_command(&refusal.stderr)).ok();
    assert!(home.windlass("get all -o yaml").ok().contains("maxSize: 9"));
    home.windlass("update cluster").ok();
}

#[test]
fn a_lost_list_of_resources_stops_a_deletion_and_a_recovery_says_that_it_has_no_copy() {
    let home = cluster();
    let mut inventory = data(&home, "inventory.json");
    inventory["stamp"] =
        json!({ "serial": 1, "digest": "0123456789abcdef", "documents": ["private/tofu.json"] });
    home.write(
        &format!("{STATE}/inventory.json"),
        windlass_state::encode(&inventory),
    );
    let before = home.files("store");
    for command in ["delete cluster", "delete cluster --yes", "backup create"] {
        home.windlass(command).fails_with(&["tofu.json is missing"]);
    }
    home.windlass("state recover --yes")
        .fails_with(&["tofu.json is lost", "no copy"]);
    assert_eq!(home.files("store"), before);
    home.windlass("delete cluster --unregister --yes").ok();
}
