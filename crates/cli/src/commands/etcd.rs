//! `windlass etcd defragment`, which reclaims space in etcd's database.

use anyhow::Result;
use windlass_ops::etcd::{self, DefragmentPreview, DefragmentedMember};

use crate::args::Etcd;
use crate::environment::Environment;
use crate::output;

pub async fn run(
    environment: &Environment,
    Etcd::Defragment {
        named,
        consent,
        format,
    }: Etcd,
) -> Result<()> {
    let session = environment.announce(environment.session(named.cluster)?);
    let terminal = &environment.terminal;
    let show = |preview: &DefragmentPreview| {
        terminal.begin(format.output, consent.yes, preview, || describe(preview))
    };
    if !consent.yes {
        show(&etcd::dry_run_defragment(&session).await?)?;
        terminal.say("Nothing was changed. Add --yes to defragment.");
        return Ok(());
    }
    etcd::defragment(&session, show).await?;
    terminal.say(&format!(
        "The etcd members of cluster {} are defragmented, and have no alarm.",
        session.name
    ));
    Ok(())
}

fn describe(preview: &DefragmentPreview) -> String {
    let row = |member: &DefragmentedMember| {
        let size = output::megabytes(member.bytes);
        [
            member.etcd_cluster.to_owned(),
            member.node.clone(),
            size,
            member.alarms.join(", "),
        ]
    };
    let table = output::table(
        ["ETCD", "NODE", "SIZE", "ALARMS"],
        preview.members.iter().map(row),
    );
    let warnings: String = preview
        .warnings
        .iter()
        .map(|warning| format!("warning: {warning}\n"))
        .collect();
    format!(
        "Compact etcd, defragment these members one at a time, and clear the NOSPACE \
         alarm:\n{table}{warnings}"
    )
}
