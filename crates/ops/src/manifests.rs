//! Storing manifests. Nothing is stored unless the whole cluster passes the checks.

use anyhow::{Result, bail};
use windlass_spec::{Kind, Manifest};
use windlass_state::{Lease, Version, documents};

use crate::session::Session;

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
    base: Option<Version>,
}

impl Session {
    /// The stored manifest, empty if there is none, to be changed and then given to [`Session::store`].
    pub async fn edit(&self) -> Result<Edit> {
        let stored = self.state().read_versioned(&documents::manifest()).await?;
        let manifest = stored.as_ref().map(|stored| self.read_stored(&stored.value)).transpose()?;
        Ok(Edit { manifest: manifest.unwrap_or_default(), base: stored.map(|stored| stored.version) })
    }

    /// Puts `documents` in place of those with the same kind and name.
    pub fn overlay(&self, edit: &mut Edit, documents: &Manifest, storing: Storing) -> Result<()> {
        if edit.base.is_none() && documents.of_kind(Kind::Cluster).next().is_none() {
            return Err(self.not_found());
        }
        for (kind, name) in documents.documents().iter().map(|document| (document.kind(), document.name())) {
            match (storing, edit.manifest.find(kind, &name)) {
                (Storing::New, Some(_)) => {
                    bail!("{kind} {name} exists already\nhint: change it with `windlass replace -f` or `windlass edit`")
                }
                (Storing::Existing, None) => {
                    bail!("{kind} {name} does not exist\nhint: add --force, or use `windlass create -f`")
                }
                _ => {}
            }
        }
        edit.manifest = edit.manifest.overlaid_with(documents);
        Ok(())
    }

    /// Checks the manifest, shows its warnings, and stores it.
    pub async fn store(&self, edit: &Edit, lease: &Lease) -> Result<()> {
        let lock = self.stored_lock().await?;
        let warnings = edit.manifest.check(lock.as_ref())?;
        warnings.0.iter().for_each(|warning| self.ui.warn(&warning.to_string()));
        self.write_manifest(edit, lease).await
    }

    pub(crate) async fn write_manifest(&self, edit: &Edit, _lease: &Lease) -> Result<()> {
        let values = edit.manifest.values();
        if self.state().read(&documents::manifest()).await?.as_ref() != Some(&values) {
            self.state().write(&documents::manifest(), &values, edit.base.as_ref()).await?;
        }
        Ok(())
    }
}
