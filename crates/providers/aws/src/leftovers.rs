//! What the cluster's controllers have made. It goes only with the cluster.
//!
//! A disk has the cluster's id. The rest has only its name, so it must be in the cluster's VPC too.

use anyhow::{Result, bail};
use async_trait::async_trait;
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_addons::MADE_BY;
use windlass_plan::{Condition, Observed, ResourceId};
use windlass_terraform::Block;

use crate::api::{filter, tagged};
use crate::properties::Read;
use crate::resources::balancers::{self, BALANCER, TARGET_GROUP};
use crate::resources::firewall::SECURITY_GROUP;
use crate::resources::groups::GROUP;
use crate::resources::network::{GATEWAY, VPC};
use crate::resources::subnets::SUBNET;
use crate::resources::volumes::{self, VOLUME};
use crate::resources::{Kind, Owner, Scope};
use crate::tags;

const CLASSIC: &str = "classic-balancer";

pub(crate) struct ClassicBalancer;

#[async_trait(?Send)]
impl Kind for ClassicBalancer {
    fn name(&self) -> &'static str {
        CLASSIC
    }

    fn terraform(&self, _: Block, _: &Owner) -> Vec<Block> {
        Vec::new()
    }

    async fn create(&self, _: &Scope, _: &Value) -> Result<Value> {
        bail!("only the cloud controller makes these")
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            aws_sdk_elasticloadbalancing::Client::new(&scope.api.config)
                .delete_load_balancer()
                .load_balancer_name(have.word("id"))
        )
        .map(drop)
    }
}

/// Each one's type, id and tags.
async fn in_network(scope: &Scope, vpc: &str) -> Result<Vec<(&'static str, String, Value)>> {
    let (api, classic) = (&scope.api, aws_sdk_elasticloadbalancing::Client::new(&scope.api.config));
    let (old, new, targets, groups) = tokio::try_join!(
        async { all!(classic.describe_load_balancers()) },
        async { all!(api.balancing.describe_load_balancers()) },
        async { all!(api.balancing.describe_target_groups()) },
        async { all!(api.ec2.describe_security_groups().filters(filter("vpc-id", vpc))) },
    )?;
    let mut found: Vec<_> =
        groups.iter().filter_map(|own| Some((SECURITY_GROUP, own.group_id.clone()?, tags_of!(own.tags())))).collect();
    let names: Vec<String> =
        old.into_iter().filter(|own| own.vpc_id() == Some(vpc)).filter_map(|own| own.load_balancer_name).collect();
    let some = async |names: &[String]| send!(classic.describe_tags().set_load_balancer_names(Some(names.into())));
    for own in try_join_all(names.chunks(20).map(some)).await?.iter().flat_map(|page| page.tag_descriptions()) {
        found.extend(own.load_balancer_name.clone().map(|name| (CLASSIC, name, tags_of!(own.tags()))));
    }
    let new = new.into_iter().filter(|own| own.vpc_id() == Some(vpc)).map(|own| own.load_balancer_arn);
    let targets = targets.into_iter().filter(|own| own.vpc_id() == Some(vpc)).map(|own| own.target_group_arn);
    for (arn, tags) in balancers::tags_of(scope, new.chain(targets)).await? {
        found.push((if arn.contains(":targetgroup/") { TARGET_GROUP } else { BALANCER }, arn, tags));
    }
    Ok(found)
}

/// Adds them to what goes with the cluster: after its machines, which would make them again, and before its network.
pub(crate) async fn add(scope: &Scope, resources: &mut Vec<Observed>) -> Result<()> {
    let ours = |resources: &[Observed], kinds: &[&str]| -> Vec<ResourceId> {
        resources
            .iter()
            .filter(|own| own.condition == Condition::Sound && kinds.contains(&own.id.kind))
            .map(|own| own.id.clone())
            .collect()
    };
    let own_vpc = ours(resources, &[VPC]).first().and_then(|id| scope.known.borrow().get(&id.to_string())?.text("id"));
    let mut found = match scope.place.network_id.clone().or(own_vpc) {
        Some(vpc) => in_network(scope, &vpc).await?,
        None => Vec::new(),
    };
    let name = scope.name.as_str();
    found.retain(|(_, _, tags)| {
        (tags[tags::owned(name)] == "owned" || tags["elbv2.k8s.aws/cluster"] == name) && tags[tags::ID].is_null()
    });
    let disks = volumes::list(scope, tagged(MADE_BY, scope.id.as_str())).await?;
    found.extend(disks.into_iter().map(|(_, own)| (VOLUME, own.word("id").to_owned(), own["tags"].clone())));
    found.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));

    let mut left: Vec<Observed> = found
        .into_iter()
        .map(|(kind, id, tags)| Observed::new(ResourceId::new(kind, &id), json!({ "id": id, "tags": tags })))
        .collect();
    let (groups, used) = (ours(&left, &[SECURITY_GROUP]), ours(&left, &[SECURITY_GROUP, TARGET_GROUP]));
    for own in &mut left {
        own.needs.extend(ours(resources, &[VPC]));
        if [BALANCER, CLASSIC].contains(&own.id.kind) {
            own.needs.extend(ours(resources, &[SUBNET, GATEWAY, SECURITY_GROUP]).into_iter().chain(used.clone()));
        }
    }
    for own in resources.iter_mut() {
        match own.id.kind {
            GROUP => own.needs.extend(left.iter().map(|other| other.id.clone())),
            // The cloud controller lets its groups into ours.
            SECURITY_GROUP => own.needs.extend(groups.clone()),
            _ => {}
        }
    }
    resources.extend(left);
    Ok(())
}
