//! Lists the resources in a VPC that Kubernetes controllers may have created.
//!
//! The deletion of a cluster calls this, and `deletion::ownership` then decides which of these
//! *candidates* are the cluster's.

use anyhow::Result;
use aws_sdk_ec2::types::Instance;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;
use windlass_addons::MADE_BY;

use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::filter;
use crate::api::errors::{if_found, relist};
use crate::api::instances::{RUNNING_OR_STOPPED, in_states};
use crate::api::{instances, load_balancer_tags};
use crate::kind::Kind;
use crate::properties::Properties;
use crate::tags;

/// A load balancer, target group or security group in the cluster's VPC, whoever has created it.
#[derive(Debug, Clone)]
pub(crate) struct Candidate {
    pub kind: Kind,
    pub id: String,
    pub tags: Value,
    pub subnets: Vec<String>,
    /// The ids of a load balancer's security groups and target groups.
    pub uses: Vec<String>,
    /// The instances that are registered with a classic load balancer or a target group.
    pub targets: Vec<String>,
}

impl Candidate {
    pub fn new(kind: Kind, id: &str, tags: Value) -> Self {
        Self {
            kind,
            id: id.into(),
            tags,
            subnets: Vec::new(),
            uses: Vec::new(),
            targets: Vec::new(),
        }
    }

    pub fn is_load_balancer(&self) -> bool {
        matches!(self.kind, Kind::LoadBalancer | Kind::ClassicLoadBalancer)
    }
}

/// Returns whether the tags name the cluster, as the cloud controller or the AWS Load Balancer
/// Controller writes them.
pub(crate) fn has_cluster_name(tags: &Value, name: &str) -> bool {
    tags[tags::owned(name)] == "owned" || tags["elbv2.k8s.aws/cluster"] == name
}

/// Lists the VPC's candidates. Targets are read only for the target groups that have `cluster_name`
/// in their tags.
pub(crate) async fn candidates(
    client: &ClusterClient,
    vpc: &str,
    cluster_name: &str,
) -> Result<Vec<Candidate>> {
    let (classic, current, groups) = tokio::try_join!(
        relist(async || classic_load_balancers(client, vpc).await),
        relist(async || load_balancers_and_target_groups(client, vpc, cluster_name).await),
        security_groups(client, vpc),
    )?;
    let mut all = [classic, current, groups].concat();
    all.sort_by(|a, b| (a.kind.as_str(), &a.id).cmp(&(b.kind.as_str(), &b.id)));
    Ok(all)
}

/// Lists the VPC's instances that are not terminated, whoever has launched them.
pub(crate) async fn instances_in(client: &ClusterClient, vpc: &str) -> Result<Vec<Instance>> {
    let filters = vec![filter("vpc-id", vpc), in_states(&RUNNING_OR_STOPPED)];
    instances::describe(&client.api, filters).await
}

async fn security_groups(client: &ClusterClient, vpc: &str) -> Result<Vec<Candidate>> {
    let groups = all!(
        client
            .api
            .ec2
            .describe_security_groups()
            .filters(filter("vpc-id", vpc))
    )?;
    let found = groups
        .iter()
        // EKS creates this group, tags it as owned, and deletes it with its control plane.
        .filter(|group| {
            !group
                .group_name()
                .is_some_and(|name| name.starts_with("eks-cluster-sg-"))
        })
        .map(|group| {
            Candidate::new(
                Kind::SecurityGroup,
                group.group_id().unwrap_or_default(),
                tags_of!(group.tags()),
            )
        });
    Ok(found.collect())
}

async fn classic_load_balancers(client: &ClusterClient, vpc: &str) -> Result<Vec<Candidate>> {
    let elb = client.api.classic_elb();
    let mut listed = all!(elb.describe_load_balancers())?;
    listed.retain(|load_balancer| load_balancer.vpc_id() == Some(vpc));
    let names: Vec<String> = listed
        .iter()
        .filter_map(|load_balancer| load_balancer.load_balancer_name.clone())
        .collect();
    let read_tags = async |names: &[String]| {
        send!(
            elb.describe_tags()
                .set_load_balancer_names(Some(names.into()))
        )
    };
    let pages = try_join_all(
        names
            .chunks(load_balancer_tags::MAX_PER_CALL)
            .map(read_tags),
    )
    .await?;
    let found = listed.iter().map(|load_balancer| {
        let mut described = pages.iter().flat_map(|page| page.tag_descriptions());
        let described =
            described.find(|entry| entry.load_balancer_name == load_balancer.load_balancer_name);
        Candidate {
            kind: Kind::ClassicLoadBalancer,
            id: load_balancer
                .load_balancer_name()
                .unwrap_or_default()
                .into(),
            tags: described
                .map(|entry| tags_of!(entry.tags()))
                .unwrap_or_default(),
            subnets: load_balancer.subnets().to_vec(),
            uses: load_balancer.security_groups().to_vec(),
            targets: load_balancer
                .instances()
                .iter()
                .filter_map(|instance| instance.instance_id.clone())
                .collect(),
        }
    });
    Ok(found.collect())
}

async fn load_balancers_and_target_groups(
    client: &ClusterClient,
    vpc: &str,
    cluster_name: &str,
) -> Result<Vec<Candidate>> {
    let elb = &client.api.elb;
    let (mut listed, mut groups) =
        tokio::try_join!(async { all!(elb.describe_load_balancers()) }, async {
            all!(elb.describe_target_groups())
        })?;
    listed.retain(|load_balancer| load_balancer.vpc_id() == Some(vpc));
    groups.retain(|group| group.vpc_id() == Some(vpc));
    let arns = listed
        .iter()
        .map(|load_balancer| load_balancer.load_balancer_arn.clone());
    let tags = load_balancer_tags::read(
        client,
        arns.chain(groups.iter().map(|group| group.target_group_arn.clone())),
    )
    .await?;
    let with_tags = |kind, arn: Option<&str>| {
        let id = arn.unwrap_or_default();
        Candidate::new(kind, id, tags.get(id).cloned().unwrap_or_default())
    };

    let with_targets = async |mut group: Candidate| {
        if has_cluster_name(&group.tags, cluster_name) {
            let health = if_found(send!(
                elb.describe_target_health().target_group_arn(&group.id)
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
        .map(|group| with_tags(Kind::TargetGroup, group.target_group_arn()));
    let mut found: Vec<Candidate> = stream::iter(target_groups)
        .map(with_targets)
        .buffered(8)
        .try_collect()
        .await?;
    for load_balancer in &listed {
        let mut candidate = with_tags(Kind::LoadBalancer, load_balancer.load_balancer_arn());
        let attached = groups
            .iter()
            .filter(|group| group.load_balancer_arns().contains(&candidate.id));
        let attached = attached.filter_map(|group| group.target_group_arn.clone());
        candidate.uses = attached
            .chain(load_balancer.security_groups().to_vec())
            .collect();
        candidate.subnets = load_balancer
            .availability_zones()
            .iter()
            .filter_map(|zone| zone.subnet_id.clone())
            .collect();
        found.push(candidate);
    }
    Ok(found)
}

/// Lists the load balancers in a subnet that are not the cluster's. Their network interfaces keep
/// the subnet from being deleted.
pub(crate) async fn foreign_load_balancers_in(
    client: &ClusterClient,
    subnet: &Value,
) -> Result<Vec<String>> {
    let mut found = candidates(
        client,
        subnet.text_or_empty("vpc_id"),
        client.cluster_name.as_str(),
    )
    .await?;
    found.retain(|candidate| {
        candidate.subnets.iter().any(|id| subnet["id"] == *id)
            && !client.is_ours(&candidate.tags)
            && candidate.tags[MADE_BY] != client.cluster_id.as_str()
    });
    Ok(found
        .into_iter()
        .map(|load_balancer| format!("load balancer {}", load_balancer.id))
        .collect())
}
