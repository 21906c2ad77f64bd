use serde_json::json;
use windlass_node::ServiceReport;
use windlass_spec::{Cluster, Revision, Shape};
use windlass_state::documents::Publication;

use super::*;

fn healthy() -> (Cluster, Publication, Vec<Machine>) {
    let (cluster, _) = Shape::default()
        .generate(&"dev".parse().unwrap(), "local")
        .unwrap()
        .resolve(None)
        .unwrap();
    let addons = Revision::of(&1);
    let report = Report {
        stage: Stage::Running,
        addons: Some(addons.clone()),
        ..Report::default()
    };
    let machine = |instance| Machine {
        out_of_reach: None,
        instance,
        address: Some([10, 0, 0, 1].into()),
        report: Some(report.clone()),
        console: vec![],
        in_group: None,
    };
    let machines = cluster.instances().into_iter().map(machine).collect();
    (
        cluster,
        Publication {
            groups: [].into(),
            pins: [].into(),
            addons,
            held: [].into(),
            held_addons: None,
            proposal: None,
            agents: [].into(),
            upkeep: Default::default(),
        },
        machines,
    )
}

fn crashing(name: &str, exits: u32) -> ServiceReport {
    ServiceReport {
        name: name.into(),
        problem: Some("exited".into()),
        exits,
        is_given_up: false,
        log: vec!["bad flag".into()],
    }
}

fn lines(failures: &[Failure]) -> Vec<String> {
    failures.iter().map(Failure::to_string).collect()
}

#[test]
fn a_failure_names_the_node_the_service_and_the_log_and_causes_come_first() {
    let (cluster, publication, mut machines) = healthy();
    assert_eq!(
        checks::machines(&cluster, Some(&publication), &machines, &[]),
        []
    );
    machines.pop();
    machines[0].report.as_mut().unwrap().dns_problem = Some("no answer".into());
    machines[1].report.as_mut().unwrap().services = vec![crashing("kubelet", 4)];
    let failures = checks::machines(&cluster, Some(&publication), &machines, &[]);
    assert_eq!(
        lines(&failures),
        [
            "nodes-1: kubelet has exited 4 times",
            "nodes: instance nodes-2 does not exist",
            "control-plane-1: no answer"
        ]
    );
    assert_eq!(
        (failures[0].service.as_deref(), failures[0].log[0].as_str()),
        (Some("kubelet"), "bad flag")
    );
}

#[test]
fn the_ready_node_of_an_earlier_boot_does_not_count_and_only_critical_pods_do() {
    let node = |name: &str, address: &str, ready: &str| {
        let conditions = json!([{ "type": "Ready", "status": ready, "message": "no network" }]);
        let status = json!({ "addresses": [{ "type": "InternalIP", "address": address }], "conditions": conditions });
        serde_json::from_value(json!({ "metadata": { "name": name }, "status": status })).unwrap()
    };
    let pod = |class: &str| {
        let spec = json!({ "containers": [], "priorityClassName": class, "nodeName": "nodes-1" });
        serde_json::from_value(
            json!({ "metadata": { "name": "p", "namespace": "n" }, "spec": spec, "status": {} }),
        )
        .unwrap()
    };
    let nodes = [
        node("control-plane-1", "10.0.0.1", "True"),
        node("nodes-1", "10.0.0.9", "True"),
        node("nodes-2", "10.0.0.1", "False"),
    ];
    assert_eq!(
        lines(&checks::objects(
            &healthy().2,
            &nodes,
            &[pod("batch"), pod("system-node-critical")]
        )),
        [
            "nodes-1: the node has not reported its address",
            "nodes-2: the node is not Ready: no network",
            "n/p: the critical pod on nodes-1 is not ready: it is pending",
        ]
    );
}

#[test]
fn a_report_counts_once_it_changes_and_is_silent_if_it_never_does() {
    let (mut machines, mut pulses, start) = (healthy().2, Pulses::default(), Instant::now());
    assert!(!pulses.take(&machines, start, SILENCE).is_current);
    machines[1..]
        .iter_mut()
        .for_each(|machine| machine.report.as_mut().unwrap().checked_at = Timestamp::MAX);
    assert!(!pulses.take(&machines, start + SILENCE, SILENCE).is_current);
    let heard = pulses.take(&machines, start + SILENCE + POLL, SILENCE);
    assert_eq!(
        heard,
        Heard {
            is_current: true,
            is_hopeless: false,
            silent: vec!["control-plane-1".into()]
        }
    );
}

#[test]
fn only_a_crash_that_goes_on_by_its_own_fault_ends_the_wait() {
    let is_hopeless = |rounds: [Vec<ServiceReport>; 2]| {
        let (mut machines, mut pulses) = (healthy().2, Pulses::default());
        rounds.map(|services| {
            machines[0].report.as_mut().unwrap().services = services;
            pulses.take(&machines, Instant::now(), SILENCE).is_hopeless
        })
    };
    assert_eq!(
        is_hopeless([vec![crashing("kubelet", 5)], vec![crashing("kubelet", 6)]]),
        [false, true]
    );
    assert_eq!(
        is_hopeless([
            vec![],
            vec![crashing("etcd", 0), crashing("kube-apiserver", 6)]
        ]),
        [false, false]
    );
}

#[test]
fn a_clock_that_is_far_off_is_named_unless_its_report_is_merely_old() {
    let (mut machines, now) = (healthy().2, Timestamp::now());
    for (machine, seconds) in machines.iter_mut().zip([-30, 400, -900]) {
        machine.report.as_mut().unwrap().checked_at =
            now + jiff::SignedDuration::from_secs(seconds);
    }
    let failures = checks::clocks(&machines, &["nodes-2".into()], now);
    assert_eq!(
        lines(&failures),
        ["nodes-1: its clock is 400s ahead of this host's"]
    );
    assert_eq!(
        crate::status::Problem::new(failures[0].clone(), &"dev".parse().unwrap(), true)
            .cause
            .to_string(),
        "clock-skew"
    );
}

#[tokio::test]
async fn nodes_and_pods_are_listed_in_pages() {
    let client = crate::fake_api::serve(|request| {
        if !request.query.contains("limit=500") {
            return crate::fake_api::failure(504, "the whole list takes too long");
        }
        let is_first = !request.query.contains("continue=next");
        let name = if is_first { "first" } else { "second" };
        let critical = json!({ "containers": [], "priorityClassName": "system-node-critical" });
        let items = match request.path.as_str() {
            "/api/v1/nodes" => json!([{ "metadata": { "name": name } }]),
            _ => {
                json!([{ "metadata": { "name": name }, "spec": critical }, { "metadata": { "name": "ordinary" } }])
            }
        };
        (
            200,
            json!({ "metadata": { "continue": is_first.then_some("next") }, "items": items }),
        )
    });
    let (nodes, pods) = nodes_and_failing_pods(&client).await.unwrap();
    assert_eq!(
        nodes
            .iter()
            .flat_map(|node| &node.metadata.name)
            .collect::<Vec<_>>(),
        ["first", "second"]
    );
    assert_eq!(
        pods.iter()
            .flat_map(|pod| &pod.metadata.name)
            .collect::<Vec<_>>(),
        ["first", "second"]
    );
}
