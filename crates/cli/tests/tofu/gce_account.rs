//! A project on which a cluster can't come up is refused before anything is created in it.

use serde_json::json;
use windlass_testkit::gce::{API, Gce, PROJECT};

use crate::{BINARY, assert_settled};

#[test]
#[ignore = "needs root: see scripts/test"]
fn an_unfit_project_is_refused_untouched_and_takes_the_default_cluster_once_it_is_fixed() {
    let gce = Gce::start(BINARY, "fit");
    let spec = json!({
        "cloudProvider": "gce",
        "project": PROJECT,
        "cloudConfig": { "gceAPIEndpoint": format!("{API}/compute/v1") },
        "kubernetesApiAccess": ["192.0.2.0/24"],
        "subnets": [{ "name": "a", "region": "us-east1", "type": "Private" }],
    });
    let workers = json!({ "role": "Node", "minSize": 1, "zones": ["us-east1-b"] });
    gce.rig.write_manifest(
        spec,
        &[
            ("cp", json!({ "role": "ControlPlane" })),
            ("nodes", workers),
        ],
    );
    gce.rig.windlass("create -f cluster.yaml").ok();

    gce.project().account.has_uniform_bucket_access = false;
    gce.project().account.quotas.insert("SSD_TOTAL_GB", 200);
    gce.rig.windlass("update cluster --yes").fails_with(&[
        "gcloud storage buckets update gs://state --uniform-bucket-level-access",
        "SSD_TOTAL_GB of us-east1 has 200 of 200 free, and the cluster needs 212",
    ]);
    let project = gce.project();
    assert!(
        project.compute.resources.is_empty()
            && project.iam.things.is_empty()
            && project.iam.policies.is_empty()
    );
    drop(project);

    gce.project().account = Default::default();
    let applied = gce.rig.windlass("update cluster --yes");
    assert!(
        !applied.stderr.contains("could not be checked"),
        "{}",
        applied.stderr
    );
    applied.ok();
    assert_settled(&gce.rig);
    assert_eq!(gce.project().faults, [""; 0]);
}
