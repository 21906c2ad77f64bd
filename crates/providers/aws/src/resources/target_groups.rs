//! The target groups of network load balancers.
//!
//! `want` holds a target group's desired properties as JSON, and `have` its observed ones.

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_elasticloadbalancingv2::types as elb;
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::api::load_balancer_tags;
use crate::api::load_balancer_tags::elb_tags;
use crate::kind::Kind;
use crate::names;
use crate::properties::Properties;
use crate::resources::driver::{Driver, Found, Owner, as_resource, created_without, differs, id};

const DELAY: &str = "deregistration_delay.timeout_seconds";

macro_rules! with_health_check {
    ($request:expr, $check:expr) => {
        $request
            .health_check_protocol($check.text_or_empty("protocol").into())
            .health_check_port($check.text_or_empty("port"))
            .set_health_check_interval_seconds($check.int("interval"))
            .set_health_check_timeout_seconds($check.int("timeout"))
            .set_healthy_threshold_count($check.int("healthy_threshold"))
            .set_unhealthy_threshold_count($check.int("unhealthy_threshold"))
    };
}

pub(crate) struct TargetGroup;

#[async_trait(?Send)]
impl Driver for TargetGroup {
    fn immutable_properties(&self) -> &'static [&'static str] {
        &["vpc_id", "port", "protocol"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![as_resource(&block, "aws_lb_target_group", &[], json!({}))]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let read_one = async |group: elb::TargetGroup| {
            let arn = group.target_group_arn().unwrap_or_default();
            let (tags, attributes) = tokio::try_join!(
                load_balancer_tags::read(client, [Some(arn.into())].into_iter()),
                async {
                    send!(
                        client
                            .api
                            .elb
                            .describe_target_group_attributes()
                            .target_group_arn(arn)
                    )
                }
            )?;
            let check = json!({
                "protocol": group.health_check_protocol().map(|protocol| protocol.as_str()),
                "port": group.health_check_port,
                "interval": group.health_check_interval_seconds,
                "timeout": group.health_check_timeout_seconds,
                "healthy_threshold": group.healthy_threshold_count,
                "unhealthy_threshold": group.unhealthy_threshold_count,
            });
            let properties = json!({
                "id": arn,
                "name": group.target_group_name,
                "vpc_id": group.vpc_id,
                "port": group.port,
                "protocol": group.protocol().map(|protocol| protocol.as_str()),
                "health_check": check,
                "deregistration_delay": tags_of!(attributes.attributes())[DELAY],
                "tags": tags.get(arn),
            });
            anyhow::Ok((Kind::TargetGroup, properties))
        };
        let listed = all!(client.api.elb.describe_target_groups())?.into_iter();
        try_join_all(
            listed
                .filter(|group| {
                    group.target_group_name().is_some_and(|name| {
                        name.ends_with(&names::load_balancer_suffix(&client.cluster_id))
                    })
                })
                .map(read_one),
        )
        .await
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .elb
            .create_target_group()
            .name(want.text_or_empty("name"))
            .vpc_id(want.text_or_empty("vpc_id"))
            .set_port(want.int("port"));
        let request = request
            .protocol(want.text_or_empty("protocol").into())
            .set_tags(elb_tags(&want["tags"]));
        let reply = send!(with_health_check!(request, want["health_check"]))?;
        created_without(
            reply
                .target_groups()
                .first()
                .and_then(|group| group.target_group_arn()),
            want,
            &["deregistration_delay"],
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let api = &client.api.elb;
        if differs(want, have, &["health_check"]) {
            send!(with_health_check!(
                api.modify_target_group().target_group_arn(id(have)),
                want["health_check"]
            ))?;
        }
        if differs(want, have, &["deregistration_delay"]) {
            let delay = elb::TargetGroupAttribute::builder()
                .key(DELAY)
                .value(want.text_or_empty("deregistration_delay"))
                .build();
            send!(
                api.modify_target_group_attributes()
                    .target_group_arn(id(have))
                    .attributes(delay)
            )?;
        }
        load_balancer_tags::retag(client, want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(
            client
                .api
                .elb
                .delete_target_group()
                .target_group_arn(id(have))
        )?;
        Ok(())
    }
}
