//! Drains that must stop, because admission control would refuse to recreate the evicted pods.

use serde_json::{Value, json};
use windlass_testkit::{Rig, eventually, run};

use crate::rig;

fn create(rig: &Rig, version: &str, kind: &str, mut object: Value) {
    object["apiVersion"] = json!(version);
    object["kind"] = json!(kind);
    object["metadata"]["name"] = json!("guard");
    run(&mut rig.kubectl_command("create -f -"), &object.to_string()).ok();
}

fn pod_creation() -> Value {
    json!([{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"] }])
}

/// Waits until the preview names the cause. The real command must then name it too, and leave every
/// pod and machine as it was.
#[track_caller]
fn assert_stops(rig: &Rig, cause: &str) {
    let pods = || rig.kubectl("get pods -A -o name").ok();
    let before = (pods(), rig.instances("address"));
    eventually(|| {
        let preview = rig.windlass("delete instance nodes-1").ok();
        if preview.contains(cause) {
            Ok(())
        } else {
            Err(preview)
        }
    });
    let output = rig
        .windlass("delete instance nodes-1 --drain-timeout 2s --yes")
        .fails_with(&["evicted pods could not be recreated"]);
    assert!(output.stderr.contains(cause), "{output:?}");
    assert_eq!((pods(), rig.instances("address")), before);
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn a_roll_evicts_no_pod_that_could_not_come_back_and_names_the_cause() {
    const ADMISSION: &str = "admissionregistration.k8s.io/v1";
    let rig = rig("admission");
    rig.windlass("up --node-count 1 --isolated --yes").ok();
    rig.load_busybox();
    rig.deploy("web", 2, Value::Null);

    let webhook = json!({
        "name": "guard.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "rules": pod_creation(),
        "clientConfig": { "service": { "namespace": "default", "name": "missing" } },
    });
    create(
        &rig,
        ADMISSION,
        "ValidatingWebhookConfiguration",
        json!({ "webhooks": [webhook] }),
    );
    assert_stops(&rig, "failed calling webhook \"guard.example.com\"");
    // The command stops long before the drain's timeout.
    rig.windlass("delete instance nodes-1 --drain-timeout 24h --yes")
        .fails_with(&["guard.example.com"]);
    let rotation = rig.windlass("rotate ca --drain-timeout 2s --yes");
    rotation.fails_with(&["could not be recreated", "guard.example.com"]);
    rig.kubectl("delete validatingwebhookconfiguration guard")
        .ok();

    let rule =
        json!({ "expression": "!request.userInfo.username.endsWith(':replicaset-controller')" });
    let policy =
        json!({ "matchConstraints": { "resourceRules": pod_creation() }, "validations": [rule] });
    create(
        &rig,
        ADMISSION,
        "ValidatingAdmissionPolicy",
        json!({ "spec": policy }),
    );
    let binding = json!({ "policyName": "guard", "validationActions": ["Deny"] });
    create(
        &rig,
        ADMISSION,
        "ValidatingAdmissionPolicyBinding",
        json!({ "spec": binding }),
    );
    assert_stops(&rig, "ValidatingAdmissionPolicy 'guard'");
    rig.kubectl("delete validatingadmissionpolicybinding guard")
        .ok();

    rig.kubectl("create quota tight --hard pods=1").ok();
    assert_stops(&rig, "exceeded quota: tight");
    rig.kubectl("delete quota tight").ok();

    let container = json!({ "name": "c", "image": "busybox:test", "args": ["sleep", "600"] });
    let spec = json!({ "terminationGracePeriodSeconds": 0, "containers": [container] });
    create(
        &rig,
        "v1",
        "Pod",
        json!({ "metadata": { "finalizers": ["example.com/hold"] }, "spec": spec }),
    );
    rig.kubectl("wait pod/guard --for=condition=Ready").ok();
    assert!(
        rig.windlass("delete instance nodes-1")
            .ok()
            .contains("removes its finalizer example.com/hold")
    );
    rig.windlass("delete instance nodes-1 --drain-timeout 4s --yes")
        .fails_with(&[
            "pod default/guard is held by the finalizer example.com/hold",
            "nodes-1 was not terminated",
        ]);
    rig.kubectl(r#"patch pod guard --type merge -p {"metadata":{"finalizers":null}}"#)
        .ok();
    eventually(|| {
        rig.kubectl("rollout status deployment/web --timeout=15s")
            .result()
    });

    // A quota that is only full has room for the replacements.
    rig.kubectl("create quota full --hard pods=2").ok();
    rig.windlass("delete instance nodes-1 --drain-timeout 20s --yes")
        .ok();
}
