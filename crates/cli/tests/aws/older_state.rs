//! Upgrading the agents in place, and recovering from a state bucket that was restored from an
//! older copy.

use std::collections::BTreeMap;

use serde_json::json;
use windlass_testkit::aws::{ADDRESS, Aws};
use windlass_testkit::cloud::stand_in;
use windlass_testkit::{Mirror, Outcome, eventually, run, suggested_command};

fn windlass(aws: &Aws, words: &str) -> Outcome {
    run(
        aws.rig
            .bare(&format!("--name older {words}"))
            .env("WINDLASS_OFFLINE", ""),
        "",
    )
}

/// Returns every document in the bucket, by its key.
fn documents(aws: &Aws) -> BTreeMap<String, String> {
    let listing = aws
        .request("s3", "GET", "/state?list-type=2", &[], "")
        .unwrap();
    let keys = listing
        .split("<Key>")
        .skip(1)
        .filter_map(|rest| rest.split('<').next())
        .filter(|key| key.ends_with(".json"));
    keys.filter_map(|key| {
        Some((
            key.to_owned(),
            aws.request("s3", "GET", &format!("/state/{key}"), &[], "")
                .ok()?,
        ))
    })
    .collect()
}

fn restore_bucket(aws: &Aws, copy: &BTreeMap<String, String>) {
    for key in documents(aws).keys().filter(|key| !copy.contains_key(*key)) {
        aws.request("s3", "DELETE", &format!("/state/{key}"), &[], "")
            .unwrap();
    }
    for (key, text) in copy {
        aws.request(
            "s3",
            "PUT",
            &format!("/state/{key}"),
            &[("content-type", "application/json")],
            text,
        )
        .unwrap();
    }
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn agents_move_to_a_new_windlass_in_place_and_a_restored_bucket_gets_its_keys_back_from_the_control_plane()
 {
    let mut aws = crate::account("older");
    aws.run_machines();
    let mirror = Mirror::start_at(ADDRESS);
    let mut spec = json!({
        "cloudProvider": "aws",
        "kubernetesApiAccess": ["192.0.2.0/24"],
        "subnets": [{ "name": "a", "zone": "us-east-1a", "cidr": "172.20.32.0/19" }],
    });
    for more in [mirror.spec(), stand_in::spec(&mirror)] {
        windlass_addons::merge(&mut spec, more);
    }
    let groups = [
        ("cp", json!({ "role": "ControlPlane" })),
        ("nodes", json!({ "role": "Node", "minSize": 1 })),
    ];
    aws.rig.write_manifest(spec, &groups);
    windlass(&aws, "up -f cluster.yaml --yes --wait 3m").ok();
    let machines = aws.rig.instances("name");

    let checksum = aws.rig.use_another_build();
    windlass(&aws, "up --yes --wait 3m").ok();
    aws.rig.await_agents(&checksum);
    windlass(&aws, "validate cluster --wait 2m").ok();

    let copy = documents(&aws);
    windlass(&aws, "rotate encryption-key --yes").ok();
    aws.rig
        .kubectl("create secret generic kept --from-literal=a=before")
        .ok();
    restore_bucket(&aws, &copy);
    let is_refused = || {
        Some(windlass(&aws, "update cluster"))
            .filter(|plan| plan.code == Some(1))
            .ok_or("it plans")
    };
    eventually(is_refused);
    let refusal = windlass(&aws, "up --yes").fails_with(&["is older than the cluster"]);
    windlass(
        &aws,
        &suggested_command(&refusal.stderr).replace("--name older", ""),
    )
    .ok();
    windlass(&aws, "up --yes --wait 3m").ok();
    assert_eq!(aws.rig.instances("name"), machines);

    // The control plane's replacement has only the keys that are in the bucket.
    let roles = aws.rig.instances("role");
    let control_plane = &machines[roles
        .iter()
        .position(|role| role == "ControlPlane")
        .unwrap()];
    aws.call(
        &format!("ec2 TerminateInstances InstanceId.1={control_plane}"),
        "",
    );
    windlass(&aws, "validate cluster --wait 3m").ok();
    assert_eq!(
        aws.rig
            .kubectl("get secret kept -o jsonpath={.data.a}")
            .ok(),
        "YmVmb3Jl"
    );
    assert_eq!(aws.proxy().denied, [""; 0]);
}
