//! Defines the AWS Node Termination Handler, which drains a node before AWS terminates its machine.

use serde_json::json;
use windlass_spec::ACCOUNT_PLACEHOLDER;

use super::{partition, queue_name, region};
use crate::definition::{ANY_MINOR, Definition, Source};
use crate::draft::{CONTROL_PLANES, Draft, RESOURCES};
use crate::needs::Scope;

const HANDLER: &str = "aws-node-termination-handler";

pub(super) const DEFINITION: Definition = Definition::new(
    HANDLER,
    "nodeTerminationHandler",
    Source::Published(
        "oci://public.ecr.aws/aws-ec2/helm",
        HANDLER,
        &[("0.27.6", ANY_MINOR)],
    ),
    termination_handler,
);

/// Computes the chart's values. By default the handler runs on control planes and reads an SQS
/// queue. With `enableSQSTerminationDraining: false`, it needs no queue and no permissions.
fn termination_handler(draft: &mut Draft) {
    draft.add(json!({ "excludeFromLoadBalancers": true, "rbac": { "pspEnabled": false }, "resources": { "requests": { "cpu": "50m", "memory": "64Mi" } } }));
    draft.copy_fields(
        "",
        "enableSpotInterruptionDraining enableScheduledEventDraining enableRebalanceMonitoring enableRebalanceDraining enableOutOfServiceTaint \
         taintNode podTerminationGracePeriod webhookURL webhookTemplate excludeFromLoadBalancers \
         deleteSQSMsgIfNodeNotFound=deleteSqsMsgIfNodeNotFound managedASGTag=managedTag prometheusEnable=enablePrometheusServer",
    );
    draft.copy_fields("", RESOURCES);
    if draft.section["enableSQSTerminationDraining"] == false {
        draft.set("linuxDnsPolicy", "Default");
        return;
    }
    let queue = queue_name(&draft.cluster.name);
    let region = region(draft.cluster);
    let url = format!(
        "https://sqs.{region}.{}/{ACCOUNT_PLACEHOLDER}/{queue}",
        partition(draft.cluster).1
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
        .string("managedASGTag")
        .unwrap_or("aws-node-termination-handler/managed");
    draft.needs.group_tags = draft
        .cluster
        .groups
        .iter()
        .map(|group| (group.name.clone(), [(tag.to_owned(), String::new())].into()))
        .collect();
}
