//! What tools outside Windlass read of a control plane: its metrics, and its label for load
//! balancers.

use serde_json::{Value, json};
use windlass_testkit::{Rig, eventually, run};

use crate::{on_node, rig};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// The Services that kube-prometheus-stack creates: each one's selector label, its value, and the
/// port.
const CHART_SERVICES: [(&str, &str, u16); 4] = [
    ("component", "etcd", 2381),
    ("component", "kube-controller-manager", 10257),
    ("component", "kube-scheduler", 10259),
    ("k8s-app", "kube-proxy", 10249),
];

#[track_caller]
fn await_equal(wanted: &str, read: impl Fn() -> String) {
    eventually(|| {
        let found = read();
        if found == wanted { Ok(()) } else { Err(found) }
    });
}

#[test]
#[ignore = "needs root: see scripts/test"]
fn prometheus_finds_and_scrapes_the_services_and_load_balancers_skip_the_control_plane() {
    let rig = rig("monitoring");
    let groups = [
        ("cp", json!({ "role": "ControlPlane" })),
        ("nodes", json!({ "role": "Node", "minSize": 1 })),
    ];
    rig.write_manifest(json!({}), &groups);
    rig.windlass("up -f cluster.yaml --yes").ok();
    create_chart_services(&rig);
    let addresses = rig.instances("address");
    let excluded = || {
        rig.kubectl(&format!("get nodes -l {EXCLUDED} -o name"))
            .ok()
    };
    await_equal("node/cp-1\n", excluded);

    // A local node knows that it is a container, and still protects its control plane's memory.
    rig.on(
        "cp-1",
        "test $(cat /proc/sys/net/ipv4/tcp_max_syn_backlog) != 8096",
    )
    .ok();
    assert_eq!(
        rig.on(
            "cp-1",
            "systemctl show --value --property=MemoryLow system.slice"
        )
        .ok(),
        "805306368\n"
    );

    a_pod_reads_only_metrics_without_credentials(&rig, &addresses);
    the_controllers_ask_for_a_token(&rig, &addresses[0]);
    for (_, name, port) in CHART_SERVICES {
        let nodes = if name == "kube-proxy" {
            &addresses[..]
        } else {
            &addresses[..1]
        };
        let mut wanted: Vec<String> = nodes
            .iter()
            .map(|address| format!("{address}:{port}"))
            .collect();
        wanted.sort();
        await_equal(&wanted.join(" "), || targets(&rig, name).join(" "));
    }
    rig.kubectl("-n kube-system delete service chart-etcd").ok();
    await_equal("", || targets(&rig, "etcd").join(" "));

    rig.kubectl("label node cp-1 windlass/keep-in-load-balancers=")
        .ok();
    await_equal("", excluded);
}

fn create_chart_services(rig: &Rig) {
    for (label, name, port) in CHART_SERVICES {
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": format!("chart-{name}"), "namespace": "kube-system", "labels": { "jobLabel": name } },
            "spec": { "clusterIP": "None", "selector": { label: name }, "ports": [{ "name": "http-metrics", "port": port }] },
        });
        run(&mut rig.kubectl_command("apply -f -"), &service.to_string()).ok();
    }
}

/// Returns the targets of a ServiceMonitor that selects Services by this job's label.
fn targets(rig: &Rig, job: &str) -> Vec<String> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let list = |kind: &str| {
        items(
            &rig.kubectl(&format!("-n kube-system get {kind} -o json"))
                .json()["items"],
        )
    };
    let services = list(&format!("services -l jobLabel={job}"));
    let mut targets = Vec::new();
    for endpoints in list("endpoints") {
        if !services
            .iter()
            .any(|service| service["metadata"]["name"] == endpoints["metadata"]["name"])
        {
            continue;
        }
        for subset in items(&endpoints["subsets"]) {
            assert_eq!(subset["ports"][0]["name"], "http-metrics");
            for address in items(&subset["addresses"]) {
                targets.push(format!(
                    "{}:{}",
                    address["ip"].as_str().unwrap(),
                    subset["ports"][0]["port"]
                ));
            }
        }
    }
    targets.sort();
    targets
}

fn a_pod_reads_only_metrics_without_credentials(rig: &Rig, addresses: &[String]) {
    rig.load_busybox();
    rig.deploy("scraper", 1, on_node("nodes-1"));
    let fetch =
        |address: &str, rest: &str| rig.fetch_from("scraper", &format!("http://{address}:{rest}"));
    assert!(
        eventually(|| fetch(&addresses[0], "2381/metrics").result())
            .contains("etcd_server_has_leader 1")
    );
    for address in addresses {
        assert!(
            eventually(|| fetch(address, "10249/metrics").result())
                .contains("kubeproxy_sync_proxy_rules")
        );
        fetch(address, "10249/configz").fails_with(&["404"]);
    }
}

/// Asserts that kube-controller-manager and kube-scheduler require a token. This also verifies
/// their serving certificates for the node's address.
fn the_controllers_ask_for_a_token(rig: &Rig, address: &str) {
    rig.kubectl("create serviceaccount prometheus").ok();
    rig.kubectl(
        "create clusterrolebinding prometheus --clusterrole system:monitoring --serviceaccount default:prometheus",
    )
    .ok();
    for port in [10257, 10259] {
        let scrape = |account: &str| {
            let token = rig.kubectl(&format!("create token {account}")).ok();
            let server = format!(
                "--server https://{address}:{port} --certificate-authority /etc/kubernetes/pki/ca.crt"
            );
            rig.on(
                "cp-1",
                &format!(
                    "kubectl {server} --token {} get --raw /metrics",
                    token.trim()
                ),
            )
        };
        assert!(
            eventually(|| scrape("prometheus").result()).contains("leader_election_master_status")
        );
        scrape("default").fails_with(&["Forbidden"]);
    }
}
