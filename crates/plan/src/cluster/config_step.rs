//! The planner's phase that describes the step `config` for whoever reviews the plan.
//!
//! That step writes the [`ActiveRevisions`], which name the node configs and the addon list by
//! their hashes. A reviewer learns nothing from one hash changing to another, so the step lists the
//! manifest fields and the addons that differ.

use serde_json::{Value, json};
use windlass_addons::Release;
use windlass_spec::SecretName;

use super::error::Error;
use super::snapshot::SelfHostedSnapshot;
use super::targets::Targets;
use crate::configs::{ConfigSet, MissingConfig};
use crate::diff::{Change, diff};
use crate::objects::by_name;
use crate::revisions::ActiveRevisions;
use crate::steps::Step;

/// Fills in the step's list of changes, and whether it is destructive. `new` is the document that
/// the step writes. On a cluster's first apply there is nothing to compare with, so the step is
/// left as it is.
pub(super) fn explain(
    step: &mut Step,
    snapshot: &SelfHostedSnapshot,
    targets: &Targets,
    configs: &ConfigSet,
    new: &ActiveRevisions,
) -> Result<(), Error> {
    let Some(old) = &snapshot.active_revisions else {
        return Ok(());
    };
    step.destructive = changes_encryption_config(old, new, configs)?;
    step.changes = group_changes(old, new, configs)?;
    step.changes
        .extend(diff("", &json!(old.maintenance), &json!(new.maintenance)));
    if old.agents != new.agents {
        step.changes.push(Change::note(
            "the agents on running machines are updated in place, control planes first",
        ));
    }
    step.changes
        .extend(diff("pins", &json!(old.pins), &json!(new.pins)));
    step.changes.extend(held_configs_note(old, new));

    if old.target_addons() != new.target_addons() {
        let old_list = targets.stored_addons(snapshot, old.target_addons())?;
        let (old_objects, old_releases) = Release::split(old_list)?;
        let (new_objects, new_releases) = Release::split(targets.addons.clone())?;
        step.destructive |= uninstalls_a_release(&old_releases, &new_releases);
        step.changes.extend(diff(
            "addons",
            &by_name(&old_objects),
            &by_name(&new_objects),
        ));
        step.changes.extend(diff(
            "releases",
            &shown_releases(&old_releases, &new_releases),
            &shown_releases(&new_releases, &old_releases),
        ));
    }
    step.changes.extend(held_addons_note(old, new));
    Ok(())
}

/// Whether a group's EncryptionConfiguration is replaced or removed. That is destructive, because
/// the API servers may then be unable to read the Secrets that etcd holds.
fn changes_encryption_config(
    old: &ActiveRevisions,
    new: &ActiveRevisions,
    configs: &ConfigSet,
) -> Result<bool, MissingConfig> {
    for group in old.groups.keys() {
        if let (Some(from), Some(to)) = (old.target(group), new.target(group)) {
            let before = configs
                .get(from)?
                .secrets
                .get(&SecretName::EncryptionConfig);
            let after = configs.get(to)?.secrets.get(&SecretName::EncryptionConfig);
            if before.is_some() && before != after {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Whether going from `old` to `new` uninstalls a Helm release. Helm can't move a release to
/// another namespace, so such a release is uninstalled too.
fn uninstalls_a_release(old: &[Release], new: &[Release]) -> bool {
    old.iter().any(|release| {
        !new.iter()
            .any(|kept| kept.name == release.name && kept.namespace == release.namespace)
    })
}

/// Lists the changes that all groups share, then the groups that come or go, and then each group's
/// own changes under `groups.<name>`.
fn group_changes(
    old: &ActiveRevisions,
    new: &ActiveRevisions,
    configs: &ConfigSet,
) -> Result<Vec<Change>, MissingConfig> {
    let new_groups = new
        .groups
        .keys()
        .filter(|name| !old.groups.contains_key(*name));
    let mut added_or_removed = Vec::new();
    let mut kept = Vec::new();
    for name in old.groups.keys().chain(new_groups) {
        match (old.target(name), new.target(name)) {
            (Some(from), Some(to)) => kept.push((name, configs.changes(from, to)?)),
            (from, to) => added_or_removed.push(Change {
                path: format!("groups.{name}"),
                from: json!(from),
                to: json!(to),
            }),
        }
    }
    let mut shared = kept
        .first()
        .map(|(_, changes)| changes.clone())
        .unwrap_or_default();
    shared.retain(|change| kept.iter().all(|(_, changes)| changes.contains(change)));

    let mut all = shared.clone();
    all.extend(added_or_removed);
    for (name, changes) in kept {
        for change in changes
            .into_iter()
            .filter(|change| !shared.contains(change))
        {
            all.push(Change {
                path: format!("groups.{name}.{}", change.path),
                ..change
            });
        }
    }
    Ok(all)
}

/// Returns `releases` as JSON by name, to be compared with `others`. A release that `others` lacks
/// is reduced to its chart and version, so that adding or removing an addon shows as one change.
fn shown_releases(releases: &[Release], others: &[Release]) -> Value {
    let shown = |release: &Release| {
        if !others.iter().any(|other| other.name == release.name) {
            let version = release.chart.version().unwrap_or_default();
            return json!(format!("{} {version}", release.chart).trim_end());
        }
        json!({
            "chart": release.chart.to_string(),
            "version": release.chart.version(),
            "namespace": release.namespace,
            "values": release.values,
            "after": release.after,
            "timeoutSeconds": release.timeout_seconds,
        })
    };
    let entries = releases
        .iter()
        .map(|release| (release.name.clone(), shown(release)));
    Value::Object(entries.collect())
}

/// Returns a note if the step begins or ends holding back the workers' new configs, which wait
/// until the control planes run the new version.
fn held_configs_note(old: &ActiveRevisions, new: &ActiveRevisions) -> Option<Change> {
    if old.held.is_empty() == new.held.is_empty() {
        return None;
    }
    Some(Change::note(if new.held.is_empty() {
        "new workers get their group's latest config again"
    } else {
        "new workers keep the old version until the control planes are updated"
    }))
}

/// Returns a note if the step changes which addon list is held back until after a rolling update.
fn held_addons_note(old: &ActiveRevisions, new: &ActiveRevisions) -> Option<Change> {
    if old.held_addons == new.held_addons {
        return None;
    }
    Some(Change::note(match &new.held_addons {
        Some(held) if held.until_rolled => {
            "the pod network and node-local DNS stay unchanged until the nodes are updated"
        }
        Some(_) => {
            "the addons keep their versions for the old Kubernetes until the control planes are \
             updated"
        }
        None => "the addon changes that waited for a rolling update are applied",
    }))
}
