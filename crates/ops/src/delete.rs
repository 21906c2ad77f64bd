//! Deleting a cluster is a plan toward the empty graph.

use anyhow::Result;
use serde_json::json;
use windlass_plan::{Observed, Plan, ResourceId, Step};
use windlass_state::{Lease, documents};

use crate::session::Session;

const STATE: &str = "state";

impl Session {
    /// Needs only the lock, so a manifest that no longer passes the checks can still be deleted. With `unregister`,
    /// the plan leaves all but the state alone.
    pub async fn preview_deletion(&self, unregister: bool) -> Result<Plan> {
        let state = Observed::new(ResourceId::new(STATE, &self.name), json!({}));
        let resources = match self.stored_lock().await? {
            Some(lock) if unregister => {
                self.ui.warn(&format!(
                    "warning: the machines of cluster id {} stay, and Windlass can no longer manage them",
                    lock.id
                ));
                Vec::new()
            }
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

    pub async fn delete(&self, plan: &Plan, unregister: bool, lease: &Lease) -> Result<()> {
        let lock = self.stored_lock().await?;
        let provider = lock.as_ref().map(|lock| self.provider(lock.cloud)).transpose()?;
        if let Some(provider) = &provider {
            provider.check(plan, &*self.ui).await?;
        }
        let run = async |step: &Step| match provider.as_ref().zip(lock.as_ref()) {
            Some((provider, lock)) if step.resource.kind != STATE => provider.execute(step, lock, None).await,
            _ => self.erase(unregister, lease).await,
        };
        self.carry_out(plan, lease, run).await
    }

    /// A cluster that still runs keeps its kubeconfig entries, which are the last way into it.
    async fn erase(&self, still_runs: bool, lease: &Lease) -> Result<()> {
        let inventory = self.inventory().await?;
        let authority = inventory.authority.as_ref().filter(|_| !still_runs);
        for error in authority.into_iter().flat_map(|authority| self.kubeconfigs.remove(&self.name, authority)) {
            self.ui.warn(&format!(
                "warning: a kubeconfig may keep the cluster's entries: {:#}",
                anyhow::Error::new(error)
            ));
        }
        for item in inventory.items().chain(&inventory.retired).filter(|item| item.store.is_some()) {
            match self.remove_item(item).await {
                Err(error) if still_runs => self.ui.warn(&format!("warning: a key or secret stays: {error:#}")),
                removed => removed?,
            }
        }
        Ok(self.store.erase(&self.name, lease).await?)
    }
}
