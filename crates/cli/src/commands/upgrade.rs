//! Moving a manifest to a newer version, and stored objects to their storage version.

use anyhow::Result;
use serde_json::json;
use windlass_ops::apply::{self, UpgradePreview, UpgradeRequest};
use windlass_ops::rotation::{dry_run_rewrite_storage, rewrite_storage};
use windlass_ops::session::Session;

use crate::args::{Output, Upgrade};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

pub async fn run(environment: &Environment, command: Upgrade) -> Result<()> {
    let terminal = &environment.terminal;
    match command {
        Upgrade::Cluster {
            named,
            yes,
            format,
            kubernetes_version,
            channel,
            preflight,
        } => {
            let session = environment.announce(environment.session(named.cluster)?);
            let request = UpgradeRequest {
                version: kubernetes_version,
                channel,
                ignored_checks: preflight.ignore_findings,
            };
            cluster(terminal, &session, &request, format.output, yes).await
        }
        Upgrade::Storage {
            named,
            yes,
            format,
            resource,
        } => {
            let session = environment.announce(environment.session(named.cluster)?);
            storage(terminal, &session, &resource, format.output, yes).await
        }
    }
}

async fn cluster(
    terminal: &Terminal,
    session: &Session,
    request: &UpgradeRequest,
    form: Output,
    yes: bool,
) -> Result<()> {
    let show = |preview: &UpgradePreview| {
        let changes = &preview.manifest_changes;
        let data = json!({ "cluster": session.name, "manifestChanges": changes, "findings": preview.findings });
        output::print_as(form, &data, || {
            let findings = terminal.complete(&output::findings(&preview.findings));
            if changes.is_empty() {
                format!("The manifest needs no change.\n{findings}")
            } else {
                format!("Manifest:\n{}{findings}", output::changes(changes, 2))
            }
        })
    };
    let preview = if yes {
        apply::upgrade(session, request, show).await?
    } else {
        apply::dry_run_upgrade(session, request, show).await?
    };
    if !yes && !preview.manifest_changes.is_empty() {
        terminal.say("Nothing was stored. Add --yes to store this, or try it first with `windlass rehearse`.");
    } else if preview.needs_apply {
        let ignored: String = request
            .ignored_checks
            .iter()
            .map(|check| format!(" --ignore-findings {check}"))
            .collect();
        terminal.say(&format!(
            "The manifest is stored. Apply it with `windlass reconcile cluster --name {} \
             --yes{ignored}`.",
            session.name
        ));
    }
    Ok(())
}

async fn storage(
    terminal: &Terminal,
    session: &Session,
    resources: &[String],
    form: Output,
    yes: bool,
) -> Result<()> {
    let rewritten = if yes {
        rewrite_storage(session, resources).await?
    } else {
        dry_run_rewrite_storage(session, resources).await?
    };
    terminal.clear_activity();
    output::print_as(form, &rewritten, || {
        let rows = rewritten
            .iter()
            .map(|entry| [entry.resource.clone(), entry.objects.to_string()]);
        output::table(["RESOURCE", "OBJECTS"], rows)
    })?;
    terminal.say(if yes {
        "All these objects are now stored in their current storage version."
    } else {
        "Nothing was written. Add --yes to rewrite these."
    });
    Ok(())
}
