//! Deleting clusters and their parts. Without `--yes`, each only says what it would delete.

use anyhow::{Result, bail, ensure};
use windlass_ops::{DeletionPreview, DrainOptions, Extent, Session};
use windlass_spec::{ClusterName, Kind, Manifest, SecretName};
use windlass_state::{Lease, Term};

use crate::args::{Delete, Deleted};
use crate::environment::Environment;
use crate::terminal::Terminal;
use crate::{input, output};

struct Deletion<'a> {
    terminal: &'a Terminal,
    session: Session,
    yes: bool,
}

pub async fn run(environment: &Environment, delete: Delete) -> Result<()> {
    let of = |session: Result<Session>| {
        anyhow::Ok(Deletion {
            terminal: &environment.terminal,
            session: environment.announce(session?),
            yes: delete.consent.yes,
        })
    };
    let drain = delete.drain.options();
    match (delete.what, delete.files.files.is_empty()) {
        (None, true) | (Some(_), false) => {
            bail!(
                "`delete` takes either -f FILE or what to delete\nhint: see `windlass delete --help`"
            )
        }
        (None, false) => {
            let given = input::manifests(&delete.files.files)?;
            let deletion = of(environment.named_session(given.cluster_name()?))?;
            for document in given.documents() {
                let owner = given
                    .filter(|other| std::ptr::eq(other, document))
                    .cluster_name()?;
                ensure!(
                    owner.is_none_or(|owner| owner == deletion.session.name),
                    "the files hold more than one cluster"
                );
            }
            match given.of_kind(Kind::Cluster).next() {
                Some(_) => deletion.cluster(Extent::default()).await,
                None => deletion.documents(|_| Ok(given.clone()), drain).await,
            }
        }
        (
            Some(Deleted::Cluster {
                named,
                unregister,
                delete_backups,
                delete_volumes,
            }),
            _,
        ) => {
            let extent = Extent {
                unregister,
                backups: delete_backups,
                volumes: delete_volumes,
            };
            of(environment.named_session(named.cluster))?
                .cluster(extent)
                .await
        }
        (Some(Deleted::Instancegroup { group, drain }), _) => {
            let deletion = of(environment.named_session(None))?;
            let named = |_: &Manifest| {
                Ok(Manifest::group(
                    &deletion.session.name,
                    &group,
                    windlass_spec::Role::Node,
                )?)
            };
            deletion.documents(named, drain.options()).await
        }
        (Some(Deleted::Instance(flags)), _) => {
            super::roll::delete_instance(environment, *flags, delete.consent.yes).await
        }
        (Some(Deleted::Sshpublickey(named)), _) => {
            let keys = |stored: &Manifest| {
                let keys = stored.filter(|document| document.kind() == Kind::SshCredential);
                if keys.documents().is_empty() {
                    bail!("the cluster has no SSH key")
                } else {
                    Ok(keys)
                }
            };
            of(environment.named_session(named.cluster))?
                .documents(keys, drain)
                .await
        }
        (Some(Deleted::Secret { secrets }), _) => {
            of(environment.named_session(None))?.secrets(&secrets).await
        }
    }
}

impl Deletion<'_> {
    /// Runs `work` with a lease, or without one and then says that nothing was deleted.
    async fn decide(
        &self,
        term: Term,
        what: &str,
        work: impl AsyncFn(Option<&Lease>) -> Result<()>,
    ) -> Result<()> {
        if self.yes {
            return self
                .session
                .leased(term, async |lease| work(Some(lease)).await)
                .await;
        }
        work(None).await.map(|()| {
            self.terminal
                .say(&format!("Nothing was deleted. Add --yes to delete {what}."))
        })
    }

    async fn cluster(&self, extent: Extent) -> Result<()> {
        let unregister = extent.unregister;
        let work = async |lease: Option<&Lease>| {
            let preview = self.session.preview_deletion(extent).await?;
            output::print(
                &(output::plan(&preview.plan)
                    + &self
                        .terminal
                        .complete(&what_stays(&preview, &self.session.name))),
            )?;
            if let Some(lease) = lease {
                let kept = self.session.delete(&preview, extent, lease).await?;
                if kept > 0 {
                    self.terminal.say(&format!("Backups that stay, with their keys: {kept}. `backup restore` uses them, and --delete-backups deletes them."));
                }
                self.terminal.say(&format!(
                    "Cluster {} is {}.",
                    self.session.name,
                    if unregister {
                        "unregistered"
                    } else {
                        "deleted"
                    }
                ));
            }
            Ok(())
        };
        // Unregistering is the way out for a state that can't be recovered, or whose machines are out of reach.
        if unregister && self.yes {
            return self
                .session
                .leased_as_it_is(Term::LONG, async |lease| work(Some(lease)).await)
                .await;
        }
        let what = if unregister {
            "the state, with its keys"
        } else {
            "all of this, etcd's data included"
        };
        self.decide(Term::LONG, what, work).await
    }

    /// `choose` gives documents with the kinds and names of those that go.
    async fn documents(
        &self,
        choose: impl Fn(&Manifest) -> Result<Manifest>,
        drain: DrainOptions,
    ) -> Result<()> {
        let work = async |lease: Option<&Lease>| {
            let mut edit = self.session.edit_existing().await?;
            let doomed = choose(&edit.manifest)?;
            if let Some(missing) = doomed.without(&edit.manifest).documents().first() {
                bail!(
                    "cluster {} has no {} {}\nhint: if its deletion was interrupted, `windlass update cluster --yes` finishes it",
                    self.session.name,
                    missing.kind(),
                    missing.name()
                );
            }
            edit.manifest = edit.manifest.without(&doomed);
            let groups: Vec<String> = doomed
                .of_kind(Kind::InstanceGroup)
                .map(|group| group.name())
                .collect();
            if groups.is_empty() || self.session.stored_lock().await?.is_none() {
                output::print(&format!(
                    "Manifest:\n{}",
                    output::changes(&edit.changes(), 2)
                ))?;
                return match lease {
                    Some(lease) => self.session.store(&edit, lease).await,
                    None => self.session.check(&edit).await,
                };
            }
            let mut preview = self.session.preview(&edit).await?;
            preview.narrow_to_removal_of(&groups)?;
            self.session.forecast_removals(&mut preview).await;
            output::print(&output::preview(&preview, false))?;
            match lease {
                Some(lease) => self.session.apply(&preview, &edit, drain, lease).await,
                None => Ok(()),
            }
        };
        self.decide(Term::LONG, "this", work).await
    }

    async fn secrets(&self, names: &[SecretName]) -> Result<()> {
        let work = async |lease: Option<&Lease>| {
            for name in names {
                self.session.check_secret_removal(*name).await?;
            }
            for name in names {
                output::print(&format!("  - delete  secret {name}"))?;
                if let Some(lease) = lease {
                    self.session.remove_secret(*name, lease).await?;
                }
            }
            Ok(())
        };
        self.decide(Term::BRIEF, "this", work).await
    }
}

/// Lists what a deletion leaves in the cloud, where it goes on costing money.
fn what_stays(preview: &DeletionPreview, name: &ClusterName) -> String {
    let mut text = String::new();
    if !preview.kept_volumes.is_empty() {
        text += "These disks of PersistentVolumes stay:\n";
    }
    for volume in &preview.kept_volumes {
        let claim = volume
            .claim
            .as_ref()
            .map_or("no known claim".into(), |claim| format!("claim {claim}"));
        let doubt = if volume.is_proven {
            ""
        } else {
            " (it lacks this cluster's id, so Windlass never deletes it)"
        };
        text += &format!("  {}  {claim}{doubt}\n", volume.id);
    }
    if preview.kept_volumes.iter().any(|volume| volume.is_proven) {
        text += &format!(
            "`windlass delete cluster {name} --delete-volumes --yes` deletes them, now or later.\n"
        );
    }
    if !preview.unproven.is_empty() {
        text += "These resources stay, because nothing proves that they belong to this cluster:\n";
    }
    for resource in &preview.unproven {
        text += &format!(
            "  {} {}: {}\n",
            resource.kind, resource.name, resource.reason
        );
    }
    text
}
