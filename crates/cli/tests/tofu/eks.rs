//! Clusters on EKS, against moto.

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use windlass_testkit::aws::Aws;
use windlass_testkit::{Rig, eventually, host, run, tofu};

use crate::{BINARY, assert_settled, with_binary};

const CREATE: &str = "create cluster --cloud eks --zones us-east-1a,us-east-1b --node-count 1";

fn account(name: &str) -> Aws {
    tofu::fetch(&["aws"]);
    Aws::start(BINARY, name)
}

/// Counts the running processes of OpenTofu and its providers.
fn opentofu_processes(aws: &Aws) -> usize {
    let mark = format!("HOME={}\0", aws.rig.home.path().display());
    let is_one = |process: &std::path::PathBuf| {
        let read = |name| {
            String::from_utf8_lossy(&std::fs::read(process.join(name)).unwrap_or_default())
                .into_owned()
        };
        read("environ").contains(&mark) && read("environ").contains("TF_HTTP_ADDRESS")
    };
    std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.path())
        .filter(is_one)
        .count()
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn an_apply_that_is_killed_or_loses_its_lease_stops_opentofu_and_the_next_goes_on() {
    let aws = account("killed");
    let rig = &aws.rig;
    let before = aws.account();

    // The VPC exists by then, and OpenTofu has not stored it.
    let mut killed = aws.run_until(&format!("{CREATE} --yes"), "ec2:CreateSubnet");
    assert!(opentofu_processes(&aws) > 1);
    host::kill(&mut killed, false);
    eventually(|| {
        (opentofu_processes(&aws) == 0)
            .then_some(())
            .ok_or("OpenTofu still runs")
    });

    let ousted = aws.run_until("update cluster --yes", "ec2:AssociateRouteTable");
    rig.windlass("unlock --yes").ok();
    let outcome = ousted.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&outcome.stderr);
    assert!(
        !outcome.status.success() && said.contains("lease"),
        "{said}"
    );
    eventually(|| {
        (opentofu_processes(&aws) == 0)
            .then_some(())
            .ok_or("OpenTofu still runs")
    });

    *aws.proxy() = Default::default();
    let plan = rig.windlass("update cluster --yes -o json").json();
    let makes_cluster =
        |step: &Value| step["kind"] == "aws_eks_cluster" && step["action"] == "create";
    assert!(
        plan["steps"].as_array().unwrap().iter().any(makes_cluster),
        "{plan:#}"
    );
    assert_settled(rig);
    let named = |name: &str| {
        aws.account()["ec2"]
            .as_object()
            .unwrap()
            .values()
            .filter(|tags| tags["Name"] == name)
            .count()
    };
    assert_eq!(
        (
            named("own.killed"),
            named("us-east-1a.killed"),
            aws.account()["eks"]["killed"]["pools"]
                .as_object()
                .unwrap()
                .len()
        ),
        (2, 1, 1)
    );
    rig.windlass("delete cluster --yes").ok();
    assert_eq!(windlass_plan::diff("", &before, &aws.account()), []);
}

/// A real local cluster stands in for the one that EKS would run, and a script for the AWS CLI.
/// Returns the search path.
fn back_with_real_cluster(aws: &Aws, real: &Rig) -> String {
    real.windlass("up --node-count 1 --isolated --yes").ok();
    real.kubectl("label node nodes-1 windlass/group=nodes").ok();
    let config = real.kubectl("config view --raw -o json").json();
    let cluster = &config["clusters"][0]["cluster"];
    let user = &config["users"][0]["user"];
    let api =
        json!({ "server": cluster["server"], "authority": cluster["certificate-authority-data"] });
    aws.request("eks", "POST", "/rig/eks", &[], &api.to_string())
        .unwrap();
    let plain = |value: &Value| {
        String::from_utf8(BASE64_STANDARD.decode(value.as_str().unwrap()).unwrap()).unwrap()
    };
    let status = json!({ "clientCertificateData": plain(&user["client-certificate-data"]), "clientKeyData": plain(&user["client-key-data"]) });
    let credential = json!({ "apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": status });
    let asked = format!(
        "--region us-east-1 eks get-token --cluster-name {} --output json",
        aws.rig.name
    );
    with_binary(
        &aws.rig,
        "aws",
        &format!("[ \"$*\" = '{asked}' ] && printf %s '{credential}'"),
    )
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_managed_cluster_is_reached_through_its_plugin_and_upgrades_control_plane_first() {
    let aws = account("used");
    let rig = &aws.rig;
    let real = Rig::new(BINARY, "real");
    let path = back_with_real_cluster(&aws, &real);
    let windlass = |words: &str| {
        run(
            rig.bare(&format!("--name used {words}")).env("PATH", &path),
            "",
        )
    };
    windlass(&format!("{CREATE} --kubernetes-version 1.33.4 --yes")).ok();
    windlass("validate cluster").ok();
    assert!(
        run(rig.kubectl_command("get nodes").env("PATH", &path), "")
            .ok()
            .contains("nodes-1")
    );
    let without = with_binary(&real, "aws", "exit 1");
    run(
        rig.bare("--name used validate cluster")
            .env("PATH", without),
        "",
    )
    .fails_with(&["install the AWS CLI"]);
    windlass("backup create").fails_with(&["eks runs this cluster's machines"]);

    // A PodDisruptionBudget that allows no eviction stops the upgrade, as it does anywhere.
    real.load_busybox();
    real.deploy("web", 1, json!({}));
    real.kubectl("create pdb web --selector app=web --min-available 1")
        .ok();
    windlass("upgrade cluster --kubernetes-version 1.34 --yes")
        .fails_with(&["--ignore-findings budget"]);
    real.kubectl("delete pdb web").ok();
    windlass("edit cluster --set spec.kubernetesVersion=1.34").ok();
    windlass("edit ig nodes --set spec.taints=a=b:NoSchedule").ok();
    windlass("up --yes --wait 1s").ok();
    let cluster = &aws.account()["eks"]["used"];
    assert!(
        cluster["version"] == "1.34"
            && cluster["pools"]
                .as_object()
                .unwrap()
                .values()
                .all(|pool| pool["version"] == "1.34"),
        "{cluster}"
    );
    let addons = cluster["addons"].as_object().unwrap();
    assert!(
        addons.len() == 5
            && addons
                .values()
                .all(|addon| addon["addonVersion"] == "v1.34.0-eksbuild.1"),
        "{cluster}"
    );

    // The lockfile is as if an earlier catalog had resolved `portable` to the minor that runs.
    const LOCK: &str = "/state/windlass/used/lock.json";
    let mut lockfile: Value =
        serde_json::from_str(&aws.request("s3", "GET", LOCK, &[], "").unwrap()).unwrap();
    lockfile["data"]["portable"] = json!("1.34.0");
    aws.request(
        "s3",
        "PUT",
        LOCK,
        &[("content-type", "application/json")],
        &lockfile.to_string(),
    )
    .unwrap();
    windlass("edit cluster --set spec.kubernetesVersion=portable").ok();
    assert!(!windlass("update cluster").ok().contains("1.35"));
    windlass("upgrade cluster --yes").ok();
    assert!(
        windlass("get cluster -o yaml")
            .ok()
            .contains("kubernetesVersion: portable")
    );
    // The cluster that stands in does not follow.
    windlass("up --yes --wait 1s").fails_with(&["nodes-1: the node still runs Kubernetes 1.34"]);
    assert_eq!(aws.account()["eks"]["used"]["version"], "1.35");

    windlass("delete cluster --yes").ok();
    assert!(
        !std::fs::read_to_string(rig.path(".kube/config"))
            .unwrap()
            .contains("used")
    );
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn eks_keeps_other_peoples_tags_and_its_volumes_and_takes_its_load_balancers_along() {
    let aws = account("shop");
    let real = Rig::new(BINARY, "real");
    let path = back_with_real_cluster(&aws, &real);
    let command = |words: &str| {
        let mut command = aws.rig.bare(&format!("--name shop {words}"));
        command.env("PATH", &path);
        command
    };
    let windlass = |words: &str| run(&mut command(words), "");
    let before = aws.account();
    windlass(&format!("{CREATE} --cloud-labels team=data --yes")).ok();
    let find = |prefix: &str| {
        let account = aws.account();
        let mut all = account["ec2"].as_object().unwrap().iter();
        all.find(|(id, tags)| id.starts_with(prefix) && tags["team"] == "data")
            .unwrap()
            .0
            .clone()
    };
    let vpc = find("vpc-");
    let subnet = find("subnet-");

    aws.answer(&format!(
        "ec2 CreateTags ResourceId.1={vpc} Tag.1.Key=billing Tag.1.Value=42"
    ));
    windlass("edit cluster --unset spec.cloudLabels").ok();
    windlass("update cluster --yes").ok();
    let tags = &aws.account()["ec2"][&vpc];
    assert!(tags["billing"] == "42" && tags["team"].is_null(), "{tags}");

    // This load balancer's Service has gone already, so only its place in the cluster's VPC says
    // whose it is.
    aws.create_classic_load_balancer("shop", "orphan", &subnet);
    let provisioned = aws.create_volume(&[]);
    let imported = aws.create_volume(&[]);
    let volume = |name: &str, handle: &str, annotations: Value| {
        json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name, "annotations": annotations },
            "spec": {
                "accessModes": ["ReadWriteOnce"], "capacity": { "storage": "1Gi" }, "claimRef": { "namespace": "default", "name": name },
                "csi": { "driver": "ebs.csi.aws.com", "volumeHandle": handle },
            },
        })
    };
    let objects = json!({ "apiVersion": "v1", "kind": "List", "items": [
        volume("database", &provisioned, json!({ "pv.kubernetes.io/provisioned-by": "ebs.csi.aws.com" })),
        volume("archive", &imported, json!({})),
        {
            "apiVersion": "v1", "kind": "Service",
            "metadata": { "name": "web", "finalizers": ["service.kubernetes.io/load-balancer-cleanup"] },
            "spec": { "type": "LoadBalancer", "ports": [{ "port": 80 }] },
        },
        {
            "apiVersion": "networking.k8s.io/v1", "kind": "Ingress",
            "metadata": { "name": "web", "finalizers": ["ingress.k8s.aws/resources"] },
            "spec": { "defaultBackend": { "service": { "name": "web", "port": { "number": 80 } } } },
        },
    ] });
    run(
        &mut real.kubectl_command("create -f -"),
        &objects.to_string(),
    )
    .ok();

    // The test plays the controllers, which need the control plane until they have deleted their
    // load balancers.
    let mut deletion = command("delete cluster --yes")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    for kind in ["ingress", "service"] {
        while
            real.kubectl(&format!("get {kind} web -o json")).json()["metadata"]["deletionTimestamp"]
                .is_null()
        {
            assert!(
                deletion.try_wait().unwrap().is_none(),
                "the {kind} stays: {:?}",
                deletion.wait_with_output()
            );
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
        assert!(aws.account()["eks"]["shop"].is_object());
        real.kubectl(&format!(
            r#"patch {kind} web --type merge -p {{"metadata":{{"finalizers":null}}}}"#
        ))
        .ok();
    }
    let outcome = deletion.wait_with_output().unwrap();
    let listing = String::from_utf8_lossy(&outcome.stdout);
    assert!(
        outcome.status.success(),
        "{listing}{}",
        String::from_utf8_lossy(&outcome.stderr)
    );
    assert!(
        listing.contains("default/database") && listing.contains("default/archive"),
        "{listing}"
    );
    real.kubectl("create service loadbalancer again --tcp 80")
        .fails_with(&["windlass-cluster-deletion"]);
    assert!(aws.account()["volumes"][&provisioned].is_object());

    windlass("delete cluster --delete-volumes --yes").ok();
    aws.answer(&format!("ec2 DeleteVolume VolumeId={imported}"));
    assert_eq!(windlass_plan::diff("", &before, &aws.account()), []);
}

fn pools(aws: &Aws) -> Vec<String> {
    aws.account()["eks"][aws.rig.name.as_str()]["pools"]
        .as_object()
        .unwrap()
        .keys()
        .cloned()
        .collect()
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_pool_is_deleted_only_once_its_successor_exists_and_its_disruption_budgets_have_let_it_drain() {
    let aws = account("pools");
    let real = Rig::new(BINARY, "real");
    let path = back_with_real_cluster(&aws, &real);
    let windlass = |words: &str| {
        run(
            aws.rig
                .bare(&format!("--name pools {words}"))
                .env("PATH", &path),
            "",
        )
    };
    real.load_busybox();
    real.deploy("web", 1, json!({}));
    real.kubectl("create pdb web --selector app=web --min-available 1")
        .ok();
    windlass(&format!("{CREATE} --yes")).ok();
    let old = pools(&aws).remove(0);
    real.kubectl(&format!(
        "label node nodes-1 eks.amazonaws.com/nodegroup={old}"
    ))
    .ok();
    // This node stands in for that of the new pool.
    real.windlass("up --node-count 2 --yes").ok();
    real.kubectl("label node nodes-2 windlass/group=nodes").ok();

    windlass("edit ig nodes --set spec.machineType=m5.large").ok();
    windlass("update cluster --yes --drain-timeout 5s").fails_with(&[
        "default/web",
        "disruption budget",
        "was not deleted",
    ]);
    assert_eq!(pools(&aws).len(), 2);
    assert!(real.kubectl("get node nodes-1 -o json").json()["spec"]["unschedulable"] != true);

    real.kubectl("delete pdb web").ok();
    windlass("update cluster --yes").ok();
    assert!(matches!(&pools(&aws)[..], [new] if *new != old));
    let pods = real.kubectl("get pods --selector app=web -o json").json();
    assert!(
        matches!(&pods["items"].as_array().unwrap()[..], [pod] if pod["spec"]["nodeName"] != "nodes-1"),
        "{pods:#}"
    );
    assert_settled(&aws.rig);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_cluster_of_the_first_release_keeps_its_pool_and_gets_the_addons_that_it_asks_for() {
    let mut aws = account("older");
    aws.rig.use_binary(windlass_testkit::first_release());
    aws.rig.windlass(&format!("{CREATE} --yes")).ok();
    aws.rig.use_binary(BINARY);
    let rig = &aws.rig;
    let before = pools(&aws);
    let handmade = json!({ "addonName": "aws-ebs-csi-driver" }).to_string();
    aws.request("eks", "POST", "/clusters/older/addons", &[], &handmade)
        .unwrap();

    rig.windlass(
        "edit cluster --set spec.eksAddons.ebsCSIDriver=true --set spec.eksAddons.coreDNS=true",
    )
    .ok();
    let plan = rig.windlass("update cluster --yes -o json").json();
    assert!(
        plan["steps"]
            .as_array()
            .unwrap()
            .iter()
            .all(|step| step["destructive"] == false),
        "{plan:#}"
    );
    assert_eq!(pools(&aws), before);
    let addons = &aws.account()["eks"]["older"]["addons"];
    assert!(
        addons["coredns"].is_object() && addons["vpc-cni"].is_null(),
        "{addons:#}"
    );
    let driver = &addons["aws-ebs-csi-driver"];
    let settings = driver["configurationValues"].as_str().unwrap();
    assert!(
        settings.contains("windlass/made-by") && driver["podIdentityAssociations"][0].is_string(),
        "{driver:#}"
    );
    assert_settled(rig);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_node_group_whose_creation_has_failed_is_created_again() {
    let aws = account("failed");
    let end_up = |status: &str| {
        aws.request(
            "eks",
            "POST",
            "/rig/eks",
            &[],
            &json!({ "nodeGroups": status }).to_string(),
        )
    };
    end_up("CREATE_FAILED").unwrap();
    aws.rig
        .windlass(&format!("{CREATE} --yes"))
        .fails_with(&["CREATE_FAILED"]);
    end_up("ACTIVE").unwrap();
    aws.rig.windlass("update cluster --yes").ok();
    let cluster = &aws.account()["eks"]["failed"];
    assert!(
        cluster["pools"][&pools(&aws)[0]]["status"] == "ACTIVE"
            && cluster["addons"]["coredns"].is_object(),
        "{cluster:#}"
    );
}
