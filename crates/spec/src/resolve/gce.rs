//! The fields for Google Compute Engine, and the checks that need no call to it.

use std::collections::BTreeSet;

use super::field::Field;
use super::regional::{self, Common, plain_name};
use super::{assets, check_word, machine};
use crate::addons::PodNetwork;
use crate::asset::Architecture;
use crate::catalog;
use crate::cluster::{Cloud, Group, Role};
use crate::diagnostic::{Code, Diagnostics};
use crate::gce::{Fleet, Gce};
use crate::names::check_dns_name;
use crate::place::{DnsZone, Place, RegionalSubnet, Share};

const DISKS: &str = "pd-standard pd-balanced pd-ssd pd-extreme hyperdisk-balanced";
const ARM: [&str; 4] = ["t2a", "c4a", "n4a", "a4x"];
const HYPERDISK_ONLY: [&str; 12] = [
    "c4", "c4a", "c4d", "n4", "n4a", "n4d", "m4", "x4", "h4d", "a4", "a4x", "g4",
];
const REGISTRIES: [&str; 3] = ["*.pkg.dev", "gcr.io", "*.gcr.io"];
/// Up to so many nodes, a control plane has so many processors. These and the disks' sizes follow Kubernetes' own scripts.
const PROCESSORS: [(u32, u32); 5] = [(10, 2), (50, 4), (100, 8), (500, 16), (u32::MAX, 32)];
/// Likewise, in GiB: its root disk, and each of etcd's.
const SIZES: [(u32, [u32; 2]); 3] = [(500, [64, 20]), (3000, [100, 100]), (u32::MAX, [500, 200])];
/// In one zone's managed group.
const MOST_MACHINES: u32 = 2000;
/// What a machine's name, of 63 characters, leaves for its group's.
const LONGEST_NAME: usize = 48;
/// An instance takes 64 labels, and Windlass sets up to 8.
const MOST_LABELS: usize = 56;

fn by_nodes<T: Copy>(table: &[(u32, T)], nodes: u32) -> T {
    table[table.partition_point(|(most, _)| *most < nodes)].1
}

fn series(machine_type: &str) -> &str {
    machine_type.split('-').next().unwrap_or_default()
}

pub(super) fn architecture_of(machine_type: &str) -> Architecture {
    if ARM.contains(&series(machine_type)) {
        Architecture::Arm64
    } else {
        Architecture::Amd64
    }
}

pub(super) fn resolve(
    common: &Common,
    groups: &mut [(Group, Field)],
    ssh_keys: Vec<String>,
    found: &mut Diagnostics,
) -> Gce {
    let (spec, (mut place, subnets)) = (
        common.root.get("spec"),
        regional::google_place(common, found),
    );
    if common.running().is_none() {
        place.image = catalog::images()
            .iter()
            .find(|own| own.cloud == Cloud::Gce)
            .and_then(|own| own.source.clone())
            .unwrap_or_default();
    }
    place.most_nodes = place.most_nodes.max(common.most_nodes);
    let endpoint = spec
        .get("cloudConfig.gceAPIEndpoint")
        .parse_with(found, assets::parse_url);
    place.endpoint = endpoint.map(|url| format!("{}/", url.trim_end_matches('/')));
    let fleets: Vec<Fleet> = groups
        .iter_mut()
        .filter_map(|(group, own)| fleet(group, [own, &spec], &subnets, &place, found))
        .collect();
    check_room(common, &subnets, &fleets, found);
    check_disks(&spec, &fleets, found);
    ["kubernetesApiAccess", "sshAccess", "nodePortAccess"]
        .iter()
        .for_each(|name| regional::check_ranges(&spec.get(name), found));
    regional::check_labels(&spec.get("cloudLabels"), found);

    let account = spec.get("cloudConfig.gceServiceAccount");
    match account.word() {
        Some(text) if text != "default" && !text.contains('@') => {
            account.invalid(found, "it is an address, or `default`");
        }
        Some(_) => {
            let message = "with one service account for all machines, every worker can read the cluster's keys".into();
            account
                .report(found, Code::Risky, message)
                .hint("remove it, and each role gets its own");
        }
        None => {}
    }
    let balancer = spec.get("api.loadBalancer");
    check_word(&balancer.get("type"), "Public Internal", found);
    for (field, cause) in [
        (spec.get("api.dns"), "the API is behind a balancer"),
        (
            balancer.get("subnets"),
            "the balancer is in the control planes' subnet",
        ),
    ] {
        if field.is_set() {
            field
                .report(
                    found,
                    Code::NoEffect,
                    format!("{} has no effect: on GCE {cause}", field.path),
                )
                .hint("remove it");
        }
    }
    Gce {
        has_internal_balancer: balancer.get("type").text().as_deref() == Some("Internal"),
        api_name: dns(common.root, &mut place, found),
        agents: assets::agents(&spec, found),
        service_account: account.word(),
        etcd_size: by_nodes(&SIZES, place.most_nodes)[1],
        groups: fleets,
        place,
        subnets,
        ssh_keys,
    }
}

/// Sets the zone, and returns the API's name.
fn dns(root: &Field, place: &mut Place, found: &mut Diagnostics) -> Option<String> {
    let (name, [kind, zone, public]) = (
        root.get("metadata.name").text()?,
        ["topology.dns.type", "dnsZone", "masterPublicName"].map(|path| root.get("spec").get(path)),
    );
    check_word(&kind, "Public Private None", found);
    let parent = name
        .split_once('.')
        .map(|(_, parent)| parent.to_owned())
        .filter(|parent| !format!(".{parent}").ends_with(".k8s.local"));
    let named = zone.parse_with(found, |text| {
        check_dns_name(text.trim_end_matches('.'), 253)
            .map(|()| text.trim_end_matches('.').to_owned())
    });
    let wanted = named
        .or(parent)
        .filter(|_| kind.text().as_deref() != Some("None"));
    place.dns = wanted.map(|name| DnsZone {
        name,
        is_private: kind.text().as_deref() == Some("Private"),
    });
    if let Some(field) = [&zone, &kind]
        .into_iter()
        .find(|own| place.dns.is_none() && own.word().is_some_and(|word| word != "None"))
    {
        field.report(
            found,
            Code::NoEffect,
            format!(
                "{} has no effect: this cluster gets no DNS record",
                field.path
            ),
        );
    }
    let given = public.parse_with(found, |text| {
        check_dns_name(text, 253).map(|()| text.to_owned())
    });
    // kOps writes the default name out, even where nothing resolves it.
    let default = format!("api.{name}");
    if place.dns.is_some() {
        given.or(Some(default))
    } else {
        given.filter(|own| *own != default)
    }
}

/// `specs` are the group's and the cluster's.
fn fleet(
    group: &mut Group,
    specs: [&Field; 2],
    subnets: &[RegionalSubnet],
    place: &Place,
    found: &mut Diagnostics,
) -> Option<Fleet> {
    let ([spec, cluster], is_worker) = (specs, group.role == Role::Node);
    if let Err(cause) = plain_name(&group.name, LONGEST_NAME) {
        spec.report(found, Code::Invalid, format!("on GCE, the name {cause}"));
    }
    let zones = regional::google_zones(&spec.get("zones"), group.role, &place.region, found);
    let shares = Share::divide(&zones, group.size, group.max_size);
    if !is_worker && (group.size, group.max_size, zones.len()) != (1, 1, 1) {
        spec.get(if zones.len() > 1 { "zones" } else { "minSize" })
            .invalid(
                found,
                "a control plane belongs to the zone of its etcd disk, so its group has size 1 and one zone",
            )
            .hint("make a group for each control plane");
    } else if shares[0].max_size > MOST_MACHINES {
        spec.get("zones")
            .invalid(
                found,
                format!("a group has at most {MOST_MACHINES} machines in a zone"),
            )
            .hint("add zones, or groups");
    }
    let default = if is_worker {
        "e2-medium".into()
    } else {
        format!("e2-standard-{}", by_nodes(&PROCESSORS, place.most_nodes))
    };
    let machine_type = spec
        .get("machineType")
        .parse_with(found, |text| plain_name(text, 63))
        .unwrap_or(default);
    let (architecture, image) = (architecture_of(&machine_type), spec.get("image"));
    let name = machine::image(
        &image,
        &image.word().unwrap_or(place.image.clone()),
        Cloud::Gce,
        (&machine_type, architecture),
        found,
    );
    if !matches!(
        name.split('/').collect::<Vec<_>>()[..],
        [_, _] | [_, "family", _]
    ) {
        image.invalid_with(
            found,
            format!("{name:?} is not PROJECT/NAME, PROJECT/family/NAME or a name of the catalog"),
            "`windlass get versions` lists those",
        );
    } else if name.starts_with("cos-cloud/")
        && architecture == Architecture::Arm64
        && !name.contains("arm64")
    {
        image.invalid(
            found,
            format!("the image is for amd64, and {machine_type} is arm64"),
        );
    }
    check_word(&spec.get("gcpProvisioningModel"), "STANDARD SPOT", found);
    regional::check_labels(&spec.get("cloudLabels"), found);
    check_label_count(specs, &group.name, found);
    spec.get("guestAccelerators")
        .items()
        .iter()
        .for_each(|own| own.require(&["acceleratorType", "acceleratorCount"], found));
    if spec
        .get("localSSDs")
        .count()
        .is_some_and(|count| count > 32)
    {
        spec.get("localSSDs")
            .invalid(found, "no machine takes more than 32");
    }
    let default = if HYPERDISK_ONLY.contains(&series(&machine_type)) {
        "hyperdisk-balanced"
    } else {
        "pd-balanced"
    };
    let root_type = disk_type(
        ["rootVolumeType", "rootVolumeIops", "rootVolumeThroughput"].map(|name| spec.get(name)),
        default,
        found,
    );
    let subnet = regional::subnet_of(&spec.get("subnets"), subnets, found)?.clone();
    if subnet.is_private && spec.get("associatePublicIp").flag() == Some(true) {
        spec.get("associatePublicIp")
            .invalid(found, "the group's subnet is private")
            .hint("remove it");
    }
    let fleet = Fleet {
        name: group.name.clone(),
        role: group.role,
        root_size: spec.get("rootVolumeSize").count().unwrap_or(if is_worker {
            128
        } else {
            by_nodes(&SIZES, place.most_nodes)[0]
        }),
        spec: spec.normal("InstanceGroup"),
        image: name,
        shares,
        machine_type,
        architecture,
        subnet,
        root_type,
    };
    group.architecture = Some(architecture);
    if cluster.get("iam.allowContainerRegistry").flag() == Some(true) {
        group.settings.cloud_registries = REGISTRIES.map(String::from).into();
    }
    if fleet.is_container_optimized() {
        fit_to_sealed_image(group, specs, found);
    }
    Some(fleet)
}

/// `specs` are the group's and the cluster's, whose labels its machines get together.
fn check_label_count(specs: [&Field; 2], group: &str, found: &mut Diagnostics) {
    let [of_group, of_cluster] = specs.map(|spec| spec.get("cloudLabels"));
    let mut keys = BTreeSet::new();
    for labels in [&of_group, &of_cluster] {
        keys.extend(labels.entries().iter().map(|(key, _)| key.to_lowercase()));
    }
    if keys.len() > MOST_LABELS {
        let field = if of_group.is_set() {
            of_group
        } else {
            of_cluster
        };
        field
            .invalid(
                found,
                format!(
                    "the machines of group {group} would get {} labels, and have room for {MOST_LABELS}",
                    keys.len()
                ),
            )
            .hint("remove some");
    }
}

/// Container-Optimized OS has a read-only root, no package manager, a containerd of its own, and perhaps no `nft`.
fn fit_to_sealed_image(group: &mut Group, specs: [&Field; 2], found: &mut Diagnostics) {
    let fields = ["packages", "updatePolicy"]
        .into_iter()
        .flat_map(|name| specs.map(|spec| spec.get(name)));
    for field in fields
        .filter(|own| own.word().is_some_and(|word| word != "external") || !own.items().is_empty())
    {
        field
            .invalid(
                found,
                format!(
                    "group {} runs Container-Optimized OS, which has no packages",
                    group.name
                ),
            )
            .hint("set it in other groups only");
    }
    for field in ["version", "packages", "runc"]
        .map(|name| specs[1].get("containerd").get(name))
        .iter()
        .filter(|own| own.is_set())
    {
        field.report(
            found,
            Code::NoEffect,
            format!(
                "{} has no effect on group {}, whose image has its own",
                field.path, group.name
            ),
        );
    }
    let settings = &mut group.settings;
    (settings.containerd.is_of_image, settings.update_policy) = (true, None);
    if group.architecture == Some(Architecture::Arm64) {
        // There the built-in one is made from a package of Debian's.
        settings
            .containerd
            .sandbox_image
            .get_or_insert("registry.k8s.io/pause:3.10".into());
    }
    let plugins = "/var/lib/kubelet/volumeplugins";
    let flags = [
        ("kube-proxy", "proxy-mode", "iptables"),
        ("kubelet", "volume-plugin-dir", plugins),
        ("kube-controller-manager", "flex-volume-plugin-dir", plugins),
    ];
    for (unit, flag, value) in flags
        .into_iter()
        .take(if group.role == Role::Node { 2 } else { 3 })
    {
        settings
            .component_mut(unit)
            .flags
            .entry(flag.into())
            .or_insert(value.into());
    }
}

fn disk_type(
    [kind, iops, throughput]: [Field; 3],
    default: &str,
    found: &mut Diagnostics,
) -> String {
    check_word(&kind, DISKS, found);
    let kind = kind.word().unwrap_or(default.into());
    for (field, fits) in [
        (iops, kind.starts_with("hyperdisk") || kind == "pd-extreme"),
        (throughput, kind.starts_with("hyperdisk")),
    ] {
        if field.is_set() && !fits {
            field
                .invalid(found, format!("a disk of type {kind} has no such setting"))
                .hint("remove it, or use hyperdisk-balanced");
        }
    }
    kind
}

fn check_disks(spec: &Field, fleets: &[Fleet], found: &mut Diagnostics) {
    let members: Vec<Field> = spec
        .get("etcdClusters")
        .items()
        .iter()
        .flat_map(|own| own.get("etcdMembers").items())
        .collect();
    for member in &members {
        disk_type(
            ["volumeType", "volumeIops", "volumeThroughput"].map(|name| member.get(name)),
            "pd-ssd",
            found,
        );
        member
            .get("name")
            .parse_with(found, |name| plain_name(name, 63));
    }
    for fleet in fleets.iter().filter(|own| {
        own.role == Role::ControlPlane && HYPERDISK_ONLY.contains(&series(&own.machine_type))
    }) {
        let own: Vec<&Field> = members
            .iter()
            .filter(|own| own.get("instanceGroup").text().as_ref() == Some(&fleet.name))
            .collect();
        let unfit = own
            .iter()
            .map(|member| member.get("volumeType"))
            .find(|kind| kind.word().is_none_or(|word| word.starts_with("pd-")));
        if let Some(field) = unfit.or(own.is_empty().then(|| spec.get("etcdClusters"))) {
            let message = format!(
                "{} can't attach the persistent disks that etcd gets by default",
                fleet.machine_type
            );
            field
                .report(found, Code::Risky, message)
                .hint("give each of its etcdMembers the volumeType hyperdisk-balanced");
        }
    }
}

fn check_room(
    common: &Common,
    subnets: &[RegionalSubnet],
    fleets: &[Fleet],
    found: &mut Diagnostics,
) {
    let list = common.root.get("spec.subnets");
    if common.network.provider == PodNetwork::Gce && subnets.len() > 1 {
        list.invalid(found, "the pods' alias ranges belong to one subnet")
            .hint("keep one, or use another pod network");
    }
    for (subnet, range) in subnets.iter().filter_map(|own| Some((own, own.range?))) {
        let most: u64 = fleets
            .iter()
            .filter(|own| own.subnet == *subnet)
            .flat_map(|own| &own.shares)
            .map(|own| u64::from(own.max_size))
            .sum();
        // Google keeps four addresses.
        let room = (1u64 << (32 - range.prefix_len())).saturating_sub(4);
        if most > room {
            list.invalid(
                found,
                format!("{range} fits {room} nodes, and its groups have up to {most}"),
            )
            .hint("give it a larger cidr that holds this one");
        }
    }
}
