//! Auto scaling groups. No call here names a desired size, so an autoscaler's stays.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use aws_sdk_autoscaling::types as scaling;
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_terraform::Block;

use super::templates::LATEST;
use super::{Found, Kind, Obstacle, Owner, Scope, differs, id, made, shaped};
use crate::api::if_found;
use crate::properties::{Read, reshaped};
use crate::tags;

pub(crate) const GROUP: &str = "auto-scaling-group";
/// It holds a worker that Auto Scaling terminates until the termination handler has drained it.
pub(crate) const HOOK: &str = "windlass-drain";
const ENDING: &str = "autoscaling:EC2_INSTANCE_TERMINATING";
const HOOK_SECONDS: i32 = 300;
const DELETION_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const OWN: [&str; 8] = [
    "min_size",
    "max_size",
    "vpc_zone_identifier",
    "template",
    "mixed",
    "capacity_rebalance",
    "max_instance_lifetime",
    "protect_from_scale_in",
];

pub(crate) async fn list(scope: &Scope) -> Result<Vec<scaling::AutoScalingGroup>> {
    let filter = scaling::Filter::builder()
        .name(format!("tag:{}", tags::CLUSTER))
        .values(scope.name.as_str())
        .build();
    all!(
        scope
            .api
            .scaling
            .describe_auto_scaling_groups()
            .filters(filter)
            .max_records(100)
    )
}

pub(crate) async fn find(scope: &Scope, name: &str) -> Result<Option<scaling::AutoScalingGroup>> {
    Ok(all!(
        scope
            .api
            .scaling
            .describe_auto_scaling_groups()
            .auto_scaling_group_names(name)
    )?
    .pop())
}

async fn exists(scope: &Scope, name: &str) -> Result<bool> {
    Ok(find(scope, name).await?.is_some())
}

pub(crate) fn template_of(
    group: &scaling::AutoScalingGroup,
) -> Option<&scaling::LaunchTemplateSpecification> {
    group.launch_template().or(group
        .mixed_instances_policy()
        .and_then(|own| own.launch_template()?.launch_template_specification()))
}

fn read(own: &scaling::AutoScalingGroup, waits_for_drain: bool) -> Value {
    let mixed = own.mixed_instances_policy().map(|policy| {
        let types = policy.launch_template().into_iter().flat_map(|own| own.overrides()).filter_map(|own| own.instance_type());
        let shares = policy.instances_distribution().cloned().unwrap_or(scaling::InstancesDistribution::builder().build());
        json!({
            "types": types.collect::<Vec<_>>().join(" "),
            "on_demand_allocation_strategy": shares.on_demand_allocation_strategy,
            "on_demand_base_capacity": shares.on_demand_base_capacity,
            "on_demand_percentage_above_base_capacity": shares.on_demand_percentage_above_base_capacity,
            "spot_instance_pools": shares.spot_instance_pools.filter(|_| shares.spot_allocation_strategy() == Some("lowest-price")),
            "spot_allocation_strategy": shares.spot_allocation_strategy,
            "spot_max_price": shares.spot_max_price().filter(|own| !own.is_empty()),
        })
    });
    json!({
        "id": own.auto_scaling_group_name, "name": own.auto_scaling_group_name, "min_size": own.min_size, "max_size": own.max_size,
        "vpc_zone_identifier": own.vpc_zone_identifier().unwrap_or_default().split(',').filter(|own| !own.is_empty()).collect::<Vec<_>>(),
        "template": template_of(own).filter(|own| own.version() == Some(LATEST)).and_then(|own| own.launch_template_id()),
        "mixed": mixed,
        "capacity_rebalance": own.capacity_rebalance == Some(true),
        "max_instance_lifetime": own.max_instance_lifetime.unwrap_or(0),
        "protect_from_scale_in": own.new_instances_protected_from_scale_in == Some(true),
        "suspended_processes": own.suspended_processes().iter().filter_map(|own| own.process_name()).collect::<Vec<_>>(),
        "load_balancers": own.load_balancer_names(), "target_group_arns": own.target_group_arns(),
        "waits_for_drain": waits_for_drain, "tags": tags_of!(own.tags()),
    })
}

/// One of the two is given.
fn source(
    want: &Value,
) -> (
    Option<scaling::LaunchTemplateSpecification>,
    Option<scaling::MixedInstancesPolicy>,
) {
    let template = scaling::LaunchTemplateSpecification::builder()
        .launch_template_id(want.word("template"))
        .version(LATEST)
        .build();
    let Some(mixed) = Some(&want["mixed"]).filter(|own| !own.is_null()) else {
        return (Some(template), None);
    };
    let types = mixed.word("types").split(' ').map(|own| {
        scaling::LaunchTemplateOverrides::builder()
            .instance_type(own)
            .build()
    });
    let template = scaling::LaunchTemplate::builder()
        .launch_template_specification(template)
        .set_overrides(Some(types.collect()));
    let shares = scaling::InstancesDistribution::builder()
        .set_on_demand_allocation_strategy(mixed.text("on_demand_allocation_strategy"))
        .set_on_demand_base_capacity(mixed.int("on_demand_base_capacity"))
        .set_on_demand_percentage_above_base_capacity(
            mixed.int("on_demand_percentage_above_base_capacity"),
        )
        .set_spot_allocation_strategy(mixed.text("spot_allocation_strategy"))
        .set_spot_instance_pools(mixed.int("spot_instance_pools"))
        .spot_max_price(mixed.word("spot_max_price"));
    (
        None,
        Some(
            scaling::MixedInstancesPolicy::builder()
                .launch_template(template.build())
                .instances_distribution(shares.build())
                .build(),
        ),
    )
}

/// Instances get theirs from the template.
fn tag(group: &str, key: &str, value: &str) -> scaling::Tag {
    scaling::Tag::builder()
        .resource_id(group)
        .resource_type("auto-scaling-group")
        .key(key)
        .value(value)
        .propagate_at_launch(false)
        .build()
}

macro_rules! with_settings {
    ($request:expr, $want:expr) => {{
        let (template, mixed) = source($want);
        $request
            .auto_scaling_group_name($want.word("name"))
            .set_min_size($want.int("min_size"))
            .set_max_size($want.int("max_size"))
            .vpc_zone_identifier($want.texts("vpc_zone_identifier").join(","))
            .set_launch_template(template)
            .set_mixed_instances_policy(mixed)
            .set_capacity_rebalance($want.flag("capacity_rebalance"))
            .set_max_instance_lifetime($want.int("max_instance_lifetime"))
            .set_new_instances_protected_from_scale_in($want.flag("protect_from_scale_in"))
    }};
}

pub(crate) struct Group;

#[async_trait(?Send)]
impl Kind for Group {
    fn name(&self) -> &'static str {
        GROUP
    }

    fn fixed(&self) -> &'static [&'static str] {
        &["name"]
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        let (body, mixed) = (&block.body, &block.body["mixed"]);
        let policy = json!({
            "launch_template": {
                "launch_template_specification": { "launch_template_id": body["template"], "version": LATEST },
                "override": mixed.word("types").split(' ').map(|own| json!({ "instance_type": own })).collect::<Vec<_>>(),
            },
            "instances_distribution": reshaped(mixed, &["types"], json!({})),
        });
        let tags = tags::pairs(&body["tags"]).map(
            |(key, value)| json!({ "key": key, "value": value, "propagate_at_launch": false }),
        );
        let more = json!({
            // A control plane's machine waits for the publication, which waits for this.
            "wait_for_capacity_timeout": "0",
            "launch_template": mixed.is_null().then(|| json!({ "id": body["template"], "version": LATEST })),
            "mixed_instances_policy": (!mixed.is_null()).then_some(policy),
            "tag": tags.collect::<Vec<_>>(),
        });
        let hook = json!({
            "name": HOOK, "autoscaling_group_name": windlass_plan::reference::reference(&block.identity),
            "lifecycle_transition": ENDING, "heartbeat_timeout": HOOK_SECONDS, "default_result": "CONTINUE",
        });
        let hook = (body["waits_for_drain"] == true)
            .then(|| super::part(&block, "aws_autoscaling_lifecycle_hook", "", hook));
        [shaped(
            &block,
            "aws_autoscaling_group",
            &["template", "mixed", "waits_for_drain", "tags"],
            more,
        )]
        .into_iter()
        .chain(hook)
        .collect()
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let one = async |own: scaling::AutoScalingGroup| {
            let request = scope
                .api
                .scaling
                .describe_lifecycle_hooks()
                .set_auto_scaling_group_name(own.auto_scaling_group_name.clone());
            let is_worker = tags_of!(own.tags()).get("k8s.io/role/node").is_some();
            let hooks = if is_worker {
                if_found(send!(request))?.and_then(|own| own.lifecycle_hooks)
            } else {
                None
            };
            anyhow::Ok((
                GROUP,
                read(
                    &own,
                    hooks
                        .iter()
                        .flatten()
                        .any(|own| own.lifecycle_hook_name() == Some(HOOK)),
                ),
            ))
        };
        try_join_all(list(scope).await?.into_iter().map(one)).await
    }

    async fn obstacle(&self, scope: &Scope, want: &Value) -> Result<Option<Obstacle>> {
        Ok(exists(scope, want.word("name"))
            .await?
            .then_some(Obstacle::Foreign))
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let tags = tags::pairs(&want["tags"])
            .map(|(key, value)| tag(want.word("name"), key, value))
            .collect();
        let list = |key| Some(want.texts(key)).filter(|own| !own.is_empty());
        let request = with_settings!(scope.api.scaling.create_auto_scaling_group(), want)
            .set_tags(Some(tags));
        send!(
            request
                .set_load_balancer_names(list("load_balancers"))
                .set_target_group_arns(list("target_group_arns"))
        )?;
        made(
            want.text("name"),
            &reshaped(
                want,
                &["suspended_processes"],
                json!({ "waits_for_drain": false }),
            ),
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let (api, name) = (&scope.api.scaling, id(have));
        if differs(want, have, &OWN) {
            send!(with_settings!(api.update_auto_scaling_group(), want))?;
        }
        macro_rules! converge {
            ($key:literal, $add:ident, $remove:ident, $set:ident) => {
                let (new, old) = (want.beyond(have, $key), have.beyond(want, $key));
                for some in new.chunks(10) {
                    send!(
                        api.$add()
                            .auto_scaling_group_name(name)
                            .$set(Some(some.into()))
                    )?;
                }
                for some in old.chunks(10) {
                    send!(
                        api.$remove()
                            .auto_scaling_group_name(name)
                            .$set(Some(some.into()))
                    )?;
                }
            };
        }
        converge!(
            "suspended_processes",
            suspend_processes,
            resume_processes,
            set_scaling_processes
        );
        converge!(
            "load_balancers",
            attach_load_balancers,
            detach_load_balancers,
            set_load_balancer_names
        );
        converge!(
            "target_group_arns",
            attach_load_balancer_target_groups,
            detach_load_balancer_target_groups,
            set_target_group_arns
        );
        if want["waits_for_drain"] == true && have["waits_for_drain"] != true {
            let request = api
                .put_lifecycle_hook()
                .auto_scaling_group_name(name)
                .lifecycle_hook_name(HOOK)
                .lifecycle_transition(ENDING);
            send!(
                request
                    .heartbeat_timeout(HOOK_SECONDS)
                    .default_result("CONTINUE")
            )?;
        } else if want["waits_for_drain"] != true && have["waits_for_drain"] == true {
            send!(
                api.delete_lifecycle_hook()
                    .auto_scaling_group_name(name)
                    .lifecycle_hook_name(HOOK)
            )?;
        }
        let (set, dropped) = tags::changes(want, have);
        if !dropped.is_empty() {
            send!(
                api.delete_tags().set_tags(Some(
                    dropped
                        .iter()
                        .map(|key| tag(name, key, have["tags"].word(key)))
                        .collect()
                ))
            )?;
        }
        if !set.is_null() {
            send!(
                api.create_or_update_tags().set_tags(Some(
                    tags::pairs(&set)
                        .map(|(key, value)| tag(name, key, value))
                        .collect()
                ))
            )?;
        }
        Ok(())
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .scaling
                .delete_auto_scaling_group()
                .auto_scaling_group_name(id(have))
                .force_delete(true)
        )?;
        let start = Instant::now();
        while exists(scope, id(have)).await? {
            ensure!(
                start.elapsed() < DELETION_TIMEOUT,
                "Auto Scaling is still deleting it after {} minutes\n\
                 hint: `aws autoscaling describe-scaling-activities --region {} --auto-scaling-group-name {}` shows why; then run the command again",
                DELETION_TIMEOUT.as_secs() / 60,
                scope.place.region,
                id(have)
            );
            tokio::time::sleep(Duration::from_secs(5)).await;
        }
        Ok(())
    }
}
