use serde_json::{Value, json};
use windlass_plan::{Desired, ResourceId};
use windlass_provider::{AccountCheck, Outcome};
use windlass_spec::{Architecture, ClusterId, Lockfile, Manifest};

use super::cluster::{COMPUTE_PERMISSIONS, IAM_PERMISSIONS, NETWORK_PERMISSIONS};
use super::{check_cluster, require_uniform_access};
use crate::api::fake::{FakeGoogle, Reply, error_reply};
use crate::terraform_types::BUCKET_GRANT;

fn region(quotas: &[(&str, u32, u32)]) -> Reply {
    let quotas: Vec<Value> = quotas
        .iter()
        .map(|(metric, limit, usage)| json!({ "metric": metric, "limit": limit, "usage": usage }))
        .collect();
    (
        200,
        json!({ "zones": ["zones/us-east1-b", "zones/us-east1-c"], "quotas": quotas }),
    )
}

fn bucket(mut settings: Value) -> Reply {
    settings["iamConfiguration"] = json!({ "uniformBucketLevelAccess": { "enabled": true } });
    (200, settings)
}

fn disabled(service: &str, message: &str) -> Reply {
    let details = json!([{ "reason": "SERVICE_DISABLED", "metadata": { "service": service, "consumer": "projects/7" } }]);
    (
        403,
        json!({ "error": { "message": message, "details": details } }),
    )
}

/// A project that is fit for the cluster, except that the paths which end as in `changes` get those
/// replies.
fn project(changes: Vec<(&'static str, Reply)>) -> FakeGoogle {
    let granted = [
        &COMPUTE_PERMISSIONS[..],
        &NETWORK_PERMISSIONS[..],
        &IAM_PERMISSIONS[..],
    ]
    .concat();
    let mut replies = changes;
    replies.extend([
        (
            ":testIamPermissions",
            (200, json!({ "permissions": granted })),
        ),
        (
            "regions/us-east1",
            region(&[
                ("CPUS", 24, 0),
                ("N2_CPUS", 24, 0),
                ("SSD_TOTAL_GB", 1000, 0),
            ]),
        ),
        ("e2-standard-2", (200, json!({ "guestCpus": 2 }))),
        ("n2-standard-4", (200, json!({ "guestCpus": 4 }))),
        (
            "images/base",
            (200, json!({ "diskSizeGb": "10", "architecture": "X86_64" })),
        ),
        ("networks/shop", error_reply(404, "notFound")),
        ("b/state", bucket(json!({}))),
    ]);
    FakeGoogle::start(move |path, _| {
        replies
            .iter()
            .find(|(end, _)| path.ends_with(end))
            .map_or((200, json!({})), |(_, reply)| reply.clone())
    })
}

/// Checks one control plane with 64 + 20 GiB of disks, and two to four workers with 4 vCPUs and 128
/// GiB each.
async fn check(google: &FakeGoogle) -> Vec<AccountCheck> {
    let document = |kind: &str, name: &str, spec: Value| json!({ "apiVersion": "windlass/v1", "kind": kind, "metadata": { "name": name }, "spec": spec });
    let spec = json!({
        "cloudProvider": "gce", "project": "shop", "subnets": [{ "name": "a", "region": "us-east1" }],
        "cloudConfig": { "gceAPIEndpoint": google.compute_endpoint() },
    });
    let workers = json!({ "role": "Node", "machineType": "n2-standard-4", "minSize": 2, "maxSize": 4, "image": "mine/base" });
    let documents = [
        document("Cluster", "shop", spec),
        document(
            "InstanceGroup",
            "cp",
            json!({ "role": "ControlPlane", "image": "mine/base" }),
        ),
        document("InstanceGroup", "nodes", workers),
    ];
    let (cluster, _) = Manifest::from_values("sample", &documents)
        .unwrap()
        .resolve(None)
        .unwrap();
    let id = ClusterId::from_random([1; 8]);
    let lockfile = Lockfile::new(
        &cluster,
        id,
        Architecture::Amd64,
        Default::default(),
        (String::new(), 443),
    );
    check_cluster(
        &google.access(),
        &cluster,
        &lockfile,
        "gs://state/windlass/shop",
    )
    .await
}

/// One line for each check that has not passed.
async fn problems(changes: Vec<(&'static str, Reply)>) -> Vec<String> {
    let line = |check: AccountCheck| {
        let outcome = match check.outcome {
            Outcome::Passed => return None,
            Outcome::Failed => "failed",
            Outcome::Unknown => "warning",
        };
        Some(format!(
            "{outcome}: {}; {}",
            check.finding,
            check.fix.unwrap()
        ))
    };
    check(&project(changes))
        .await
        .into_iter()
        .filter_map(line)
        .collect()
}

#[tokio::test]
async fn a_fit_project_passes_every_check_and_is_only_read() {
    let google = project(Vec::new());
    let checks = check(&google).await;
    let findings: Vec<&String> = checks.iter().map(|check| &check.finding).collect();
    assert!(
        checks.len() == 8
            && checks
                .iter()
                .all(|check| matches!(check.outcome, Outcome::Passed)),
        "{findings:#?}"
    );
    for request in google.requests() {
        assert!(
            request.starts_with("GET ") || request.contains(":testIamPermissions"),
            "{request}"
        );
    }
}

#[tokio::test]
async fn each_problem_is_named_with_its_fix_and_only_a_certain_one_fails() {
    let ok = |body: Value| (200, body);
    let deletion = |condition: Value| json!({ "lifecycle": { "rule": [{ "action": { "type": "Delete" }, "condition": condition }] } });
    #[rustfmt::skip]
    let cases = [
        ("compute/projects/shop", error_reply(401, "authError"), "failed", "gcloud auth application-default login"),
        ("compute/projects/shop", error_reply(404, "notFound"), "failed", "the project shop does not exist"),
        ("compute/projects/shop", disabled("compute.googleapis.com", "off"), "failed", "`gcloud services enable compute.googleapis.com --project 7`"),
        ("serviceAccounts", disabled("iam.googleapis.com", "off"), "failed", "enable iam.googleapis.com"),
        ("serviceAccounts", disabled("iam.googleapis.com", "it requires a quota project"), "warning", "set-quota-project"),
        (":testIamPermissions", disabled("cloudresourcemanager.googleapis.com", "off"), "failed", "enable cloudresourcemanager"),
        (":testIamPermissions", ok(json!({})), "warning", "iam.roles.create"),
        ("regions/us-east1", error_reply(400, "invalid"), "failed", "the region us-east1 does not exist"),
        ("regions/us-east1", error_reply(403, "forbidden"), "warning", "the permission compute.regions.get"),
        ("regions/us-east1", ok(json!({ "zones": ["zones/us-east1-b"] })), "failed", "group nodes is in the zone us-east1-c"),
        ("us-east1-c/machineTypes/n2-standard-4", error_reply(404, "notFound"), "failed", "us-east1-c does not offer the machine type n2-standard-4"),
        ("regions/us-east1", region(&[("SSD_TOTAL_GB", 500, 200)]), "failed", "SSD_TOTAL_GB of us-east1 has 300 of 500 free, and the cluster needs 340"),
        ("regions/us-east1", region(&[("N2_CPUS", 4, 0)]), "failed", "the cluster needs 8"),
        ("regions/us-east1", region(&[("N2_CPUS", 24, 20)]), "warning", "the cluster needs 8"),
        ("regions/us-east1", region(&[("N2_CPUS", 8, 0)]), "warning", "16 to reach their maxSize"),
        ("regions/us-east1", region(&[("IN_USE_ADDRESSES", 8, 6)]), "failed", "the cluster needs 3"),
        ("compute/projects/shop", ok(json!({ "quotas": [{ "metric": "NETWORKS", "limit": 5, "usage": 5 }] })), "failed", "NETWORKS of the project"),
        ("images/base", error_reply(404, "notFound"), "failed", "the image mine/base does not exist"),
        ("images/base", ok(json!({ "diskSizeGb": "100" })), "failed", "rootVolumeSize of group cp to at least 100"),
        ("images/base", ok(json!({ "architecture": "ARM64" })), "failed", "is for ARM64"),
        ("images/base", ok(json!({ "deprecated": { "state": "OBSOLETE" } })), "failed", "is obsolete"),
        ("b/state", ok(json!({})), "failed", "`gcloud storage buckets update gs://state --uniform-bucket-level-access`"),
        ("b/state", error_reply(403, "forbidden"), "warning", "storage.buckets.get"),
        ("b/state", bucket(json!({ "retentionPolicy": { "retentionPeriod": "60" } })), "failed", "retention policy"),
        ("b/state", bucket(deletion(json!({ "age": 30 }))), "warning", "may delete the cluster's state"),
    ];
    for (path, reply, outcome, part) in cases {
        let found = problems(vec![(path, reply)]).await;
        let is_expected = |line: &String| line.starts_with(outcome) && line.contains(part);
        assert!(
            !found.is_empty() && found.iter().all(is_expected),
            "{part}: {found:#?}"
        );
    }
    for condition in [
        json!({ "numNewerVersions": 3 }),
        json!({ "age": 30, "matchesPrefix": ["logs/"] }),
    ] {
        assert_eq!(
            problems(vec![("b/state", bucket(deletion(condition)))]).await,
            [""; 0]
        );
    }
}

#[tokio::test]
async fn what_a_cluster_has_already_counts_against_no_quota() {
    let instance =
        |zone: &str, machine_type: &str| json!({ "zone": zone, "machineType": machine_type });
    let workers = ["us-east1-b", "us-east1-b", "us-east1-c", "us-east1-c"]
        .map(|zone| instance(zone, "n2-standard-4"));
    let instances = [&workers[..], &[instance("us-east1-b", "e2-standard-2")][..]].concat();
    let listed = |kind: &str, all: Value| {
        (
            200,
            json!({ "items": { "zones/us-east1-b": { kind: all } } }),
        )
    };
    let changes = vec![
        (
            "regions/us-east1",
            region(&[
                ("CPUS", 2, 2),
                ("N2_CPUS", 16, 16),
                ("SSD_TOTAL_GB", 596, 596),
            ]),
        ),
        (
            "aggregated/instances",
            listed("instances", json!(instances)),
        ),
        (
            "aggregated/disks",
            listed(
                "disks",
                json!([{ "type": "diskTypes/pd-ssd", "sizeGb": "20" }]),
            ),
        ),
    ];
    assert_eq!(problems(changes).await, [""; 0]);
}

#[tokio::test]
async fn a_plan_that_adds_a_grant_needs_uniform_access_on_that_bucket() {
    let google = project(vec![("b/unreadable", error_reply(403, "forbidden"))]);
    let outcome = async |bucket: &str| {
        let grant = Desired::new(
            ResourceId::terraform(BUCKET_GRANT, "a"),
            json!({ "bucket": bucket }),
            "a grant",
        );
        require_uniform_access(
            &google.access(),
            &windlass_plan::plan(&[grant], &[]).unwrap(),
        )
        .await
    };
    assert!(outcome("state").await.is_ok() && outcome("unreadable").await.is_ok());
    let error = outcome("backups").await.unwrap_err();
    let error = windlass_protocol::Explanation::of(&error).to_string();
    assert!(
        error.contains(
            "\n  hint: run `gcloud storage buckets update gs://backups --uniform-bucket-level-access`"
        ),
        "{error}"
    );
}
