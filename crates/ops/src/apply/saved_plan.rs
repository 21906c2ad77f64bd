//! A plan in a file, to be reviewed and then carried out exactly.
//!
//! The file's steps are never run. The plan is made again, and is refused unless it is the one that was reviewed.

use std::fmt::Display;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windlass_spec::{ClusterName, Lockfile, Manifest, Revision};

use super::planning::preview_for;
use super::preview::Preview;
use super::snapshot::Target;
use crate::manifest::edit::{Edit, edit};
use crate::session::Session;

/// Nothing here is secret: keys and tokens are made when a step runs, and secrets appear by their random versions.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedPlan {
    pub cluster: ClusterName,
    pub store: String,
    /// The hash of the manifest that was stored when the plan was made.
    stored_manifest: Revision,
    /// The hash of the lockfile that was stored then.
    stored_lock: Revision,
    manifest: Vec<Value>,
    lock: Lockfile,
    steps: Vec<Value>,
    stale_nodes: Value,
    /// Whether the reviewer saw a roll of the stale nodes too.
    #[serde(default)]
    pub(super) rolls: bool,
    /// The PersistentVolumes on nodes whose loss the reviewer saw.
    #[serde(default)]
    node_volumes: Vec<String>,
}

impl SavedPlan {
    pub fn new(session: &Session, preview: &Preview) -> Self {
        Self {
            cluster: session.name.clone(),
            store: session.store.to_string(),
            stored_manifest: preview.stored_manifest.clone(),
            stored_lock: Revision::of(&preview.stored_lock),
            manifest: preview.manifest.clone(),
            // The plan may be applied on another host than the one that it was made on.
            lock: Lockfile {
                host: None,
                ..preview.lock.clone()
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

    /// Plans from the saved manifest, and fails unless that gives the saved plan.
    pub(super) async fn plan_again(&self, session: &Session) -> Result<(Edit, Preview)> {
        let mut edit = edit(session).await?;
        if Revision::of(&edit.stored()) != self.stored_manifest {
            return Err(stale(match edit.stored() {
                Some(now) => format!(
                    "{} stored revision {} of the manifest at {:.0}",
                    now.author.who, now.revision, now.when
                ),
                None => format!("there is no cluster {} in {}", session.name, session.store),
            }));
        }
        if Revision::of(&session.stored_lock().await?) != self.stored_lock {
            return Err(stale("the cluster was applied since"));
        }
        edit.manifest = Manifest::from_values("the saved plan's manifest", &self.manifest)?;
        let preview = preview_for(session, &edit, Some(&self.lock), Target::Direct).await?;
        match self.difference_from(&Self::new(session, &preview)) {
            Some(difference) => Err(stale(difference)),
            None => Ok((edit, preview)),
        }
    }

    /// Fails if the preview, once its forecast and its roll are added, destroys a volume that this plan did not show.
    pub(super) fn require_reviewed_volumes(&self, preview: &Preview) -> Result<()> {
        match preview
            .node_volumes()
            .find(|found| !self.node_volumes.contains(&found.volume))
        {
            Some(new) => Err(stale(format!("now {new}"))),
            None => Ok(()),
        }
    }

    fn difference_from(&self, now: &Self) -> Option<String> {
        let added = first_step_missing_from(&self.steps, &now.steps);
        let dropped = first_step_missing_from(&now.steps, &self.steps);
        Some(match (added, dropped) {
            (Some(new), Some(old)) if new == old => {
                format!("the step \"{new}\" would now do something else")
            }
            (Some(new), _) => format!("the cluster now needs the step \"{new}\""),
            (None, Some(old)) => format!("the step \"{old}\" is no longer needed"),
            (None, None) if now.lock == self.lock && now.stale_nodes == self.stale_nodes => {
                return None;
            }
            (None, None) => "other nodes or files are affected now".into(),
        })
    }
}

/// Names the first of `steps` that `others` does not have in exactly that form.
fn first_step_missing_from(others: &[Value], steps: &[Value]) -> Option<String> {
    let step = steps.iter().find(|step| !others.contains(step))?;
    let words = ["action", "kind", "name"].map(|part| step[part].as_str().unwrap_or_default());
    Some(words.join(" "))
}

fn stale(cause: impl Display) -> anyhow::Error {
    anyhow!("the saved plan is stale: {cause}\nhint: nothing was changed; make the plan again")
}
