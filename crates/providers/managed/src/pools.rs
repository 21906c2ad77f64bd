//! The node pools that exist, and how one is replaced. Everything here is pure.

use anyhow::{Result, bail};
use serde_json::Value;
use windlass_hint::hinted;
use windlass_plan::{Condition, Desired, Observed, ResourceKind};
use windlass_spec::managed::{GROUP_LABEL, Pool};
use windlass_terraform::json::text_or_empty;

use crate::inputs::Inputs;
use crate::schema::PoolSchema;

impl PoolSchema {
    /// The attributes of the pool that has this name in the cloud, or null.
    pub fn named<'a>(&self, inputs: &'a Inputs, name: &str) -> &'a Value {
        inputs
            .existing(self.kind)
            .into_iter()
            .find(|pool| pool[self.name] == name)
            .unwrap_or(&Value::Null)
    }

    pub fn size_of(&self, pool: &Value) -> Option<u32> {
        pool.pointer(self.size)?.as_u64()?.try_into().ok()
    }

    fn group_of<'a>(&self, pool: &'a Value) -> Option<&'a str> {
        pool.pointer(self.labels)?[GROUP_LABEL].as_str()
    }

    /// Returns the size of the pool that `group`'s new pool, called `name`, replaces. It is 0 if
    /// there is no such pool, or if the new pool already exists. An autoscaler may have grown the
    /// old pool, and its pods need as much room in the new one. On GKE, each `zone` has a pool of
    /// its own.
    pub fn size_of_predecessor(
        &self,
        inputs: &Inputs,
        group: &Pool,
        name: &str,
        zone: Option<&str>,
    ) -> u32 {
        if !self.named(inputs, name).is_null() {
            return 0;
        }
        let is_predecessor = |pool: &&Value| {
            self.group_of(pool) == Some(group.name.as_str())
                && zone.is_none_or(|zone| pool["node_locations"][0] == zone)
        };
        inputs
            .existing(self.kind)
            .into_iter()
            .filter(is_predecessor)
            .filter_map(|pool| self.size_of(pool))
            .max()
            .unwrap_or(0)
    }

    /// Adds to `observed` an entry for the nodes of each pool that is no longer wanted. The plan
    /// then drains those nodes after it has created the new pools, and before it deletes the old
    /// pool.
    pub fn add_drains(&self, desired: &[Desired], observed: &mut Vec<Observed>) {
        let is_unwanted = |pool: &Observed| {
            pool.id.kind == ResourceKind::Terraform(self.kind)
                && desired.iter().all(|wanted| wanted.id != pool.id)
        };
        let mut drains = Vec::new();
        for pool in observed.iter_mut().filter(|pool| is_unwanted(pool)) {
            if let Some(group) = self.group_of(&pool.properties).map(str::to_owned) {
                pool.set_group(&group);
            }
            let name = text_or_empty(&pool.properties[self.name]);
            let nodes = Observed::pool_nodes(name, pool.facts.group.as_deref(), self.node_label);
            drains.push(nodes.needs([pool.id.clone()]));
        }
        observed.extend(drains);
    }

    /// Fails if OpenTofu would replace a pool without giving it a new name. The cloud would refuse
    /// the successor, because it would have the name of the pool that is still there.
    pub fn refuse_replacement_under_one_name(&self, observed: &[Observed]) -> Result<()> {
        for pool in observed.iter().filter(|pool| {
            pool.id.kind == ResourceKind::Terraform(self.kind) && !has_failed(&pool.properties)
        }) {
            if let Condition::NeedsReplacing(cause) = &pool.condition {
                let message = format!(
                    "nothing was changed, because {} would have to be replaced under its own name: \
                     {cause}",
                    pool.id
                );
                let new_subnet = "to move the group to another range, add a subnet with a new \
                                  name and put the group in it";
                let new_group = "otherwise, add a group with a new name and delete this one";
                bail!(hinted(message, new_subnet).and_hint(new_group));
            }
        }
        Ok(())
    }
}

/// Returns whether the creation of a pool has failed for good. EKS never tries again with a node
/// group whose nodes did not start, for instance for lack of quota.
pub(crate) fn has_failed(pool: &Value) -> bool {
    pool["status"] == "CREATE_FAILED"
}
