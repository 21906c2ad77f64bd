//! IAM roles and instance profiles.
//!
//! `want` holds a resource's desired properties as JSON, and `have` its observed ones. IAM can't
//! list by tag, so the cluster's roles and profiles are found by their IAM path.

use anyhow::Result;
use async_trait::async_trait;
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_addons::role_path;
use windlass_plan::reference::reference;
use windlass_terraform::Block;

use crate::api::cluster::ClusterClient;
use crate::api::errors::if_found;
use crate::kind::Kind;
use crate::properties::{Properties, normalize_policy};
use crate::resources::driver::{
    Conflict, Driver, Found, Owner, as_resource, child_resource, created_without, differs, id,
};
use crate::resources::iam_tags;

/// Parses a policy document, which IAM returns URL-encoded.
fn parse_policy(document: &str) -> Value {
    let escaped = format!("={}", document.replace('+', "%2B").replace('&', "%26"));
    let text = url::form_urlencoded::parse(escaped.as_bytes())
        .next()
        .map(|(_, text)| text.into_owned());
    normalize_policy(text.and_then(|text| text.parse().ok()).unwrap_or_default())
}

pub(crate) struct Role;

impl Role {
    /// Reads a role with its inline and attached policies. Returns `None` if the role does not
    /// exist.
    async fn read(&self, client: &ClusterClient, name: &str) -> Result<Option<Found>> {
        let iam = &client.api.iam;
        let policies = async {
            let read_one = async |policy: String| {
                let reply = send!(iam.get_role_policy().role_name(name).policy_name(&policy))?;
                anyhow::Ok((policy, parse_policy(reply.policy_document())))
            };
            Ok(Value::from_iter(
                try_join_all(
                    all!(iam.list_role_policies().role_name(name))?
                        .into_iter()
                        .map(read_one),
                )
                .await?,
            ))
        };
        let all = tokio::try_join!(
            async { send!(iam.get_role().role_name(name)) },
            async { all!(iam.list_attached_role_policies().role_name(name)) },
            policies
        );
        Ok(if_found(all)?.and_then(|(reply, attached, policies)| {
            let role = reply.role?;
            let properties = json!({
                "id": name,
                "name": name,
                "assume_role_policy": role.assume_role_policy_document().map(parse_policy),
                "policies": policies,
                "permissions_boundary": role.permissions_boundary().and_then(|boundary| boundary.permissions_boundary_arn()),
                "attached": attached.iter().filter_map(|policy| policy.policy_arn()).collect::<Vec<_>>(),
                "tags": tags_of!(role.tags()),
            });
            Some((Kind::Role, properties))
        }))
    }

    /// Removes the inline and attached policies that `want` does not have.
    async fn remove_unwanted_policies(
        &self,
        client: &ClusterClient,
        want: &Value,
        have: &Value,
    ) -> Result<()> {
        let iam = &client.api.iam;
        for name in have["policies"]
            .as_object()
            .into_iter()
            .flat_map(|policies| policies.keys())
            .filter(|name| want["policies"].get(name).is_none())
        {
            if_found(send!(
                iam.delete_role_policy()
                    .role_name(id(have))
                    .policy_name(name)
            ))?;
        }
        for arn in have.missing_from(want, "attached") {
            if_found(send!(
                iam.detach_role_policy().role_name(id(have)).policy_arn(arn)
            ))?;
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Driver for Role {
    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block> {
        let body = &block.body;
        let role = reference(&block.identity);
        let extra = json!({
            "path": role_path(owner.name),
            "assume_role_policy": body["assume_role_policy"].to_string(),
        });
        let inline = body["policies"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, document)| {
                child_resource(
                    &block,
                    "aws_iam_role_policy",
                    name,
                    json!({ "role": role, "name": name, "policy": document.to_string() }),
                )
            });
        let attached = body.texts("attached").into_iter().map(|arn| {
            let name = format!(
                "{}-{:.6}",
                arn.rsplit('/').next().unwrap_or_default(),
                windlass_spec::Revision::of(&arn)
            );
            child_resource(
                &block,
                "aws_iam_role_policy_attachment",
                &name,
                json!({ "role": role, "policy_arn": arn }),
            )
        });
        [as_resource(
            &block,
            "aws_iam_role",
            &["policies", "attached"],
            extra,
        )]
        .into_iter()
        .chain(inline)
        .chain(attached)
        .collect()
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        let listed = all!(
            client
                .api
                .iam
                .list_roles()
                .path_prefix(role_path(&client.cluster_name))
        )?;
        Ok(try_join_all(
            listed
                .iter()
                .map(|role| self.read(client, role.role_name())),
        )
        .await?
        .into_iter()
        .flatten()
        .collect())
    }

    async fn find_conflict(
        &self,
        client: &ClusterClient,
        want: &Value,
    ) -> Result<Option<Conflict>> {
        Ok(if_found(send!(
            client
                .api
                .iam
                .get_role()
                .role_name(want.text_or_empty("name"))
        ))?
        .map(|_| Conflict::NameTaken))
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .iam
            .create_role()
            .role_name(want.text_or_empty("name"))
            .path(role_path(&client.cluster_name))
            .set_tags(iam_tags::to_sdk(&want["tags"]));
        send!(
            request
                .assume_role_policy_document(want["assume_role_policy"].to_string())
                .set_permissions_boundary(want.text("permissions_boundary"))
        )?;
        created_without(want.text("name"), want, &["policies", "attached"])
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let iam = &client.api.iam;
        let name = id(have);
        if differs(want, have, &["assume_role_policy"]) {
            send!(
                iam.update_assume_role_policy()
                    .role_name(name)
                    .policy_document(want["assume_role_policy"].to_string())
            )?;
        }
        if differs(want, have, &["permissions_boundary"]) {
            if let Some(arn) = want.text("permissions_boundary") {
                send!(
                    iam.put_role_permissions_boundary()
                        .role_name(name)
                        .permissions_boundary(arn)
                )?;
            } else {
                send!(iam.delete_role_permissions_boundary().role_name(name))?;
            }
        }
        for (policy, document) in want["policies"].as_object().into_iter().flatten() {
            if differs(&want["policies"], &have["policies"], &[policy]) {
                send!(
                    iam.put_role_policy()
                        .role_name(name)
                        .policy_name(policy)
                        .policy_document(document.to_string())
                )?;
            }
        }
        for arn in want.missing_from(have, "attached") {
            send!(iam.attach_role_policy().role_name(name).policy_arn(arn))?;
        }
        iam_tags::retag!(
            iam.tag_role().role_name(name),
            iam.untag_role().role_name(name),
            want,
            have
        );
        self.remove_unwanted_policies(client, want, have).await
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        self.remove_unwanted_policies(client, &Value::Null, have)
            .await?;
        send!(client.api.iam.delete_role().role_name(id(have)))?;
        Ok(())
    }

    async fn blockers(&self, client: &ClusterClient, have: &Value) -> Result<Vec<String>> {
        let profiles = all!(
            client
                .api
                .iam
                .list_instance_profiles_for_role()
                .role_name(id(have))
        )?;
        let foreign = profiles
            .iter()
            .filter(|profile| profile.path() != role_path(&client.cluster_name));
        Ok(foreign
            .map(|profile| format!("instance profile {}", profile.instance_profile_name()))
            .collect())
    }
}

pub(crate) struct InstanceProfile;

impl InstanceProfile {
    async fn remove_role(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        let Some(role) = have.text("role") else {
            return Ok(());
        };
        if_found(send!(
            client
                .api
                .iam
                .remove_role_from_instance_profile()
                .instance_profile_name(id(have))
                .role_name(role)
        ))?;
        Ok(())
    }
}

#[async_trait(?Send)]
impl Driver for InstanceProfile {
    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block> {
        vec![as_resource(
            &block,
            "aws_iam_instance_profile",
            &[],
            json!({ "path": role_path(owner.name) }),
        )]
    }

    async fn observe(&self, client: &ClusterClient) -> Result<Vec<Found>> {
        // ListInstanceProfiles returns no tags, so each profile needs a call of its own.
        let read_one = async |profile: aws_sdk_iam::types::InstanceProfile| {
            let name = profile.instance_profile_name();
            let role = profile.roles().first().map(|role| role.role_name());
            let tags = all!(
                client
                    .api
                    .iam
                    .list_instance_profile_tags()
                    .instance_profile_name(name)
            )?;
            anyhow::Ok((
                Kind::InstanceProfile,
                json!({ "id": name, "name": name, "role": role, "tags": tags_of!(tags) }),
            ))
        };
        try_join_all(
            all!(
                client
                    .api
                    .iam
                    .list_instance_profiles()
                    .path_prefix(role_path(&client.cluster_name))
            )?
            .into_iter()
            .map(read_one),
        )
        .await
    }

    async fn find_conflict(
        &self,
        client: &ClusterClient,
        want: &Value,
    ) -> Result<Option<Conflict>> {
        Ok(if_found(send!(
            client
                .api
                .iam
                .get_instance_profile()
                .instance_profile_name(want.text_or_empty("name"))
        ))?
        .map(|_| Conflict::NameTaken))
    }

    async fn create(&self, client: &ClusterClient, want: &Value) -> Result<Value> {
        let request = client
            .api
            .iam
            .create_instance_profile()
            .instance_profile_name(want.text_or_empty("name"))
            .path(role_path(&client.cluster_name));
        send!(request.set_tags(iam_tags::to_sdk(&want["tags"])))?;
        created_without(want.text("name"), want, &["role"])
    }

    async fn update(&self, client: &ClusterClient, want: &Value, have: &Value) -> Result<()> {
        let iam = &client.api.iam;
        let name = id(have);
        if differs(want, have, &["role"]) {
            self.remove_role(client, have).await?;
            send!(
                iam.add_role_to_instance_profile()
                    .instance_profile_name(name)
                    .role_name(want.text_or_empty("role"))
            )?;
        }
        iam_tags::retag!(
            iam.tag_instance_profile().instance_profile_name(name),
            iam.untag_instance_profile().instance_profile_name(name),
            want,
            have
        );
        Ok(())
    }

    async fn delete(&self, client: &ClusterClient, have: &Value) -> Result<()> {
        self.remove_role(client, have).await?;
        send!(
            client
                .api
                .iam
                .delete_instance_profile()
                .instance_profile_name(id(have))
        )?;
        Ok(())
    }
}
