//! Policies, and the issuer by which service accounts get roles.

use super::{check_arn, check_statements};
use crate::diagnostic::{Code, Diagnostics};
use crate::group::{Group, Role};
use crate::manifest::Field;
use crate::manifest::readers::set_flag;
use crate::network::Network;
use crate::platform::aws::{CloudLocation, Issuer};

const ROLES: [&str; 4] = ["master", "control-plane", "node", "bastion"];

pub(super) fn resolve(
    spec: &Field,
    network: &Network,
    groups: &mut [(Group, Field)],
    location: &mut CloudLocation,
    found: &mut Diagnostics,
) -> Option<Issuer> {
    for (role, field) in [
        spec.get("additionalPolicies").entries(),
        spec.get("externalPolicies").entries(),
    ]
    .concat()
    {
        if !ROLES.contains(&role.as_str()) {
            field.invalid_with(
                found,
                "there is no such role",
                "use control-plane, node or bastion",
            );
        }
        check_statements(&field, found);
        field
            .items()
            .iter()
            .for_each(|policy| check_arn(policy, "iam", found));
    }
    check_arn(&spec.get("iam.permissionsBoundary"), "iam", found);
    let section = spec.get("serviceAccountIssuerDiscovery");
    let accounts = spec.get("iam.serviceAccountExternalPermissions");
    for account in accounts.items() {
        account.require(&["name", "namespace", "aws"], found);
        check_statements(&account.get("aws.inlinePolicy"), found);
        account
            .get("aws.policyARNs")
            .items()
            .iter()
            .for_each(|policy| check_arn(policy, "iam", found));
    }
    let has_provider = section.get("enableAWSOIDCProvider").flag() == Some(true);
    let for_addons = spec.get("iam.useServiceAccountExternalPermissions");
    if !has_provider && (for_addons.flag() == Some(true) || !accounts.items().is_empty()) {
        (if accounts.is_set() {
            accounts
        } else {
            for_addons
        })
        .invalid(found, "AWS does not know the cluster's service accounts")
        .hint("set discoveryStore and enableAWSOIDCProvider in spec.serviceAccountIssuerDiscovery");
    }
    let field = section.get("discoveryStore");
    let text = if has_provider {
        field.required(found).word()
    } else {
        field.word()
    };
    let issuer = text.and_then(|text| issuer(&field, &text, has_provider, location, found));
    location.has_had_issuer |= has_provider;
    location.issuer.take_if(|known| {
        issuer
            .as_ref()
            .is_none_or(|issuer| issuer.store != known.store)
    });
    for name in ["serviceAccountIssuer", "additionalServiceAccountIssuers"] {
        let overruled = spec.get("kubeAPIServer").get(name);
        if issuer.is_some() && overruled.is_set() {
            let message = format!(
                "{} has no effect, because {} sets the issuers",
                overruled.path, field.path
            );
            overruled
                .report(found, Code::NoEffect, message)
                .hint("remove one of the two");
        }
    }
    let audiences = section.get("additionalAudiences");
    for (group, _) in groups
        .iter_mut()
        .filter(|(group, _)| group.role == Role::ControlPlane)
    {
        let server = group.settings.component_mut("kube-apiserver");
        // The first issuer signs, and tokens of the earlier one stay good.
        let issuers: Vec<String> = issuer
            .iter()
            .map(|issuer| issuer.url.clone())
            .chain([network.token_issuer()])
            .collect();
        if let Some(Issuer { url, .. }) = &issuer {
            set_flag(
                server,
                "service-account-issuer",
                issuers.clone().into(),
                &field,
            );
            set_flag(
                server,
                "service-account-jwks-uri",
                format!("{url}/openid/v1/jwks").into(),
                &field,
            );
        }
        if !audiences.texts().is_empty() {
            set_flag(
                server,
                "api-audiences",
                [issuers, audiences.texts()].concat().join(",").into(),
                &audiences,
            );
        }
    }
    issuer
}

fn issuer(
    field: &Field,
    text: &str,
    has_provider: bool,
    location: &CloudLocation,
    found: &mut Diagnostics,
) -> Option<Issuer> {
    let Some(("s3" | "memfs", rest)) = text.trim_end_matches('/').split_once("://") else {
        field.invalid(found, format!("{text:?} is not s3://BUCKET/PATH"));
        return None;
    };
    if text.starts_with("memfs") {
        field.report(
            found,
            Code::Risky,
            format!("memfs is the store of kOps' tests, and is read as s3://{rest}"),
        );
    }
    Some(Issuer::new(format!("s3://{rest}"), has_provider, location))
}
