//! A plan in a file, to be reviewed and then carried out exactly.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windlass_spec::{ClusterName, Lock, Manifest, Revision};

use crate::manifests::Edit;
use crate::preview::Preview;
use crate::session::Session;

/// Nothing here is secret: keys and tokens are made when a step runs, and secrets appear by their random versions.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedPlan {
    pub cluster: ClusterName,
    pub store: String,
    /// The hashes of the manifest and the lock that were stored then.
    stored_manifest: Revision,
    stored_lock: Revision,
    manifest: Vec<Value>,
    lock: Lock,
    steps: Vec<Value>,
    stale_nodes: Value,
    /// Whether the reviewer saw a roll of those nodes too.
    #[serde(default)]
    pub rolls: bool,
    /// The PersistentVolumes on nodes whose loss the reviewer saw.
    #[serde(default)]
    node_volumes: Vec<String>,
}

impl SavedPlan {
    /// Fails if the preview, once its forecast and its roll are added, destroys a volume that this plan did not show.
    pub fn require_reviewed_volumes(&self, preview: &Preview) -> Result<()> {
        match preview
            .node_volumes()
            .find(|found| !self.node_volumes.contains(&found.volume))
        {
            Some(new) => bail!(
                "the saved plan is stale: now {new}\nhint: nothing was changed; make the plan again"
            ),
            None => Ok(()),
        }
    }
}

impl Session {
    pub fn save_plan(&self, edit: &Edit, preview: &Preview) -> SavedPlan {
        SavedPlan {
            cluster: self.name.clone(),
            store: self.store.to_string(),
            stored_manifest: Revision::of(&edit.stored()),
            stored_lock: Revision::of(&preview.work.stored_lock),
            manifest: edit.manifest.values(),
            lock: Lock {
                host: None,
                ..preview.work.lock.clone()
            },
            steps: preview.plan.steps.iter().map(|step| json!(step)).collect(),
            stale_nodes: json!(preview.stale_nodes),
            rolls: preview.roll.is_some(),
            node_volumes: preview
                .node_volumes()
                .map(|found| found.volume.clone())
                .collect(),
        }
    }

    /// Plans again from the saved manifest, and fails unless that gives the saved plan.
    pub async fn restore_plan(&self, saved: &SavedPlan) -> Result<(Edit, Preview)> {
        let stale = |cause: String| {
            bail!(
                "the saved plan is stale: {cause}\nhint: nothing was changed; make the plan again"
            )
        };
        let mut edit = self.edit().await?;
        if Revision::of(&edit.stored()) != saved.stored_manifest {
            return stale(match edit.stored() {
                Some(now) => {
                    format!(
                        "{} stored revision {} of the manifest at {:.0}",
                        now.author.who, now.revision, now.when
                    )
                }
                None => format!("there is no cluster {} in {}", self.name, self.store),
            });
        }
        if Revision::of(&self.stored_lock().await?) != saved.stored_lock {
            return stale("the cluster was applied since".into());
        }
        edit.manifest = Manifest::from_values("the saved plan's manifest", &saved.manifest)?;
        let preview = self.preview_from(&edit, Some(&saved.lock), true).await?;
        let now = self.save_plan(&edit, &preview);
        let first_of = |steps: &[Value], others: &[Value]| {
            let step = steps.iter().find(|step| !others.contains(step))?;
            Some(
                ["action", "kind", "name"]
                    .map(|part| step[part].as_str().unwrap_or_default())
                    .join(" "),
            )
        };
        match (
            first_of(&now.steps, &saved.steps),
            first_of(&saved.steps, &now.steps),
        ) {
            (Some(new), Some(old)) if new == old => {
                stale(format!("the step \"{new}\" would now do something else"))
            }
            (Some(new), _) => stale(format!("the cluster now needs the step \"{new}\"")),
            (_, Some(old)) => stale(format!("the step \"{old}\" is no longer needed")),
            _ if (&now.lock, &now.stale_nodes) != (&saved.lock, &saved.stale_nodes) => {
                stale("other nodes or files are affected now".into())
            }
            _ => Ok((edit, preview)),
        }
    }
}
