//! The SQS queue from which the node termination handler learns that an instance is about to be
//! terminated, and the EventBridge rules that fill it.

use serde_json::json;
use windlass_addons::shortened;

use super::Model;
use crate::kind::Kind;
use crate::properties::normalize_policy;

impl Model<'_> {
    /// Adds the queue and its rules, if an addon needs the queue.
    pub(super) fn add_termination_events(&mut self) {
        let Some(queue) = self.needs.queue.clone() else {
            return;
        };
        let region_and_account = format!("{}:{}", self.aws.location.region, self.looked_up.account);
        let arn = self.arn("sqs", &format!("{region_and_account}:{queue}"));
        let id = Kind::Queue.id(&queue);
        let statement = json!({
            "Effect": "Allow",
            "Principal": { "Service": "events.amazonaws.com" },
            "Action": "sqs:SendMessage",
            "Resource": arn,
            "Condition": {
                "ArnLike": { "aws:SourceArn": self.arn("events", &format!("{region_and_account}:rule/*")) },
            },
        });
        let properties = json!({
            "name": queue,
            "message_retention_seconds": 300,
            "policy": normalize_policy(json!({
                "Version": "2012-10-17",
                "Statement": [statement],
            })),
        });
        self.add(
            id.clone(),
            &queue,
            properties,
            "the node termination handler reads its notices from it",
        );
        // The handler drains a node on every notice in its queue, so the rules decide which notices
        // it acts on.
        let is_on = |field: &str, default: bool| {
            self.spec["nodeTerminationHandler"][field]
                .as_bool()
                .unwrap_or(default)
        };
        let drains_spot = is_on("enableSpotInterruptionDraining", true);
        let drains_scheduled = is_on("enableScheduledEventDraining", true);
        let drains_on_rebalance = is_on("enableRebalanceDraining", false);
        // Each row has a rule's name, the source and type of its events, and whether it is wanted.
        let events = [
            (
                "ASGLifecycle",
                "aws.autoscaling",
                "EC2 Instance-terminate Lifecycle Action",
                true,
            ),
            (
                "SpotInterruption",
                "aws.ec2",
                "EC2 Spot Instance Interruption Warning",
                drains_spot,
            ),
            (
                "InstanceStateChange",
                "aws.ec2",
                "EC2 Instance State-change Notification",
                true,
            ),
            (
                "InstanceScheduledChange",
                "aws.health",
                "AWS Health Event",
                drains_scheduled,
            ),
            (
                "RebalanceRecommendation",
                "aws.ec2",
                "EC2 Instance Rebalance Recommendation",
                drains_on_rebalance,
            ),
        ];
        for (name, source, kind, _) in events.into_iter().filter(|(.., is_wanted)| *is_wanted) {
            let mut pattern = json!({ "source": [source], "detail-type": [kind] });
            if source == "aws.health" {
                pattern["detail"] =
                    json!({ "service": ["EC2"], "eventTypeCategory": ["scheduledChange"] });
            }
            let rule_name = format!("{}-{name}", shortened(self.cluster.name.as_str(), 40));
            let properties = json!({ "name": rule_name, "event_pattern": pattern, "target": arn });
            self.add(
                Kind::EventRule.id(name),
                &rule_name,
                properties,
                "it sends notices to the node termination handler's queue",
            )
            .needs
            .push(id.clone());
        }
    }
}
