//! Clusters on Amazon EKS.

use super::aws::{self, SubnetKind};
use super::definition::{Definition, NetworkRules, NewClusterRules};
use super::managed::{self, Machines, Managed, Service};
use super::managed::{EksAddons, is_private, range_in};
use super::{Inputs, Platform};
use crate::diagnostic::{Code, Diagnostics};
use crate::group::Role;
use crate::manifest::Field;
use crate::network::{DEFAULT_NODE_RANGE, PodNetwork};

pub(super) static DEFINITION: Definition = managed::definition(
    "EKS",
    |inputs, groups, found| Some(SERVICE.resolve(inputs, groups, found)),
    NetworkRules {
        default_node_range: DEFAULT_NODE_RANGE,
        default_pod_network: PodNetwork::Cni,
        has_pod_range: false,
    },
    NewClusterRules {
        has_zonal_subnets: true,
        machine_type: None,
        restricted_api_needs_private_nodes: false,
        check_location: aws::check_location,
    },
);

const SERVICE: Service = Service {
    platform: Platform::Eks,
    read_network,
    check_api_access,
    read_machines,
};

fn read_network(inputs: &Inputs, cluster: &mut Managed, found: &mut Diagnostics) {
    let spec = inputs.root.get("spec");
    cluster.location.network_id = aws::resolve::id(&spec.get("networkID"), &["vpc"], found);
    (cluster.zonal_subnets, cluster.location.region) =
        aws::resolve::subnets(&spec, inputs.network, &mut cluster.location.assigned, found);
    inputs.keep_location(&cluster.location, "project", found);
    cluster.location.has_eks_addons |= inputs.is_new;
    cluster.eks_addons = eks_addons(&spec.get("eksAddons"), cluster.location.has_eks_addons);
    let list = spec.get("subnets");
    let subnets = &cluster.zonal_subnets;
    if !subnets.is_empty() && subnets.iter().all(|subnet| subnet.zone == subnets[0].zone) {
        list.invalid(found, "EKS needs subnets in two zones")
            .hint("add one");
    } else if cluster.location.network_id.is_some()
        && subnets.iter().any(|subnet| subnet.id.is_none())
    {
        list.invalid(
            found,
            "in a borrowed VPC, the subnets of a cluster on EKS are borrowed too",
        )
        .hint("give each its id");
    }
    if spec.get("podCIDR").is_set() {
        spec.get("podCIDR")
            .report(
                found,
                Code::Unsupported,
                "spec.podCIDR can't take effect on eks, where pods have addresses of the subnets"
                    .into(),
            )
            .hint("remove it");
    }
    let services = spec.get("serviceClusterIPRange");
    let range = inputs.network.services;
    if services.is_set() && (!range.addr().is_private() || !(12..=24).contains(&range.prefix_len()))
    {
        services.invalid(
            found,
            "EKS takes a /24 or more, up to a /12, of 10.0.0.0/8, 172.16.0.0/12 or 192.168.0.0/16",
        );
    }
}

fn eks_addons(section: &Field, default: bool) -> EksAddons {
    let is_on = |name: &str| section.get(name).flag().unwrap_or(default);
    let preinstalled = ["vpcCNI", "kubeProxy", "coreDNS"].map(|name| section.get(name));
    let undecided = preinstalled
        .iter()
        .filter(|field| !default && field.flag().is_none());
    EksAddons {
        vpc_cni: is_on("vpcCNI"),
        kube_proxy: is_on("kubeProxy"),
        core_dns: is_on("coreDNS"),
        ebs_csi_driver: is_on("ebsCSIDriver"),
        undecided: undecided.map(|field| field.path.clone()).collect(),
    }
}

fn check_api_access(list: &Field, _: &Managed, code: Code, found: &mut Diagnostics) {
    let items = list.items();
    // A list of only private ranges has already been reported as a whole.
    if items.iter().filter_map(range_in).all(is_private) {
        return;
    }
    for item in items
        .iter()
        .filter(|item| range_in(item).is_some_and(is_private))
    {
        item.report(
            found,
            code,
            format!("{}: EKS takes only public ranges", item.path),
        )
        .hint("remove it; the nodes use the private endpoint, which this list does not limit");
    }
}

fn read_machines(spec: &Field, cluster: &Managed, found: &mut Diagnostics) -> Machines {
    let machine_type = spec.get("machineType").word().unwrap_or("t3.medium".into());
    let list = spec.get("subnets");
    let subnets = &cluster.zonal_subnets;
    let chosen = aws::resolve::subnets_of(&list, Some(Role::Node), subnets, found);
    if subnets
        .iter()
        .any(|subnet| subnet.kind == SubnetKind::Utility && chosen.contains(&subnet.name))
    {
        list.invalid(found, "a Utility subnet is for balancers and NAT")
            .hint("name Public or Private ones");
    }
    Machines {
        architecture: aws::resolve::architecture_of(&machine_type),
        machine_type,
        zones_or_subnets: chosen,
    }
}
