//! The fields for Google Compute Engine, and the checks that need no call to it.

use std::collections::BTreeSet;

use super::disks::{check_disks, disk_type, needs_hyperdisk};
use super::google::{self, architecture_of};
use super::{Gce, MachineGroup};
use crate::asset::Architecture;
use crate::catalog;
use crate::diagnostic::{Code, Diagnostics};
use crate::group::{Group, Role};
use crate::location::{CloudLocation, DnsZone, RegionalSubnet, ZoneSize};
use crate::manifest::Field;
use crate::manifest::readers::{agents, check_word, parse_url};
use crate::names::check_dns_name;
use crate::network::PodNetwork;
use crate::platform::inputs::resolve_image;
use crate::platform::regional::{self, plain_name};
use crate::platform::{Inputs, Platform, PlatformSettings, Resolved};

const REGISTRIES: [&str; 3] = ["*.pkg.dev", "gcr.io", "*.gcr.io"];
/// Up to so many nodes, a control plane has so many processors. These and the disks' sizes follow Kubernetes' own scripts.
const PROCESSORS: [(u32, u32); 5] = [(10, 2), (50, 4), (100, 8), (500, 16), (u32::MAX, 32)];
/// Up to so many nodes, a control plane's root disk and each etcd disk have these sizes, in GiB.
const SIZES: [(u32, [u32; 2]); 3] = [(500, [64, 20]), (3000, [100, 100]), (u32::MAX, [500, 200])];
/// Google's limit for the managed instance group of one zone.
const MAX_MACHINES: u32 = 2000;
/// What a machine's name, of 63 characters, leaves for its group's.
const LONGEST_NAME: usize = 48;
/// An instance takes 64 labels, and Windlass sets up to 8.
const MAX_LABELS: usize = 56;

fn by_nodes<T: Copy>(table: &[(u32, T)], nodes: u32) -> T {
    table[table.partition_point(|(most, _)| *most < nodes)].1
}

pub(super) fn resolve(
    inputs: &Inputs,
    groups: &mut [(Group, Field)],
    found: &mut Diagnostics,
) -> Option<Resolved> {
    let spec = inputs.root.get("spec");
    let (mut location, subnets) = google::resolve_location(inputs, found);
    if inputs.running.is_none() {
        location.image = catalog::default_image(Platform::Gce);
    }
    location.max_nodes = location.max_nodes.max(inputs.max_nodes);
    let endpoint = spec
        .get("cloudConfig.gceAPIEndpoint")
        .parse_with(found, parse_url);
    location.endpoint = endpoint.map(|url| format!("{}/", url.trim_end_matches('/')));
    let machine_groups: Vec<MachineGroup> = groups
        .iter_mut()
        .filter_map(|(group, group_spec)| {
            machine_group(group, [group_spec, &spec], &subnets, &location, found)
        })
        .collect();
    check_room(inputs, &subnets, &machine_groups, found);
    check_disks(&spec, &machine_groups, found);
    ["kubernetesApiAccess", "sshAccess", "nodePortAccess"]
        .iter()
        .for_each(|name| regional::check_ranges(&spec.get(name), found));
    google::check_labels(&spec.get("cloudLabels"), found);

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
    let load_balancer = spec.get("api.loadBalancer");
    check_word(&load_balancer.get("type"), "Public Internal", found);
    for (field, cause) in [
        (spec.get("api.dns"), "the API is behind a balancer"),
        (
            load_balancer.get("subnets"),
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
    let settings = Gce {
        has_internal_load_balancer: load_balancer.get("type").text().as_deref() == Some("Internal"),
        api_name: dns(inputs.root, &mut location, found),
        agents: agents(&spec, found),
        service_account: account.word(),
        etcd_size: by_nodes(&SIZES, location.max_nodes)[1],
        groups: machine_groups,
        location,
        subnets,
        ssh_keys: inputs.ssh_keys.to_vec(),
    };
    Some(Resolved {
        api_name: settings.api_name.clone(),
        settings: PlatformSettings::Gce(settings),
    })
}

/// Sets the zone, and returns the API's name.
fn dns(root: &Field, location: &mut CloudLocation, found: &mut Diagnostics) -> Option<String> {
    let name = root.get("metadata.name").text()?;
    let kind = root.get("spec.topology.dns.type");
    let zone = root.get("spec.dnsZone");
    let public = root.get("spec.masterPublicName");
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
    location.dns = wanted.map(|name| DnsZone {
        name,
        is_private: kind.text().as_deref() == Some("Private"),
    });
    if let Some(field) = [&zone, &kind]
        .into_iter()
        .find(|field| location.dns.is_none() && field.word().is_some_and(|word| word != "None"))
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
    if location.dns.is_some() {
        given.or(Some(default))
    } else {
        given.filter(|name| *name != default)
    }
}

/// `specs` are the group's and the cluster's.
fn machine_group(
    group: &mut Group,
    specs: [&Field; 2],
    subnets: &[RegionalSubnet],
    location: &CloudLocation,
    found: &mut Diagnostics,
) -> Option<MachineGroup> {
    let [spec, cluster] = specs;
    let is_worker = group.role == Role::Node;
    if let Err(cause) = plain_name(&group.name, LONGEST_NAME) {
        spec.report(found, Code::Invalid, format!("on GCE, the name {cause}"));
    }
    let zones = google::zones_of(&spec.get("zones"), group.role, &location.region, found);
    let zone_sizes = ZoneSize::divide(&zones, group.size, group.max_size);
    if !is_worker && (group.size, group.max_size, zones.len()) != (1, 1, 1) {
        spec.get(if zones.len() > 1 { "zones" } else { "minSize" })
            .invalid(
                found,
                "a control plane belongs to the zone of its etcd disk, so its group has size 1 and one zone",
            )
            .hint("make a group for each control plane");
    } else if zone_sizes[0].max_size > MAX_MACHINES {
        spec.get("zones")
            .invalid(
                found,
                format!("a group has at most {MAX_MACHINES} machines in a zone"),
            )
            .hint("add zones, or groups");
    }
    let default = if is_worker {
        "e2-medium".into()
    } else {
        format!("e2-standard-{}", by_nodes(&PROCESSORS, location.max_nodes))
    };
    let machine_type = spec
        .get("machineType")
        .parse_with(found, |text| plain_name(text, 63))
        .unwrap_or(default);
    let architecture = architecture_of(&machine_type);
    let image = spec.get("image");
    let name = resolve_image(
        &image,
        &image.word().unwrap_or(location.image.clone()),
        Platform::Gce,
        &machine_type,
        architecture,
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
    google::check_labels(&spec.get("cloudLabels"), found);
    check_label_count(specs, &group.name, found);
    spec.get("guestAccelerators")
        .items()
        .iter()
        .for_each(|accelerator| {
            accelerator.require(&["acceleratorType", "acceleratorCount"], found)
        });
    if spec
        .get("localSSDs")
        .count()
        .is_some_and(|count| count > 32)
    {
        spec.get("localSSDs")
            .invalid(found, "no machine takes more than 32");
    }
    let default = if needs_hyperdisk(&machine_type) {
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
    let machine_group = MachineGroup {
        name: group.name.clone(),
        role: group.role,
        root_size: spec.get("rootVolumeSize").count().unwrap_or(if is_worker {
            128
        } else {
            by_nodes(&SIZES, location.max_nodes)[0]
        }),
        spec: spec.normal("InstanceGroup"),
        image: name,
        zone_sizes,
        machine_type,
        architecture,
        subnet,
        root_type,
    };
    group.architecture = Some(architecture);
    if cluster.get("iam.allowContainerRegistry").flag() == Some(true) {
        group.settings.cloud_registries = REGISTRIES.map(String::from).into();
    }
    if machine_group.is_container_optimized() {
        fit_to_container_optimized_os(group, specs, found);
    }
    Some(machine_group)
}

/// `specs` are the group's and the cluster's, whose labels its machines get together.
fn check_label_count(specs: [&Field; 2], group: &str, found: &mut Diagnostics) {
    let [of_group, of_cluster] = specs.map(|spec| spec.get("cloudLabels"));
    let mut keys = BTreeSet::new();
    for labels in [&of_group, &of_cluster] {
        keys.extend(labels.entries().iter().map(|(key, _)| key.to_lowercase()));
    }
    if keys.len() > MAX_LABELS {
        let field = if of_group.is_set() {
            of_group
        } else {
            of_cluster
        };
        field
            .invalid(
                found,
                format!(
                    "the machines of group {group} would get {} labels, and have room for {MAX_LABELS}",
                    keys.len()
                ),
            )
            .hint("remove some");
    }
}

/// Container-Optimized OS has a read-only root, no package manager, a containerd of its own, and perhaps no `nft`.
fn fit_to_container_optimized_os(group: &mut Group, specs: [&Field; 2], found: &mut Diagnostics) {
    let fields = ["packages", "updatePolicy"]
        .into_iter()
        .flat_map(|name| specs.map(|spec| spec.get(name)));
    for field in fields.filter(|field| {
        field.word().is_some_and(|word| word != "external") || !field.items().is_empty()
    }) {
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
        .filter(|field| field.is_set())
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
    settings.containerd.is_of_image = true;
    settings.update_policy = None;
    if group.architecture == Some(Architecture::Arm64) {
        // On arm64 the built-in pause image is made from a Debian package, which this system does not have.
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

fn check_room(
    inputs: &Inputs,
    subnets: &[RegionalSubnet],
    machine_groups: &[MachineGroup],
    found: &mut Diagnostics,
) {
    let list = inputs.root.get("spec.subnets");
    if inputs.network.provider == PodNetwork::Gce && subnets.len() > 1 {
        list.invalid(found, "the pods' alias ranges belong to one subnet")
            .hint("keep one, or use another pod network");
    }
    for (subnet, range) in subnets
        .iter()
        .filter_map(|subnet| Some((subnet, subnet.range?)))
    {
        let most: u64 = machine_groups
            .iter()
            .filter(|machine_group| machine_group.subnet == *subnet)
            .flat_map(|machine_group| &machine_group.zone_sizes)
            .map(|zone| u64::from(zone.max_size))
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
