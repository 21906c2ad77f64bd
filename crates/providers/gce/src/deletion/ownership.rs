//! Decides which of the controllers' resources are provably one cluster's. Everything here is pure.
//!
//! The controllers set no labels, and the cluster's name proves nothing. A resource is proven to be
//! the cluster's in any of these cases:
//!
//! - Its name holds the cluster's id, which the controllers of a new cluster are given.
//! - It sends traffic to instances that have the cluster's id, and to no others.
//! - It is in a network that has the cluster's id, and that nobody else appears to use.
//! - It shares a random id in its name, or a load balancer, with a proven resource.
//!
//! A *mark* is such an id in a name. A *path* is a resource's URL from `projects/` on.

use std::collections::{HashMap, HashSet};

use windlass_spec::ClusterId;

use super::resource::{Mark, Resource, marks_of_cluster_id};

pub(super) struct Cluster<'a> {
    pub id: &'a ClusterId,
    pub project: &'a str,
    /// The path of its network.
    pub network: String,
    /// Whether the network was created for this cluster, as opposed to being shared.
    pub owns_network: bool,
}

pub(super) struct Instance {
    /// Whether the instance is labelled with the cluster's id.
    pub is_ours: bool,
    pub networks: Vec<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Delete,
    /// The text says why the resource stays.
    Keep(String),
}

/// Two resources are related if they have one of these in common.
#[derive(PartialEq, Eq, Hash)]
enum Link<'a> {
    Mark(&'a Mark),
    /// The path of one of the two resources, or of a resource that both use.
    Path(&'a String),
}

/// Returns the paths of the `candidates` that `is_seed` accepts, and of all those that are
/// connected to them by a chain of links, which the same cluster must have created.
fn with_relatives<'a>(
    candidates: &[&'a Resource],
    is_seed: impl Fn(&Resource) -> bool,
) -> HashSet<&'a str> {
    let links = |resource: &'a Resource| {
        // Using the same certificate is no link, because any Ingress may name any certificate.
        // Networks and instances are shared too, so only `is_seed` looks at them.
        let used = resource.references.iter().filter(|path| {
            !["/sslCertificates/", "/networks/", "/instances/"]
                .iter()
                .any(|collection| path.contains(collection))
        });
        let paths = used.chain([&resource.path]).map(Link::Path);
        resource.marks.iter().map(Link::Mark).chain(paths)
    };
    let mut by_link: HashMap<Link, Vec<&Resource>> = HashMap::new();
    for &resource in candidates {
        links(resource).for_each(|link| by_link.entry(link).or_default().push(resource));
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
                links(resource)
                    .filter_map(|link| by_link.remove(&link))
                    .flatten(),
            );
        }
    }
    found
}

/// Decides for each of the controllers' resources whether it is deleted with the cluster.
/// `resources` and `instances` are all of the project's. Resources that have nothing to do with the
/// cluster get no verdict.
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
    // Another cluster can use the network and show no instance, as one on GKE Autopilot or in
    // another project does.
    let names_unknown_cluster = |resource: &Resource| {
        !proven.contains(resource.path.as_str())
            && resource
                .marks
                .iter()
                .any(|mark| matches!(mark, Mark::Cluster(_)))
    };
    let is_network_ours_alone = cluster.owns_network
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
                Some(user) => {
                    Verdict::Keep(format!("it is used by {}, which is not deleted", user.id()))
                }
                None => Verdict::Delete,
            }),
            (true, true) => Some(Verdict::Keep(
                "its load balancer also serves machines that are not this cluster's".into(),
            )),
            (false, true) if cluster.owns_network && nearby.contains(path) => Some(Verdict::Keep(
                "it is in this cluster's network, but serves machines that are not this cluster's"
                    .into(),
            )),
            (false, false) if nearby.contains(path) => Some(Verdict::Keep(
                "it is in this cluster's network, and nothing shows which cluster created it"
                    .into(),
            )),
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
mod tests;
