//! From a manifest to a [`Cluster`]: defaults, and the checks that span fields.

mod assets;
mod etcd;
mod field;
mod groups;
mod network;

use std::net::IpAddr;

use field::Field;

use crate::catalog;
use crate::cluster::{Cloud, Cluster, Local};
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
        let mut found = Diagnostics::default();
        self.documents().iter().for_each(|document| check_fields(document, &mut found));
        match resolve(self, lock, &mut found) {
            Some(cluster) if !found.has_errors() => Ok((cluster, found)),
            _ => Err(found),
        }
    }

    /// The warnings, if the manifest may be stored. Until the cluster is applied, that includes a `Cluster` whose
    /// groups are still to come, as kOps' users create them one file at a time.
    pub fn check(&self, lock: Option<&Lock>) -> Result<Diagnostics, Diagnostics> {
        let mut found = match self.resolve(lock) {
            Ok((_, warnings)) => return Ok(warnings),
            Err(found) => found,
        };
        for diagnostic in
            found.0.iter_mut().filter(|diagnostic| lock.is_none() && diagnostic.code == Code::NoControlPlane)
        {
            diagnostic.severity = Severity::Warning;
        }
        if found.has_errors() { Err(found) } else { Ok(found) }
    }
}

fn resolve(manifest: &Manifest, lock: Option<&Lock>, found: &mut Diagnostics) -> Option<Cluster> {
    let mut clusters = manifest.of_kind(Kind::Cluster).map(Field::root);
    let Some(root) = clusters.next() else {
        found.add(Diagnostic::new(Code::Missing, "there is no document of kind Cluster"));
        return None;
    };
    for extra in clusters {
        extra.get("metadata.name").invalid(found, "a second Cluster").hint("give one cluster at a time");
    }
    let spec = root.get("spec");
    let name: Option<ClusterName> = root.get("metadata.name").parse(found);
    let cloud = cloud(&spec.get("cloudProvider"), found);
    let version = version(&spec.get("kubernetesVersion"), lock, found);
    let groups = groups::resolve(manifest, &root, found);
    let cluster = Cluster {
        local: local(&spec.get("local"), found),
        network: network::resolve(&spec, &groups, lock, found),
        additional_sans: additional_sans(&spec.get("additionalSans"), found),
        assets: assets::resolve(&spec, &version, lock, found),
        etcd_members: etcd::members(&spec, &groups, lock, found),
        kubernetes_version: version,
        groups: groups.into_iter().map(|(group, _)| group).collect(),
        name: name?,
        cloud: cloud?,
    };
    Some(cluster)
}

fn cloud(field: &Field, found: &mut Diagnostics) -> Option<Cloud> {
    let name = field.required(found).text()?;
    if name != "local" {
        field.report(found, Code::Unsupported, format!("cloud {name:?} is not supported")).hint("use local");
        return None;
    }
    Some(Cloud::Local)
}

fn version(field: &Field, lock: Option<&Lock>, found: &mut Diagnostics) -> KubernetesVersion {
    let running = lock.map(|lock| &lock.kubernetes_version);
    let Some(version) = field.parse::<KubernetesVersion>(found) else {
        return running.cloned().unwrap_or_else(catalog::default_version);
    };
    if running != Some(&version)
        && let Err(error) = catalog::check_version(&version)
    {
        field.report(found, Code::Invalid, error.0).hint(format!("the default is {}", catalog::default_version()));
    } else if let Some(running) = running {
        keep(field, &version, running, found);
    }
    version
}

/// Reports a change to a value that a running cluster can't change.
fn keep<T: PartialEq + std::fmt::Display>(field: &Field, wanted: &T, running: &T, found: &mut Diagnostics) {
    if wanted != running {
        let cause = format!("the cluster was made with {running}, and Windlass can't change that to {wanted}");
        field.invalid(found, cause).hint("set it back, or make another cluster");
    }
}

fn local(section: &Field, found: &mut Diagnostics) -> Local {
    let port = section.get("apiPort");
    let api_port = port.count().and_then(|number| {
        let valid = u16::try_from(number).ok().filter(|number| *number > 0);
        if valid.is_none() {
            port.invalid(found, "a port is between 1 and 65535");
        }
        valid
    });
    Local { isolated: section.get("isolated").flag().unwrap_or(false), api_port }
}

fn additional_sans(list: &Field, found: &mut Diagnostics) -> Vec<String> {
    let check = |name: &str| match name.parse::<IpAddr>() {
        Ok(_) => Ok(name.to_owned()),
        Err(_) => check_dns_name(name.strip_prefix("*.").unwrap_or(name), 253).map(|()| name.to_owned()),
    };
    list.items().iter().filter_map(|item| item.parse_with(found, check)).collect()
}
