//! Read-only checks of the KMS keys that a cluster uses.
//!
//! Auto Scaling launches machines with a service-linked role, whose IAM policy can't be extended.
//! Unless a customer managed key itself allows that role, every instance with a volume under the
//! key is terminated as it starts. Allowing the role opens the key to all Auto Scaling groups in
//! the account, so Windlass leaves that to the key's owner.

use std::collections::BTreeMap;

use anyhow::Result;
use aws_sdk_kms::types::{KeyManagerType, KeySpec, KeyState};
use futures::future::join_all;
use serde_json::Value;
use windlass_provider::{AccountCheck, Subject};
use windlass_spec::Cluster;
use windlass_spec::aws::Aws;

use crate::account::failures::unchecked;
use crate::api::clients::Api;
use crate::api::errors::if_found;
use crate::properties::Properties;

const SUBJECT: Subject = Subject::EncryptionKeys;
const SCALING_ROLE: &str = "AWSServiceRoleForAutoScaling";
const SCALING_OPERATIONS: &str = "Encrypt Decrypt ReEncryptFrom ReEncryptTo GenerateDataKey \
         GenerateDataKeyWithoutPlaintext DescribeKey CreateGrant";
const MANAGED_BY_AWS: &str = "alias/aws/ebs";

/// What a key is used for. Each usage needs more checks than the one before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Usage {
    /// The key encrypts the cluster's keys and secrets in the state store.
    Keyring,
    EtcdVolume,
    /// A volume that Auto Scaling creates with its machine.
    GroupVolume,
}

/// Returns each key with its most demanding usage. `None` stands for the account's default key for
/// EBS.
fn keys_in_use(cluster: &Cluster, aws: &Aws) -> BTreeMap<Option<String>, Usage> {
    let mut keys = BTreeMap::new();
    // A later usage of a key takes the place of an earlier one.
    if let Some(key) = &cluster.keys.kms_key {
        keys.insert(Some(key.clone()), Usage::Keyring);
    }
    let members = cluster
        .addons
        .spec
        .items("etcdClusters")
        .iter()
        .flat_map(|etcd| etcd.items("etcdMembers"));
    for key in members.filter_map(|member| member.text("kmsKeyId")) {
        keys.insert(Some(key), Usage::EtcdVolume);
    }
    for group in &aws.groups {
        if group.spec["rootVolumeEncryption"] != false {
            keys.insert(
                group.spec.text("rootVolumeEncryptionKey"),
                Usage::GroupVolume,
            );
        }
        for volume in group
            .spec
            .items("volumes")
            .iter()
            .filter(|volume| volume["encrypted"] != false)
        {
            keys.insert(volume.text("key"), Usage::GroupVolume);
        }
    }
    keys
}

pub(super) async fn check(api: &Api, cluster: &Cluster, aws: &Aws) -> Vec<AccountCheck> {
    let check = async |(key, usage): (Option<String>, Usage)| {
        let what = key
            .as_ref()
            .map_or("The account's default key for EBS".into(), |key| {
                format!("The key {key}")
            });
        check_key(api, aws, key, usage)
            .await
            .unwrap_or_else(|error| unchecked(SUBJECT, &what, &error))
    };
    join_all(keys_in_use(cluster, aws).into_iter().map(check)).await
}

/// Checks that one KMS key exists and suits its usage. A `key` of `None` stands for the account's
/// default key for EBS.
async fn check_key(
    api: &Api,
    aws: &Aws,
    key: Option<String>,
    usage: Usage,
) -> Result<AccountCheck> {
    let region = &aws.location.region;
    let name = match key {
        Some(key) => key,
        None => send!(api.ec2.get_ebs_default_kms_key_id())?
            .kms_key_id
            .unwrap_or(MANAGED_BY_AWS.into()),
    };
    // AWS creates this key when it is first used.
    if name.ends_with(MANAGED_BY_AWS) {
        return Ok(AccountCheck::passed(
            SUBJECT,
            "Volumes that name no KMS key are encrypted with the AWS managed key.",
        ));
    }
    let key_region = name.split(':').nth(3).unwrap_or(region);
    if usage != Usage::Keyring && key_region != region {
        let finding = format!("The key {name} can't encrypt volumes in {region}.");
        return Ok(AccountCheck::failed(
            SUBJECT,
            finding,
            format!("use a key in {region}"),
        ));
    }
    let kms = Api::connect(key_region).await.kms();
    let Some(key) =
        if_found(send!(kms.describe_key().key_id(&name)))?.and_then(|reply| reply.key_metadata)
    else {
        let fix =
            format!("use one of the keys that `aws kms list-keys --region {key_region}` lists");
        return Ok(AccountCheck::failed(
            SUBJECT,
            format!("The key {name} does not exist."),
            fix,
        ));
    };
    let arn = key.arn().unwrap_or(&name);
    if let Some(state) = key
        .key_state()
        .filter(|state| ![KeyState::Enabled, KeyState::Updating].contains(state))
    {
        let finding = format!("The key {name} is in the state {}.", state.as_str());
        return Ok(AccountCheck::failed(
            SUBJECT,
            finding,
            "enable the key in KMS, or use another key",
        ));
    }
    if usage != Usage::Keyring
        && key
            .key_spec()
            .is_some_and(|spec| *spec != KeySpec::SymmetricDefault)
    {
        let finding = format!(
            "The key {name} is not a symmetric encryption key, and EBS accepts no other kind."
        );
        return Ok(AccountCheck::failed(
            SUBJECT,
            finding,
            "use a key whose spec is SYMMETRIC_DEFAULT",
        ));
    }
    if usage != Usage::GroupVolume || key.key_manager() == Some(&KeyManagerType::Aws) {
        return Ok(AccountCheck::passed(
            SUBJECT,
            format!("The key {name} is enabled."),
        ));
    }
    check_auto_scaling(api, aws, &kms, arn).await
}

/// Checks that a grant or the key's policy lets Auto Scaling's role use `key`, which is an ARN.
async fn check_auto_scaling(
    api: &Api,
    aws: &Aws,
    kms: &aws_sdk_kms::Client,
    key: &str,
) -> Result<AccountCheck> {
    let role = format!(
        "arn:{}:iam::{}:role/aws-service-role/autoscaling.amazonaws.com/{SCALING_ROLE}",
        aws.location.partition().0,
        api.account().await?
    );
    let mut fix = format!(
        "run `aws kms create-grant --region {} --key-id {key} --grantee-principal {role} \
         --operations {SCALING_OPERATIONS}`",
        aws.location.region
    );
    let passed = AccountCheck::passed(SUBJECT, format!("Auto Scaling may use the key {key}."));
    // AWS creates the role with the account's first Auto Scaling group, and no grant can name it
    // before that.
    if matches!(
        if_found(send!(api.iam.get_role().role_name(SCALING_ROLE))),
        Ok(None)
    ) {
        fix = format!(
            "run `aws iam create-service-linked-role --aws-service-name \
             autoscaling.amazonaws.com`, then {fix}"
        );
    } else {
        let grants = all!(kms.list_grants().key_id(key).grantee_principal(&role))?;
        if grants
            .iter()
            .any(|grant| grant.grantee_principal() == Some(role.as_str()))
        {
            return Ok(passed);
        }
    }
    // Only the key's own account can read its policy.
    let policy = send!(kms.get_key_policy().key_id(key).policy_name("default"));
    let policy = policy
        .ok()
        .and_then(|reply| reply.policy?.parse::<Value>().ok());
    let consequence =
        "and without that permission no machine with a volume under this key can start.";
    Ok(
        match policy.and_then(|policy| allows_role(&policy, &role)) {
            Some(true) => passed,
            Some(false) => AccountCheck::failed(
                SUBJECT,
                format!("Auto Scaling may not use the key {key}, {consequence}"),
                fix,
            ),
            None => {
                let finding = format!(
                    "It is not clear whether Auto Scaling may use the key {key}, {consequence}"
                );
                AccountCheck::unknown(SUBJECT, finding, fix)
            }
        },
    )
}

/// Returns whether a key policy allows the role. It returns `None` if that depends on the
/// conditions of a statement that applies to every principal.
fn allows_role(policy: &Value, role: &str) -> Option<bool> {
    let statements = policy["Statement"]
        .as_array()
        .map_or(std::slice::from_ref(&policy["Statement"]), Vec::as_slice);
    let allowing: Vec<&Value> = statements
        .iter()
        .filter(|statement| statement["Effect"] == "Allow")
        .collect();
    let has_principal = |statement: &Value, principal: &str| {
        statement["Principal"]
            .to_string()
            .contains(&format!("\"{principal}\""))
    };
    if allowing
        .iter()
        .any(|statement| has_principal(statement, role))
    {
        return Some(true);
    }
    let is_for_anybody = allowing
        .iter()
        .any(|statement| has_principal(statement, "*") || statement["Principal"].is_null());
    (!is_for_anybody).then_some(false)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_policy_that_cannot_allow_auto_scaling_is_a_certain_failure() {
        let role = format!(
            "arn:aws:iam::1:role/aws-service-role/autoscaling.amazonaws.com/{SCALING_ROLE}"
        );
        for (effect, principal, expected) in [
            (
                "Allow",
                json!({ "AWS": ["arn:aws:iam::1:root", role] }),
                Some(true),
            ),
            (
                "Allow",
                json!({ "AWS": "arn:aws:iam::1:root" }),
                Some(false),
            ),
            (
                "Allow",
                json!({ "AWS": format!("{role}_other") }),
                Some(false),
            ),
            ("Deny", json!({ "AWS": role }), Some(false)),
            ("Allow", json!({ "AWS": "*" }), None),
        ] {
            let statement = json!({ "Effect": effect, "Principal": principal });
            assert_eq!(
                allows_role(&json!({ "Statement": [statement] }), &role),
                expected,
                "{statement}"
            );
            assert_eq!(
                allows_role(&json!({ "Statement": statement }), &role),
                expected,
                "{statement}"
            );
        }
    }
}
