//! Lists what a VPC holds of the things that controllers make.

use anyhow::Result;
use aws_sdk_ec2::types::{Filter, Instance};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};

use super::proof::{Candidate, has_cluster_name};
use super::{CLASSIC, classic_client};
use crate::api::{filter, if_found, relist};
use crate::resources::Scope;
use crate::resources::balancers::{self, BALANCER, TARGET_GROUP};
use crate::resources::firewall::SECURITY_GROUP;

/// Target health is read only for the target groups that have `cluster_name` in their tags.
pub(super) async fn candidates(
    scope: &Scope,
    vpc: &str,
    cluster_name: &str,
) -> Result<Vec<Candidate>> {
    let (classic, current, groups) = tokio::try_join!(
        relist(async || classic_balancers(scope, vpc).await),
        relist(async || balancers_and_target_groups(scope, vpc, cluster_name).await),
        security_groups(scope, vpc),
    )?;
    let mut all = [classic, current, groups].concat();
    all.sort_by(|a, b| (a.kind, &a.id).cmp(&(b.kind, &b.id)));
    Ok(all)
}

/// All that are not terminated, of any cluster.
pub(super) async fn instances(scope: &Scope, vpc: &str) -> Result<Vec<Instance>> {
    let states = ["pending", "running", "stopping", "stopped"].map(String::from);
    let existing = Filter::builder()
        .name("instance-state-name")
        .set_values(Some(states.into()))
        .build();
    let reservations = all!(
        scope
            .api
            .ec2
            .describe_instances()
            .filters(filter("vpc-id", vpc))
            .filters(existing)
    )?;
    Ok(reservations
        .into_iter()
        .flat_map(|reservation| reservation.instances.unwrap_or_default())
        .collect())
}

async fn security_groups(scope: &Scope, vpc: &str) -> Result<Vec<Candidate>> {
    let groups = all!(
        scope
            .api
            .ec2
            .describe_security_groups()
            .filters(filter("vpc-id", vpc))
    )?;
    let found = groups
        .iter()
        // EKS makes this one, tags it as owned, and deletes it with its control plane.
        .filter(|group| {
            !group
                .group_name()
                .is_some_and(|name| name.starts_with("eks-cluster-sg-"))
        })
        .map(|group| Candidate {
            kind: SECURITY_GROUP,
            id: group.group_id().unwrap_or_default().into(),
            tags: tags_of!(group.tags()),
            ..Candidate::default()
        });
    Ok(found.collect())
}

async fn classic_balancers(scope: &Scope, vpc: &str) -> Result<Vec<Candidate>> {
    let client = classic_client(scope);
    let mut listed = all!(client.describe_load_balancers())?;
    listed.retain(|balancer| balancer.vpc_id() == Some(vpc));
    let names: Vec<String> = listed
        .iter()
        .filter_map(|balancer| balancer.load_balancer_name.clone())
        .collect();
    let read_tags = async |names: &[String]| {
        send!(
            client
                .describe_tags()
                .set_load_balancer_names(Some(names.into()))
        )
    };
    let pages = try_join_all(names.chunks(20).map(read_tags)).await?;
    let found = listed.iter().map(|balancer| {
        let mut described = pages.iter().flat_map(|page| page.tag_descriptions());
        let described =
            described.find(|entry| entry.load_balancer_name == balancer.load_balancer_name);
        Candidate {
            kind: CLASSIC,
            id: balancer.load_balancer_name().unwrap_or_default().into(),
            tags: described
                .map(|entry| tags_of!(entry.tags()))
                .unwrap_or_default(),
            subnets: balancer.subnets().to_vec(),
            uses: balancer.security_groups().to_vec(),
            targets: balancer
                .instances()
                .iter()
                .filter_map(|instance| instance.instance_id.clone())
                .collect(),
        }
    });
    Ok(found.collect())
}

async fn balancers_and_target_groups(
    scope: &Scope,
    vpc: &str,
    cluster_name: &str,
) -> Result<Vec<Candidate>> {
    let client = &scope.api.balancing;
    let (mut listed, mut groups) =
        tokio::try_join!(async { all!(client.describe_load_balancers()) }, async {
            all!(client.describe_target_groups())
        })?;
    listed.retain(|balancer| balancer.vpc_id() == Some(vpc));
    groups.retain(|group| group.vpc_id() == Some(vpc));
    let arns = listed
        .iter()
        .map(|balancer| balancer.load_balancer_arn.clone());
    let tags = balancers::tags_of(
        scope,
        arns.chain(groups.iter().map(|group| group.target_group_arn.clone())),
    )
    .await?;
    let with_tags = |kind, arn: Option<&str>| {
        let id = arn.unwrap_or_default().to_owned();
        Candidate {
            kind,
            tags: tags.get(&id).cloned().unwrap_or_default(),
            id,
            ..Candidate::default()
        }
    };

    let with_targets = async |mut group: Candidate| {
        if has_cluster_name(&group.tags, cluster_name) {
            let health = if_found(send!(
                client.describe_target_health().target_group_arn(&group.id)
            ))?;
            let entries = health
                .iter()
                .flat_map(|health| health.target_health_descriptions());
            group.targets = entries
                .filter_map(|entry| entry.target()?.id.clone())
                .collect();
        }
        anyhow::Ok(group)
    };
    let target_groups = groups
        .iter()
        .map(|group| with_tags(TARGET_GROUP, group.target_group_arn()));
    let mut found: Vec<Candidate> = stream::iter(target_groups)
        .map(with_targets)
        .buffered(8)
        .try_collect()
        .await?;
    for balancer in &listed {
        let mut candidate = with_tags(BALANCER, balancer.load_balancer_arn());
        let attached = groups
            .iter()
            .filter(|group| group.load_balancer_arns().contains(&candidate.id));
        let attached = attached.filter_map(|group| group.target_group_arn.clone());
        candidate.uses = attached
            .chain(balancer.security_groups().to_vec())
            .collect();
        candidate.subnets = balancer
            .availability_zones()
            .iter()
            .filter_map(|zone| zone.subnet_id.clone())
            .collect();
        found.push(candidate);
    }
    Ok(found)
}
