//! The kinds of resource that cloud-provider-gcp and ingress-gce make, and how they name and
//! describe them.

use std::collections::BTreeSet;

use serde_json::Value;
use windlass_plan::ResourceId;
use windlass_terraform::json::text_or_empty;

use crate::names;

/// Which calls list all resources of a kind.
#[derive(Clone, Copy)]
pub(super) enum Listing {
    /// One aggregated list has all of them.
    Aggregated,
    /// They are all global.
    Global,
    /// The regional and the global ones are two collections of the API.
    Both,
    /// They are global, and are in the network's project, which may differ from the cluster's.
    OfNetworkProject,
}

/// A kind of resource in Compute Engine's API.
pub(super) struct Kind {
    /// The name that a plan shows.
    pub name: &'static str,
    /// The name that a URL has.
    pub collection: &'static str,
    pub listing: Listing,
    /// The fields by which it refers to other resources, each after a comma.
    pub fields: &'static str,
    /// The method that lists its members, and a JSON pointer to a member's instance.
    pub members: Option<(&'static str, &'static str)>,
}

const fn kind(
    name: &'static str,
    collection: &'static str,
    listing: Listing,
    fields: &'static str,
) -> Kind {
    Kind {
        name,
        collection,
        listing,
        fields,
        members: None,
    }
}

/// The kinds are in the order of deletion: each refers only to later kinds. The kinds that hold
/// instances come late, because they prove who owns the others.
pub(super) static KINDS: [Kind; 14] = [
    kind(
        "route",
        "routes",
        Listing::OfNetworkProject,
        ",network,nextHopInstance",
    ),
    kind(
        "firewall",
        "firewalls",
        Listing::OfNetworkProject,
        ",network",
    ),
    kind(
        "forwarding-rule",
        "forwardingRules",
        Listing::Both,
        ",network,target,backendService",
    ),
    kind("address", "addresses", Listing::Both, ",users"),
    kind(
        "target-http-proxy",
        "targetHttpProxies",
        Listing::Aggregated,
        ",urlMap",
    ),
    kind(
        "target-https-proxy",
        "targetHttpsProxies",
        Listing::Aggregated,
        ",urlMap,sslCertificates",
    ),
    kind(
        "ssl-certificate",
        "sslCertificates",
        Listing::Aggregated,
        "",
    ),
    kind(
        "url-map",
        "urlMaps",
        Listing::Aggregated,
        ",defaultService,pathMatchers",
    ),
    kind(
        "backend-service",
        "backendServices",
        Listing::Aggregated,
        ",backends,healthChecks",
    ),
    kind("health-check", "healthChecks", Listing::Aggregated, ""),
    kind(
        "target-pool",
        "targetPools",
        Listing::Aggregated,
        ",instances,healthChecks",
    ),
    kind("http-health-check", "httpHealthChecks", Listing::Global, ""),
    Kind {
        members: Some(("listNetworkEndpoints", "/networkEndpoint/instance")),
        ..kind(
            "network-endpoint-group",
            "networkEndpointGroups",
            Listing::Aggregated,
            ",network",
        )
    },
    Kind {
        members: Some(("listInstances", "/instance")),
        ..kind(
            "instance-group",
            "instanceGroups",
            Listing::Aggregated,
            ",network",
        )
    },
];

const ROUTE_DESCRIPTION: &str = "k8s-node-route";
/// The controllers' other descriptions are JSON objects with one of these keys.
const DESCRIPTION_KEYS: [&str; 4] = [
    "kubernetes.io/service-name",
    "kubernetes.io/ingress-name",
    "kubernetes.io/cluster-id",
    "cluster-uid",
];
const LONGEST_NAME: usize = 63;

/// The part of a URL from `projects/` on.
pub(super) fn path_of(url: &Value) -> Option<String> {
    let url = url.as_str()?;
    Some(url[url.find("projects/")?..].into())
}

fn collect_paths(value: &Value, paths: &mut BTreeSet<String>) {
    match value {
        Value::Array(all) => all.iter().for_each(|inner| collect_paths(inner, paths)),
        Value::Object(all) => all.values().for_each(|inner| collect_paths(inner, paths)),
        _ => paths.extend(path_of(value)),
    }
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A random id that a controller has put into a name. All resources that share one were created by
/// the same cluster.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Mark {
    Cluster(String),
    Service(String),
    Ingress(String),
}

/// The marks of the controllers' cluster id, which is in the ConfigMap `ingress-uid`. Some names
/// have only its first half.
pub(super) fn marks_of_cluster_id(id: &str) -> [Mark; 2] {
    [Mark::Cluster(id.into()), Mark::Cluster(format!("{id:.8}"))]
}

/// Finds the marks in a name.
///
/// Names also hold hashes of settings and of certificates, which look the same and are alike in all
/// clusters. So an id counts only in the positions where the controllers put one.
fn marks_in_name(name: &str) -> BTreeSet<Mark> {
    let parts: Vec<&str> = name.split('-').collect();
    let mut marks = BTreeSet::new();
    // A Service's load balancer is named `a` and the start of the Service's UID.
    if let [service]
    | [service, "hc"]
    | ["k8s", service, "http", "hc"]
    | ["k8s", "fw", service]
    | ["k8s", "fw", service, "deny"] = parts[..]
        && service.strip_prefix('a').is_some_and(|uid| is_hex(uid, 31))
    {
        marks.insert(Mark::Service(service.into()));
    }
    match parts[..] {
        ["k8s", .., "", id] if is_hex(id, 16) => marks.extend(marks_of_cluster_id(id)),
        ["k8s", id, "node" | "internal" | "external", ..] if is_hex(id, 16) => {
            marks.extend(marks_of_cluster_id(id))
        }
        ["k8s1", id, ..] if is_hex(id, 8) => marks.extend([Mark::Cluster(id.into())]),
        // A long name of an Ingress cuts the id off. Its URL maps, its address and its HTTP rule
        // are all cut at the same place.
        ["k8s", "um" | "rm" | "fw", ..] if name.len() == LONGEST_NAME && name.ends_with('0') => {
            marks.insert(Mark::Ingress(parts[2..].join("-")));
        }
        _ => {}
    }
    marks
}

/// A resource of one of the [`KINDS`], whoever has created it.
pub(super) struct Resource {
    pub kind: &'static Kind,
    /// Its URL from `projects/` on. All paths here have that form.
    pub path: String,
    pub description: String,
    /// The paths of its network, its instances and the other resources that it uses.
    pub references: BTreeSet<String>,
    /// The paths of the resources that use it. Only an address lists them.
    pub users: BTreeSet<String>,
    /// The controllers' ids that its name holds.
    pub marks: BTreeSet<Mark>,
}

impl Resource {
    pub fn new(kind: &'static Kind, listed: &Value) -> Self {
        let mut references = BTreeSet::new();
        for field in kind.fields.split(',').filter(|field| *field != "users") {
            collect_paths(&listed[field], &mut references);
        }
        let mut users = BTreeSet::new();
        collect_paths(&listed["users"], &mut users);
        Self {
            kind,
            path: path_of(&listed["selfLink"]).unwrap_or_default(),
            description: text_or_empty(&listed["description"]).into(),
            references,
            users,
            marks: marks_in_name(text_or_empty(&listed["name"])),
        }
    }

    /// Returns the resource's id in a plan. The name in it starts with the zone or region, because
    /// the same name is used in several.
    pub fn id(&self) -> ResourceId {
        match self.path.split('/').collect::<Vec<_>>()[..] {
            [.., "zones" | "regions", location, _, name] => {
                ResourceId::provider(self.kind.name, format!("{location}/{name}"))
            }
            _ => ResourceId::provider(
                self.kind.name,
                self.path.rsplit('/').next().unwrap_or_default(),
            ),
        }
    }

    /// Returns the cluster id in the description, if Windlass itself has created the resource.
    pub fn windlass_cluster_id(&self) -> Option<&str> {
        self.description.strip_prefix(names::ID)?.strip_prefix('=')
    }

    /// Whether any cluster's controller has created the resource. What an operator has made by hand
    /// stays, even if it leads to our nodes.
    pub fn is_made_by_controller(&self) -> bool {
        let description: Value = serde_json::from_str(&self.description).unwrap_or_default();
        let is_described = self.description == ROUTE_DESCRIPTION
            || DESCRIPTION_KEYS
                .iter()
                .any(|key| description[key].is_string());
        self.windlass_cluster_id().is_none() && (is_described || !self.marks.is_empty())
    }

    pub fn uses(&self, other: &Self) -> bool {
        self.references.contains(&other.path) || other.users.contains(&self.path)
    }

    /// Returns whether this resource must be deleted before `other`: because it uses `other`, or
    /// because they share a mark and `other` may be the proof of whose mark that is.
    pub fn goes_before(&self, other: &Self) -> bool {
        // Within a kind, the resource with fewer references goes first. One that refers to nothing
        // is proven only by the mark that it shares with the other.
        let rank = |resource: &Self| {
            (
                KINDS
                    .iter()
                    .position(|kind| kind.name == resource.kind.name),
                resource.references.len(),
            )
        };
        (self.uses(other) || !self.marks.is_disjoint(&other.marks)) && rank(self) < rank(other)
    }
}
