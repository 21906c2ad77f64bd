//! `windlass backup`, which takes, lists, verifies and restores backups of etcd.

use anyhow::Result;
use windlass_ops::backup;
use windlass_ops::kubeconfig::Credentials;
use windlass_ops::manifest;
use windlass_ops::manual_backup;
use windlass_ops::restore::{self, RestorePreview};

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
            let listed = manual_backup::create(&session).await?;
            terminal.say(&format!("The backup is at {}.", listed.place));
            output::print_as(format.output, &listed, || listed.backup.id.clone())
        }
        BackupVerb::Fetch { format, .. } => {
            let session = environment.announce(session);
            let ids = manual_backup::fetch(&session).await?;
            terminal.say(&format!(
                "Copied {} to the backup store.",
                output::count(ids.len(), "backup")
            ));
            output::print_as(format.output, &ids, || ids.join("\n"))
        }
        BackupVerb::List { format, .. } => {
            let listed = backup::backups(&session).await?;
            if listed.is_empty() {
                // This gives the usual error if there is no such cluster.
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
            let show = |preview: &RestorePreview| {
                terminal.begin(format.output, consent.yes, preview, || {
                    output::restore(preview)
                })
            };
            if !consent.yes {
                show(&restore::preview_restore(&session, &id).await?)?;
                terminal.say("Nothing was changed. Add --yes to restore.");
                return Ok(());
            }
            restore::run(&session, &id, wait, delete_node_volumes, show).await?;
            if export.create_kube_config {
                export::export(terminal, &session, &Credentials::AdminIfNeeded).await?;
            }
            terminal.say(&format!("Cluster {} is restored and ready.", session.name));
            Ok(())
        }
    }
}
