//! The fields of a cluster that its cloud runs. The field check has refused all others.

use ipnet::Ipv4Net;

use super::field::Field;
use super::network::overlap;
use super::regional::{self, Common, plain_name};
use super::{aws, check_word, gce};
use crate::asset::Architecture;
use crate::aws::SubnetKind;
use crate::cluster::{Cloud, Group, Role};
use crate::diagnostic::{Code, Diagnostics};
use crate::managed::{EksAddons, GROUP_LABEL, Managed, Pool};

const SUBSCRIPTION: &str = "cloudConfig.azure.subscriptionId";
/// No cloud lets a pool set a label of these.
const RESERVED: [&str; 5] = [
    "kubernetes.io/",
    "k8s.io/",
    "eks.amazonaws.com/",
    "kubernetes.azure.com/",
    GROUP_LABEL,
];
/// AKS refuses these as the range of a cluster's network, pods or Services.
const RESERVED_ON_AKS: [&str; 3] = ["172.30.0.0/16", "172.31.0.0/16", "192.0.2.0/24"];
/// No connection to a public endpoint comes from these.
const PRIVATE: [&str; 6] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.168.0.0/16",
];

pub(super) fn resolve(
    cloud: Cloud,
    common: &Common,
    groups: &[(Group, Field)],
    found: &mut Diagnostics,
) -> Managed {
    let (spec, place) = (
        common.root.get("spec"),
        common.running().cloned().unwrap_or_default(),
    );
    let mut own = Managed {
        place,
        zonal_subnets: Vec::new(),
        subnets: Vec::new(),
        pools: Vec::new(),
        api_access: Vec::new(),
        eks_addons: EksAddons::default(),
    };
    match cloud {
        Cloud::Eks => on_eks(&mut own, common, found),
        Cloud::Gke => {
            (own.place, own.subnets) = regional::google_place(common, found);
            regional::check_labels(&spec.get("cloudLabels"), found);
        }
        _ => {
            let is_id = |text: &str| {
                text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                    && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
            };
            let parse = |text: &str| {
                if is_id(text) {
                    Ok(text.to_owned())
                } else {
                    Err(format!("{text:?} is not a subscription's id"))
                }
            };
            own.place.project = spec
                .get(SUBSCRIPTION)
                .required(found)
                .parse_with(found, parse)
                .unwrap_or_default();
            own.subnets = regional::subnets(common, &mut own.place, found);
            common.keep_place(&own.place, SUBSCRIPTION, found);
            if common.lock.is_none() {
                check_ranges_on_aks(&spec, found);
            }
        }
    }
    if let Some(second) = spec
        .get("subnets")
        .items()
        .get(1)
        .filter(|_| cloud != Cloud::Eks)
    {
        second
            .invalid(found, format!("a cluster on {cloud} has one subnet"))
            .hint("remove it");
    }
    own.api_access = api_access(cloud, common, &own, found);
    own.pools = groups
        .iter()
        .map(|(group, spec)| pool(cloud, group, spec, &own, found))
        .collect();
    own
}

fn range_in(field: &Field) -> Option<Ipv4Net> {
    field.text()?.parse().ok()
}

fn is_private(range: Ipv4Net) -> bool {
    PRIVATE.iter().any(|private| {
        private
            .parse::<Ipv4Net>()
            .is_ok_and(|private| private.contains(&range))
    })
}

fn api_access(
    cloud: Cloud,
    common: &Common,
    cluster: &Managed,
    found: &mut Diagnostics,
) -> Vec<Ipv4Net> {
    let list = common.root.get("spec.kubernetesApiAccess");
    regional::check_ranges(&list, found);
    for item in list
        .items()
        .iter()
        .filter(|item| item.text().is_some_and(|text| text.contains(':')))
    {
        item.report(
            found,
            Code::Unsupported,
            format!("{}: the API on {cloud} has only an IPv4 address", item.path),
        )
        .hint("remove it");
    }
    let ranges: Vec<Ipv4Net> = list.items().iter().filter_map(range_in).collect();
    if ranges.is_empty() || ranges.iter().any(|range| range.prefix_len() == 0) {
        return Vec::new();
    }
    // The manifest of a cluster that exists must stay usable, so that the cluster can be repaired.
    let code = if common.lock.is_none() {
        Code::Invalid
    } else {
        Code::Risky
    };
    if ranges.iter().all(|range| is_private(*range)) {
        let message = format!(
            "{} has only private ranges, and Windlass reaches the API at its public address",
            list.path
        );
        list.report(found, code, message)
            .hint("add the public address from which you connect, as a /32");
    } else if cloud == Cloud::Eks {
        for item in list
            .items()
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
    if cloud == Cloud::Aks && cluster.subnets.iter().any(|subnet| !subnet.is_private) {
        let message = format!(
            "on aks, {} locks out the nodes of a Public subnet, which have addresses of their own",
            list.path
        );
        list.report(found, code, message)
            .hint("give the subnet `type: Private`, or use --topology private");
    }
    ranges
}

fn check_ranges_on_aks(spec: &Field, found: &mut Diagnostics) {
    let mut fields =
        Vec::from(["networkCIDR", "podCIDR", "serviceClusterIPRange"].map(|name| spec.get(name)));
    fields.extend(
        spec.get("subnets")
            .items()
            .iter()
            .map(|subnet| subnet.get("cidr")),
    );
    for field in &fields {
        let Some(range) = range_in(field) else {
            continue;
        };
        let overlaps = |reserved: &&&str| {
            reserved
                .parse()
                .is_ok_and(|reserved| overlap(range, reserved))
        };
        if let Some(reserved) = RESERVED_ON_AKS.iter().find(overlaps) {
            field
                .invalid(
                    found,
                    format!("{range} overlaps {reserved}, which AKS reserves"),
                )
                .hint("use another range");
        }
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

fn on_eks(own: &mut Managed, common: &Common, found: &mut Diagnostics) {
    let spec = common.root.get("spec");
    own.place.network_id = aws::id(&spec.get("networkID"), &["vpc"], found);
    (own.zonal_subnets, own.place.region) =
        aws::subnets(&spec, common.network, &mut own.place.assigned, found);
    common.keep_place(&own.place, "project", found);
    own.place.has_eks_addons |= common.lock.is_none();
    own.eks_addons = eks_addons(&spec.get("eksAddons"), own.place.has_eks_addons);
    let (list, subnets) = (spec.get("subnets"), &own.zonal_subnets);
    if !subnets.is_empty() && subnets.iter().all(|subnet| subnet.zone == subnets[0].zone) {
        list.invalid(found, "EKS needs subnets in two zones")
            .hint("add one");
    } else if own.place.network_id.is_some() && subnets.iter().any(|subnet| subnet.id.is_none()) {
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
    let range = common.network.services;
    if services.is_set() && (!range.addr().is_private() || !(12..=24).contains(&range.prefix_len()))
    {
        services.invalid(
            found,
            "EKS takes a /24 or more, up to a /12, of 10.0.0.0/8, 172.16.0.0/12 or 192.168.0.0/16",
        );
    }
}

fn pool(
    cloud: Cloud,
    group: &Group,
    spec: &Field,
    cluster: &Managed,
    found: &mut Diagnostics,
) -> Pool {
    if group.role == Role::ControlPlane {
        spec.get("role")
            .report(
                found,
                Code::Unsupported,
                format!("{cloud} runs the control plane itself"),
            )
            .hint("remove the group");
    }
    if let Err(cause) = plain_name(&group.name, 56) {
        spec.report(
            found,
            Code::Invalid,
            format!("on {cloud}, the name {cause}"),
        );
    }
    let (given, zones) = (spec.get("machineType").word(), spec.get("zones"));
    let (machine_type, places) = match cloud {
        Cloud::Eks => (
            given.unwrap_or("t3.medium".into()),
            aws::subnets_of(
                &spec.get("subnets"),
                Some(Role::Node),
                &cluster.zonal_subnets,
                found,
            ),
        ),
        Cloud::Gke => (
            given.unwrap_or("e2-medium".into()),
            regional::google_zones(&zones, Role::Node, &cluster.place.region, found),
        ),
        _ => {
            zones
                .items()
                .iter()
                .for_each(|zone| check_word(zone, "1 2 3", found));
            (given.unwrap_or("Standard_D2ds_v5".into()), zones.texts())
        }
    };
    let architecture = match cloud {
        Cloud::Eks => aws::architecture_of(&machine_type),
        _ => {
            regional::subnet_of(&spec.get("subnets"), &cluster.subnets, found);
            if cloud == Cloud::Gke {
                gce::architecture_of(&machine_type)
            } else {
                Architecture::Amd64
            }
        }
    };
    if cluster
        .zonal_subnets
        .iter()
        .any(|own| own.kind == SubnetKind::Utility && places.contains(&own.name))
    {
        spec.get("subnets")
            .invalid(found, "a Utility subnet is for balancers and NAT")
            .hint("name Public or Private ones");
    }
    let mut labels = [(GROUP_LABEL.to_owned(), group.name.clone())]
        .into_iter()
        .collect::<std::collections::BTreeMap<_, _>>();
    for (key, value) in spec.get("nodeLabels").entries() {
        if RESERVED.iter().any(|reserved| key.contains(reserved)) {
            value
                .invalid(found, format!("{cloud} lets no pool set this label"))
                .hint(format!("each node has {GROUP_LABEL}"));
        }
        labels.insert(key.clone(), value.text().unwrap_or_default());
    }
    let (name, taints) = (group.name.clone(), group.taints.clone());
    Pool {
        name,
        size: group.size,
        max_size: group.max_size,
        machine_type,
        architecture,
        places,
        labels,
        taints,
        spec: spec.normal("InstanceGroup"),
    }
}
