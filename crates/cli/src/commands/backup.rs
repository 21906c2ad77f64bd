//! `backup`.

use anyhow::Result;
use windlass_ops::Credentials;
use windlass_state::documents::backups::Reason;
use windlass_state::{Lease, Term};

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
            session.manifest().await?;
            let id = session
                .leased(Term::LONG, async |lease| {
                    session.take_backup(Reason::Manual, lease).await
                })
                .await?;
            let listed = session.find_backup(&id).await?;
            terminal.say(&format!("The backup is at {}.", listed.place));
            output::print_as(format.output, &listed, || id)
        }
        BackupVerb::Fetch { format, .. } => {
            let session = environment.announce(session);
            session.manifest().await?;
            let ids = session
                .leased(Term::LONG, async |lease| session.fetch_backups(lease).await)
                .await?;
            terminal.say(&format!("Backups stored: {}.", ids.len()));
            output::print_as(format.output, &ids, || ids.join("\n"))
        }
        BackupVerb::List { format, .. } => {
            let listed = session.backups().await?;
            if listed.is_empty() {
                session.manifest().await?;
            }
            output::print_as(format.output, &listed, || output::backups(&listed))
        }
        BackupVerb::AuditLog { member, .. } => {
            let print = |lines: &[u8]| output::print_exactly(&String::from_utf8_lossy(lines));
            session.read_audit_logs(member.as_deref(), print).await
        }
        BackupVerb::Verify { id, format } => {
            let verified = session
                .verify_backup(&session.find_backup(&id).await?)
                .await?;
            terminal.settle();
            let (id, found) = (&verified.id, &verified.contents);
            let text = || {
                format!(
                    "Backup {id} is whole. A scratch etcd served its {} objects, {} Secrets among them.",
                    found.objects, found.secrets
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
                let preview = session.preview_restore(&id).await?;
                terminal
                    .begin(format.output, consent.yes, &preview, || {
                        output::restore(&preview)
                    })
                    .map(|()| preview)
            };
            if !consent.yes {
                return show()
                    .await
                    .map(|_| terminal.say("Nothing was changed. Add --yes to restore."));
            }
            session
                .leased(Term::LONG, async |lease: &Lease| {
                    session
                        .restore(&show().await?, wait, delete_node_volumes, lease)
                        .await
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
            terminal.say(&format!("Cluster {} is restored, and ready.", session.name));
            Ok(())
        }
    }
}
