//! From a manifest to a [`Cluster`]: defaults, and the checks that span fields.

mod addons;
mod assets;
mod component;
mod containerd;
mod control_plane;
mod defaults;
mod etcd;
mod groups;
mod keys;
mod lint;
mod machine;
mod network;
mod rolling;
mod twin;
mod upkeep;
mod values;
mod version;

use std::collections::HashSet;
use std::net::IpAddr;

use groups::{Base, Context};
pub use lint::lint;
pub use twin::LeftOut;

use crate::addons::Addons;
use crate::catalog::{self, Channel, ChannelName};
use crate::cluster::{Cluster, KeySettings};
use crate::diagnostic::{Code, Diagnostic, Diagnostics, Severity};
use crate::group::{Group, Role};
use crate::kind::Kind;
use crate::lockfile::Lockfile;
use crate::manifest::readers::keep;
use crate::manifest::{Field, Manifest, check_fields};
use crate::names::{ClusterName, KubernetesVersion, alternatives, check_dns_name};
use crate::platform::{Inputs, Platform};

impl Manifest {
    /// Fills in the defaults and returns the cluster with its warnings, or all findings if one is an error.
    ///
    /// With the `lock` of a cluster that was applied, its values are the defaults, and changes that a running
    /// cluster can't take are errors.
    pub fn resolve(&self, lock: Option<&Lockfile>) -> Result<(Cluster, Diagnostics), Diagnostics> {
        self.resolve_in(lock, None)
    }

    /// With the channel that the manifest names, if that is a file. Without it, the catalog's version is the default.
    pub fn resolve_in(
        &self,
        lock: Option<&Lockfile>,
        file: Option<&Channel>,
    ) -> Result<(Cluster, Diagnostics), Diagnostics> {
        let mut found = self.check_documents();
        match resolve(self, lock, file, &mut found) {
            Some(cluster) if !found.has_errors() => Ok((cluster, found.tidied())),
            _ => Err(found.tidied()),
        }
    }

    fn check_documents(&self) -> Diagnostics {
        let mut found = Diagnostics::default();
        let mut names = HashSet::new();
        let cluster = self
            .of_kind(Kind::Cluster)
            .next()
            .map(|cluster| cluster.name());
        // A group may be for any platform until its cluster says which.
        let platform = self
            .of_kind(Kind::Cluster)
            .find_map(|cluster| Field::root(cluster).get("spec.cloudProvider").text());
        let platform = platform.as_deref().and_then(Platform::named);
        for document in self.documents() {
            check_fields(document, platform, &mut found);
            let kind = document.kind();
            let name = document.name();
            let field = Field::root(document).get("metadata.name");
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
        groups::resolve(self, &bases, Context::of(None), found)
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

    /// The platform that the `Cluster` names, or `local` if it names none that is known.
    pub fn platform(&self) -> Platform {
        let name = self
            .of_kind(Kind::Cluster)
            .find_map(|cluster| Field::root(cluster).get("spec.cloudProvider").word());
        name.as_deref()
            .and_then(Platform::named)
            .unwrap_or(Platform::Local)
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
    pub fn check(&self, lock: Option<&Lockfile>) -> Result<Diagnostics, Diagnostics> {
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
    lock: Option<&Lockfile>,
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
    let platform = read_platform(&spec.get("cloudProvider"), found);
    let channel = spec
        .get("channel")
        .word()
        .and(spec.get("channel").parse(found))
        .unwrap_or_default();
    let (version, is_portable) = version::resolve(
        &spec.get("kubernetesVersion"),
        platform,
        (&channel, file),
        lock,
        found,
    );
    let max_nodes = groups::max_nodes(manifest);
    let is_managed = platform.is_some_and(Platform::is_managed);
    let network = network::resolve(&spec, platform, max_nodes, lock, found);
    let mut assets = assets::resolve(&spec, platform, &version, lock, found);
    let context = Context {
        pod_addresses: network::pod_addresses(&network),
        has_containerd_1: catalog::has_containerd_1(&version, &assets),
        ..Context::of(platform)
    };
    let mut bases =
        [Role::ControlPlane, Role::Node].map(|role| Base::new(&spec, role, context, found));
    let registry = assets::registry(&spec, &mut bases, found);
    control_plane::resolve(&mut bases[0].group.settings, &spec, &network, found);
    etcd::components(&mut bases[0].group.settings, &spec, found);
    let mut groups = groups::resolve(manifest, &bases, context, found);
    let mut ssh_keys = keys::ssh_keys(manifest, found);
    let inputs = Inputs {
        manifest,
        name: name.as_ref(),
        root: &root,
        network: &network,
        max_nodes,
        ssh_keys: &ssh_keys,
        is_new: lock.is_none(),
        running: lock.and_then(|lock| lock.location.as_ref()),
    };
    let resolved =
        platform.and_then(|platform| (platform.definition().resolve)(&inputs, &mut groups, found));
    if platform.is_some_and(|platform| platform.definition().installs_ssh_keys) {
        ssh_keys.clear();
    }
    assets.skips_runtime = !groups.is_empty()
        && groups
            .iter()
            .all(|(group, _)| group.settings.containerd.skip_install);
    if let Some(platform) = platform {
        check_platform(&spec, platform, lock, found);
    }
    let mut additional_sans = additional_sans(&spec.get("additionalSans"), found);
    additional_sans.extend(
        resolved
            .as_ref()
            .and_then(|resolved| resolved.api_name.clone()),
    );
    let most = |(group, _): &(Group, _)| {
        u64::from(group.max_size + group.rolling_update.max_surge.min(group.max_size))
    };
    network::check(
        &spec,
        &network,
        groups.iter().map(most).sum(),
        platform,
        found,
    );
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
            false => addons::resolve(&spec, platform, &network, &groups, registry, found),
        },
        upkeep,
        backup_store,
        additional_sans,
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
        platform: platform?,
        platform_settings: resolved?.settings,
    })
}

fn read_platform(field: &Field, found: &mut Diagnostics) -> Option<Platform> {
    let name = field.required(found).text()?;
    let platform = Platform::named(&name);
    if platform.is_none() {
        field
            .report(
                found,
                Code::Unsupported,
                format!("cloud {name:?} is not supported"),
            )
            .hint(format!("use {}", alternatives(Platform::ALL)))
            .mention_placeholder(&name.as_str().into());
    }
    platform
}

fn check_platform(
    spec: &Field,
    platform: Platform,
    lock: Option<&Lockfile>,
    found: &mut Diagnostics,
) {
    if let Some(lock) = lock {
        keep(&spec.get("cloudProvider"), &platform, &lock.platform, found);
    }
    // For a managed cluster, the field check has already reported the section.
    let local = spec.get("local");
    if local.is_set() && !platform.traits().is_local && !platform.is_managed() {
        local
            .invalid(found, "the cluster is not local")
            .hint("remove it");
    }
}

/// These are only warnings, because the catalog may be wrong about a minor that is not tested.
fn warn_of_removals(
    cluster: &Field,
    groups: &[(Group, Field)],
    version: &KubernetesVersion,
    found: &mut Diagnostics,
) {
    for (group, spec) in groups {
        for removal in catalog::removals(&group.settings, version) {
            let in_group =
                Some(spec.get(removal.field.trim_start_matches("spec."))).filter(Field::is_set);
            let message = format!(
                "{}: {}, and it will not start",
                removal.field, removal.message
            );
            in_group
                .unwrap_or(cluster.get(&removal.field))
                .report(found, Code::Risky, message)
                .hint(removal.fix);
        }
    }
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
