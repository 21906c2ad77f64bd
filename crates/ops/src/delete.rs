//! Deleting a cluster is a plan toward the empty graph.

use anyhow::Result;
use serde_json::json;
use windlass_plan::{Observed, Plan, ResourceId, Step};
use windlass_state::{Lease, documents};

use crate::executor::execute;
use crate::session::Session;

const STATE: &str = "state";

impl Session {
    /// Needs only the lock, so a manifest that no longer passes the checks can still be deleted.
    pub async fn preview_deletion(&self) -> Result<Plan> {
        let state = Observed::new(ResourceId::new(STATE, &self.name), json!({}));
        let resources = match self.stored_lock().await? {
            Some(lock) => self.provider(lock.cloud)?.observe(&lock).await?.resources,
            None => {
                self.state().read(&documents::manifest()).await?.map(|_| Vec::new()).ok_or_else(|| self.not_found())?
            }
        };
        // The state goes last: without it, nothing could prove what is ours.
        let mut observed = vec![state.clone()];
        observed.extend(resources.into_iter().map(|resource| resource.needs([state.id.clone()])));
        Ok(windlass_plan::plan(&[], &observed)?)
    }

    pub async fn delete(&self, plan: &Plan, lease: &Lease) -> Result<()> {
        let lock = self.stored_lock().await?;
        let provider = lock.as_ref().map(|lock| self.provider(lock.cloud)).transpose()?;
        if let Some(provider) = &provider {
            provider.check(plan, &*self.ui).await?;
        }
        let run = async |step: &Step| {
            match provider.as_ref().zip(lock.as_ref()) {
                Some((provider, lock)) if step.resource.kind != STATE => provider.execute(step, lock, None).await?,
                _ => {
                    if let Some(keyring) = self.state().read(&documents::keyring()).await? {
                        for error in self.kubeconfigs.remove(&self.name, &keyring.cluster.certificate) {
                            let error = anyhow::Error::new(error);
                            self.ui.warn(&format!("warning: a kubeconfig may keep the cluster's entries: {error:#}"));
                        }
                    }
                    self.store.erase(&self.name, lease).await?;
                }
            }
            self.ui.finished(step);
            Ok(())
        };
        execute(plan, run).await
    }
}
