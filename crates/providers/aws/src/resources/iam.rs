//! Roles, instance profiles, and the provider that trusts the cluster's service accounts.

use anyhow::Result;
use async_trait::async_trait;
use aws_sdk_iam::types::Tag;
use futures::future::try_join_all;
use serde_json::{Value, json};
use windlass_addons::role_path;
use windlass_plan::reference::reference;
use windlass_terraform::Block;

use super::{Found, Kind, Obstacle, Owner, Scope, differs, id, made, made_without, part, shaped};
use crate::api::if_found;
use crate::properties::{Read, policy};
use crate::tags;

pub(crate) const ROLE: &str = "role";
pub(crate) const PROFILE: &str = "instance-profile";
pub(crate) const ISSUER: &str = "oidc-provider";
/// IAM trusts S3 by its own list of authorities. Without any print it would fetch the issuer's keys, which come later.
const THUMBPRINT: &str = "9e99a48a9960b14926bb7f3b02e22da2b0ab7280";

fn iam_tags(all: &Value) -> Option<Vec<Tag>> {
    Some(
        tags::pairs(all)
            .filter_map(|(key, value)| Tag::builder().key(key).value(value).build().ok())
            .collect(),
    )
}

/// IAM gives a document back URL-encoded.
fn decode(document: &str) -> Value {
    let escaped = format!("={}", document.replace('+', "%2B").replace('&', "%26"));
    let text = url::form_urlencoded::parse(escaped.as_bytes())
        .next()
        .map(|(_, text)| text.into_owned());
    policy(text.and_then(|text| text.parse().ok()).unwrap_or_default())
}

macro_rules! retag {
    ($tag:expr, $untag:expr, $want:expr, $have:expr) => {
        let (set, dropped) = tags::changes($want, $have);
        if !dropped.is_empty() {
            send!($untag.set_tag_keys(Some(dropped)))?;
        }
        if !set.is_null() {
            send!($tag.set_tags(iam_tags(&set)))?;
        }
    };
}

pub(crate) struct Role;

impl Role {
    async fn read(&self, scope: &Scope, name: &str) -> Result<Option<Found>> {
        let iam = &scope.api.iam;
        let policies = async {
            let one = async |policy: String| {
                let answer = send!(iam.get_role_policy().role_name(name).policy_name(&policy))?;
                anyhow::Ok((policy, decode(answer.policy_document())))
            };
            Ok(Value::from_iter(
                try_join_all(
                    all!(iam.list_role_policies().role_name(name))?
                        .into_iter()
                        .map(one),
                )
                .await?,
            ))
        };
        let all = tokio::try_join!(
            async { send!(iam.get_role().role_name(name)) },
            async { all!(iam.list_attached_role_policies().role_name(name)) },
            policies
        );
        Ok(if_found(all)?.and_then(|(answer, attached, policies)| {
            let own = answer.role?;
            let properties = json!({
                "id": name, "name": name, "assume_role_policy": own.assume_role_policy_document().map(decode), "policies": policies,
                "permissions_boundary": own.permissions_boundary().and_then(|own| own.permissions_boundary_arn()),
                "attached": attached.iter().filter_map(|own| own.policy_arn()).collect::<Vec<_>>(), "tags": tags_of!(own.tags()),
            });
            Some((ROLE, properties))
        }))
    }

    /// Takes away what `want` does not have.
    async fn strip(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let iam = &scope.api.iam;
        for name in have["policies"]
            .as_object()
            .into_iter()
            .flat_map(|own| own.keys())
            .filter(|name| want["policies"].get(name).is_none())
        {
            if_found(send!(
                iam.delete_role_policy()
                    .role_name(id(have))
                    .policy_name(name)
            ))?;
        }
        for arn in have.beyond(want, "attached") {
            if_found(send!(
                iam.detach_role_policy().role_name(id(have)).policy_arn(arn)
            ))?;
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Kind for Role {
    fn name(&self) -> &'static str {
        ROLE
    }

    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block> {
        let (body, role) = (&block.body, reference(&block.identity));
        let more = json!({ "path": role_path(owner.name), "assume_role_policy": body["assume_role_policy"].to_string() });
        let inline = body["policies"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, document)| {
                part(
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
            part(
                &block,
                "aws_iam_role_policy_attachment",
                &name,
                json!({ "role": role, "policy_arn": arn }),
            )
        });
        [shaped(
            &block,
            "aws_iam_role",
            &["policies", "attached"],
            more,
        )]
        .into_iter()
        .chain(inline)
        .chain(attached)
        .collect()
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        let listed = all!(
            scope
                .api
                .iam
                .list_roles()
                .path_prefix(role_path(&scope.name))
        )?;
        Ok(
            try_join_all(listed.iter().map(|own| self.read(scope, own.role_name())))
                .await?
                .into_iter()
                .flatten()
                .collect(),
        )
    }

    async fn obstacle(&self, scope: &Scope, want: &Value) -> Result<Option<Obstacle>> {
        Ok(
            if_found(send!(scope.api.iam.get_role().role_name(want.word("name"))))?
                .map(|_| Obstacle::Foreign),
        )
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .iam
            .create_role()
            .role_name(want.word("name"))
            .path(role_path(&scope.name))
            .set_tags(iam_tags(&want["tags"]));
        send!(
            request
                .assume_role_policy_document(want["assume_role_policy"].to_string())
                .set_permissions_boundary(want.text("permissions_boundary"))
        )?;
        made_without(want.text("name"), want, &["policies", "attached"])
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let (iam, name) = (&scope.api.iam, id(have));
        if differs(want, have, &["assume_role_policy"]) {
            send!(
                iam.update_assume_role_policy()
                    .role_name(name)
                    .policy_document(want["assume_role_policy"].to_string())
            )?;
        }
        match want.text("permissions_boundary") {
            _ if !differs(want, have, &["permissions_boundary"]) => {}
            Some(arn) => drop(send!(
                iam.put_role_permissions_boundary()
                    .role_name(name)
                    .permissions_boundary(arn)
            )?),
            None => drop(send!(
                iam.delete_role_permissions_boundary().role_name(name)
            )?),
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
        for arn in want.beyond(have, "attached") {
            send!(iam.attach_role_policy().role_name(name).policy_arn(arn))?;
        }
        retag!(
            iam.tag_role().role_name(name),
            iam.untag_role().role_name(name),
            want,
            have
        );
        self.strip(scope, want, have).await
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        self.strip(scope, &Value::Null, have).await?;
        send!(scope.api.iam.delete_role().role_name(id(have))).map(drop)
    }

    async fn blockers(&self, scope: &Scope, have: &Value) -> Result<Vec<String>> {
        let profiles = all!(
            scope
                .api
                .iam
                .list_instance_profiles_for_role()
                .role_name(id(have))
        )?;
        let theirs = profiles
            .iter()
            .filter(|own| own.path() != role_path(&scope.name));
        Ok(theirs
            .map(|own| format!("instance profile {}", own.instance_profile_name()))
            .collect())
    }
}

pub(crate) struct Profile;

impl Profile {
    async fn empty(&self, scope: &Scope, have: &Value) -> Result<()> {
        let Some(role) = have.text("role") else {
            return Ok(());
        };
        if_found(send!(
            scope
                .api
                .iam
                .remove_role_from_instance_profile()
                .instance_profile_name(id(have))
                .role_name(role)
        ))
        .map(drop)
    }
}

#[async_trait(?Send)]
impl Kind for Profile {
    fn name(&self) -> &'static str {
        PROFILE
    }

    fn terraform(&self, block: Block, owner: &Owner) -> Vec<Block> {
        vec![shaped(
            &block,
            "aws_iam_instance_profile",
            &[],
            json!({ "path": role_path(owner.name) }),
        )]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        // A listing has no tags.
        let one = async |own: aws_sdk_iam::types::InstanceProfile| {
            let (name, role) = (
                own.instance_profile_name(),
                own.roles().first().map(|own| own.role_name()),
            );
            let tags = all!(
                scope
                    .api
                    .iam
                    .list_instance_profile_tags()
                    .instance_profile_name(name)
            )?;
            anyhow::Ok((
                PROFILE,
                json!({ "id": name, "name": name, "role": role, "tags": tags_of!(tags) }),
            ))
        };
        try_join_all(
            all!(
                scope
                    .api
                    .iam
                    .list_instance_profiles()
                    .path_prefix(role_path(&scope.name))
            )?
            .into_iter()
            .map(one),
        )
        .await
    }

    async fn obstacle(&self, scope: &Scope, want: &Value) -> Result<Option<Obstacle>> {
        Ok(if_found(send!(
            scope
                .api
                .iam
                .get_instance_profile()
                .instance_profile_name(want.word("name"))
        ))?
        .map(|_| Obstacle::Foreign))
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .iam
            .create_instance_profile()
            .instance_profile_name(want.word("name"))
            .path(role_path(&scope.name));
        send!(request.set_tags(iam_tags(&want["tags"])))?;
        made_without(want.text("name"), want, &["role"])
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let (iam, name) = (&scope.api.iam, id(have));
        if differs(want, have, &["role"]) {
            self.empty(scope, have).await?;
            send!(
                iam.add_role_to_instance_profile()
                    .instance_profile_name(name)
                    .role_name(want.word("role"))
            )?;
        }
        retag!(
            iam.tag_instance_profile().instance_profile_name(name),
            iam.untag_instance_profile().instance_profile_name(name),
            want,
            have
        );
        Ok(())
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        self.empty(scope, have).await?;
        send!(
            scope
                .api
                .iam
                .delete_instance_profile()
                .instance_profile_name(id(have))
        )
        .map(drop)
    }
}

pub(crate) struct Issuer;

#[async_trait(?Send)]
impl Kind for Issuer {
    fn name(&self) -> &'static str {
        ISSUER
    }

    fn terraform(&self, block: Block, _: &Owner) -> Vec<Block> {
        vec![shaped(
            &block,
            "aws_iam_openid_connect_provider",
            &[],
            json!({ "thumbprint_list": [THUMBPRINT] }),
        )]
    }

    async fn observe(&self, scope: &Scope) -> Result<Vec<Found>> {
        if !scope.place.has_had_issuer {
            return Ok(Vec::new());
        }
        let one = async |arn: &str| {
            let own = send!(
                scope
                    .api
                    .iam
                    .get_open_id_connect_provider()
                    .open_id_connect_provider_arn(arn)
            )?;
            let (url, mut tags) = (
                own.url().unwrap_or_default().trim_start_matches("https://"),
                tags_of!(own.tags()),
            );
            // Somebody else's for the same issuer is in the way.
            tags[tags::RESOURCE] = json!(url);
            anyhow::Ok((
                ISSUER,
                json!({ "id": arn, "url": format!("https://{url}"), "client_id_list": own.client_id_list(), "tags": tags }),
            ))
        };
        let listed = send!(scope.api.iam.list_open_id_connect_providers())?;
        try_join_all(
            listed
                .open_id_connect_provider_list()
                .iter()
                .filter_map(|own| own.arn())
                .filter(|arn| arn.contains("s3."))
                .map(one),
        )
        .await
    }

    async fn create(&self, scope: &Scope, want: &Value) -> Result<Value> {
        let request = scope
            .api
            .iam
            .create_open_id_connect_provider()
            .url(want.word("url"))
            .thumbprint_list(THUMBPRINT);
        made(
            send!(
                request
                    .set_client_id_list(Some(want.texts("client_id_list")))
                    .set_tags(iam_tags(&want["tags"]))
            )?
            .open_id_connect_provider_arn,
            want,
        )
    }

    async fn update(&self, scope: &Scope, want: &Value, have: &Value) -> Result<()> {
        let (iam, arn) = (&scope.api.iam, id(have));
        for client in want.beyond(have, "client_id_list") {
            send!(
                iam.add_client_id_to_open_id_connect_provider()
                    .open_id_connect_provider_arn(arn)
                    .client_id(client)
            )?;
        }
        for client in have.beyond(want, "client_id_list") {
            send!(
                iam.remove_client_id_from_open_id_connect_provider()
                    .open_id_connect_provider_arn(arn)
                    .client_id(client)
            )?;
        }
        retag!(
            iam.tag_open_id_connect_provider()
                .open_id_connect_provider_arn(arn),
            iam.untag_open_id_connect_provider()
                .open_id_connect_provider_arn(arn),
            want,
            have
        );
        Ok(())
    }

    async fn delete(&self, scope: &Scope, have: &Value) -> Result<()> {
        send!(
            scope
                .api
                .iam
                .delete_open_id_connect_provider()
                .open_id_connect_provider_arn(id(have))
        )
        .map(drop)
    }
}
