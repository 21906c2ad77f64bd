//! A stand-in for a cloud controller manager, whose image the tests can't download. It initialises
//! nodes, gives them pod ranges where that is its job, deletes the Nodes of terminated machines,
//! and adds the routes of `kubenet`.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Mirror, run};

/// The script of the stand-in's pods, which runs in the machine's root file system. Every node adds
/// the routes. The rest is done on control planes, with the agent's credential.
const SCRIPT: &str = r#"
set -o pipefail
export PATH=/opt/windlass/bin:/usr/local/bin:/usr/sbin:/usr/bin
ask() { curl -fsS -m 5 --cacert /etc/kubernetes/pki/ca.crt -H "Authorization: Bearer $TOKEN" "https://127.0.0.1:6443$1"; }
while sleep 1; do
    ask /api/v1/nodes | tr -d ' \n' | grep -o '"podCIDR":"[^"]*"\|"InternalIP","address":"[^"]*"' | tr -d '"' |
        while IFS=: read -r key value; do
            if [ "$key" = podCIDR ]; then range=$value; elif [ "$value" != "$OWN" ]; then ip route replace "$range" via "$value"; fi
        done
    [ -e /etc/kubernetes/windlass-agent.kubeconfig ] || continue
    kubectl() { command kubectl --kubeconfig /etc/kubernetes/windlass-agent.kubeconfig --request-timeout=5s "$@"; }
    kubectl get nodes -o 'jsonpath={range .items[*]}{.metadata.name} {.status.addresses[0].address} {.spec.taints[*].key}{"\n"}{end}' |
        while read -r node address taints; do
            if [[ $address = [0-9]* ]] && ! curl -sk -m 3 -o /dev/null "https://$address:10250" && ! busybox ping -c 1 -W 1 "$address"; then
                kubectl delete node "$node"
            elif [[ $taints = *uninitialized* ]]; then
                ! grep -q allocate-node-cidrs=false /etc/systemd/system/kube-controller-manager.service || { [[ $address = [0-9]* ]] &&
                    kubectl patch node "$node" -p "{\"spec\": {\"podCIDR\": \"100.96.${address##*.}.0/24\"}}"; } || continue
                kubectl taint node "$node" node.cloudprovider.kubernetes.io/uninitialized-
            fi
        done
done
"#;

/// Puts the stand-in's chart on the mirror. It returns the fields of a `Cluster` that install that
/// chart as the cloud controller manager, and turn off the cloud's other addons.
pub fn spec(mirror: &Mirror) -> Value {
    let name = json!({ "name": "stand-in" });
    let folder = mirror.file("charts/charts.test");
    let container = json!({
        "name": "own", "image": "localhost/windlass/catatonit:node", "securityContext": { "privileged": true },
        "command": ["/host/usr/bin/busybox", "sh", "-c", "TOKEN=$(/host/usr/bin/busybox cat /var/run/secrets/kubernetes.io/serviceaccount/token) exec /host/usr/bin/busybox chroot /host bash -c \"$0\"", SCRIPT],
        "env": [{ "name": "OWN", "valueFrom": { "fieldRef": { "fieldPath": "status.hostIP" } } }],
        "volumeMounts": [{ "name": "host", "mountPath": "/host" }],
    });
    let pod = json!({
        "hostNetwork": true, "serviceAccountName": "stand-in", "tolerations": [{ "operator": "Exists" }], "terminationGracePeriodSeconds": 0,
        "containers": [container], "volumes": [{ "name": "host", "hostPath": { "path": "/" } }],
    });
    let group = "rbac.authorization.k8s.io";
    let account =
        json!({ "kind": "ServiceAccount", "name": "stand-in", "namespace": "kube-system" });
    let objects = [
        json!({ "apiVersion": "v1", "kind": "ServiceAccount", "metadata": name }),
        json!({ "apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": name, "subjects": [account], "roleRef": { "apiGroup": group, "kind": "ClusterRole", "name": "system:node-proxier" } }),
        json!({ "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": name, "spec": { "selector": { "matchLabels": name }, "template": { "metadata": { "labels": name }, "spec": pod } } }),
    ];
    let files = [
        (
            "Chart.yaml",
            json!({ "apiVersion": "v2", "name": "stand-in", "version": "1.0.0" }).to_string(),
        ),
        (
            "objects.yaml",
            objects.map(|object| format!("---\n{object}\n")).concat(),
        ),
        (
            "templates/all.yaml",
            r#"{{ .Files.Get "objects.yaml" }}"#.into(),
        ),
    ];
    fs::create_dir_all(folder.join("stand-in/templates")).expect("the folder");
    files.iter().for_each(|(path, text)| {
        fs::write(folder.join("stand-in").join(path), text).expect("the chart")
    });
    run(
        Command::new("tar")
            .args(["-czf", "stand-in-1.0.0.tgz", "stand-in"])
            .current_dir(folder),
        "",
    )
    .ok();
    json!({
        "networking": { "kubenet": {} },
        "addons": [{ "name": "cloud-controller-manager", "repository": "https://charts.test", "chart": "stand-in", "version": "1.0.0" }],
        "cloudConfig": { "awsEBSCSIDriver": { "enabled": false }, "gcpPDCSIDriver": { "enabled": false } },
        "nodeTerminationHandler": { "enabled": false },
        // These machines share the host's kernel and disk.
        "kubelet": { "failSwapOn": false, "evictionHard": "memory.available<100Mi", "imageGCHighThresholdPercent": 100 },
        "kubeProxy": { "conntrackMaxPerCore": 0 },
    })
}
