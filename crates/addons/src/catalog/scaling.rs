//! The Cluster Autoscaler, and the handler of machines that AWS is about to end.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use windlass_spec::{ACCOUNT, Architecture, Group, Role};

use super::{ALL, Definition, Source};
use crate::draft::{CONTROL_PLANES, Draft, RESOURCES, text};
use crate::needs::Scope;

const HANDLER: &str = "aws-node-termination-handler";

pub(super) const DEFINITIONS: [Definition; 2] = [
    Definition {
        tags: &["v1.32.7", "v1.33.6", "v1.34.5", "v1.35.2", "v1.36.1"],
        ..Definition::new(
            "cluster-autoscaler",
            "clusterAutoscaler",
            Source::Published(
                "https://kubernetes.github.io/autoscaler",
                "cluster-autoscaler",
                &[("9.59.0", ALL)],
            ),
            autoscaler,
        )
    },
    Definition::new(
        HANDLER,
        "nodeTerminationHandler",
        Source::Published(
            "oci://public.ecr.aws/aws-ec2/helm",
            HANDLER,
            &[("0.27.6", ALL)],
        ),
        termination_handler,
    ),
];

const FLAGS: &str = "expander awsUseStaticInstanceList=aws-use-static-instance-list balanceSimilarNodeGroups=balance-similar-node-groups \
    cordonNodeBeforeTerminating=cordon-node-before-terminating emitPerNodegroupMetrics=emit-per-nodegroup-metrics \
    ignoreDaemonSetsUtilization=ignore-daemonsets-utilization maxNodeProvisionTime=max-node-provision-time \
    newPodScaleUpDelay=new-pod-scale-up-delay scaleDownDelayAfterAdd=scale-down-delay-after-add \
    scaleDownUnneededTime=scale-down-unneeded-time scaleDownUnreadyTime=scale-down-unready-time \
    scaleDownUtilizationThreshold=scale-down-utilization-threshold skipNodesWithCustomControllerPods=skip-nodes-with-custom-controller-pods \
    skipNodesWithLocalStorage=skip-nodes-with-local-storage skipNodesWithSystemPods=skip-nodes-with-system-pods";

fn autoscaler(draft: &mut Draft) {
    let cluster = draft.cluster;
    let spec_of = |group: &Group| &cluster.addons.groups[&group.name];
    let groups: Vec<&Group> = cluster
        .groups
        .iter()
        .filter(|group| group.role == Role::Node && spec_of(group)["autoscale"] != false)
        .collect();
    draft.add(json!({
        "fullnameOverride": "cluster-autoscaler",
        "cloudProvider": cluster.cloud,
        "hostNetwork": true,
        "dnsPolicy": "Default",
        "updateStrategy": { "type": "Recreate" },
        "priorityClassName": "system-cluster-critical",
        "resources": draft.requests((100, 50), (300, 150)),
        "extraArgs": { "expander": "random", "cordon-node-before-terminating": true },
    }));
    draft.pin_to_control_planes("");
    draft.take("extraArgs.", FLAGS);
    draft.take("", &format!("podAnnotations {RESOURCES}"));

    let mut priorities = BTreeMap::<String, Vec<String>>::new();
    let mut listed = Vec::new();
    for group in &groups {
        let names = if draft.is_aws() {
            vec![(
                format!("{}.{}", group.name, cluster.name),
                group.size,
                group.max_size,
            )]
        } else {
            super::gce::managed_groups(draft, group)
        };
        let patterns = names
            .iter()
            .map(|(name, ..)| format!("^{}$", name.replace('.', r"\.")));
        priorities
            .entry(
                spec_of(group)["autoscalePriority"]
                    .as_i64()
                    .unwrap_or(0)
                    .to_string(),
            )
            .or_default()
            .extend(patterns);
        listed.extend(
            names.iter().map(
                |(name, size, most)| json!({ "name": name, "minSize": size, "maxSize": most }),
            ),
        );
        draft
            .needs
            .group_tags
            .insert(group.name.clone(), template_tags(group, draft.is_aws()));
    }
    draft.set("autoscalingGroups", listed);
    if draft
        .word("expander")
        .is_some_and(|names| names.contains("priority"))
        && draft.section["createPriorityExpanderConfig"] != false
    {
        let custom = Some(&draft.section["customPriorityExpanderConfig"])
            .filter(|custom| custom.as_object().is_some_and(|all| !all.is_empty()));
        draft.set(
            "expanderPriorities",
            custom.cloned().unwrap_or(json!(priorities)),
        );
    }

    if draft.is_aws() {
        draft.set("awsRegion", draft.region());
        let reading = "autoscaling:Describe{AutoScalingGroups,AutoScalingInstances,LaunchConfigurations,ScalingActivities,Tags} \
            ec2:{DescribeImages,DescribeLaunchTemplateVersions,GetInstanceTypesFromInstanceRequirements}";
        draft.grant(CONTROL_PLANES, Scope::Any, reading);
        draft.grant(
            CONTROL_PLANES,
            Scope::Any,
            if draft.is_on("awsUseStaticInstanceList") {
                ""
            } else {
                "ec2:DescribeInstanceTypes"
            },
        );
        draft.grant(
            CONTROL_PLANES,
            Scope::Owned,
            "autoscaling:{SetDesiredCapacity,TerminateInstanceInAutoScalingGroup}",
        );
    } else {
        let actions = "compute.instanceGroupManagers.{get,list,update} compute.machineTypes.{get,list} compute.{instanceTemplates,regions,zoneOperations}.get \
            compute.{instanceGroups,instances,diskTypes,zones,reservations}.list";
        draft.grant(CONTROL_PLANES, Scope::Any, actions);
    }
}

/// What tells the autoscaler how a node of an empty group would be.
fn template_tags(group: &Group, is_aws: bool) -> BTreeMap<String, String> {
    let taints = group
        .taints
        .iter()
        .map(|taint| (&taint.key, format!("{}:{}", taint.value, taint.effect)));
    if is_aws {
        let key = |kind: &str, name: &str| {
            format!("k8s.io/cluster-autoscaler/node-template/{kind}/{name}")
        };
        let labels = group
            .labels
            .iter()
            .map(|(name, value)| (key("label", name), value.clone()));
        return labels
            .chain(taints.map(|(name, value)| (key("taint", name), value)))
            .collect();
    }
    let (labels, taints) = (
        text(&json!(group.labels)),
        text(&Value::Object(
            taints
                .map(|(name, value)| (name.clone(), value.into()))
                .collect(),
        )),
    );
    let (system, architecture) = (
        if group.settings.containerd.is_of_image {
            "cos"
        } else {
            "ubuntu"
        },
        group.architecture.unwrap_or(Architecture::Amd64),
    );
    let taints = if taints.is_empty() {
        taints
    } else {
        format!(";node_taints={taints}")
    };
    [(
        "kube-env".into(),
        format!(
            "AUTOSCALER_ENV_VARS: os=linux;os_distribution={system};arch={architecture};node_labels={labels}{taints}"
        ),
    )]
    .into()
}

fn termination_handler(draft: &mut Draft) {
    draft.add(json!({ "excludeFromLoadBalancers": true, "rbac": { "pspEnabled": false }, "resources": { "requests": { "cpu": "50m", "memory": "64Mi" } } }));
    draft.take(
        "",
        "enableSpotInterruptionDraining enableScheduledEventDraining enableRebalanceMonitoring enableRebalanceDraining enableOutOfServiceTaint \
         taintNode podTerminationGracePeriod webhookURL webhookTemplate excludeFromLoadBalancers \
         deleteSQSMsgIfNodeNotFound=deleteSqsMsgIfNodeNotFound managedASGTag=managedTag prometheusEnable=enablePrometheusServer",
    );
    draft.take("", RESOURCES);
    if draft.section["enableSQSTerminationDraining"] == false {
        return draft.set("linuxDnsPolicy", "Default");
    }
    let (queue, region) = (crate::queue_name(&draft.cluster.name), draft.region());
    let url = format!(
        "https://sqs.{region}.{}/{ACCOUNT}/{queue}",
        draft.partition().1
    );
    draft.add(json!({ "enableSqsTerminationDraining": true, "awsRegion": region, "queueURL": url, "useProviderId": true, "probes": { "httpGet": { "port": 8089 } } }));
    draft.pin_to_control_planes("");
    draft.on_host_network = vec![HANDLER.into()];
    draft.grant(
        CONTROL_PLANES,
        Scope::Any,
        "autoscaling:Describe{AutoScalingInstances,Tags} ec2:DescribeInstances",
    );
    draft.grant(
        CONTROL_PLANES,
        Scope::Owned,
        "autoscaling:CompleteLifecycleAction",
    );
    draft.grant(
        CONTROL_PLANES,
        Scope::Resource(queue.clone()),
        "sqs:{Receive,Delete}Message",
    );
    draft.needs.queue = Some(queue);
    let tag = draft
        .word("managedASGTag")
        .unwrap_or("aws-node-termination-handler/managed");
    draft.needs.group_tags = draft
        .cluster
        .groups
        .iter()
        .map(|group| (group.name.clone(), [(tag.to_owned(), String::new())].into()))
        .collect();
}
