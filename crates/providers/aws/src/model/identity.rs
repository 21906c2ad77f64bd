//! The roles of machines and of service accounts.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windlass_addons::{Addon, role_name, shortened};
use windlass_plan::ResourceId;
use windlass_spec::Role;
use windlass_spec::aws::MachineGroup;

use super::{Model, plural};
use crate::kind::Kind;
use crate::properties::{Read, policy, tidy};

/// IAM's limit for all of a role's inline policies, white space aside.
const MAX_CHARACTERS: usize = 10_240;
const AUDIENCE: &str = "amazonaws.com";

fn document(statements: Vec<Value>) -> Value {
    if statements.is_empty() {
        Value::Null
    } else {
        policy(json!({ "Version": "2012-10-17", "Statement": statements }))
    }
}

fn statements(text: &Value) -> Vec<Value> {
    text.as_str()
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default()
}

impl Model<'_> {
    fn machine_role(&self, role: Option<Role>) -> String {
        shortened(&self.named(plural(role)), 64)
    }

    /// Returns the name of the group's instance profile, and its resource if Windlass creates it.
    pub(super) fn profile(&self, group: &MachineGroup) -> (String, Option<ResourceId>) {
        match group.spec["iam"]["profile"]
            .as_str()
            .and_then(|arn| arn.rsplit('/').next())
        {
            Some(name) => (name.into(), None),
            None => (
                self.machine_role(group.role),
                Some(Kind::InstanceProfile.id(self.machine_role(group.role))),
            ),
        }
    }

    pub(super) fn identity(&mut self) -> Result<()> {
        let addons = windlass_addons::addons(self.cluster, self.cluster.kubernetes_version.minor());
        for role in [Some(Role::ControlPlane), Some(Role::Node), None] {
            if self
                .aws
                .groups
                .iter()
                .any(|group| group.role == role && group.spec["iam"]["profile"].is_null())
            {
                self.of_machines(role, &addons)?;
            }
        }
        let Some(issuer) = self
            .aws
            .issuer
            .as_ref()
            .filter(|issuer| issuer.has_provider)
        else {
            return Ok(());
        };
        let more = self.spec["serviceAccountIssuerDiscovery"].texts("additionalAudiences");
        let properties = json!({ "url": issuer.url, "client_id_list": ([vec![AUDIENCE.into()], more].concat()) });
        let name = issuer.url.trim_start_matches("https://");
        self.add(
            Kind::OidcProvider.id(name),
            self.cluster.name.as_str(),
            properties,
            "IAM trusts the service accounts",
        );
        for Addon { release, needs, .. } in &addons {
            if let Some(role) = &release.role {
                let inline = self.addon_statements(needs.permissions.iter());
                self.of_account(name, &release.namespace, &role.account, inline, Vec::new())?;
            }
        }
        for account in self.spec["iam"].items("serviceAccountExternalPermissions") {
            let inline = statements(&account["aws"]["inlinePolicy"]);
            let attached = account["aws"].texts("policyARNs");
            self.of_account(
                name,
                account.text_or_empty("namespace"),
                account.text_or_empty("name"),
                inline,
                attached,
            )?;
        }
        Ok(())
    }

    fn of_machines(&mut self, role: Option<Role>, addons: &[Addon]) -> Result<()> {
        let keys: &[&str] = match role {
            Some(Role::ControlPlane) => &["control-plane", "master"],
            Some(Role::Node) => &["node"],
            None => &["bastion"],
        };
        let needed = addons
            .iter()
            .filter(|addon| addon.release.role.is_none())
            .flat_map(|addon| &addon.needs.permissions);
        let mut inline =
            self.addon_statements(needed.filter(|permission| Some(permission.role) == role));
        inline.extend(
            role.into_iter()
                .flat_map(|role| self.agent_statements(role)),
        );
        let more = keys
            .iter()
            .flat_map(|key| statements(&self.spec["additionalPolicies"][key]))
            .collect();
        let attached = keys
            .iter()
            .flat_map(|key| self.spec["externalPolicies"].texts(key))
            .collect();
        let service = format!("ec2.{}", self.aws.location.partition().1);
        let trust = json!({ "Effect": "Allow", "Principal": { "Service": service }, "Action": "sts:AssumeRole" });
        let name = self.machine_role(role);
        self.role(
            &name,
            trust,
            json!({ "windlass": document(inline), "additional": document(more) }),
            attached,
            None,
        )?;
        let profile = self.add(
            Kind::InstanceProfile.id(&name),
            &name,
            json!({ "name": name, "role": name }),
            "it gives machines their role",
        );
        profile.needs.push(Kind::Role.id(&name));
        Ok(())
    }

    fn of_account(
        &mut self,
        issuer: &str,
        namespace: &str,
        account: &str,
        inline: Vec<Value>,
        attached: Vec<String>,
    ) -> Result<()> {
        let subject = format!("system:serviceaccount:{namespace}:{account}");
        let test = if subject.contains('*') {
            "StringLike"
        } else {
            "StringEquals"
        };
        let trust = json!({
            "Effect": "Allow",
            "Principal": { "Federated": self.arn("iam", &format!(":{}:oidc-provider/{issuer}", self.looked_up.account)) },
            "Action": "sts:AssumeRoleWithWebIdentity",
            "Condition": { test: { format!("{issuer}:sub"): subject } },
        });
        let name = role_name(&self.cluster.name, namespace, account);
        self.role(
            &name,
            trust,
            json!({ "windlass": document(inline) }),
            attached,
            Some(Kind::OidcProvider.id(issuer)),
        )
    }

    fn role(
        &mut self,
        name: &str,
        trust: Value,
        mut policies: Value,
        attached: Vec<String>,
        needs: Option<ResourceId>,
    ) -> Result<()> {
        tidy(&mut policies);
        let size: usize = policies
            .as_object()
            .into_iter()
            .flatten()
            .map(|(_, document)| document.to_string().len())
            .sum();
        ensure!(
            size <= MAX_CHARACTERS,
            "the policies of role {name} have {size} characters, and IAM takes {MAX_CHARACTERS}\n\
             hint: move statements to externalPolicies, or set spec.iam.useServiceAccountExternalPermissions"
        );
        let properties = json!({
            "name": name, "assume_role_policy": document(vec![trust]), "permissions_boundary": self.spec["iam"]["permissionsBoundary"],
            "policies": policies, "attached": attached,
        });
        self.add(
            Kind::Role.id(name),
            name,
            properties,
            "what its holders may do",
        )
        .needs
        .extend(needs);
        Ok(())
    }
}
