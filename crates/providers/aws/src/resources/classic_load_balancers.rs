//! Classic load balancers. Only the cloud controller creates them, and Windlass only deletes them.

use anyhow::{Result, bail};
use async_trait::async_trait;
use serde_json::Value;
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::properties::Properties;
use crate::resources::driver::{Driver, Owner};

pub(crate) struct ClassicLoadBalancer;

#[async_trait(?Send)]
impl Driver for ClassicLoadBalancer {
    fn terraform(&self, _: Block, _: &Owner) -> Vec<Block> {
        Vec::new()
    }

    async fn create(&self, _: &ClusterClient, _: &Value) -> Result<Value> {
        bail!("Windlass does not create classic load balancers")
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(
            client
                .api
                .classic_elb()
                .delete_load_balancer()
                .load_balancer_name(have.text_or_empty("id"))
        )?;
        Ok(())
    }
}
