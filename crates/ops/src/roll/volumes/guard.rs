//! The last check of a machine's volumes, right before it is drained or terminated.

use anyhow::{Context, Result};
use windlass_plan::roll::Act;
use windlass_spec::Lock;

use super::{find, refuse};
use crate::drain::{Waiting, persist};
use crate::roll::DrainOptions;
use crate::roll::driver::Driver;
use crate::roll::steps::{HICCUP, Subject};
use crate::session::Session;

const UNKNOWN: &str = "the machine was kept, because its PersistentVolumes can't be checked\n\
    hint: get the API to answer, or add --delete-node-volumes to give up whatever data is on the machine";

impl Driver<'_> {
    /// A drain is checked for all machines that the roll has still to terminate, so that it stops before it begins
    /// what it can't finish.
    pub(in crate::roll) async fn guard_volumes(
        &self,
        act: Act,
        subject: &Subject,
        waiting: Waiting<'_>,
    ) -> Result<()> {
        let name = &subject.instance.name;
        let nodes = match act {
            Act::Drain => subject.doomed_nodes.as_slice(),
            Act::Withdraw | Act::Expel | Act::Terminate | Act::Retire
                if subject.doomed_nodes.contains(name) =>
            {
                std::slice::from_ref(name)
            }
            _ => &[],
        };
        if nodes.is_empty() {
            return Ok(());
        }
        if self.options.deletes_node_volumes {
            if subject.has_api && matches!(act, Act::Terminate | Act::Retire) {
                for volume in find(&self.client, nodes).await.unwrap_or_default() {
                    self.session
                        .ui
                        .warn(&format!("warning: giving up a volume: {volume}"));
                }
            }
            return Ok(());
        }
        // The only control plane takes the API with it when it withdraws, and was checked before that.
        let has_withdrawn = subject.instance.etcd_member.is_some()
            && *self.commander.withdrawn.borrow() == subject.instance.etcd_member;
        let may_go_unchecked = act != Act::Drain
            && (self.options.is_cloud_only || has_withdrawn || subject.has_no_unchecked_data);
        let volumes = match may_go_unchecked {
            true if subject.has_api => find(&self.client, nodes).await.unwrap_or_default(),
            true => Vec::new(),
            false => persist(waiting, HICCUP, async || find(&self.client, nodes).await)
                .await
                .context(UNKNOWN)?,
        };
        refuse(&volumes).context("the machine was kept")
    }
}

impl Session {
    /// For a machine that is replaced outside a roll, as a restore does with a worker whose kubelet is too new. The API
    /// may be starting, and then has the volumes of the backup.
    pub(crate) async fn guard_replacement(
        &self,
        lock: &Lock,
        name: &str,
        drain: DrainOptions,
    ) -> Result<()> {
        let provider = self.provider(lock.cloud)?;
        if drain.deletes_node_volumes || drain.is_cloud_only || provider.hosts().is_some() {
            return Ok(());
        }
        let machines = provider.machines(lock).await?;
        let Some(machine) = machines
            .iter()
            .find(|machine| machine.instance.name == name)
        else {
            return Ok(());
        };
        if machine
            .report
            .as_ref()
            .is_some_and(|report| !report.was_healthy)
        {
            return Ok(());
        }
        let client = self.await_api(lock, drain.timeout).await.context(UNKNOWN)?;
        let nodes = [name.to_owned()];
        let waiting = |wait: &str| self.ui.doing(&format!("waiting: {wait}"));
        let volumes = persist(&waiting, HICCUP, async || find(&client, &nodes).await)
            .await
            .context(UNKNOWN)?;
        refuse(&volumes).context("the machine was kept")
    }
}
