//! Network load balancers and their listeners.
//!
//! `want` holds a resource's desired properties as JSON, and `have` its observed ones.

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
use crate::properties::{Properties, merged, without_keys};
use crate::resources::driver::{Driver, Found, Owner, as_resource, created, differs, id};
use crate::{names, tags};

const CROSS_ZONE: &str = "load_balancing.cross_zone.enabled";

/// Lists the load balancers whose names end in this cluster's suffix.
pub(crate) async fn list_by_name(client: &ClusterClient) -> Result<Vec<elb::LoadBalancer>> {
    let mut all = all!(client.api.elb.describe_load_balancers())?;
    all.retain(|load_balancer| {
        load_balancer
            .load_balancer_name()
            .is_some_and(|name| name.ends_with(&names::load_balancer_suffix(&client.cluster_id)))
    });
    Ok(all)
}

fn mappings(want: &Value) -> Option<Vec<elb::SubnetMapping>> {
    let mapping_of = |subnet: &Value| {
        let mapping = elb::SubnetMapping::builder()
            .subnet_id(subnet.text_or_empty("subnet_id"))
            .set_allocation_id(subnet.text("allocation_id"));
        mapping
            .set_private_ipv4_address(subnet.text("private_ipv4_address"))
            .build()
    };
    Some(
        want.items("subnet_mapping")
            .iter()
            .map(mapping_of)
            .collect(),
    )
}

pub(crate) struct LoadBalancer;

impl LoadBalancer {
    /// Reads a load balancer, and its listeners if it is tagged with this cluster's id.
    async fn read(
        &self,
        client: &ClusterClient,
        load_balancer: &elb::LoadBalancer,
    ) -> Result<Vec<Found>> {
        let api = &client.api.elb;
        let arn = load_balancer.load_balancer_arn().unwrap_or_default();
        let (mut tags, attributes, listeners) = tokio::try_join!(
            load_balancer_tags::read(client, [Some(arn.into())].into_iter()),
            async {
                send!(
                    api.describe_load_balancer_attributes()
                        .load_balancer_arn(arn)
                )
            },
            async { all!(api.describe_listeners().load_balancer_arn(arn)) },
        )?;
        let tags = tags.remove(arn).unwrap_or_default();
        let attributes = tags_of!(attributes.attributes());
        let mapping = |zone: &elb::AvailabilityZone| {
            let address = zone.load_balancer_addresses().first();
            let elastic_ip = address.and_then(|address| address.allocation_id());
            let private = address.and_then(|address| address.private_ipv4_address());
            json!({
                "subnet_id": zone.subnet_id,
                "allocation_id": elastic_ip,
                "private_ipv4_address": private,
            })
        };
        let log = |key: &str| {
            attributes
                .text(&format!("access_logs.s3.{key}"))
                .filter(|value| !value.is_empty() && attributes["access_logs.s3.enabled"] == "true")
        };
        let listener = |listener: &elb::Listener| {
            let name = format!(
                "{}:{}",
                tags.text_or_empty(tags::RESOURCE),
                listener.port.unwrap_or(0)
            );
            let properties = json!({
                "id": listener.listener_arn,
                "load_balancer_arn": arn,
                "port": listener.port,
                "protocol": listener.protocol().map(|protocol| protocol.as_str()),
                "target_group": listener.default_actions().first().and_then(|action| action.target_group_arn()),
                "certificate_arn": listener.certificates().first().and_then(|certificate| certificate.certificate_arn()),
                "ssl_policy": listener.ssl_policy().filter(|policy| !policy.is_empty()),
                "tags": client.implied_tags(&name),
            });
            (Kind::Listener, properties)
        };
        let zones = load_balancer.availability_zones().iter();
        let subnets_by_zone: Value = zones
            .filter_map(|zone| zone.zone_name().zip(zone.subnet_id()))
            .collect();
        let properties = json!({
            "subnets_by_zone": subnets_by_zone,
            "id": arn,
            "name": load_balancer.load_balancer_name,
            "internal": load_balancer.scheme == Some(elb::LoadBalancerSchemeEnum::Internal),
            "dns_name": load_balancer.dns_name().map(str::to_lowercase),
            "zone_id": load_balancer.canonical_hosted_zone_id,
            "subnet_mapping": load_balancer.availability_zones().iter().map(mapping).collect::<Vec<_>>(),
            "security_groups": load_balancer.security_groups(),
            "enable_cross_zone_load_balancing": attributes[CROSS_ZONE] == "true",
            "access_logs": { "bucket": log("bucket"), "prefix": log("prefix") },
            "tags": tags,
        });
        Ok(listeners
            .iter()
            .filter(|_| client.is_ours(&tags))
            .map(listener)
            .chain([(Kind::LoadBalancer, properties)])
            .collect())
    }
}

#[async_trait(?Send)]
impl Driver for LoadBalancer {
    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let log = Some(&block.body["access_logs"])
            .filter(|logs| !logs.is_null())
            .map(|logs| merged(logs, json!({ "enabled": true })));
        vec![as_resource(
            &block,
            "aws_lb",
            &[],
            json!({ "load_balancer_type": "network", "access_logs": log }),
        )]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        Ok(try_join_all(
            list_by_name(client)
                .await?
                .iter()
                .map(|load_balancer| self.read(client, load_balancer)),
        )
        .await?
        .concat())
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .elb
            .create_load_balancer()
            .name(want.text_or_empty("name"))
            .r#type("network".into())
            .set_subnet_mappings(mappings(want));
        let request = request.scheme(
            if want["internal"] == true {
                "internal"
            } else {
                "internet-facing"
            }
            .into(),
        );
        let reply = send!(
            request
                .set_security_groups(Some(want.texts("security_groups")))
                .set_tags(elb_tags(&want["tags"]))
        )?;
        let added = reply.load_balancers().first();
        let names = json!({
            "dns_name": added.and_then(|load_balancer| load_balancer.dns_name()).map(str::to_lowercase),
            "zone_id": added.and_then(|load_balancer| load_balancer.canonical_hosted_zone_id()),
        });
        created(
            added.and_then(|load_balancer| load_balancer.load_balancer_arn()),
            &merged(
                &without_keys(want, &["enable_cross_zone_load_balancing", "access_logs"]),
                names,
            ),
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let api = &client.api.elb;
        if differs(want, have, &["subnet_mapping"]) {
            send!(
                api.set_subnets()
                    .load_balancer_arn(id(have))
                    .set_subnet_mappings(mappings(want))
            )?;
        }
        if differs(want, have, &["security_groups"]) {
            send!(
                api.set_security_groups()
                    .load_balancer_arn(id(have))
                    .set_security_groups(Some(want.texts("security_groups")))
            )?;
        }
        if differs(
            want,
            have,
            &["enable_cross_zone_load_balancing", "access_logs"],
        ) {
            let log = &want["access_logs"];
            let mut values = vec![
                (
                    CROSS_ZONE,
                    want["enable_cross_zone_load_balancing"].to_string(),
                ),
                ("access_logs.s3.enabled", (!log.is_null()).to_string()),
            ];
            if !log.is_null() {
                values.extend([
                    ("access_logs.s3.bucket", log.text_or_empty("bucket").into()),
                    ("access_logs.s3.prefix", log.text_or_empty("prefix").into()),
                ]);
            }
            let values = values.into_iter().map(|(key, value)| {
                elb::LoadBalancerAttribute::builder()
                    .key(key)
                    .value(value)
                    .build()
            });
            send!(
                api.modify_load_balancer_attributes()
                    .load_balancer_arn(id(have))
                    .set_attributes(Some(values.collect()))
            )?;
        }
        load_balancer_tags::retag(client, want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(
            client
                .api
                .elb
                .delete_load_balancer()
                .load_balancer_arn(id(have))
        )?;
        Ok(())
    }
}

/// Puts a listener's desired properties into a request to create or modify it.
macro_rules! with_listener {
    ($request:expr, $want:expr) => {
        $request
            .set_port($want.int("port"))
            .protocol($want.text_or_empty("protocol").into())
            .set_ssl_policy($want.text("ssl_policy"))
            .set_certificates(
                $want
                    .text("certificate_arn")
                    .map(|arn| vec![elb::Certificate::builder().certificate_arn(arn).build()]),
            )
            .default_actions(
                elb::Action::builder()
                    .r#type("forward".into())
                    .target_group_arn($want.text_or_empty("target_group"))
                    .build(),
            )
    };
}

/// Listeners are observed together with their load balancer.
pub(crate) struct Listener;

#[async_trait(?Send)]
impl Driver for Listener {
    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let action = json!({
            "default_action": { "type": "forward", "target_group_arn": block.body["target_group"] },
        });
        vec![as_resource(
            &block,
            "aws_lb_listener",
            &["target_group"],
            action,
        )]
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let reply = send!(with_listener!(
            client
                .api
                .elb
                .create_listener()
                .load_balancer_arn(want.text_or_empty("load_balancer_arn")),
            want
        ))?;
        created(
            reply
                .listeners()
                .first()
                .and_then(|listener| listener.listener_arn()),
            want,
        )
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        if differs(
            want,
            have,
            &["protocol", "target_group", "certificate_arn", "ssl_policy"],
        ) {
            send!(with_listener!(
                client.api.elb.modify_listener().listener_arn(id(have)),
                want
            ))?;
        }
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        send!(client.api.elb.delete_listener().listener_arn(id(have)))?;
        Ok(())
    }
}
