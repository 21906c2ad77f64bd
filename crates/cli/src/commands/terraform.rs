//! `update cluster --target terraform`.

use anyhow::{Context, Result, ensure};
use windlass_ops::Session;
use windlass_state::{Lease, Term};

use crate::args::{ApplyFlags, ReviewFlags, TargetFlags};
use crate::environment::Environment;
use crate::output;

const FILE: &str = "kubernetes.tf";

/// As in kOps it needs no `--yes`, since it changes nothing that runs.
pub async fn write(
    environment: &Environment,
    session: &Session,
    target: &TargetFlags,
    flags: &ApplyFlags,
    review: &ReviewFlags,
) -> Result<()> {
    ensure!(
        review.plan.is_none() && review.save_plan.is_none() && !review.detailed_exitcode,
        "with --target terraform the plan is Terraform's\nhint: use `terraform plan`, with -out or -detailed-exitcode"
    );
    let work = async |lease: &Lease| {
        let mut preview = session.preview_for_terraform().await?;
        preview.ignore(&flags.preflight.ignore_findings);
        if !preview.findings.is_empty() {
            environment.terminal.say(&output::preview(&preview, false));
        }
        session.terraform(preview, lease).await
    };
    let (text, file) = (
        session.leased(Term::LONG, work).await?,
        target
            .out
            .clone()
            .unwrap_or("out/terraform".into())
            .join(FILE),
    );
    let written = file
        .parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::fs::write(&file, text));
    written.with_context(|| format!("can't write {}", file.display()))?;
    environment.terminal.settle();
    environment.terminal.say(&format!(
        "Wrote {}. Nothing changes until Terraform applies it.\nThen: windlass export kubeconfig --name {} --admin",
        file.display(),
        session.name
    ));
    Ok(())
}
