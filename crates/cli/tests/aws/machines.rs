use serde_json::{Value, json};
use windlass_testkit::aws::{ADDRESS, Aws};
use windlass_testkit::cloud::stand_in;
use windlass_testkit::{Mirror, Rig, eventually};

use crate::{assert_same, assert_settled};

const OLD: &str = "1.33.4";

fn of_role(rig: &Rig, role: &str) -> Vec<String> {
    rig.instances("name")
        .into_iter()
        .zip(rig.instances("role"))
        .filter(|(_, own)| own == role)
        .map(|(name, _)| name)
        .collect()
}

/// Shows what the machines have logged, if the test fails.
struct Logs<'a>(&'a Aws);

impl Drop for Logs<'_> {
    fn drop(&mut self) {
        for name in self.0.account()["instances"]
            .as_object()
            .unwrap()
            .keys()
            .filter(|_| std::thread::panicking())
        {
            eprintln!(
                "{name}:\n{}",
                self.0
                    .on(
                        name,
                        "journalctl -q -n 25 -u cloud-final -u windlass-agent; tail -n 5 /var/log/pods/*stand-in*/*/*"
                    )
                    .stdout
            );
        }
        assert!(
            std::thread::panicking() || self.0.front().denied.is_empty(),
            "{:#?}",
            self.0.front().denied
        );
    }
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_manifest_becomes_a_cluster_that_rolls_outlives_its_control_plane_and_admits_no_stranger() {
    drop(Rig::new(env!("CARGO_BIN_EXE_windlass"), "warm").with_version(OLD));
    let mut aws = crate::account("real");
    aws.run_machines();
    let (_logs, rig, before, mirror) = (
        Logs(&aws),
        &aws.rig,
        aws.account(),
        Mirror::start_at(ADDRESS),
    );
    let windlass = |words: &str| {
        windlass_testkit::run(
            rig.bare(&format!("--name real {words}"))
                .env("WINDLASS_OFFLINE", ""),
            "",
        )
    };
    mirror.add_version(OLD);
    let mut spec = json!({
        "cloudProvider": "aws",
        "kubernetesApiAccess": ["192.0.2.0/24"],
        "subnets": [{ "name": "a", "zone": "us-east-1a", "cidr": "172.20.32.0/19" }],
        "iam": { "allowContainerRegistry": true },
        "keyEncryption": { "kms": { "key": aws.make_key() } },
        "serviceAccountIssuerDiscovery": { "discoveryStore": "s3://state/issuer" },
    });
    for more in [
        mirror.spec(),
        stand_in::spec(&mirror),
        json!({ "kubernetesVersion": OLD }),
    ] {
        windlass_addons::merge(&mut spec, more);
    }
    let workers = json!({ "role": "Node", "minSize": 1, "rollingUpdate": { "maxSurge": 1 } });
    rig.write_manifest(
        spec,
        &[
            ("cp", json!({ "role": "ControlPlane" })),
            ("nodes", workers),
        ],
    );
    windlass("up -f cluster.yaml --yes --wait 3m").ok();
    assert_settled(&aws);
    windlass("validate cluster --smoke").ok();
    rig.kubectl("create secret generic kept --from-literal=word=before")
        .ok();
    let stored = |path: &str| {
        aws.request("s3", "GET", &format!("/state/{path}"), &[], "")
            .unwrap()
    };
    assert!(
        stored("windlass/real/private/handover/keyring.json").contains("wrapped")
            && stored("issuer/openid/v1/jwks").contains("RS256")
    );
    let worker = &of_role(rig, "Node")[0];
    assert!(
        aws.on(
            worker,
            "cat /proc/$(systemctl show --value -p MainPID kubelet)/cmdline"
        )
        .ok()
        .contains("--cloud-provider=external")
    );

    for node in rig.instances("name") {
        rig.assert_exec_works(&node);
    }

    // No registry answers here, but kubelet asks for the login first.
    rig.kubectl("run private --image=1.dkr.ecr.us-east-1.amazonaws.com/own")
        .ok();
    eventually(|| {
        aws.front()
            .allowed
            .contains(&"ecr:GetAuthorizationToken".into())
            .then_some(())
            .ok_or("kubelet has not asked")
    });
    rig.kubectl("delete pod private").ok();
    let login = aws.on(worker, r#"export $(systemctl show-environment); echo '{"image": "a.test/b"}' | /opt/windlass/windlass node registry-login"#);
    assert_eq!(login.json()["auth"]["a.test"]["username"], "AWS");

    // It has a worker's template, role and tags, and no group.
    let stranger = format!(
        "ec2 RunInstances MinCount=1 MaxCount=1 LaunchTemplate.LaunchTemplateName=nodes.real SubnetId={}",
        subnet(&aws.account())
    );
    let stranger = aws.call(&stranger, "instanceId");
    let said = || {
        aws.on(
            &stranger,
            "journalctl -u windlass-agent | grep 'in no group of the cluster'",
        )
        .result()
    };
    eventually(said);
    assert!(!rig.kubectl("get nodes").ok().contains(&stranger));
    aws.call(
        &format!("ec2 TerminateInstances InstanceId.1={stranger}"),
        "",
    );

    let first = of_role(rig, "ControlPlane").remove(0);
    aws.call(&format!("ec2 TerminateInstances InstanceId.1={first}"), "");
    windlass("validate cluster --wait 3m").ok();
    let word = || rig.kubectl("get secret kept -o jsonpath={.data.word}").ok();
    assert!(word() == "YmVmb3Jl" && of_role(rig, "ControlPlane") != [first]);

    let (version, old) = (Rig::default_version(), rig.instances("name"));
    let rehearsal = windlass(&format!("rehearse --kubernetes-version {version} -o json")).json();
    assert!(
        rehearsal["passed"] == true
            && rehearsal["leftOut"]
                .to_string()
                .contains("spec.keyEncryption"),
        "{rehearsal:#}"
    );
    windlass(&format!(
        "upgrade cluster --kubernetes-version {version} --yes"
    ))
    .ok();
    windlass("up --yes --validation-timeout 3m").ok();
    assert!(
        rig.instances("version") == [&*version; 2]
            && rig.instances("name").iter().all(|name| !old.contains(name))
    );
    assert_eq!(
        (
            word().as_str(),
            aws.account()["instances"].as_object().unwrap().len()
        ),
        ("YmVmb3Jl", 2)
    );

    windlass("status").ok();
    assert_eq!(
        windlass("toolbox dump --dir dump -o json").json()["nodes"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    windlass("backup create").ok();
    rig.kubectl("delete secret kept").ok();
    windlass("backup restore latest --yes").ok();
    assert_eq!(word(), "YmVmb3Jl");
    windlass("delete cluster --delete-backups --yes").ok();
    assert_same(&before, &aws.account());
    assert!(
        ["ec2:AttachVolume", "kms:Decrypt", "s3:PutObject"]
            .iter()
            .all(|action| aws.front().allowed.contains(&action.to_string()))
    );
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_worker_may_write_a_report_or_a_dump_only_under_its_own_name() {
    let aws = crate::account("writers");
    aws.rig
        .windlass("create cluster --cloud aws --zones us-east-1a --node-count 2 --yes")
        .ok();
    let account = aws.account();
    let user = |instance: &str| {
        format!(
            "{}:{instance}",
            account["instances"][instance]["role"]["id"]
                .as_str()
                .unwrap()
        )
    };
    let may_write = |instance: &str, path: String| {
        aws.may_access_object(instance, "PutObject", &format!("windlass/writers/{path}"))
    };
    let workers = of_role(&aws.rig, "Node");
    let control_plane = &of_role(&aws.rig, "ControlPlane")[0];

    for writer in [&workers[0], control_plane] {
        assert!(may_write(writer, format!("reports/{}.json", user(writer))));
        assert!(may_write(
            writer,
            format!("dumps/1234/{}.tar.gz", user(writer))
        ));
        assert!(may_write(
            writer,
            format!("dumps/exec/1234/0/{}.json", user(writer))
        ));
        assert!(!may_write(
            writer,
            format!("reports/{}.json", user(&workers[1]))
        ));
    }
    assert!(!may_write(
        &workers[0],
        format!("dumps/exec/1234/greetings/{}.json", user(&workers[1]))
    ));
    for other in [&workers[1], control_plane] {
        for name in [
            other.clone(),
            user(other),
            format!("{}:{other}", user(&workers[0])),
        ] {
            assert!(
                !may_write(&workers[0], format!("dumps/1234/{name}.tar.gz")),
                "{name}"
            );
        }
    }
}

fn subnet(account: &Value) -> &str {
    account["ec2"]
        .as_object()
        .unwrap()
        .iter()
        .find(|(_, tags)| tags["SubnetType"].is_string())
        .unwrap()
        .0
}
