//! The load balancers that the cluster's controllers have made, with their target groups and security groups.
//! They go only with the cluster, and only if they are provably its own.

mod proof;
mod search;

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use aws_sdk_ec2::types::Instance;
use serde_json::{Value, json};
use windlass_addons::MADE_BY;
use windlass_ops::{Observation, Unproven};
use windlass_plan::{Condition, Observed, Plan, ResourceId};
use windlass_terraform::Block;

use self::proof::Evidence;
use crate::api::if_found;
use crate::properties::Read;
use crate::resources::balancers::{self, BALANCER, TARGET_GROUP};
use crate::resources::firewall::SECURITY_GROUP;
use crate::resources::groups::GROUP;
use crate::resources::network::{GATEWAY, VPC};
use crate::resources::subnets::SUBNET;
use crate::resources::{Kind, Owner, Scope};
use crate::{instances, tags};

const CLASSIC: &str = "classic-balancer";
const KINDS: [&str; 4] = [CLASSIC, BALANCER, TARGET_GROUP, SECURITY_GROUP];

fn classic_client(scope: &Scope) -> aws_sdk_elasticloadbalancing::Client {
    aws_sdk_elasticloadbalancing::Client::new(&scope.api.config)
}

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
            classic_client(scope)
                .delete_load_balancer()
                .load_balancer_name(have.word("id"))
        )
        .map(drop)
    }
}

/// Where a cluster's controllers work.
pub(crate) struct Network<'a> {
    /// The name that they put into tags.
    pub cluster_name: &'a str,
    /// The VPC that was made for the cluster, unless it uses a shared one.
    pub own_vpc: Option<String>,
    pub own_subnets: HashSet<String>,
}

fn ids_of(resources: &[Observed], kinds: &[&str]) -> Vec<ResourceId> {
    let ours = resources
        .iter()
        .filter(|one| one.condition == Condition::Sound && kinds.contains(&one.id.kind));
    ours.map(|resource| resource.id.clone()).collect()
}

/// Returns those that go with the cluster, each load balancer before its parts, and those that only look like its own.
pub(crate) async fn find(
    scope: &Scope,
    network: Network<'_>,
    is_our_instance: impl Fn(&Instance) -> bool,
) -> Result<Observation> {
    let Some(vpc) = network.own_vpc.as_ref().or(scope.place.network_id.as_ref()) else {
        return Ok(Observation::default());
    };
    let name = network.cluster_name;
    let (candidates, instances) = tokio::try_join!(
        search::candidates(scope, vpc, name),
        search::instances(scope, vpc)
    )?;
    let (ours, others): (Vec<Instance>, Vec<Instance>) =
        instances.into_iter().partition(is_our_instance);
    let evidence = Evidence {
        name: name.into(),
        id: scope.id.to_string(),
        owns_vpc: network.own_vpc.is_some(),
        our_subnets: network.own_subnets,
        our_instances: ours
            .into_iter()
            .filter_map(|instance| instance.instance_id)
            .collect(),
        has_namesake_instance: others
            .iter()
            .any(|instance| instances::tag(instance, &tags::owned(name)).is_some()),
        other_instances: others
            .into_iter()
            .filter_map(|instance| instance.instance_id)
            .collect(),
    };

    let mut found = Observation::default();
    for (candidate, verdict) in evidence.judge(&candidates) {
        let id = ResourceId::new(candidate.kind, &candidate.id);
        match verdict {
            Ok(()) => found.resources.push(Observed::new(
                id,
                json!({ "id": candidate.id, "tags": candidate.tags }),
            )),
            Err(reason) => found.unproven.push(Unproven {
                kind: id.kind,
                name: id.name,
                reason,
            }),
        }
    }
    let parts = ids_of(&found.resources, &[SECURITY_GROUP, TARGET_GROUP]);
    for balancer in found
        .resources
        .iter_mut()
        .filter(|resource| [BALANCER, CLASSIC].contains(&resource.id.kind))
    {
        balancer.needs.extend(parts.clone());
    }
    Ok(found)
}

/// Adds them to what goes with the cluster: after its machines, which would make them again, and before its network.
pub(crate) async fn add(scope: &Scope, observation: &mut Observation) -> Result<()> {
    let resources = &mut observation.resources;
    let aws_id = |id: &ResourceId| scope.known.borrow().get(&id.to_string())?.text("id");
    let network = Network {
        cluster_name: scope.name.as_str(),
        own_vpc: ids_of(resources, &[VPC]).first().and_then(aws_id),
        own_subnets: ids_of(resources, &[SUBNET])
            .iter()
            .filter_map(aws_id)
            .collect(),
    };
    let is_ours =
        |instance: &Instance| instances::tag(instance, tags::ID) == Some(scope.id.as_str());
    let mut found = find(scope, network, is_ours).await?;

    for leftover in &mut found.resources {
        leftover.needs.extend(ids_of(resources, &[VPC]));
        if [BALANCER, CLASSIC].contains(&leftover.id.kind) {
            leftover
                .needs
                .extend(ids_of(resources, &[SUBNET, GATEWAY, SECURITY_GROUP]));
        }
    }
    for resource in resources.iter_mut() {
        match resource.id.kind {
            GROUP => resource.needs.extend(ids_of(&found.resources, &KINDS)),
            // The cloud controller lets its groups into ours.
            SECURITY_GROUP => resource
                .needs
                .extend(ids_of(&found.resources, &[SECURITY_GROUP])),
            _ => {}
        }
    }
    resources.extend(found.resources);
    observation.unproven.extend(found.unproven);
    Ok(())
}

/// Gives the cluster's id to those that a deletion's plan has and that lack it. The evidence for them goes with the
/// instances, so a deletion that was interrupted could otherwise never finish.
pub(crate) async fn tag_with_cluster_id(scope: &Scope, plan: &Plan) -> Result<()> {
    let cluster_id = scope.id.as_str();
    for step in plan
        .steps
        .iter()
        .filter(|step| KINDS.contains(&step.resource.kind))
    {
        let present = &step.properties["tags"];
        if present[tags::ID].is_string() || present[MADE_BY].is_string() {
            continue;
        }
        let id = step.properties.word("id");
        let want = json!({ "tags": { MADE_BY: cluster_id } });
        let have = json!({ "id": id });
        let tagged = match step.resource.kind {
            SECURITY_GROUP => scope.api.retag(&want, &have).await,
            CLASSIC => {
                let tag = aws_sdk_elasticloadbalancing::types::Tag::builder()
                    .key(MADE_BY)
                    .value(cluster_id)
                    .build()?;
                send!(
                    classic_client(scope)
                        .add_tags()
                        .load_balancer_names(id)
                        .tags(tag)
                )
                .map(drop)
            }
            _ => balancers::retag(scope, &want, &have).await,
        };
        if_found(tagged)
            .with_context(|| format!("can't tag {} with the cluster's id", step.resource))?;
    }
    Ok(())
}

/// The load balancers in a subnet that are not the cluster's. Their network interfaces keep it from being deleted.
pub(crate) async fn foreign_balancers_in(scope: &Scope, subnet: &Value) -> Result<Vec<String>> {
    let mut found = search::candidates(scope, subnet.word("vpc_id"), scope.name.as_str()).await?;
    found.retain(|candidate| {
        candidate.subnets.iter().any(|id| subnet["id"] == *id)
            && !scope.is_ours(&candidate.tags)
            && candidate.tags[MADE_BY] != scope.id.as_str()
    });
    Ok(found
        .into_iter()
        .map(|balancer| format!("load balancer {}", balancer.id))
        .collect())
}
