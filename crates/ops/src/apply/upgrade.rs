//! Moving the stored manifest to a newer version of Kubernetes, once the pre-flight checks pass. No
//! machine changes until the next apply.

use anyhow::Result;
use serde_json::json;
use windlass_plan::Change;
use windlass_plan::upgrade::{Check, Finding};
use windlass_spec::{Kind, Settings};
use windlass_state::{Lease, LeaseTerm};

use super::planning::preview;
use crate::lease::leased;
use crate::manifest::channels::{Target, move_portable, raise_version};
use crate::manifest::edit::{Edit, edit_existing, write_manifest};
use crate::session::Session;

#[derive(Debug, Clone, Default)]
pub struct UpgradeRequest {
    /// Without a version, the cluster goes to the next one that its release channel recommends.
    pub version: Option<Target>,
    /// A new value for `spec.channel`.
    pub channel: Option<String>,
    pub ignored_checks: Vec<Check>,
}

pub struct UpgradePreview {
    pub manifest_changes: Vec<Change>,
    pub findings: Vec<Finding>,
    /// Whether an apply or a roll has anything to do, for this upgrade or for an earlier change.
    pub needs_apply: bool,
}

/// Shows what [`upgrade`] would store. It takes no lease, and writes nothing.
pub async fn dry_run_upgrade(
    session: &Session,
    request: &UpgradeRequest,
    show: impl FnOnce(&UpgradePreview) -> Result<()>,
) -> Result<UpgradePreview> {
    let (_, preview) = plan_and_show(session, request, show).await?;
    Ok(preview)
}

/// Shows the change of version and its pre-flight findings, and stores the changed manifest if the
/// checks pass.
pub async fn upgrade(
    session: &Session,
    request: &UpgradeRequest,
    show: impl FnOnce(&UpgradePreview) -> Result<()>,
) -> Result<UpgradePreview> {
    let work = async |lease: &Lease| {
        let (edit, preview) = plan_and_show(session, request, show).await?;
        if preview.needs_apply {
            write_manifest(session, &edit, lease).await?;
            move_portable(session, &edit, lease).await?;
        }
        Ok(preview)
    };
    leased(session, LeaseTerm::LONG, work).await
}

async fn plan_and_show(
    session: &Session,
    request: &UpgradeRequest,
    show: impl FnOnce(&UpgradePreview) -> Result<()>,
) -> Result<(Edit, UpgradePreview)> {
    let mut edit = edit_existing(session).await?;
    if let Some(channel) = &request.channel {
        let settings = Settings {
            set: vec![format!("spec.channel={channel}")],
            unset: Vec::new(),
        };
        edit.manifest = settings.apply(&edit.manifest, Kind::Cluster)?;
    }
    raise_version(session, &mut edit, request.version.as_ref()).await?;
    let mut planned = preview(session, &edit).await?;
    planned.ignore(&request.ignored_checks);

    let mut manifest_changes = planned.manifest_changes.clone();
    // `kubernetesVersion: portable` means a version that all managed clouds offer. Such a manifest
    // stays as it is, and only the version that the lockfile records for `portable` moves.
    if let Some(version) = &edit.portable {
        manifest_changes.push(Change {
            path: "spec.kubernetesVersion portable".into(),
            from: json!(
                planned
                    .stored_lockfile
                    .as_ref()
                    .map(|lockfile| &lockfile.kubernetes_version)
            ),
            to: json!(version),
        });
    }
    let shown = UpgradePreview {
        needs_apply: planned.has_changes
            || !manifest_changes.is_empty()
            || !planned.stale_nodes.is_empty(),
        manifest_changes,
        findings: planned.findings.clone(),
    };
    show(&shown)?;
    planned.require_preflight()?;
    Ok((edit, shown))
}
