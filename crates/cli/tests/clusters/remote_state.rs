//! A real cluster whose state is in a bucket, and whose keys are in Vault under a passphrase.

use std::fs;

use serde_json::json;
use windlass_state::documents::{inventory, private};
use windlass_state::{Access, Store};
use windlass_testkit::{TestStore, host, run};

use crate::rig;
use crate::security::etcd;

const ENCRYPTION: &str =
    "{apiVersion: apiserver.config.k8s.io/v1, kind: EncryptionConfiguration, resources: [{resources: [secrets],
    providers: [aescbc: {keys: [{name: theirs, secret: MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=}]}]}]}";
const LOGINS: &str = r#"{"auths": {"registry.test": {"auth": "dXNlcjpzd29yZGZpc2g="}}}"#;

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
        .block_on(work)
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn keys_move_to_vault_under_a_passphrase_and_the_cluster_keeps_its_data() {
    let bucket = TestStore::minio();
    let vault = TestStore::vault();
    let location = bucket.location.clone();
    let key_store = vault.location.clone();
    let access = Access {
        variables: [bucket.variables.clone(), vault.variables.clone()]
            .concat()
            .into_iter()
            .collect(),
        ..Access::default()
    };
    let rig = rig("remote")
        .with_store(bucket)
        .with_store(vault)
        .with("WINDLASS_STATE_STORE", &location)
        .with("WINDLASS_PASSPHRASE", "right");
    let open = |location: &str| Store::open(location, access.clone()).unwrap();
    let name = "remote".parse().unwrap();
    let state = |location: &str| open(location).cluster(&name);
    let secret = |name: &str, text: &str| {
        run(
            &mut rig.bare(&format!("create secret {name} --name remote -f -")),
            text,
        )
        .ok()
    };

    rig.windlass("create cluster --cloud local --isolated --node-count 1")
        .ok();
    secret("dockerconfig", LOGINS);
    rig.windlass("up --yes").ok();
    rig.load_busybox();
    rig.deploy("web", 1, json!({}));
    assert_eq!(
        rig.on("nodes-1", "cat /var/lib/kubelet/config.json").ok(),
        LOGINS
    );
    rig.kubectl("create secret generic kept --from-literal=a=before")
        .ok();
    let plain = block_on(state(&location).require(&inventory())).unwrap();
    assert_eq!(
        rig.windlass("update cluster --detailed-exitcode").ok(),
        "No changes.\n"
    );

    rig.windlass(&format!("edit cluster --set spec.keyStore={key_store} --set spec.secretStore={key_store} --set spec.keyEncryption.passphrase=")).ok();
    assert!(
        rig.windlass("update cluster --yes")
            .ok()
            .contains("keyEncryption: (none) -> passphrase")
    );
    let keys = open(&key_store).keys_of(&name);
    let moved = block_on(state(&location).require(&inventory())).unwrap();
    for (old, new) in plain.items().zip(moved.items()) {
        assert!(
            block_on(state(&location).read(&private(old)))
                .unwrap()
                .is_none()
        );
        assert_eq!(
            json!(block_on(keys.require(&private(new))).unwrap())["encryption"],
            "passphrase"
        );
    }
    let without_keys = |words: &str| {
        run(
            rig.bare(words)
                .env("WINDLASS_PASSPHRASE", "")
                .env("VAULT_TOKEN", ""),
            "",
        )
    };
    assert_eq!(without_keys("update cluster remote").ok(), "No changes.\n");
    without_keys("export kubeconfig remote --admin").fails_with(&["passphrase"]);

    let id = block_on(state(&location).require(&windlass_state::documents::lockfile()))
        .unwrap()
        .id
        .to_string();
    host::reboot(&id);
    rig.windlass("up --yes").ok();
    assert_eq!(
        rig.kubectl("get secret kept -o jsonpath={.data.a}").ok(),
        "YmVmb3Jl"
    );

    // When all of the host's data is lost, the state store must still know that there was a
    // cluster.
    host::reboot(&id);
    fs::remove_dir_all(format!("/var/lib/windlass/clusters/{id}")).unwrap();
    rig.windlass("up --yes")
        .fails_with(&["an empty cluster must not replace"]);
    rig.windlass("delete cluster --yes").ok();
    assert!(
        moved
            .items()
            .all(|item| block_on(keys.read(&private(item))).unwrap().is_none())
    );
    assert_eq!(host::traces(&id), [""; 0]);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_operators_own_keys_encrypt_secrets_and_cannot_be_taken_away() {
    let rig = rig("encrypted");
    rig.windlass("create cluster --cloud local --isolated --node-count 0")
        .ok();
    rig.windlass("edit cluster --set spec.encryptionConfig=true")
        .ok();
    rig.windlass("up --yes")
        .fails_with(&["create secret encryptionconfig"]);
    fs::write(rig.path("encryption.yaml"), ENCRYPTION).unwrap();
    rig.windlass("create secret encryptionconfig -f encryption.yaml")
        .ok();
    rig.windlass("up --yes").ok();
    rig.kubectl("create secret generic kept --from-literal=a=b")
        .ok();
    assert!(
        rig.on(
            "control-plane-1",
            &etcd("get /registry/secrets/default/kept")
        )
        .ok()
        .contains("k8s:enc:aescbc:v1:theirs:")
    );

    rig.windlass("edit cluster --unset spec.encryptionConfig")
        .fails_with(&["would become unreadable"]);
    rig.windlass("delete secret encryptionconfig --yes")
        .fails_with(&["encrypted with its keys"]);
    fs::write(
        rig.path("encryption.yaml"),
        ENCRYPTION.replace("theirs", "other"),
    )
    .unwrap();
    assert!(
        rig.windlass("create secret encryptionconfig -f encryption.yaml --force")
            .stderr
            .contains("drops a key")
    );
    assert!(
        rig.windlass("update cluster --yes")
            .ok()
            .contains("DESTRUCTIVE")
    );
    // The control plane restarts with the version of the secret that its config is pinned to.
    rig.kill_machine("control-plane-1");
    rig.windlass("update cluster --yes").ok();
    rig.windlass("validate cluster --wait 3m").ok();
    rig.kubectl("get secret kept").ok();
    rig.windlass("upgrade storage --yes")
        .fails_with(&["finish the rolling update first"]);
}
