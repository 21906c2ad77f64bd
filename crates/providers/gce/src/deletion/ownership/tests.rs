use serde_json::{Value, json};

use super::super::resource::KINDS;
use super::*;

const NETWORK: &str = "projects/p/global/networks/n";
const OUR_ID: &str = "0101010101010101";
const OUR_NODE: &str = "projects/p/zones/z/instances/ours";
const THEIR_NODE: &str = "projects/p/zones/z/instances/theirs";
const ENDED_NODE: &str = "projects/p/zones/z/instances/ended";
const SERVICE: &str = r#"{"kubernetes.io/service-name":"default/web"}"#;
const INGRESS: &str = r#"{"kubernetes.io/ingress-name": "default/web"}"#;

fn path(collection: &str, name: &str) -> String {
    format!("projects/p/global/{collection}/{name}")
}

fn resource(collection: &str, name: &str, description: &str, references: &[&str]) -> Resource {
    let kind = KINDS
        .iter()
        .find(|kind| kind.collection == collection)
        .unwrap();
    let listed: Value =
        json!({ "name": name, "description": description, "selfLink": path(collection, name) });
    Resource {
        references: references.iter().map(|path| path.to_string()).collect(),
        ..Resource::new(kind, &listed)
    }
}

/// All that the controllers with the id `uid` make for an external and an internal Service and an
/// Ingress with a long name.
fn load_balancers(uid: &str, nodes: &[&str]) -> Vec<Resource> {
    let external = format!("a{uid}{:015}", 1);
    let internal = format!("a{uid}{:015}", 2);
    let check = format!("k8s-{uid}-node");
    let group = format!("k8s-ig--{uid}");
    let shared_backend = format!("k8s-{uid}-internal-tcp-nmv1-{:016}", 7);
    let backend = format!("k8s-be-30080--{uid}");
    let certificate = format!("k8s-ssl-{0:016}-{0:016}--{uid}", 7);
    let frontend = |prefix: &str| {
        format!(
            "{:.62}0",
            format!("k8s-{prefix}-{uid:.2}-{}--{uid}", "long".repeat(15))
        )
    };
    let pool_check = path("httpHealthChecks", &check);
    vec![
        resource(
            "routes",
            &format!("same-name-{uid}"),
            "k8s-node-route",
            &[&[NETWORK][..], &nodes[..nodes.len().min(1)]].concat(),
        ),
        resource(
            "firewalls",
            &format!("k8s-fw-{external}"),
            SERVICE,
            &[NETWORK],
        ),
        resource("firewalls", &format!("{check}-http-hc"), "", &[NETWORK]),
        resource("firewalls", &format!("{internal}-hc"), "", &[NETWORK]),
        resource(
            "firewalls",
            &format!("k8s-fw-l7--{uid}"),
            "GCE L7 firewall rule",
            &[NETWORK],
        ),
        resource(
            "forwardingRules",
            &external,
            SERVICE,
            &[&path("targetPools", &external)],
        ),
        resource(
            "forwardingRules",
            &internal,
            SERVICE,
            &[NETWORK, &path("backendServices", &shared_backend)],
        ),
        resource(
            "forwardingRules",
            &frontend("fws"),
            INGRESS,
            &[&path("targetHttpsProxies", &frontend("tps"))],
        ),
        resource("addresses", &external, SERVICE, &[]),
        resource("addresses", &frontend("fw"), "", &[]),
        resource(
            "targetHttpsProxies",
            &frontend("tps"),
            INGRESS,
            &[
                &path("urlMaps", &frontend("um")),
                &path("sslCertificates", &certificate),
            ],
        ),
        resource("sslCertificates", &certificate, "", &[]),
        resource("urlMaps", &frontend("rm"), "", &[]),
        resource(
            "urlMaps",
            &frontend("um"),
            "",
            &[&path("backendServices", &backend)],
        ),
        resource(
            "backendServices",
            &backend,
            SERVICE,
            &[&path("instanceGroups", &group)],
        ),
        resource(
            "backendServices",
            &shared_backend,
            "",
            &[
                &path("instanceGroups", &group),
                &path("healthChecks", &check),
            ],
        ),
        resource("healthChecks", &check, "", &[]),
        resource(
            "targetPools",
            &external,
            SERVICE,
            &[&[pool_check.as_str()][..], nodes].concat(),
        ),
        resource("httpHealthChecks", &check, "", &[]),
        resource(
            "networkEndpointGroups",
            &format!("k8s1-{uid:.8}-default-web-80-12345678"),
            "",
            &[NETWORK],
        ),
        resource(
            "instanceGroups",
            &group,
            "",
            &[&[NETWORK][..], nodes].concat(),
        ),
    ]
}

/// Returns the paths of what is deleted, and of what is listed.
fn outcome(
    owns_network: bool,
    nodes: &[&str],
    mut resources: Vec<Resource>,
) -> (Vec<String>, Vec<String>) {
    resources.sort_by_key(|resource| {
        KINDS
            .iter()
            .position(|kind| kind.name == resource.kind.name)
    });
    let instance = |path: &&str| {
        (
            path.to_string(),
            Instance {
                is_ours: *path == OUR_NODE,
                networks: vec![NETWORK.into()],
            },
        )
    };
    let cluster = Cluster {
        id: &OUR_ID.parse().unwrap(),
        project: "p",
        network: NETWORK.into(),
        owns_network,
    };
    let verdicts = judge(&cluster, &resources, &nodes.iter().map(instance).collect());
    let with = |is_deleted: bool| {
        let chosen = verdicts
            .iter()
            .filter(|(_, verdict)| (*verdict == Verdict::Delete) == is_deleted);
        chosen.map(|(resource, _)| resource.path.clone()).collect()
    };
    (with(true), with(false))
}

fn paths(resources: &[Resource]) -> Vec<String> {
    resources
        .iter()
        .map(|resource| resource.path.clone())
        .collect()
}

#[test]
fn of_two_clusters_with_one_name_and_one_network_only_ours_is_deleted() {
    let ours = || load_balancers("aaaaaaaaaaaaaaaa", &[OUR_NODE, ENDED_NODE]);
    let theirs = || load_balancers("bbbbbbbbbbbbbbbb", &[THEIR_NODE]);
    for owns_network in [false, true] {
        let (deleted, listed) = outcome(
            owns_network,
            &[OUR_NODE, THEIR_NODE],
            ours().into_iter().chain(theirs()).collect(),
        );
        assert_eq!(deleted, paths(&ours()));
        assert_eq!(
            listed,
            if owns_network {
                paths(&theirs())
            } else {
                Vec::new()
            }
        );
    }
}

#[test]
fn without_machines_the_id_or_a_network_of_its_own_is_the_proof() {
    let unmarked = || load_balancers("aaaaaaaaaaaaaaaa", &[ENDED_NODE]);
    // Its names have the id of some cluster, which may be one without instances.
    assert_eq!(
        outcome(true, &[], unmarked()),
        (Vec::new(), paths(&unmarked()))
    );
    assert_eq!(
        outcome(true, &[], load_balancers(OUR_ID, &[])).0,
        paths(&load_balancers(OUR_ID, &[]))
    );
    assert_eq!(
        outcome(false, &[], unmarked()),
        (Vec::new(), paths(&unmarked()))
    );
    assert_eq!(
        outcome(true, &[THEIR_NODE], unmarked()),
        (Vec::new(), paths(&unmarked()))
    );
    let mut beside_another = unmarked();
    beside_another.push(resource(
        "firewalls",
        "node-to-node",
        "windlass-cluster-id=bbbbbbbbbbbbbbbb",
        &[NETWORK],
    ));
    assert_eq!(
        outcome(true, &[], beside_another),
        (Vec::new(), paths(&unmarked()))
    );

    // A route holds no id.
    let marked = paths(&load_balancers(OUR_ID, &[]));
    assert_eq!(
        outcome(false, &[], load_balancers(OUR_ID, &[])),
        (marked[1..].to_vec(), marked[..1].to_vec())
    );
}

#[test]
fn a_load_balancer_that_also_serves_other_machines_stays() {
    let shared = || load_balancers(OUR_ID, &[THEIR_NODE, OUR_NODE]);
    assert_eq!(
        outcome(true, &[OUR_NODE, THEIR_NODE], shared()),
        (Vec::new(), paths(&shared()))
    );
}

#[test]
fn what_an_operator_has_made_stays_with_all_that_it_uses() {
    let group = path("instanceGroups", &format!("k8s-ig--{OUR_ID}"));
    let mut resources = load_balancers(OUR_ID, &[OUR_NODE]);
    let mut expected = paths(&resources);
    expected.retain(|path| *path != group);
    resources.extend([
        resource("firewalls", "k8s-allow-vpn", "", &[NETWORK]),
        resource("routes", "vpn", "", &[NETWORK, OUR_NODE]),
        resource("addresses", "reserved", "", &[]),
        resource("targetPools", "by-hand", "", &[OUR_NODE]),
        resource("backendServices", "by-hand", "", &[&group]),
    ]);
    assert_eq!(
        outcome(true, &[OUR_NODE], resources),
        (expected, vec![group])
    );
}

#[test]
fn a_deletion_that_is_killed_after_any_step_still_proves_the_rest() {
    let all = || load_balancers("aaaaaaaaaaaaaaaa", &[OUR_NODE]);
    for done in 0..all().len() {
        let left: Vec<Resource> = all().into_iter().skip(done).collect();
        assert!(
            !left.iter().any(|later| later.goes_before(&left[0])),
            "the steps are not in this order"
        );
        let expected = paths(&left);
        assert_eq!(
            outcome(false, &[OUR_NODE], left).0,
            expected,
            "after {done} steps"
        );
    }
}
