//! Network load balancers, their listeners and their target groups.

use std::collections::HashMap;

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_elasticloadbalancingv2::types as elb;
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_spec::ClusterId;
use windlass_terraform::Block;

use super::{Found, Kind, Owner, Scope, differs, id, made, made_without, shaped};
use crate::properties::{Read, reshaped};
use crate::tags;

pub(crate) const BALANCER: &str = "balancer";
pub(crate) const LISTENER: &str = "listener";
pub(crate) const TARGET_GROUP: &str = "target-group";
const CROSS_ZONE: &str = "load_balancing.cross_zone.enabled";
const DELAY: &str = "deregistration_delay.timeout_seconds";

/// The end of each name. These can't be listed by tag, so it says whose tags are worth reading.
pub(crate) fn mark(cluster: &ClusterId) -> String {
    format!("-{:.6}", cluster.as_str())
}

/// By ARN.
pub(crate) async fn tags_of(
    scope: &Scope,
    arns: impl Iterator<Item = Option<String>>,
) -> Result<HashMap<String, Value>> {
    let arns: Vec<String> = arns.flatten().collect();
    let some = async |arns: &[String]| {
        send!(
            scope
                .api
                .balancing
                .describe_tags()
                .set_resource_arns(Some(arns.into()))
        )
    };
    let pages = try_join_all(arns.chunks(20).map(some)).await?;
    Ok(pages
        .iter()
        .flat_map(|page| page.tag_descriptions())
        .filter_map(|own| Some((own.resource_arn.clone()?, tags_of!(own.tags()))))
        .collect())
}

fn elb_tags(all: &Value) -> Option<Vec<elb::Tag>> {
    Some(
        tags::pairs(all)
            .map(|(key, value)| elb::Tag::builder().key(key).value(value).build())
            .collect(),
    )
}

pub(crate) async fn retag(scope: &Scope, want: &Value, have: &Value) -> Result<()> {
    let (set, dropped) = tags::changes(want, have);
    if !dropped.is_empty() {
        send!(
            scope
                .api
                .balancing
                .remove_tags()
                .resource_arns(id(have))
                .set_tag_keys(Some(dropped))
        )?;
    }
    if !set.is_null() {
        send!(
            scope
                .api
                .balancing
                .add_tags()
                .resource_arns(id(have))
                .set_tags(elb_tags(&set))
        )?;
    }
    Ok(())
}

pub(crate) async fn marked(scope: &Scope) -> Result<Vec<elb::LoadBalancer>> {
    let mut all = all!(scope.api.balancing.describe_load_balancers())?;
    all.retain(|own| {
        own.load_balancer_name()
            .is_some_and(|name| name.ends_with(&mark(&scope.id)))
    });
    Ok(all)
}

fn mappings(want: &Value) -> Option<Vec<elb::SubnetMapping>> {
    let one = |own: &Value| {
        let mapping = elb::SubnetMapping::builder()
            .subnet_id(own.word("subnet_id"))
            .set_allocation_id(own.text("allocation_id"));
        mapping
            .set_private_ipv4_address(own.text("private_ipv4_address"))
            .build()
    };
    Some(want.items("subnet_mapping").iter().map(one).collect())
}

pub(crate) struct Balancer;

impl Balancer {
    async fn read(&self, scope: &Scope, own: &elb::LoadBalancer) -> Result<Vec<Found>> {
        let (api, arn) = (
            &scope.api.balancing,
            own.load_balancer_arn().unwrap_or_default(),
        );
        let (mut tags, attributes, listeners) = tokio::try_join!(
            tags_of(scope, [Some(arn.into())].into_iter()),
            async {
                send!(
                    api.describe_load_balancer_attributes()
                        .load_balancer_arn(arn)
                )
            },
            async { all!(api.describe_listeners().load_balancer_arn(arn)) },
        )?;
        let (tags, attributes) = (
            tags.remove(arn).unwrap_or_default(),
            tags_of!(attributes.attributes()),
        );
        let mapping = |zone: &elb::AvailabilityZone| {
            let address = zone.load_balancer_addresses().first();
            let (elastic, private) = (
                address.and_then(|own| own.allocation_id()),
                address.and_then(|own| own.private_ipv4_address()),
            );
            json!({ "subnet_id": zone.subnet_id, "allocation_id": elastic, "private_ipv4_address": private })
        };
        let log = |key: &str| {
            attributes
                .text(&format!("access_logs.s3.{key}"))
                .filter(|own| !own.is_empty() && attributes["access_logs.s3.enabled"] == "true")
        };
        let listener = |listener: &elb::Listener| {
            let name = format!(
                "{}:{}",
                tags.word(tags::RESOURCE),
                listener.port.unwrap_or(0)
            );
            let properties = json!({
                "id": listener.listener_arn, "load_balancer_arn": arn, "port": listener.port, "protocol": listener.protocol().map(|own| own.as_str()),
                "target_group": listener.default_actions().first().and_then(|own| own.target_group_arn()),
                "certificate_arn": listener.certificates().first().and_then(|own| own.certificate_arn()),
                "ssl_policy": listener.ssl_policy().filter(|own| !own.is_empty()), "tags": scope.claim(&name),
            });
            (LISTENER, properties)
        };
        let zones = own.availability_zones().iter();
        let subnets_by_zone: Value = zones
            .filter_map(|zone| zone.zone_name().zip(zone.subnet_id()))
            .collect();
        let properties = json!({
            "subnets_by_zone": subnets_by_zone,
            "id": arn, "name": own.load_balancer_name, "internal": own.scheme == Some(elb::LoadBalancerSchemeEnum::Internal),
            "dns_name": own.dns_name().map(str::to_lowercase), "zone_id": own.canonical_hosted_zone_id,
            "subnet_mapping": own.availability_zones().iter().map(mapping).collect::<Vec<_>>(), "security_groups": own.security_groups(),
            "enable_cross_zone_load_balancing": attributes[CROSS_ZONE] == "true",
            "access_logs": { "bucket": log("bucket"), "prefix": log("prefix") }, "tags": tags,
        });
        Ok(listeners
            .iter()
            .filter(|_| scope.is_ours(&tags))
            .map(listener)
            .chain([(BALANCER, properties)])
            .collect())
    }
}

#[async_trait(?Send)]
impl Kind for Balancer {
    fn name(&self) -> &'static str {
        BALANCER
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let log = Some(&block.body["access_logs"])
            .filter(|own| !own.is_null())
            .map(|own| reshaped(own, &[], json!({ "enabled": true })));
        vec![shaped(
            &block,
            "aws_lb",
            &[],
            json!({ "load_balancer_type": "network", "access_logs": log }),
        )]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        Ok(
            try_join_all(marked(scope).await?.iter().map(|own| self.read(scope, own)))
                .await?
                .concat(),
        )
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .balancing
            .create_load_balancer()
            .name(want.word("name"))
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
        let answer = send!(
            request
                .set_security_groups(Some(want.texts("security_groups")))
                .set_tags(elb_tags(&want["tags"]))
        )?;
        let own = answer.load_balancers().first();
        let names = json!({ "dns_name": own.and_then(|own| own.dns_name()).map(str::to_lowercase), "zone_id": own.and_then(|own| own.canonical_hosted_zone_id()) });
        made(
            own.and_then(|own| own.load_balancer_arn()),
            &reshaped(
                want,
                &["enable_cross_zone_load_balancing", "access_logs"],
                names,
            ),
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let api = &scope.api.balancing;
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
                    ("access_logs.s3.bucket", log.word("bucket").into()),
                    ("access_logs.s3.prefix", log.word("prefix").into()),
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
        retag(scope, want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .balancing
                .delete_load_balancer()
                .load_balancer_arn(id(have))
        )
        .map(drop)
    }
}

macro_rules! with_listener {
    ($request:expr, $want:expr) => {
        $request
            .set_port($want.int("port"))
            .protocol($want.word("protocol").into())
            .set_ssl_policy($want.text("ssl_policy"))
            .set_certificates(
                $want
                    .text("certificate_arn")
                    .map(|arn| vec![elb::Certificate::builder().certificate_arn(arn).build()]),
            )
            .default_actions(
                elb::Action::builder()
                    .r#type("forward".into())
                    .target_group_arn($want.word("target_group"))
                    .build(),
            )
    };
}

pub(crate) struct Listener;

#[async_trait(?Send)]
impl Kind for Listener {
    fn name(&self) -> &'static str {
        LISTENER
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let action = json!({ "default_action": { "type": "forward", "target_group_arn": block.body["target_group"] } });
        vec![shaped(&block, "aws_lb_listener", &["target_group"], action)]
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let answer = send!(with_listener!(
            scope
                .api
                .balancing
                .create_listener()
                .load_balancer_arn(want.word("load_balancer_arn")),
            want
        ))?;
        made(
            answer
                .listeners()
                .first()
                .and_then(|own| own.listener_arn()),
            want,
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        if differs(
            want,
            have,
            &["protocol", "target_group", "certificate_arn", "ssl_policy"],
        ) {
            send!(with_listener!(
                scope.api.balancing.modify_listener().listener_arn(id(have)),
                want
            ))?;
        }
        Ok(())
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(scope.api.balancing.delete_listener().listener_arn(id(have))).map(drop)
    }
}

macro_rules! with_health_check {
    ($request:expr, $check:expr) => {
        $request
            .health_check_protocol($check.word("protocol").into())
            .health_check_port($check.word("port"))
            .set_health_check_interval_seconds($check.int("interval"))
            .set_health_check_timeout_seconds($check.int("timeout"))
            .set_healthy_threshold_count($check.int("healthy_threshold"))
            .set_unhealthy_threshold_count($check.int("unhealthy_threshold"))
    };
}

pub(crate) struct TargetGroup;

#[async_trait(?Send)]
impl Kind for TargetGroup {
    fn name(&self) -> &'static str {
        TARGET_GROUP
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["vpc_id", "port", "protocol"]
    }

    fn is_referred_to(&self) -> bool {
        true
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(&block, "aws_lb_target_group", &[], json!({}))]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let one = async |own: elb::TargetGroup| {
            let arn = own.target_group_arn().unwrap_or_default();
            let (tags, attributes) =
                tokio::try_join!(tags_of(scope, [Some(arn.into())].into_iter()), async {
                    send!(
                        scope
                            .api
                            .balancing
                            .describe_target_group_attributes()
                            .target_group_arn(arn)
                    )
                })?;
            let check = json!({
                "protocol": own.health_check_protocol().map(|own| own.as_str()), "port": own.health_check_port, "interval": own.health_check_interval_seconds,
                "timeout": own.health_check_timeout_seconds, "healthy_threshold": own.healthy_threshold_count, "unhealthy_threshold": own.unhealthy_threshold_count,
            });
            let properties = json!({
                "id": arn, "name": own.target_group_name, "vpc_id": own.vpc_id, "port": own.port, "protocol": own.protocol().map(|own| own.as_str()),
                "health_check": check, "deregistration_delay": tags_of!(attributes.attributes())[DELAY], "tags": tags.get(arn),
            });
            anyhow::Ok((TARGET_GROUP, properties))
        };
        let listed = all!(scope.api.balancing.describe_target_groups())?.into_iter();
        try_join_all(
            listed
                .filter(|own| {
                    own.target_group_name()
                        .is_some_and(|name| name.ends_with(&mark(&scope.id)))
                })
                .map(one),
        )
        .await
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .balancing
            .create_target_group()
            .name(want.word("name"))
            .vpc_id(want.word("vpc_id"))
            .set_port(want.int("port"));
        let request = request
            .protocol(want.word("protocol").into())
            .set_tags(elb_tags(&want["tags"]));
        let answer = send!(with_health_check!(request, want["health_check"]))?;
        made_without(
            answer
                .target_groups()
                .first()
                .and_then(|own| own.target_group_arn()),
            want,
            &["deregistration_delay"],
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let api = &scope.api.balancing;
        if differs(want, have, &["health_check"]) {
            send!(with_health_check!(
                api.modify_target_group().target_group_arn(id(have)),
                want["health_check"]
            ))?;
        }
        if differs(want, have, &["deregistration_delay"]) {
            let delay = elb::TargetGroupAttribute::builder()
                .key(DELAY)
                .value(want.word("deregistration_delay"))
                .build();
            send!(
                api.modify_target_group_attributes()
                    .target_group_arn(id(have))
                    .attributes(delay)
            )?;
        }
        retag(scope, want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .balancing
                .delete_target_group()
                .target_group_arn(id(have))
        )
        .map(drop)
    }
}
