//! The manifest, and its earlier revisions.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::documents::manifest;
use crate::{Author, Error, Key, Prefix, Versioned};

/// All of a cluster's documents as the user wrote them, in one document so that they change together.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredManifest {
    /// Counted from 1.
    pub revision: u32,
    #[serde(flatten)]
    pub author: Author,
    pub when: Timestamp,
    pub documents: Vec<Value>,
}

fn earlier(revision: u32) -> Key<StoredManifest> {
    Key::new(format!("history/{revision:06}.json"))
}

impl Prefix {
    /// Stores the revision after `base`, unless there is another by now.
    pub async fn revise(
        &self,
        base: Option<&Versioned<StoredManifest>>,
        documents: Vec<Value>,
        author: &Author,
    ) -> Result<u32, Error> {
        // What is copied here was the manifest, whether or not the write after it succeeds.
        if let Some(Versioned { value, .. }) = base {
            self.create_once(&earlier(value.revision), value).await?;
        }
        let revision = base.map_or(1, |base| base.value.revision + 1);
        let next = StoredManifest { revision, author: author.clone(), when: Timestamp::now(), documents };
        self.write(&manifest(), &next, base.map(|base| &base.version)).await.map(|_| revision)
    }

    pub async fn revision(&self, number: u32) -> Result<Option<StoredManifest>, Error> {
        match self.read(&manifest()).await? {
            Some(current) if number < current.revision => self.read(&earlier(number)).await,
            current => Ok(current.filter(|current| current.revision == number)),
        }
    }

    /// Every revision that is still there, oldest first.
    pub async fn history(&self) -> Result<Vec<StoredManifest>, Error> {
        let Some(current) = self.read(&manifest()).await? else { return Ok(Vec::new()) };
        let mut revisions = Vec::new();
        let names = self.below("history").list().await?;
        for number in names
            .iter()
            .filter_map(|name| name.strip_suffix(".json")?.parse().ok())
            .filter(|number| *number < current.revision)
        {
            revisions.extend(self.read(&earlier(number)).await?);
        }
        revisions.push(current);
        Ok(revisions)
    }
}
