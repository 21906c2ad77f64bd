//! The stored manifest, and the history of its revisions. A revision here is a numbered version of
//! the manifest, not a hash.

use jiff::Timestamp;
use serde_json::Value;
use windlass_spec::Revision;

use crate::documents::{StoredManifest, manifest};
use crate::file_names::{LOCKFILE, MANIFEST};
use crate::{Author, Error, Key, Prefix, Versioned};

/// The start of the name under which a damaged manifest is kept in the history's directory.
const SET_ASIDE: &str = "damaged-manifest-";

#[derive(Debug, Default)]
pub struct History {
    /// Every revision that can be read, oldest first.
    pub revisions: Vec<StoredManifest>,
    /// The errors of the damaged files, which must not hide the other revisions.
    pub damaged: Vec<Error>,
}

fn in_history(revision: u32) -> Key<StoredManifest> {
    Key::new(format!("history/{revision:06}.json"))
}

impl Prefix {
    /// Stores a new revision and returns its number. It fails if the manifest is no longer at
    /// `base`.
    pub async fn revise(
        &self,
        base: Option<&Versioned<StoredManifest>>,
        documents: Vec<Value>,
        author: &Author,
    ) -> Result<u32, Error> {
        // The command that stored `base` may have been killed before it added it to the history.
        if let Some(Versioned { value, .. }) = base {
            self.create_once(&in_history(value.revision), value).await?;
        }
        // The history can be ahead of a manifest that was lost or restored from a copy.
        let revision = self.last_revision_number().await? + 1;
        let next = StoredManifest {
            revision,
            author: author.clone(),
            when: Timestamp::now(),
            documents,
        };
        self.write(&manifest(), &next, base.map(|base| &base.version))
            .await?;
        self.create_once(&in_history(revision), &next).await?;
        Ok(revision)
    }

    async fn revision_numbers(&self) -> Result<Vec<u32>, Error> {
        Ok(self
            .below("history")
            .names_ending(".json")
            .await?
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect())
    }

    /// Returns the highest revision in the history, even if its file is damaged, or 0 if there is
    /// none.
    pub async fn last_revision_number(&self) -> Result<u32, Error> {
        Ok(self
            .revision_numbers()
            .await?
            .into_iter()
            .max()
            .unwrap_or(0))
    }

    /// Whether this is the state of a cluster, even one that has lost its manifest.
    pub async fn holds_cluster(&self) -> Result<bool, Error> {
        let entries = self.list().await?;
        let has = |name: &str| entries.iter().any(|entry| entry == name);
        Ok(has(MANIFEST) || has(LOCKFILE) || (has("history/") && self.has_history().await?))
    }

    /// Whether the history has a file that Windlass wrote.
    async fn has_history(&self) -> Result<bool, Error> {
        let is_ours = |name: &String| {
            name.starts_with(SET_ASIDE)
                || name
                    .strip_suffix(".json")
                    .is_some_and(|name| name.parse::<u32>().is_ok())
        };
        Ok(self.below("history").list().await?.iter().any(is_ours))
    }

    /// Reads every revision. This works without the manifest, so that a lost one can be restored.
    pub async fn history(&self) -> Result<History, Error> {
        let mut history = History::default();
        for key in self
            .revision_numbers()
            .await?
            .into_iter()
            .map(in_history)
            .chain([manifest()])
        {
            match self.read(&key).await {
                Err(error @ Error::Damaged { .. }) => history.damaged.push(error),
                found => history.revisions.extend(found?),
            }
        }
        history.revisions.sort_by_key(|stored| stored.revision);
        history.revisions.dedup_by_key(|stored| stored.revision);
        Ok(history)
    }

    /// Moves a damaged manifest into the history's directory, so that another can be stored and no
    /// text is lost.
    pub async fn set_damaged_manifest_aside(&self) -> Result<(), Error> {
        if !matches!(self.read(&manifest()).await, Err(Error::Damaged { .. })) {
            return Ok(());
        }
        let text =
            String::from_utf8_lossy(&self.bytes(MANIFEST).await?.unwrap_or_default()).into_owned();
        self.create_once(
            &Key::new(format!("history/{SET_ASIDE}{}.json", Revision::of(&text))),
            &text,
        )
        .await?;
        self.remove(&manifest()).await
    }
}
