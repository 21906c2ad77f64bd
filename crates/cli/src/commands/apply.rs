//! The commands that print a plan, and carry it out with `--yes`.

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use windlass_ops::{Edit, Patience, Preview, RollOptions, SavedPlan, Selection, Session, Storing};
use windlass_plan::upgrade::Check;
use windlass_spec::{Kind, Manifest};
use windlass_state::{Lease, Term};

use super::{FINDING, export};
use crate::args::{ApplyFlags, Named, ReviewFlags, RollFlags, Up};
use crate::environment::Environment;
use crate::terminal::Terminal;
use crate::{input, output};

/// One run of a plan.
pub struct Run<'a> {
    pub terminal: &'a Terminal,
    pub session: &'a Session,
    pub flags: &'a ApplyFlags,
    pub review: &'a ReviewFlags,
    pub admin_by_default: bool,
    /// The roll that follows the plan.
    pub roll: Option<RollOptions>,
}

impl Run<'_> {
    /// Prints the plan of a `saved` one, or else of what `edit` gives. Only with `--yes` is a lease taken, or anything
    /// written to the store.
    pub async fn go(
        &self,
        saved: Option<&SavedPlan>,
        edit: impl AsyncFn() -> Result<Edit>,
    ) -> Result<ExitCode> {
        let show = async || {
            let (edit, mut preview) = match saved {
                Some(saved) => self.session.restore_plan(saved).await?,
                None => {
                    let edit = edit().await?;
                    let preview = self.session.preview(&edit).await?;
                    (edit, preview)
                }
            };
            preview.ignore(&self.flags.preflight.ignore_findings);
            self.session.forecast_removals(&mut preview).await;
            // A saved plan rolls nodes only if its reviewer saw that.
            let is_allowed =
                saved.is_none_or(|saved| saved.rolls) && preview.require_preflight().is_ok();
            if let Some(options) = self.roll.as_ref().filter(|_| is_allowed) {
                self.session.add_roll(&mut preview, options).await?;
                // Nobody has reviewed a repair with a saved plan.
                if saved.is_none() {
                    self.session.add_etcd_repairs(&mut preview).await?;
                }
            }
            if let Some(saved) = saved {
                saved.require_reviewed_volumes(&preview)?;
            }
            let table = || output::preview(&preview, edit.is_new());
            self.terminal.begin(
                self.flags.format.output,
                self.flags.consent.yes,
                &preview,
                table,
            )?;
            preview.require_preflight().map(|()| (edit, preview))
        };
        let has_changes = if self.flags.consent.yes {
            let work = async |lease: &Lease| {
                let (edit, preview) = show().await?;
                self.apply(&edit, &preview, saved.is_some(), lease)
                    .await
                    .map(|()| preview.has_changes)
            };
            self.session.leased(Term::LONG, work).await?
        } else {
            let (edit, preview) = show().await?;
            self.leave(&edit, &preview)?;
            preview.has_changes
        };
        Ok(ExitCode::from(
            if has_changes && self.review.detailed_exitcode {
                FINDING
            } else {
                0
            },
        ))
    }

    async fn apply(
        &self,
        edit: &Edit,
        preview: &Preview,
        is_saved: bool,
        lease: &Lease,
    ) -> Result<()> {
        let credentials = self
            .flags
            .create_kube_config
            .then(|| export::credentials(&self.flags.credentials, self.admin_by_default));
        if let Some(credentials) = &credentials {
            self.session
                .check_export(credentials, Some(preview))
                .await?;
        }
        if !self
            .flags
            .preflight
            .ignore_findings
            .contains(&Check::Account)
        {
            self.session.require_usable_account(preview).await?;
        }
        self.session
            .apply(preview, edit, self.flags.drain.options(), lease)
            .await?;
        // Before any wait, so that kubectl can look into a cluster that does not come up.
        if let Some(credentials) = credentials {
            export::export(self.terminal, self.session, &credentials).await?;
        }
        if preview.roll.is_some() && !is_saved {
            self.session.repair_etcd(preview, lease).await?;
        }
        match preview.roll.as_ref().zip(self.roll.as_ref()) {
            Some((roll, options)) => self.session.roll(roll, options, lease).await,
            None => Ok(()),
        }
    }

    fn leave(&self, edit: &Edit, preview: &Preview) -> Result<()> {
        if let Some(file) = &self.review.save_plan {
            let saved = windlass_state::encode(&self.session.save_plan(edit, preview));
            std::fs::write(file, saved)
                .with_context(|| format!("can't write {}", file.display()))?;
            self.terminal.say(&format!(
                "The plan is saved. `windlass up --plan {} --yes` carries it out.",
                file.display()
            ));
        } else if preview.has_changes {
            self.terminal
                .say("No machine was touched. Add --yes to carry out this plan.");
        }
        Ok(())
    }
}

fn read_plan(file: &Path) -> Result<SavedPlan> {
    let (name, text) = input::text(input::read(file)?)?;
    windlass_state::decode(&name, text.as_bytes())
        .with_context(|| format!("{name} is not a plan from --save-plan"))
}

/// With a `roll`, this is `reconcile`.
pub async fn update(
    environment: &Environment,
    named: Named,
    flags: &ApplyFlags,
    review: &ReviewFlags,
    roll: Option<&RollFlags>,
) -> Result<ExitCode> {
    let saved = review.plan.as_deref().map(read_plan).transpose()?;
    let session = &environment.announce(match &saved {
        Some(saved) => environment.session_of(saved, named.cluster)?,
        None => environment.session(named.cluster)?,
    });
    let (start, options) = (
        Instant::now(),
        roll.map(|roll| roll.options(Selection::default(), &flags.drain)),
    );
    let run = Run {
        terminal: &environment.terminal,
        session,
        flags,
        review,
        admin_by_default: false,
        roll: options,
    };
    let code = run
        .go(saved.as_ref(), async || session.edit_existing().await)
        .await?;
    if let Some(roll) = roll.filter(|_| flags.consent.yes) {
        wait_until_ready(
            &environment.terminal,
            session,
            roll.validation_timeout,
            start,
        )
        .await?;
    }
    Ok(code)
}

pub async fn up(environment: &Environment, up: Up) -> Result<ExitCode> {
    let (start, terminal, shape) = (Instant::now(), &*environment.terminal, up.shape.shape());
    let (given, saved) = (
        input::manifests(&up.files.files)?,
        up.review.plan.as_deref().map(read_plan).transpose()?,
    );
    let is_quick_start = up.files.files.is_empty() && environment.name.is_none() && saved.is_none();
    let session = &environment.announce(match &saved {
        Some(saved) => environment.session_of(saved, None)?,
        None if is_quick_start => environment.quick_start()?,
        None => environment.session(given.cluster_name()?)?,
    });
    if let Some(variable) = environment.store_variable().filter(|_| is_quick_start) {
        terminal.say(&format!(
            "Other commands follow {variable}: give them --name local --state {}",
            session.store
        ));
    }
    let edit = async || {
        let mut edit = session.edit().await?;
        if !up.files.files.is_empty() {
            warn_of_kept_documents(terminal, &edit.manifest, &given);
            session.overlay(&mut edit, &given, Storing::Either)?;
        }
        let is_new = edit.manifest.documents().is_empty();
        edit.manifest = if is_new {
            shape.generate(&session.name, "local")?
        } else {
            shape.apply(&edit.manifest)?
        };
        Ok(edit)
    };
    let roll = Some(up.roll.options(Selection::default(), &up.apply.drain));
    let code = Run {
        terminal,
        session,
        flags: &up.apply,
        review: &up.review,
        admin_by_default: true,
        roll,
    }
    .go(saved.as_ref(), edit)
    .await?;
    if !up.apply.consent.yes {
        return Ok(code);
    }

    wait_until_ready(terminal, session, up.wait, start).await?;
    terminal.say(&format!(
        "Try: {} --context {} get nodes",
        kubectl(session),
        session.name
    ));
    Ok(code)
}

async fn wait_until_ready(
    terminal: &Terminal,
    session: &Session,
    limit: Duration,
    start: Instant,
) -> Result<()> {
    let validation = session
        .validate(Patience {
            limit,
            fail_fast: true,
        })
        .await?;
    if !validation.valid {
        let (name, failures) = (&session.name, output::failures(&validation.failures));
        bail!(
            "cluster {name} is not ready\n{failures}\
             hint: `windlass status --name {name}` names each cause and its fix; `up` goes on where it stopped"
        );
    }
    terminal.say(&format!(
        "Cluster {} is ready, after {:.1}s.",
        session.name,
        start.elapsed().as_secs_f32()
    ));
    Ok(())
}

/// Dropping a group from a file deletes nothing, since the file may hold only part of the cluster.
fn warn_of_kept_documents(terminal: &Terminal, stored: &Manifest, given: &Manifest) {
    if given.of_kind(Kind::Cluster).next().is_some() {
        for kept in stored.without(given).documents() {
            terminal.say(&format!(
                "warning: {} {} is not in the given files, and stays as it is stored",
                kept.kind(),
                kept.name()
            ));
        }
    }
}

/// `kubectl`, or the cache's if the host has none.
fn kubectl(session: &Session) -> String {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let cached = session.cache.root().join("bin/kubectl");
    let is_installed = std::env::split_paths(&path).any(|folder| folder.join("kubectl").is_file());
    if is_installed || !cached.exists() {
        "kubectl".into()
    } else {
        cached.display().to_string()
    }
}
