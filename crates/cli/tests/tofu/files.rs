//! The Terraform files for GCE, GKE, EKS and AKS, as the real providers plan them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;
use windlass_testkit::aws::Aws;
use windlass_testkit::gce::Gce;
use windlass_testkit::{Rig, run, tofu};

use crate::{BINARY, with_binary};

const ID: &str = "00000000-0000-4000-8000-000000000001";
const POOL: &str = "--set spec.minSize=0 --set spec.maxSize=5 --set spec.nodeLabels=a=b --set spec.taints=a=b:NoSchedule";

/// Returns the real provider's plan. `pool` shapes one more group.
fn plan(rig: &Rig, provider: &str, flags: &str, pool: &str, path: Option<&str>) -> String {
    rig.windlass(&format!(
        "create cluster {flags} --admin-access 192.0.2.0/24 --cloud-labels Team=a --target terraform --out out"
    ))
    .ok();
    rig.windlass(&format!("create ig more {POOL} {pool}")).ok();
    rig.windlass("update cluster --target terraform --out out")
        .ok();
    let tofu = |words| {
        let mut env = rig.command("env");
        env.envs(path.map(|path| ("PATH", path)))
            .env("ARM_PROVIDER_ENHANCED_VALIDATION", "false")
            .env("ARM_RESOURCE_PROVIDER_REGISTRATIONS", "none");
        tofu::run(env, provider, &rig.path("out"), words).ok()
    };
    ["fmt -check -diff", "init", "validate"]
        .into_iter()
        .for_each(|words| drop(tofu(words)));
    tofu("plan")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    assert_eq!(
        Vec::from_iter(parts.iter().filter(|part| !text.contains(**part))),
        [&""; 0],
        "{text}"
    );
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn googles_provider_plans_gce_in_a_shared_network_and_gke() {
    let gce = Gce::start(BINARY, "shared");
    let flags = "--cloud gce --project mine --zones us-east1-b,us-east1-c --control-plane-count 3 --topology private --network-id theirs/one \
        --networking gce --api-loadbalancer-type internal --set spec.clusterAutoscaler.enabled=true --set spec.cloudConfig.gceIngressController.enabled=true";
    let pool =
        "--set spec.localSSDs=2 --set spec.gcpProvisioningModel=SPOT --set spec.image=cos-129";
    let text = plan(&gce.rig, "google", flags, pool, None);
    assert_has(
        &text,
        &[
            "projects/theirs/global/networks/one",
            "100.96.0.0/14",
            "INTERNAL",
            "local-ssd",
            "node_taints=a=b:NoSchedule",
            "google_compute_router_nat",
        ],
    );
    gce.rig.windlass("delete cluster --unregister --yes").ok();
    drop(gce);

    let gke = Gce::start(BINARY, "managed");
    let text = plan(
        &gke.rig,
        "google",
        "--cloud gke --project mine --region us-east1 --topology private",
        "--set spec.spot=true",
        None,
    );
    assert_has(
        &text,
        &[
            "google_container_cluster",
            "NO_SCHEDULE",
            "us-east1-c",
            "192.0.2.0/24",
            "respect_pdb_during_node_pool_deletion",
        ],
    );
    gke.rig.windlass("delete cluster --unregister --yes").ok();
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_providers_of_aws_and_azure_plan_eks_and_aks() {
    tofu::fetch(&["aws", "azurerm"]);
    let aws = Aws::start(BINARY, "private");
    let flags = "--cloud eks --zones us-east-1a,us-east-1b --topology private";
    let text = plan(
        &aws.rig,
        "aws",
        flags,
        "--set spec.spot=true --set spec.machineType=m7g.large",
        None,
    );
    assert_has(
        &text,
        &[
            "aws_nat_gateway",
            "AL2023_ARM_64_STANDARD",
            "NO_SCHEDULE",
            "192.0.2.0/24",
            "aws-ebs-csi-driver",
        ],
    );

    // The provider only reads the claims of the token that Azure's CLI gives it.
    let rig = Rig::new(BINARY, "azure");
    let claims =
        BASE64_URL_SAFE_NO_PAD.encode(json!({ "oid": ID, "tid": ID, "appid": ID }).to_string());
    let answer = json!({ "azure-cli": "2.80.0", "id": ID, "tenantId": ID, "isDefault": true, "user": { "name": "a", "type": "user" }, "accessToken": format!("e30.{claims}.e30"), "expiresOn": "2099-01-01 00:00:00.000000", "tokenType": "Bearer" });
    let path = with_binary(
        &rig,
        "az",
        &format!("case $* in *list*) echo '[{answer}]' ;; *) echo '{answer}' ;; esac"),
    );
    let text = plan(
        &rig,
        "azurerm",
        &format!("--cloud aks --region westeurope --zones 1,2 --subscription {ID}"),
        "--set spec.spot=true",
        Some(&path),
    );
    assert_has(
        &text,
        &[
            "azurerm_kubernetes_cluster_node_pool",
            "a=b:NoSchedule",
            "Spot",
            "192.0.2.0/24",
        ],
    );
    // A restricted API would lock out nodes that have public addresses.
    assert!(
        !text
            .lines()
            .any(|line| line.contains("node_public_ip_enabled") && line.ends_with("true")),
        "{text}"
    );
    for rig in [&rig, &aws.rig] {
        run(
            &mut rig.bare(&format!("delete cluster {} --unregister --yes", rig.name)),
            "",
        )
        .ok();
    }
}
