//! Moving a manifest to a newer version, and stored objects to their storage version.

use anyhow::Result;
use serde_json::json;
use windlass_plan::Change;
use windlass_spec::{Kind, Settings};
use windlass_state::{Lease, Term};

use crate::args::Upgrade;
use crate::environment::Environment;
use crate::output;

pub async fn run(environment: &Environment, command: Upgrade) -> Result<()> {
    let (Upgrade::Cluster {
        named, yes, format, ..
    }
    | Upgrade::Storage {
        named, yes, format, ..
    }) = &command;
    let (session, terminal) = (
        environment.announce(environment.session(named.cluster.clone())?),
        &environment.terminal,
    );
    let work = async |lease: Option<&Lease>| match &command {
        Upgrade::Cluster {
            kubernetes_version,
            channel,
            preflight,
            ..
        } => {
            let mut edit = session.edit_existing().await?;
            if let Some(channel) = channel {
                let settings = Settings {
                    set: vec![format!("spec.channel={channel}")],
                    unset: Vec::new(),
                };
                edit.manifest = settings.apply(&edit.manifest, Kind::Cluster)?;
            }
            session
                .raise_version(&mut edit, kubernetes_version.as_ref())
                .await?;
            let mut preview = session.preview(&edit).await?;
            preview.ignore(&preflight.ignore_findings);

            let running = session
                .stored_lock()
                .await?
                .map(|lock| lock.kubernetes_version);
            let moved = edit.portable.iter().map(|to| Change {
                path: "spec.kubernetesVersion portable".into(),
                from: json!(running),
                to: json!(to),
            });
            let (changes, findings): (&Vec<Change>, _) = (
                &preview
                    .manifest_changes
                    .iter()
                    .cloned()
                    .chain(moved)
                    .collect(),
                &preview.findings,
            );
            let shown = json!({ "cluster": preview.cluster, "manifestChanges": changes, "findings": findings });
            output::print_as(format.output, &shown, || match changes.is_empty() {
                true => format!(
                    "The manifest needs no change.\n{}",
                    output::findings(findings)
                ),
                false => format!(
                    "Manifest:\n{}{}",
                    output::changes(changes, 2),
                    output::findings(findings)
                ),
            })?;
            preview.require_preflight()?;
            if !changes.is_empty() && lease.is_none() {
                terminal.say("Nothing was stored. Add --yes to store this, or try it first with `windlass rehearse`.");
            } else if preview.has_changes || !changes.is_empty() || !preview.stale_nodes.is_empty()
            {
                if let Some(lease) = lease {
                    session.write_manifest(&edit, lease).await?;
                    session.move_portable(&edit, lease).await?;
                }
                let ignored = preflight
                    .ignore_findings
                    .iter()
                    .map(|check| format!(" --ignore-findings {check}"));
                let flags = format!(
                    "--name {} --yes{}",
                    session.name,
                    ignored.collect::<String>()
                );
                terminal
                    .say(&format!("The manifest is stored. Carry it out with `windlass reconcile cluster {flags}`."));
            }
            Ok(())
        }
        Upgrade::Storage { resource, .. } => {
            let done = session.rewrite_storage(resource, lease).await?;
            terminal.settle();
            let rows = || {
                done.iter()
                    .map(|own| [own.resource.clone(), own.objects.to_string()])
            };
            output::print_as(format.output, &done, || {
                output::table(["RESOURCE", "OBJECTS"], rows())
            })?;
            terminal.say(if *yes {
                "All are in their storage version."
            } else {
                "Nothing was written. Add --yes to rewrite these."
            });
            anyhow::Ok(())
        }
    };
    if *yes {
        session
            .leased(Term::LONG, async |lease| work(Some(lease)).await)
            .await
    } else {
        work(None).await
    }
}
