//! Storing manifests. Nothing is stored unless the whole cluster passes the checks.

use std::cell::Cell;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use windlass_plan::{Change, diff_documents};
use windlass_spec::{Kind, KubernetesVersion, Manifest};
use windlass_state::{Author, Lease, StoredManifest, Versioned};

use crate::session::Session;
use crate::staleness::by_name;

/// What must hold of the documents that are being stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storing {
    New,
    Existing,
    Either,
}

/// A manifest that is about to take the place of the stored one.
pub struct Edit {
    pub manifest: Manifest,
    /// What `portable` is to mean from now on.
    pub portable: Option<KubernetesVersion>,
    base: Option<Versioned<StoredManifest>>,
    /// The stored manifest is missing or damaged, and this one replaces it.
    is_repair: bool,
    stored_as: Cell<Option<u32>>,
}

impl Edit {
    pub(crate) fn stored(&self) -> Option<&StoredManifest> {
        self.base.as_ref().map(|base| &base.value)
    }

    pub fn is_new(&self) -> bool {
        self.base.is_none()
    }

    /// The number of its revision, once it has been stored as a new one.
    pub fn stored_as(&self) -> Option<u32> {
        self.stored_as.get()
    }

    pub fn is_change(&self) -> bool {
        self.stored()
            .is_none_or(|stored| stored.documents != self.manifest.values())
    }

    pub fn changes(&self) -> Vec<Change> {
        changes(
            self.stored().map_or(&[], |stored| &stored.documents),
            &self.manifest.values(),
        )
    }
}

/// A document that comes or goes is one change.
pub(crate) fn changes(from: &[Value], to: &[Value]) -> Vec<Change> {
    let (from, to) = (by_name(from), by_name(to));
    let added = to
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| from.get(name).is_none());
    let of_document = |(name, _): (&String, _)| match (&from[name], &to[name]) {
        (from, to) if from.is_null() || to.is_null() => {
            vec![Change {
                path: name.clone(),
                from: from["spec"].clone(),
                to: to["spec"].clone(),
            }]
        }
        (from, to) => diff_documents(name, from, to),
    };
    from.as_object()
        .into_iter()
        .flatten()
        .chain(added)
        .flat_map(of_document)
        .collect()
}

#[derive(Debug, Clone, Serialize)]
pub struct HistoryEntry {
    pub revision: u32,
    #[serde(flatten)]
    pub author: Author,
    pub when: Timestamp,
    /// From the revision before.
    pub changes: Vec<Change>,
}

impl Session {
    /// The stored manifest, empty if there is none, to be changed and then given to [`Session::store`].
    pub async fn edit(&self) -> Result<Edit> {
        let base = self.read_manifest().await?;
        let manifest = base
            .as_ref()
            .map(|stored| self.read_stored(&stored.value.documents))
            .transpose()?;
        Ok(Edit {
            manifest: manifest.unwrap_or_default(),
            portable: None,
            base,
            is_repair: false,
            stored_as: Cell::default(),
        })
    }

    /// As [`Session::edit`]. If the stored manifest is lost, this starts from the newest revision in the history.
    pub async fn edit_or_repair(&self) -> Result<Edit> {
        let Err(loss) = self.read_manifest_or_loss().await? else {
            return self.edit().await;
        };
        self.ui.warn(&format!("warning: {loss}"));
        let manifest = self
            .known_revisions()
            .await?
            .pop()
            .map(|last| self.read_stored(&last.documents))
            .transpose()?;
        Ok(Edit {
            manifest: manifest.unwrap_or_default(),
            portable: None,
            base: None,
            is_repair: true,
            stored_as: Cell::default(),
        })
    }

    /// As [`Session::edit`], for a cluster that must exist.
    pub async fn edit_existing(&self) -> Result<Edit> {
        Some(self.edit().await?)
            .filter(|edit| !edit.is_new())
            .ok_or_else(|| self.not_found())
    }

    /// The stored manifest, to be replaced by an earlier revision.
    pub async fn edit_back_to(&self, revision: u32) -> Result<Edit> {
        let edit = self.edit_or_repair().await?;
        if edit.is_new() && !edit.is_repair {
            return Err(self.not_found());
        }
        let earlier = self
            .known_revisions()
            .await?
            .into_iter()
            .find(|stored| stored.revision == revision);
        let earlier = earlier.with_context(|| {
            format!(
                "cluster {} has no revision {revision}\nhint: `windlass history` lists them",
                self.name
            )
        })?;
        Ok(Edit {
            manifest: Manifest::from_values(&format!("revision {revision}"), &earlier.documents)?,
            ..edit
        })
    }

    /// Oldest first.
    pub async fn history(&self) -> Result<Vec<HistoryEntry>> {
        let (mut entries, mut before) = (Vec::new(), Vec::new());
        for StoredManifest {
            revision,
            author,
            when,
            documents,
        } in self.known_revisions().await?
        {
            entries.push(HistoryEntry {
                revision,
                author,
                when,
                changes: changes(&before, &documents),
            });
            before = documents;
        }
        if entries.is_empty() {
            return Err(self
                .manifest()
                .await
                .err()
                .unwrap_or_else(|| self.not_found()));
        }
        Ok(entries)
    }

    /// Puts `documents` in place of those with the same kind and name.
    pub fn overlay(&self, edit: &mut Edit, documents: &Manifest, storing: Storing) -> Result<()> {
        if edit.manifest.documents().is_empty() && documents.of_kind(Kind::Cluster).next().is_none()
        {
            return Err(self.not_found());
        }
        let new = documents.without(&edit.manifest);
        match (
            storing,
            new.documents().first(),
            documents.without(&new).documents().first(),
        ) {
            (Storing::New, _, Some(old)) => {
                bail!(
                    "{} {} exists already\nhint: change it with `replace -f` or `edit`",
                    old.kind(),
                    old.name()
                )
            }
            (Storing::Existing, Some(new), _) if !edit.is_repair => {
                bail!(
                    "{} {} does not exist\nhint: add --force, or use `create -f`",
                    new.kind(),
                    new.name()
                )
            }
            _ => {}
        }
        edit.manifest = edit.manifest.overlaid_with(documents);
        Ok(())
    }

    /// Checks the manifest, and shows its warnings.
    pub async fn check(&self, edit: &Edit) -> Result<()> {
        let warnings = edit.manifest.check(self.stored_lock().await?.as_ref())?;
        warnings
            .0
            .iter()
            .for_each(|warning| self.ui.warn(&warning.to_string()));
        Ok(())
    }

    /// Checks the manifest and, if it is another than the stored one, stores it as a new revision.
    pub async fn store(&self, edit: &Edit, lease: &Lease) -> Result<()> {
        self.check(edit).await?;
        self.write_manifest(edit, lease).await
    }

    /// Stores a manifest that a preview has checked.
    pub async fn write_manifest(&self, edit: &Edit, lease: &Lease) -> Result<()> {
        if edit.is_change() {
            lease.check().await?;
            if edit.is_repair {
                self.state().set_damaged_manifest_aside().await?;
            }
            let revision = self
                .state()
                .revise(edit.base.as_ref(), edit.manifest.values(), &self.author)
                .await?;
            edit.stored_as.set(Some(revision));
        }
        Ok(())
    }
}
