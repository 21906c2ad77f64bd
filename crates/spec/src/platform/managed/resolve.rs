//! Resolves the fields of a managed cluster. `check_fields` has already refused the fields that
//! don't apply to one.

use std::collections::BTreeMap;

use ipnet::Ipv4Net;

use super::{GROUP_LABEL, Managed, Pool};
use crate::asset::Architecture;
use crate::diagnostic::{Code, Diagnostics};
use crate::group::{Group, Role};
use crate::manifest::Field;
use crate::platform::regional::{self, plain_name};
use crate::platform::{Inputs, Platform, PlatformSettings, Resolved};

/// A node pool may not set a label whose key contains one of these.
const RESERVED_LABELS: [&str; 5] = [
    "kubernetes.io/",
    "k8s.io/",
    "eks.amazonaws.com/",
    "kubernetes.azure.com/",
    GROUP_LABEL,
];
/// A connection to a public endpoint never comes from these ranges.
const PRIVATE_RANGES: [&str; 6] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.168.0.0/16",
];

/// The parts of resolving a managed cluster that differ from one service to the next.
pub(crate) struct Service {
    pub platform: Platform,
    /// Fills in the cluster's location and subnets. The location starts as the lockfile has it.
    pub read_network: fn(&Inputs, &mut Managed, &mut Diagnostics),
    /// Checks `kubernetesApiAccess`, if that restricts the API. A problem is reported with the
    /// given code.
    pub check_api_access: fn(&Field, &Managed, Code, &mut Diagnostics),
    /// Reads a group's `spec`.
    pub read_machines: fn(&Field, &Managed, &mut Diagnostics) -> Machines,
}

/// What a pool's machines are, and where they run.
pub(crate) struct Machines {
    pub machine_type: String,
    pub architecture: Architecture,
    pub zones_or_subnets: Vec<String>,
}

impl Service {
    /// Returns the cluster's settings, with a node pool for each of `groups`.
    pub fn resolve(
        &self,
        inputs: &Inputs,
        groups: &[(Group, Field)],
        diagnostics: &mut Diagnostics,
    ) -> Resolved {
        let mut cluster = Managed {
            location: inputs.running.cloned().unwrap_or_default(),
            ..Managed::default()
        };
        (self.read_network)(inputs, &mut cluster, diagnostics);
        cluster.api_access = api_access(self, inputs, &cluster, diagnostics);
        cluster.pools = groups
            .iter()
            .map(|(group, spec)| pool(self, group, spec, &cluster, diagnostics))
            .collect();
        Resolved {
            settings: PlatformSettings::Managed(cluster),
            api_name: None,
        }
    }
}

pub(crate) fn refuse_second_subnet(
    platform: Platform,
    inputs: &Inputs,
    diagnostics: &mut Diagnostics,
) {
    if let Some(second) = inputs.root.get("spec.subnets").items().get(1) {
        second
            .invalid(
                diagnostics,
                format!("a cluster on {platform} can have only one subnet"),
            )
            .hint("remove it");
    }
}

/// The field's value, if it is an IPv4 range.
pub(crate) fn range_in(field: &Field) -> Option<Ipv4Net> {
    field.text()?.parse().ok()
}

pub(crate) fn is_private(range: Ipv4Net) -> bool {
    PRIVATE_RANGES.iter().any(|private| {
        private
            .parse::<Ipv4Net>()
            .is_ok_and(|private| private.contains(&range))
    })
}

/// The ranges that may reach the API, or none if everybody may.
fn api_access(
    service: &Service,
    inputs: &Inputs,
    cluster: &Managed,
    diagnostics: &mut Diagnostics,
) -> Vec<Ipv4Net> {
    let platform = service.platform;
    let list = inputs.root.get("spec.kubernetesApiAccess");
    regional::check_ranges(&list, diagnostics);
    for item in list
        .items()
        .iter()
        .filter(|item| item.text().is_some_and(|text| text.contains(':')))
    {
        item.report(
            diagnostics,
            Code::Unsupported,
            format!(
                "{}: the API on {platform} has only an IPv4 address",
                item.path
            ),
        )
        .hint("remove it");
    }
    let ranges: Vec<Ipv4Net> = list.items().iter().filter_map(range_in).collect();
    if ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0) {
        return Vec::new();
    }
    // The manifest of a cluster that exists must stay usable, so that the cluster can be repaired.
    let code = if inputs.is_new {
        Code::Invalid
    } else {
        Code::Risky
    };
    if ranges.iter().all(|range| is_private(*range)) {
        let message = format!(
            "{} has only private ranges, and Windlass reaches the API at its public address",
            list.path
        );
        list.report(diagnostics, code, message)
            .hint("add the public address from which you connect, as a /32");
    }
    (service.check_api_access)(&list, cluster, code, diagnostics);
    ranges
}

fn pool(
    service: &Service,
    group: &Group,
    spec: &Field,
    cluster: &Managed,
    diagnostics: &mut Diagnostics,
) -> Pool {
    let platform = service.platform;
    if group.role == Role::ControlPlane {
        spec.get("role")
            .report(
                diagnostics,
                Code::Unsupported,
                format!("{platform} runs the control plane itself"),
            )
            .hint("remove the group");
    }
    if let Err(cause) = plain_name(&group.name, 56) {
        spec.report(
            diagnostics,
            Code::Invalid,
            format!("on {platform}, the name {cause}"),
        );
    }
    let machines = (service.read_machines)(spec, cluster, diagnostics);
    let mut labels = BTreeMap::from([(GROUP_LABEL.to_owned(), group.name.clone())]);
    for (key, value) in spec.get("nodeLabels").entries() {
        if RESERVED_LABELS
            .iter()
            .any(|reserved| key.contains(reserved))
        {
            value
                .invalid(
                    diagnostics,
                    format!("{platform} does not allow a node pool to set this label"),
                )
                .hint(format!(
                    "remove it; to select a group's nodes, use the label {GROUP_LABEL}"
                ));
        }
        labels.insert(key.clone(), value.text().unwrap_or_default());
    }
    Pool {
        name: group.name.clone(),
        size: group.size,
        max_size: group.max_size,
        machine_type: machines.machine_type,
        architecture: machines.architecture,
        zones_or_subnets: machines.zones_or_subnets,
        labels,
        taints: group.taints.clone(),
        spec: spec.normalized("InstanceGroup"),
    }
}
