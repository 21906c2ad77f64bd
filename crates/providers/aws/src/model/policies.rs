//! What each role may do.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use windlass_addons::{Permission, Scope, VOLUME_KEY_ACTIONS};
use windlass_spec::Role;

use super::Model;
use crate::tags;

const REGISTRY: &str = "ecr:GetAuthorizationToken ecr:BatchCheckLayerAvailability ecr:GetDownloadUrlForLayer ecr:BatchGetImage";

fn allow(actions: &str, resources: impl serde::Serialize) -> Value {
    json!({ "Effect": "Allow", "Action": actions.split(' ').collect::<Vec<_>>(), "Resource": resources })
}

fn allow_if(actions: &str, resources: impl serde::Serialize, condition: Value) -> Value {
    let mut statement = allow(actions, resources);
    statement["Condition"] = condition;
    statement
}

impl Model<'_> {
    /// The condition that `service` calls KMS for the role, so that the role can't use a key by
    /// itself.
    ///
    /// These rights name no key. A bucket's key and the account's default key for EBS are not in
    /// the manifest, and IAM does not match a key by the ARN of its alias.
    fn through(&self, service: &str, region: &str) -> Value {
        // KMS documents the first suffix for every partition. The partition's own is allowed as
        // well.
        let suffixes = ["amazonaws.com", self.aws.location.partition().1];
        json!({ "StringLike": { "kms:ViaService": suffixes.map(|suffix| format!("{service}.{region}.{suffix}")) } })
    }

    fn object(&self, url: &str, name: &str) -> String {
        self.arn(
            "s3",
            &format!("::{}/{name}", url.trim_start_matches("s3://")),
        )
    }

    fn bucket(&self, url: &str) -> String {
        self.arn(
            "s3",
            &format!("::{}", url.split('/').nth(2).unwrap_or_default()),
        )
    }

    /// What the agent does. Without the right to list, S3 would call a missing document forbidden.
    pub(super) fn agent_statements(&self, role: Role) -> Vec<Value> {
        let urls = self.urls;
        // The variable is the role's id and the instance's id, so no machine can write under
        // another's name.
        let own_report = self.object(&urls.reports, "${aws:userid}.json");
        let own_dumps = self.object(&urls.dumps, "*/${aws:userid}.tar.gz");
        let own_exec_output = self.object(&urls.dumps, "exec/*/${aws:userid}.json");
        let mut statements = match role {
            Role::Node => vec![
                allow("s3:GetObject", self.object(&urls.discovery, "*")),
                allow("s3:PutObject", [own_report, own_dumps, own_exec_output]),
                allow("s3:ListBucket", self.bucket(&urls.state)),
            ],
            Role::ControlPlane => [
                self.control_plane_statements(),
                vec![allow("s3:PutObject", own_report)],
            ]
            .concat(),
        };
        // The buckets may be in any region.
        statements.push(allow_if(
            "kms:Decrypt kms:GenerateDataKey",
            "*",
            self.through("s3", "*"),
        ));
        statements.extend(
            (self.spec["iam"]["allowContainerRegistry"] == true).then(|| allow(REGISTRY, "*")),
        );
        statements
    }

    fn control_plane_statements(&self) -> Vec<Value> {
        let urls = self.urls;
        let is_ours =
            json!({ "StringEquals": { format!("aws:ResourceTag/{}", tags::ID): self.lock.id } });
        let written = [
            "etcd/*",
            "private/admissions/*",
            "discovery/control-planes.json",
            "dumps/*",
        ];
        let written = written
            .iter()
            .map(|name| self.object(&urls.state, name))
            .chain([self.object(&urls.backups, "*")]);
        let mut statements = vec![
            allow(
                "s3:GetObject",
                [&urls.state, &urls.backups].map(|url| self.object(url, "*")),
            ),
            allow(
                "s3:PutObject s3:AbortMultipartUpload s3:DeleteObject",
                written.collect::<Vec<_>>(),
            ),
            // A control plane deletes the reports of machines that have been terminated.
            allow("s3:DeleteObject", self.object(&urls.reports, "*")),
            allow(
                "s3:ListBucket",
                [&urls.state, &urls.backups].map(|url| self.bucket(url)),
            ),
            allow(
                "ec2:DescribeInstances ec2:DescribeVolumes iam:GetInstanceProfile",
                "*",
            ),
            allow_if("ec2:AttachVolume ec2:CreateTags", "*", is_ours),
            allow_if(
                VOLUME_KEY_ACTIONS,
                "*",
                self.through("ec2", &self.aws.location.region),
            ),
        ];
        statements.extend(
            self.cluster
                .keys
                .kms_key
                .iter()
                .map(|key| allow("kms:Decrypt", key)),
        );
        statements.extend(
            self.aws
                .issuer
                .iter()
                .map(|issuer| allow("s3:PutObject", self.object(&issuer.store, "*"))),
        );
        if let Some(name) = self
            .aws
            .api_name
            .as_ref()
            .filter(|_| self.aws.load_balancer.is_none())
        {
            let zone = self.arn("route53", &format!("::hostedzone/{}", self.looked_up.zone));
            let only = json!({ "ForAllValues:StringEquals": { "route53:ChangeResourceRecordSetsNormalizedRecordNames": name } });
            statements.push(allow_if("route53:ChangeResourceRecordSets", &zone, only));
            statements.push(allow("route53:ListResourceRecordSets", zone));
        }
        statements
    }

    pub(super) fn addon_statements<'a>(
        &self,
        permissions: impl Iterator<Item = &'a Permission>,
    ) -> Vec<Value> {
        let mut actions = BTreeMap::<(String, String), Vec<&str>>::new();
        let condition = |key: &str| json!({ "StringEquals": { format!("aws:{key}/{}", tags::CLUSTER): self.cluster.name } });
        for Permission { action, scope, .. } in permissions {
            let service = action.split(':').next().unwrap_or_default();
            let (resource, mut condition) = match scope {
                Scope::Any => ("*".into(), Value::Null),
                Scope::Owned => ("*".into(), condition("ResourceTag")),
                Scope::ThroughEc2 => ("*".into(), self.through("ec2", &self.aws.location.region)),
                Scope::Creating => ("*".into(), condition("RequestTag")),
                Scope::Resource(name) if ["s3", "route53"].contains(&service) => {
                    (self.arn(service, &format!("::{name}")), Value::Null)
                }
                Scope::Resource(name) => (
                    self.arn(service, &format!("{}:*:{name}", self.aws.location.region)),
                    Value::Null,
                ),
            };
            // Otherwise the role could give the cluster's tag to anything, and then own it.
            if *scope == Scope::Creating
                && (action.ends_with(":CreateTags") || action.ends_with(":AddTags"))
            {
                condition["Null"] = json!({ format!("{service}:CreateAction"): "false" });
            }
            actions
                .entry((resource, condition.to_string()))
                .or_default()
                .push(action);
        }
        let statement = |((resource, condition), actions): ((String, String), Vec<&str>)| json!({ "Effect": "Allow", "Action": actions, "Resource": resource, "Condition": condition.parse::<Value>().ok() });
        actions.into_iter().map(statement).collect()
    }
}

#[cfg(test)]
mod published_lists;
#[cfg(test)]
mod tests;
