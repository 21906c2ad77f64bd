//! From a manifest to a [`Cluster`]: defaults, and the checks that span fields.

mod addons;
mod assets;
mod aws;
mod component;
mod containerd;
mod control_plane;
mod etcd;
mod field;
mod gce;
mod groups;
mod keys;
mod machine;
mod managed;
mod metal;
mod network;
mod regional;
mod rolling;
mod upkeep;
mod values;
mod version;

use std::collections::HashSet;
use std::net::IpAddr;

pub(crate) use addons::sections as addon_sections;
use field::Field;
use groups::{Base, Context};
pub(crate) use network::NODES as DEFAULT_NODES;

use crate::addons::Addons;
use crate::catalog::{self, Channel, ChannelName};
use crate::cluster::{Cloud, Cluster, Group, KeySettings, Local, Role};
use crate::diagnostic::{Code, Diagnostic, Diagnostics, Severity};
use crate::lock::Lock;
use crate::manifest::{Kind, Manifest, check_fields};
use crate::names::{ClusterName, KubernetesVersion, check_dns_name};

impl Manifest {
    /// Fills in the defaults and returns the cluster with its warnings, or all findings if one is an error.
    ///
    /// With the `lock` of a cluster that was applied, its values are the defaults, and changes that a running
    /// cluster can't take are errors.
    pub fn resolve(&self, lock: Option<&Lock>) -> Result<(Cluster, Diagnostics), Diagnostics> {
        self.resolve_in(lock, None)
    }

    /// With the channel that the manifest names, if that is a file. Without it, the catalog's version is the default.
    pub fn resolve_in(
        &self,
        lock: Option<&Lock>,
        file: Option<&Channel>,
    ) -> Result<(Cluster, Diagnostics), Diagnostics> {
        let mut found = self.check_documents();
        match resolve(self, lock, file, &mut found) {
            Some(cluster) if !found.has_errors() => Ok((cluster, found.tidied())),
            _ => Err(found.tidied()),
        }
    }

    fn check_documents(&self) -> Diagnostics {
        let (mut found, mut names) = (Diagnostics::default(), HashSet::new());
        let cluster = self
            .of_kind(Kind::Cluster)
            .next()
            .map(|cluster| cluster.name());
        // A group may be for any cloud until its cluster says which.
        let cloud = self
            .of_kind(Kind::Cluster)
            .find_map(|cluster| Field::root(cluster).get("spec.cloudProvider").text());
        let cloud = cloud.and_then(|name| serde_json::from_value(name.into()).ok());
        for document in self.documents() {
            check_fields(document, cloud, &mut found);
            let (kind, name, field) = (
                document.kind(),
                document.name(),
                Field::root(document).get("metadata.name"),
            );
            if kind == Kind::Cluster && names.iter().any(|(kind, _)| *kind == Kind::Cluster) {
                field
                    .invalid(&mut found, "a second Cluster")
                    .hint("give one cluster at a time");
            } else if !names.insert((kind, name.clone())) && !name.is_empty() {
                field
                    .invalid(
                        &mut found,
                        format!("there is another {kind} named {name:?}"),
                    )
                    .hint("rename one of the two");
            } else if let Some(((path, owner), cluster)) = document
                .owner()
                .zip(cluster.as_ref())
                .filter(|((_, owner), cluster)| owner != *cluster)
            {
                let message =
                    format!("{kind} {name:?} belongs to cluster {owner:?}, not to {cluster:?}");
                found
                    .add(document.report(Code::Invalid, &path, message))
                    .mention_placeholder(&owner.into());
            }
        }
        found
    }

    /// The findings about groups and keys whose cluster is elsewhere.
    pub(crate) fn check_parts(&self) -> Diagnostics {
        let mut found = self.check_documents();
        self.groups_alone(&mut found);
        keys::ssh_keys(self, &mut found);
        found
    }

    /// The groups as their own documents describe them. A listing must work even if the cluster fails the checks.
    pub fn groups(&self) -> Vec<Group> {
        self.groups_alone(&mut Diagnostics::default())
    }

    fn groups_alone(&self, found: &mut Diagnostics) -> Vec<Group> {
        let Some(document) = self.documents().first() else {
            return Vec::new();
        };
        let bases = [Role::ControlPlane, Role::Node]
            .map(|role| Base::new(&Field::nothing(document), role, Context::default(), found));
        groups::resolve(
            self,
            &bases,
            Context {
                is_on_aws: true,
                has_hosts: true,
                ..Context::default()
            },
            found,
        )
        .into_iter()
        .map(|(group, _)| group)
        .collect()
    }

    /// The channel that the `Cluster` names, if that is usable.
    pub fn channel(&self) -> ChannelName {
        let name = self
            .of_kind(Kind::Cluster)
            .find_map(|cluster| Field::root(cluster).get("spec.channel").word());
        name.and_then(|name| name.parse().ok()).unwrap_or_default()
    }

    /// The cloud that the `Cluster` names, or `local` if it names none that is known.
    pub fn cloud(&self) -> Cloud {
        let name = self
            .of_kind(Kind::Cluster)
            .find_map(|cluster| Field::root(cluster).get("spec.cloudProvider").word());
        name.and_then(|name| serde_json::from_value(name.into()).ok())
            .unwrap_or(Cloud::Local)
    }

    /// Where the keys go, which is known before the cluster has any group.
    pub fn key_settings(&self) -> Result<KeySettings, Diagnostics> {
        let mut found = Diagnostics::default();
        let settings = self
            .of_kind(Kind::Cluster)
            .next()
            .map(|cluster| keys::resolve(&Field::root(cluster).get("spec"), &mut found));
        if found.has_errors() {
            Err(found)
        } else {
            Ok(settings.unwrap_or_default())
        }
    }

    /// The warnings, if the manifest may be stored. Until the cluster is applied, that includes a `Cluster` whose
    /// groups are still to come, as kOps' users create them one file at a time.
    pub fn check(&self, lock: Option<&Lock>) -> Result<Diagnostics, Diagnostics> {
        let mut found = match self.resolve(lock) {
            Ok((_, warnings)) => return Ok(warnings),
            Err(found) => found,
        };
        for diagnostic in found
            .0
            .iter_mut()
            .filter(|diagnostic| lock.is_none() && diagnostic.code == Code::NoControlPlane)
        {
            diagnostic.severity = Severity::Warning;
        }
        if found.has_errors() {
            Err(found)
        } else {
            Ok(found)
        }
    }
}

fn resolve(
    manifest: &Manifest,
    lock: Option<&Lock>,
    file: Option<&Channel>,
    found: &mut Diagnostics,
) -> Option<Cluster> {
    let Some(root) = manifest.of_kind(Kind::Cluster).next().map(Field::root) else {
        found.add(Diagnostic::new(
            Code::Missing,
            "there is no document of kind Cluster",
        ));
        return None;
    };
    let spec = root.get("spec");
    let name: Option<ClusterName> = root.get("metadata.name").parse(found);
    let cloud = cloud(&spec.get("cloudProvider"), found);
    let channel = spec
        .get("channel")
        .word()
        .and(spec.get("channel").parse(found))
        .unwrap_or_default();
    let (version, is_portable) = version::resolve(
        &spec.get("kubernetesVersion"),
        cloud,
        (&channel, file),
        lock,
        found,
    );
    let (most_nodes, is_managed) = (
        groups::most_nodes(manifest),
        cloud.is_some_and(Cloud::is_managed),
    );
    let (network, mut assets) = (
        network::resolve(&spec, cloud, most_nodes, lock, found),
        assets::resolve(&spec, cloud, &version, lock, found),
    );
    let context = Context {
        is_local: cloud == Some(Cloud::Local),
        is_on_aws: cloud.is_none_or(|cloud| cloud == Cloud::Aws),
        has_hosts: cloud == Some(Cloud::Metal),
        pod_addresses: network::pod_addresses(&network),
        has_containerd_1: catalog::has_containerd_1(&version, &assets),
    };
    let mut bases =
        [Role::ControlPlane, Role::Node].map(|role| Base::new(&spec, role, context, found));
    let registry = assets::registry(&spec, &mut bases, found);
    control_plane::resolve(&mut bases[0].group.settings, &spec, &network, found);
    etcd::components(&mut bases[0].group.settings, &spec, found);
    let mut groups = groups::resolve(manifest, &bases, context, found);
    let on_aws = |name| aws::resolve(manifest, name, &spec, &network, &mut groups, lock, found);
    let aws = name
        .as_ref()
        .filter(|_| cloud == Some(Cloud::Aws))
        .map(on_aws);
    let mut ssh_keys = keys::ssh_keys(manifest, found);
    let common = regional::Common {
        root: &root,
        network: &network,
        most_nodes,
        lock,
    };
    let gce = (cloud == Some(Cloud::Gce))
        .then(|| gce::resolve(&common, &mut groups, std::mem::take(&mut ssh_keys), found));
    let managed = cloud
        .filter(|_| is_managed)
        .map(|cloud| managed::resolve(cloud, &common, &groups, found));
    let metal = context
        .has_hosts
        .then(|| metal::resolve(&spec, &network, &mut groups, found));
    assets.skips_runtime = !groups.is_empty()
        && groups
            .iter()
            .all(|(group, _)| group.settings.containerd.skip_install);
    lock.iter()
        .zip(cloud)
        .for_each(|(lock, cloud)| keep(&spec.get("cloudProvider"), &cloud, &lock.cloud, found));
    if matches!(cloud, Some(Cloud::Aws | Cloud::Metal | Cloud::Gce)) && spec.get("local").is_set() {
        spec.get("local")
            .invalid(found, "the cluster is not local")
            .hint("remove it");
    }
    let mut additional_sans = additional_sans(&spec.get("additionalSans"), found);
    additional_sans.extend(
        aws.iter()
            .filter_map(|aws| aws.api_name.clone().or(spec.get("masterPublicName").word())),
    );
    additional_sans.extend(gce.iter().filter_map(|gce| gce.api_name.clone()));
    additional_sans.extend(metal.iter().filter_map(|metal| metal.api_address.clone()));
    let most = |(group, _): &(Group, _)| {
        u64::from(group.max_size + group.rolling_update.max_surge.min(group.max_size))
    };
    network::check(&spec, &network, groups.iter().map(most).sum(), cloud, found);
    // For another version than the running one, the pre-flight reports these.
    if lock.is_none_or(|lock| lock.kubernetes_version == version) {
        warn_of_removals(&root, &groups, &version, found);
    }
    let workers = groups
        .iter()
        .filter(|(group, _)| group.role == Role::Node)
        .map(|(group, _)| group.size)
        .sum();
    let (upkeep, backup_store) = upkeep::resolve(&spec, found);
    Some(Cluster {
        addons: match is_managed {
            true => Addons {
                spec: spec.normal("Cluster"),
                ..Addons::default()
            },
            false => addons::resolve(&spec, cloud, &network, &groups, registry, found),
        },
        upkeep,
        backup_store,
        local: local(&spec.get("local"), found),
        additional_sans,
        aws,
        metal,
        gce,
        managed,
        etcd_members: if is_managed {
            [].into()
        } else {
            etcd::members(&spec, &groups, lock, found)
        },
        keys: keys::resolve(&spec, found),
        has_encryption_config: keys::has_encryption_config(&spec, lock, found),
        ssh_keys,
        kubernetes_version: version,
        is_portable,
        channel,
        max_concurrent_nodes: rolling::max_concurrent(&spec.get("rollingUpdate"), workers, found),
        groups: groups.into_iter().map(|(group, _)| group).collect(),
        network,
        assets,
        name: name?,
        cloud: cloud?,
    })
}

fn cloud(field: &Field, found: &mut Diagnostics) -> Option<Cloud> {
    let name = field.required(found).text()?;
    let cloud = serde_json::from_value(name.as_str().into()).ok();
    if cloud.is_none() {
        field
            .report(
                found,
                Code::Unsupported,
                format!("cloud {name:?} is not supported"),
            )
            .hint("use local, metal, aws, gce, eks, gke or aks")
            .mention_placeholder(&name.as_str().into());
    }
    cloud
}

/// Only warnings, because the catalog may be wrong about a minor that is not tested.
fn warn_of_removals(
    cluster: &Field,
    groups: &[(Group, Field)],
    version: &KubernetesVersion,
    found: &mut Diagnostics,
) {
    for (group, spec) in groups {
        for removal in catalog::removals(&group.settings, version) {
            let own =
                Some(spec.get(removal.field.trim_start_matches("spec."))).filter(Field::is_set);
            let message = format!(
                "{}: {}, and it will not start",
                removal.field, removal.message
            );
            own.unwrap_or(cluster.get(&removal.field))
                .report(found, Code::Risky, message)
                .hint(removal.fix);
        }
    }
}

/// Reports a change to a value that a running cluster can't change.
fn keep<T: PartialEq + std::fmt::Display>(
    field: &Field,
    wanted: &T,
    running: &T,
    found: &mut Diagnostics,
) {
    if wanted != running {
        let cause = format!(
            "the cluster was made with {running}, and Windlass can't change that to {wanted}"
        );
        field
            .invalid(found, cause)
            .hint("set it back, or make another cluster");
    }
}

fn check_word(field: &Field, words: &str, found: &mut Diagnostics) {
    if let Some(text) = field
        .word()
        .filter(|text| !words.split(' ').any(|word| word == text))
    {
        field.invalid_with(
            found,
            format!("{text:?} is not known"),
            &format!("use one of {}", words.replace(' ', ", ")),
        );
    }
}

fn local(section: &Field, found: &mut Diagnostics) -> Local {
    Local {
        isolated: section.get("isolated").flag().unwrap_or(false),
        api_port: port(&section.get("apiPort"), found),
    }
}

fn port(field: &Field, found: &mut Diagnostics) -> Option<u16> {
    let valid = u16::try_from(field.count()?)
        .ok()
        .filter(|number| *number > 0);
    if valid.is_none() {
        field.invalid(found, "a port is between 1 and 65535");
    }
    valid
}

fn additional_sans(list: &Field, found: &mut Diagnostics) -> Vec<String> {
    let check = |name: &str| match name.parse::<IpAddr>() {
        Ok(_) => Ok(name.to_owned()),
        Err(_) => {
            check_dns_name(name.strip_prefix("*.").unwrap_or(name), 253).map(|()| name.to_owned())
        }
    };
    list.items()
        .iter()
        .filter_map(|item| item.parse_with(found, check))
        .collect()
}
