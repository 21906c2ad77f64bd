//! Defines the Cluster Autoscaler addon.

use std::collections::BTreeMap;

use serde_json::json;
use windlass_spec::{Group, Role};

use crate::definition::{ANY_MINOR, Definition, Source};
use crate::draft::{Draft, RESOURCES};
use crate::platform;

pub(super) static DEFINITION: Definition = Definition {
    tags: &["v1.32.7", "v1.33.6", "v1.34.5", "v1.35.2", "v1.36.1"],
    ..Definition::new(
        "cluster-autoscaler",
        "clusterAutoscaler",
        Source::Published(
            "https://kubernetes.github.io/autoscaler",
            "cluster-autoscaler",
            &[("9.59.0", ANY_MINOR)],
        ),
        autoscaler,
    )
};

/// The manifest's fields and the flags that they set, in the notation of [`Draft::copy_fields`].
const FLAGS: &str = "expander awsUseStaticInstanceList=aws-use-static-instance-list balanceSimilarNodeGroups=balance-similar-node-groups \
    cordonNodeBeforeTerminating=cordon-node-before-terminating emitPerNodegroupMetrics=emit-per-nodegroup-metrics \
    ignoreDaemonSetsUtilization=ignore-daemonsets-utilization maxNodeProvisionTime=max-node-provision-time \
    newPodScaleUpDelay=new-pod-scale-up-delay scaleDownDelayAfterAdd=scale-down-delay-after-add \
    scaleDownUnneededTime=scale-down-unneeded-time scaleDownUnreadyTime=scale-down-unready-time \
    scaleDownUtilizationThreshold=scale-down-utilization-threshold skipNodesWithCustomControllerPods=skip-nodes-with-custom-controller-pods \
    skipNodesWithLocalStorage=skip-nodes-with-local-storage skipNodesWithSystemPods=skip-nodes-with-system-pods";

/// Computes the chart's values. Every group of workers is scaled, unless it sets
/// `autoscale: false`.
fn autoscaler(draft: &mut Draft) {
    let cluster = draft.cluster;
    // The manifest's checks refuse this addon on a platform that has nothing to scale.
    let Some(cloud) = &platform::addons_for(cluster.platform).autoscaler else {
        return;
    };
    let spec_of = |group: &Group| &cluster.addons.groups[&group.name];
    let groups: Vec<&Group> = cluster
        .groups
        .iter()
        .filter(|group| group.role == Role::Node && spec_of(group)["autoscale"] != false)
        .collect();
    draft.add(json!({
        "fullnameOverride": "cluster-autoscaler",
        "cloudProvider": cluster.platform,
        "hostNetwork": true,
        "dnsPolicy": "Default",
        "updateStrategy": { "type": "Recreate" },
        "priorityClassName": "system-cluster-critical",
        "resources": draft.requests((100, 50), (300, 150)),
        "extraArgs": { "expander": "random", "cordon-node-before-terminating": true },
    }));
    draft.pin_to_control_planes("");
    draft.copy_fields("extraArgs.", FLAGS);
    draft.copy_fields("", &format!("podAnnotations {RESOURCES}"));

    let mut priorities = BTreeMap::<String, Vec<String>>::new();
    let mut listed = Vec::new();
    for group in &groups {
        let scaling_groups = (cloud.scaling_groups)(cluster, group);
        let patterns = scaling_groups
            .iter()
            .map(|scaled| format!("^{}$", scaled.name.replace('.', r"\.")));
        priorities
            .entry(
                spec_of(group)["autoscalePriority"]
                    .as_i64()
                    .unwrap_or(0)
                    .to_string(),
            )
            .or_default()
            .extend(patterns);
        listed.extend(scaling_groups.iter().map(|scaled| json!({ "name": scaled.name, "minSize": scaled.min_size, "maxSize": scaled.max_size })));
        draft
            .needs
            .group_tags
            .insert(group.name.clone(), (cloud.template_tags)(group));
    }
    draft.set("autoscalingGroups", listed);
    if draft
        .string("expander")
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

    (cloud.fill)(draft);
}
