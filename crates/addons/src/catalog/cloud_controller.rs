//! The cloud controllers. A node runs no ordinary pod until one has seen it, so they start without a pod network.

use std::collections::BTreeMap;

use serde_json::json;
use windlass_spec::PodNetwork;

use super::{ALL, Definition, Source};
use crate::draft::{CONTROL_PLANES, Draft, RESOURCES, at, text};
use crate::needs::Scope;

const NAME: &str = "cloud-controller-manager";
const SECTION: &str = "cloudControllerManager";
/// The name of Google's node IPAM controller, its alias, and the size of the ranges that it hands out by default.
const NODE_IPAM: [&str; 2] = ["node-ipam-controller", "nodeipam"];
const DEFAULT_NODE_PREFIX: u8 = 24;

pub(super) const AWS: Definition = Definition {
    is_early: true,
    tags: &["v1.32.8", "v1.33.4", "v1.34.3", "v1.35.2", "v1.36.1"],
    ..Definition::new(
        NAME,
        SECTION,
        Source::Published(
            "https://kubernetes.github.io/cloud-provider-aws",
            "aws-cloud-controller-manager",
            &[("0.0.11", ALL)],
        ),
        aws,
    )
};

pub(super) const GCE: Definition = Definition {
    is_early: true,
    tags: &["v32.2.4", "v33.4.0", "v34.2.0", "v35.0.8", "v36.0.7"],
    ..Definition::new(
        NAME,
        SECTION,
        Source::Own(
            include_str!("../../charts/gcp-cloud-controller-manager.yaml"),
            "",
        ),
        gce,
    )
};

const FLAGS: &str = "allocateNodeCIDRs=allocate-node-cidrs allowUntaggedCloud=allow-untagged-cloud cidrAllocatorType=cidr-allocator-type \
    cloudProvider=cloud-provider clusterCIDR=cluster-cidr clusterName=cluster-name concurrentNodeSyncs=concurrent-node-syncs \
    configureCloudRoutes=configure-cloud-routes controllers=controllers enableLeaderMigration=enable-leader-migration logLevel=v \
    nodeStatusUpdateFrequency=node-status-update-frequency leaderElection.leaderElect=leader-elect \
    leaderElection.leaderElectLeaseDuration=leader-elect-lease-duration leaderElection.leaderElectRetryPeriod=leader-elect-retry-period \
    leaderElection.leaderElectRenewDeadlineDuration=leader-elect-renew-deadline leaderElection.leaderElectResourceLock=leader-elect-resource-lock \
    leaderElection.leaderElectResourceName=leader-elect-resource-name leaderElection.leaderElectResourceNamespace=leader-elect-resource-namespace";

/// Google's controller has a node IPAM controller of its own, which does not read kube-controller-manager's settings.
fn configure_node_ipam(flags: &mut BTreeMap<&str, String>, node_prefix: u8) {
    if flags["allocate-node-cidrs"] != "true" {
        // The whole program exits if this controller is on and has nothing to do.
        let listed = flags
            .get("controllers")
            .filter(|list| !list.is_empty())
            .map_or("*", String::as_str);
        let others = listed
            .split(',')
            .filter(|name| !NODE_IPAM.contains(&name.trim_start_matches('-')));
        let controllers = others
            .chain(["-node-ipam-controller"])
            .collect::<Vec<_>>()
            .join(",");
        flags.insert("controllers", controllers);
    } else if node_prefix != DEFAULT_NODE_PREFIX {
        flags.insert("node-cidr-mask-size", node_prefix.to_string());
    }
}

/// Returns whether it makes routes.
fn fill(draft: &mut Draft, name: String, more: &[(&'static str, &str)]) -> bool {
    let (network, cloud) = (&draft.cluster.network, draft.cluster.cloud.to_string());
    let routes = (network.provider == PodNetwork::Kubenet).to_string();
    let mut flags = BTreeMap::from([
        ("cloud-provider", cloud),
        ("cluster-name", name),
        ("cluster-cidr", network.pods.to_string()),
        ("allocate-node-cidrs", routes.clone()),
        ("configure-cloud-routes", routes),
        ("use-service-account-credentials", "false".into()),
    ]);
    flags.extend(more.iter().map(|(flag, value)| (*flag, value.to_string())));
    let given = FLAGS
        .split_whitespace()
        .filter_map(|word| word.split_once('='))
        .map(|(field, flag)| (flag, at(draft.section, field)));
    flags.extend(
        given
            .filter(|(_, value)| !value.is_null())
            .map(|(flag, value)| (flag, text(value))),
    );
    if !draft.is_aws() {
        configure_node_ipam(&mut flags, network.node_prefix);
    }
    draft.add(json!({
        "args": flags.iter().map(|(flag, value)| format!("--{flag}={value}")).collect::<Vec<_>>(),
        "tolerations": [{ "operator": "Exists" }],
        "env": [{ "name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1" }, { "name": "KUBERNETES_SERVICE_PORT", "value": "6443" }],
        "resources": draft.requests((200, 20), (64, 32)),
    }));
    draft.take("", RESOURCES);
    draft.flag("kubelet", "cloud-provider", "external");
    if !draft.is_aws() && flags["allocate-node-cidrs"] == "true" {
        // Only one of the two may hand out ranges.
        draft.flag("kube-controller-manager", "allocate-node-cidrs", false);
    }
    let has_routes = flags["configure-cloud-routes"] == "true";
    draft.needs.ports.extend(has_routes.then_some("pods"));
    has_routes
}

fn aws(draft: &mut Draft) {
    if fill(draft, draft.cluster.name.to_string(), &[]) {
        draft.grant(CONTROL_PLANES, Scope::Owned, "ec2:{Create,Delete}Route");
    }
    draft.set("hostNetworking", true);
    draft.grant(
        CONTROL_PLANES,
        Scope::Any,
        "autoscaling:Describe{AutoScalingGroups,Tags} iam:CreateServiceLinkedRole kms:DescribeKey \
         ec2:Describe{Instances,Regions,AvailabilityZones,RouteTables,SecurityGroups,Subnets,Vpcs,InstanceTopology} \
         elb:Describe{LoadBalancers,LoadBalancerAttributes,Listeners,LoadBalancerPolicies,TargetGroups,TargetGroupAttributes,TargetHealth}",
    );
    draft.grant(
        CONTROL_PLANES,
        Scope::Owned,
        "ec2:{ModifyInstanceAttribute,DeleteSecurityGroup,CreateTags,DeleteTags} ec2:{Authorize,Revoke}SecurityGroupIngress \
         elb:{AddTags,AttachLoadBalancerToSubnets,DetachLoadBalancerFromSubnets,ApplySecurityGroupsToLoadBalancer,ConfigureHealthCheck} \
         elb:CreateLoadBalancer{Listeners,Policy} elb:Delete{LoadBalancer,LoadBalancerListeners,Listener,TargetGroup} \
         elb:{RegisterInstancesWith,DeregisterInstancesFrom}LoadBalancer elb:{Register,Deregister}Targets \
         elb:Modify{LoadBalancerAttributes,Listener,TargetGroup,TargetGroupAttributes} elb:SetLoadBalancerPolicies{ForBackendServer,OfListener}",
    );
    draft.grant(
        CONTROL_PLANES,
        Scope::Creating,
        "elb:Create{LoadBalancer,Listener,TargetGroup} elb:AddTags ec2:Create{SecurityGroup,Tags}",
    );
    // Elastic Load Balancing makes these calls with the controller's rights when it creates a load balancer.
    draft.grant(
        CONTROL_PLANES,
        Scope::Any,
        "ec2:Describe{AccountAttributes,Addresses,InternetGateways}",
    );
    draft.grant(
        CONTROL_PLANES,
        Scope::Resource("vpc/*".into()),
        "ec2:CreateSecurityGroup",
    );
}

fn gce(draft: &mut Draft) {
    let flags = [
        ("cloud-config", "/etc/cloud/config"),
        ("allocate-node-cidrs", "true"),
        ("cidr-allocator-type", "CloudAllocator"),
    ];
    let has_aliases = draft.cluster.network.provider == PodNetwork::Gce;
    draft.needs.ports.extend(has_aliases.then_some("pods"));
    if fill(
        draft,
        draft.cluster.name.dashed(),
        &flags[..if has_aliases { 3 } else { 1 }],
    ) {
        draft.grant(
            CONTROL_PLANES,
            Scope::Any,
            "compute.routes.{create,delete,list}",
        );
    }
    draft.set(
        "image.repository",
        "registry.k8s.io/cloud-provider-gcp/cloud-controller-manager",
    );
    draft.set("config", super::gce::config(draft));
    draft.set("clusterId", &draft.cluster.addons.id);
    draft.grant(
        CONTROL_PLANES,
        Scope::Any,
        "compute.instances.{get,list,use} compute.zones.list compute.{zone,region,global}Operations.get compute.networks.{get,updatePolicy,use} \
         compute.subnetworks.{get,use} compute.addresses.{create,createInternal,delete,deleteInternal,get,list,use,useInternal} \
         compute.firewalls.{create,delete,get,update} compute.forwardingRules.{create,delete,get,list} \
         compute.targetPools.{create,delete,get,use,addInstance,removeInstance} compute.healthChecks.{create,delete,get,update,useReadOnly} \
         compute.httpHealthChecks.{create,delete,get,update,useReadOnly} compute.instanceGroups.{create,delete,get,list,update,use} \
         compute.regionBackendServices.{create,delete,get,list,update,use}",
    );
}
