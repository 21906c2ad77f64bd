//! Which of the controllers' resources are provably one cluster's. Everything here is pure.
//!
//! The controllers set no labels, and the cluster's name proves nothing. These do:
//!
//! - A name holds the cluster's id, which the controllers of a new cluster are given.
//! - It sends traffic to instances that have the cluster's id, and to no others.
//! - It is in a network that has the cluster's id, and that nobody else uses, as far as instances and names show.
//! - It has the same random id in its name as a proven resource, or is part of the same load balancer.

use std::collections::{HashMap, HashSet};

use windlass_spec::ClusterId;

use super::resource::{Resource, marks_of_cluster_id};

pub(super) struct Cluster<'a> {
    pub id: &'a ClusterId,
    pub project: &'a str,
    /// The path of its network.
    pub network: String,
    pub has_made_network: bool,
}

pub(super) struct Instance {
    pub is_ours: bool,
    pub networks: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Delete,
    /// With the reason.
    Keep(String),
}

/// The paths of the `seeds`, and of all `candidates` that the same cluster must have made.
fn with_relatives<'a>(
    candidates: &[&'a Resource],
    is_seed: impl Fn(&Resource) -> bool,
) -> HashSet<&'a str> {
    // Two resources are related if they have one of these in common: a mark, or the path of one of them.
    let ties = |resource: &'a Resource| {
        // Any Ingress may name any certificate. Networks and instances are shared too, and are judged by the seeds.
        let used = resource.references.iter().filter(|path| {
            !["/sslCertificates/", "/networks/", "/instances/"]
                .iter()
                .any(|collection| path.contains(collection))
        });
        resource.marks.iter().chain(used).chain([&resource.path])
    };
    let mut by_tie: HashMap<&String, Vec<&Resource>> = HashMap::new();
    for &resource in candidates {
        ties(resource).for_each(|tie| by_tie.entry(tie).or_default().push(resource));
    }
    let mut pending: Vec<&Resource> = candidates
        .iter()
        .copied()
        .filter(|resource| is_seed(resource))
        .collect();
    let mut found = HashSet::new();
    while let Some(resource) = pending.pop() {
        if found.insert(resource.path.as_str()) {
            pending.extend(
                ties(resource)
                    .filter_map(|tie| by_tie.remove(tie))
                    .flatten(),
            );
        }
    }
    found
}

/// `resources` and `instances` are all of the project's. Those that have nothing to do with the cluster get no verdict.
pub(super) fn judge<'a>(
    cluster: &Cluster,
    resources: &'a [Resource],
    instances: &HashMap<String, Instance>,
) -> Vec<(&'a Resource, Verdict)> {
    let our_project = format!("projects/{}/", cluster.project);
    let serves_ours = |resource: &Resource| {
        resource
            .references
            .iter()
            .any(|path| instances.get(path).is_some_and(|found| found.is_ours))
    };
    // An instance that no longer exists says nothing either way.
    let serves_others = |resource: &Resource| {
        resource
            .references
            .iter()
            .any(|path| match instances.get(path) {
                Some(instance) => !instance.is_ours,
                None => path.contains("/instances/") && !path.starts_with(&our_project),
            })
    };
    let is_in_network = |resource: &Resource| resource.references.contains(&cluster.network);
    let is_of_other_cluster = |resource: &Resource| {
        resource
            .windlass_cluster_id()
            .is_some_and(|id| id != cluster.id.as_str())
    };
    let [our_mark, _] = marks_of_cluster_id(cluster.id.as_str());
    let candidates: Vec<&Resource> = resources
        .iter()
        .filter(|resource| resource.is_made_by_controller())
        .collect();
    let proven = with_relatives(&candidates, |resource| {
        resource.marks.contains(&our_mark) || serves_ours(resource)
    });
    // A cluster can use the network and show no instance, as one on GKE Autopilot or in another project does.
    let names_unknown_cluster = |resource: &Resource| {
        !proven.contains(resource.path.as_str())
            && resource
                .marks
                .iter()
                .any(|mark| mark.starts_with("cluster "))
    };
    let is_network_ours_alone = cluster.has_made_network
        && !instances
            .values()
            .any(|instance| !instance.is_ours && instance.networks.contains(&cluster.network))
        && !resources
            .iter()
            .filter(|resource| is_in_network(resource))
            .any(|resource| {
                is_of_other_cluster(resource)
                    || serves_others(resource)
                    || names_unknown_cluster(resource)
            });

    let foreign = with_relatives(&candidates, serves_others);
    let nearby = with_relatives(&candidates, is_in_network);
    let ours = with_relatives(&candidates, |resource| {
        resource.marks.contains(&our_mark)
            || serves_ours(resource)
            || (is_network_ours_alone && is_in_network(resource))
    });

    // The kinds are in the order of deletion, so a resource's users have their verdicts before it.
    let mut staying: Vec<&Resource> = resources
        .iter()
        .filter(|resource| !resource.is_made_by_controller())
        .collect();
    let mut verdicts = Vec::new();
    for resource in candidates {
        let path = resource.path.as_str();
        let verdict = match (ours.contains(path), foreign.contains(path)) {
            (true, false) => Some(match staying.iter().find(|other| other.uses(resource)) {
                Some(user) => Verdict::Keep(format!("{}, which stays, uses it", user.id())),
                None => Verdict::Delete,
            }),
            (true, true) => {
                Some(Verdict::Keep("its load balancer also serves machines that are not this cluster's".into()))
            }
            (false, true) if cluster.has_made_network && nearby.contains(path) => Some(Verdict::Keep(
                "it is in this cluster's network, but serves machines that are not this cluster's".into(),
            )),
            (false, false) if nearby.contains(path) => {
                Some(Verdict::Keep("it is in this cluster's network, and nothing shows which cluster made it".into()))
            }
            (false, _) => None,
        };
        if verdict != Some(Verdict::Delete) {
            staying.push(resource);
        }
        verdicts.extend(verdict.map(|verdict| (resource, verdict)));
    }
    verdicts
}

#[cfg(test)]
mod tests {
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

    /// All that the controllers with the id `uid` make for an external and an internal Service and an Ingress with a long name.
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
        has_made_network: bool,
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
            has_made_network,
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
        for has_made_network in [false, true] {
            let (deleted, listed) = outcome(
                has_made_network,
                &[OUR_NODE, THEIR_NODE],
                ours().into_iter().chain(theirs()).collect(),
            );
            assert_eq!(deleted, paths(&ours()));
            assert_eq!(
                listed,
                if has_made_network {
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
}
