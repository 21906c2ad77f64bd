//! `windlass backup`, which takes, lists, verifies and restores backups of etcd.

use anyhow::Result;
use windlass_ops::backup;
use windlass_ops::kubeconfig::Credentials;
use windlass_ops::lease::leased;
use windlass_ops::manifest;
use windlass_ops::restore;
use windlass_state::documents::backups::Reason;
use windlass_state::{Lease, LeaseTerm};

use super::export;
use crate::args::{Backup, BackupVerb};
use crate::environment::Environment;
use crate::output;

pub async fn run(environment: &Environment, Backup { backup_store, verb }: Backup) -> Result<()> {
    let mut session = match &verb {
        BackupVerb::Create { named, .. }
        | BackupVerb::Fetch { named, .. }
        | BackupVerb::List { named, .. }
        | BackupVerb::AuditLog { named, .. } => environment.session(named.cluster.clone())?,
        BackupVerb::Verify { .. } => environment.session(None)?,
        BackupVerb::Restore { .. } => environment.named_session(None)?,
    };
    session.backup_store = backup_store;
    let terminal = &environment.terminal;
    match verb {
        BackupVerb::Create { format, .. } => {
            let session = environment.announce(session);
            // Here and below, reading the manifest gives the usual error if there is no such
            // cluster.
            manifest::manifest(&session).await?;
            let id = leased(&session, LeaseTerm::LONG, async |lease| {
                backup::take_backup(&session, Reason::Manual, lease).await
            })
            .await?;
            let listed = backup::find_backup(&session, &id).await?;
            terminal.say(&format!("The backup is at {}.", listed.place));
            output::print_as(format.output, &listed, || id)
        }
        BackupVerb::Fetch { format, .. } => {
            let session = environment.announce(session);
            manifest::manifest(&session).await?;
            let ids = leased(&session, LeaseTerm::LONG, async |lease| {
                backup::fetch_backups(&session, lease).await
            })
            .await?;
            terminal.say(&format!(
                "Copied {} to the backup store.",
                output::count(ids.len(), "backup")
            ));
            output::print_as(format.output, &ids, || ids.join("\n"))
        }
        BackupVerb::List { format, .. } => {
            let listed = backup::backups(&session).await?;
            if listed.is_empty() {
                manifest::manifest(&session).await?;
            }
            output::print_as(format.output, &listed, || output::backups(&listed))
        }
        BackupVerb::AuditLog { member, .. } => {
            let print = |lines: &[u8]| output::print_exactly(&String::from_utf8_lossy(lines));
            backup::read_audit_logs(&session, member.as_deref(), print).await
        }
        BackupVerb::Verify { id, format } => {
            let verified =
                backup::verify_backup(&session, &backup::find_backup(&session, &id).await?).await?;
            terminal.clear_activity();
            let id = &verified.id;
            let found = &verified.contents;
            let text = || {
                format!(
                    "Backup {id} is OK: {}, {}.",
                    output::count(found.objects as usize, "object"),
                    output::count(found.secrets as usize, "Secret")
                )
            };
            output::print_as(format.output, &verified, text)
        }
        BackupVerb::Restore {
            id,
            consent,
            format,
            wait,
            delete_node_volumes,
            export,
        } => {
            let session = environment.announce(session);
            let show = async || {
                let preview = restore::preview_restore(&session, &id).await?;
                terminal.begin(format.output, consent.yes, &preview, || {
                    output::restore(&preview)
                })?;
                anyhow::Ok(preview)
            };
            if !consent.yes {
                show().await?;
                terminal.say("Nothing was changed. Add --yes to restore.");
                return Ok(());
            }
            leased(&session, LeaseTerm::LONG, async |lease: &Lease| {
                restore::restore(&session, &show().await?, wait, delete_node_volumes, lease).await
            })
            .await?;
            if export.create_kube_config {
                export::export(
                    terminal,
                    &session,
                    &Credentials::AdminIfNeeded(export::LOCAL_ADMIN),
                )
                .await?;
            }
            terminal.say(&format!("Cluster {} is restored and ready.", session.name));
            Ok(())
        }
    }
}
