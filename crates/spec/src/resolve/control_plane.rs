//! The API server, the controller manager and the scheduler.

use serde_json::Value;

use super::component::overlay;
use crate::diagnostic::{Code, Diagnostics};
use crate::manifest::Field;
use crate::manifest::readers::set_flag;
use crate::network::Network;
use crate::node_config::SECTIONS;
use crate::settings::{Component, NodeSettings};

pub(super) fn resolve(
    settings: &mut NodeSettings,
    spec: &Field,
    network: &Network,
    found: &mut Diagnostics,
) {
    authorization(settings.component_mut("kube-apiserver"), spec, found);
    for (unit, section) in &SECTIONS[..3] {
        overlay(
            settings.component_mut(unit),
            &spec.get(section),
            section,
            found,
        );
    }
    for section in [
        "kubeControllerManager",
        "kubeScheduler",
        "cloudControllerManager",
    ] {
        let election = spec.get(section).get("leaderElection");
        let lock = election.get("leaderElectResourceLock");
        if election.get("leaderElect").flag() != Some(false)
            && lock.word().is_some_and(|kind| kind != "leases")
        {
            lock.invalid_with(
                found,
                "Kubernetes has no other lock than leases, and would not start",
                "remove it",
            );
        }
    }
    let api = settings.component_mut("kube-apiserver");
    let section = spec.get("kubeAPIServer");
    admission(api, &section, found);
    authentication(api, &section, found);
    let more = section.get("additionalServiceAccountIssuers");
    if !more.texts().is_empty() {
        // The first one signs.
        let first = api
            .flag("service-account-issuer")
            .map_or(network.token_issuer(), str::to_owned);
        set_flag(
            api,
            "service-account-issuer",
            [vec![first], more.texts()].concat().into(),
            &more,
        );
    }
}

fn authorization(api: &mut Component, spec: &Field, found: &mut Diagnostics) {
    let always = spec.get("authorization.alwaysAllow");
    let mode = spec.get("kubeAPIServer.authorizationMode");
    if always.is_set() && spec.get("authorization.rbac").is_set() {
        always
            .invalid(found, "rbac is chosen too")
            .hint("keep one of the two");
    } else if always.is_set() {
        always
            .report(
                found,
                Code::Risky,
                "with alwaysAllow, every node and every pod is a cluster admin".into(),
            )
            .hint("use rbac");
        set_flag(api, "authorization-mode", "AlwaysAllow".into(), &always);
    }
    let has = |modes: &str, wanted: &str| modes.split(',').any(|mode| mode == wanted);
    if mode.word().is_some_and(|modes| {
        !(has(&modes, "AlwaysAllow") || (has(&modes, "Node") && has(&modes, "RBAC")))
    }) {
        mode.invalid(
            found,
            "nodes need the mode Node, and the other components RBAC",
        )
        .hint("start it with Node,RBAC");
    }
}

fn admission(api: &mut Component, section: &Field, found: &mut Diagnostics) {
    let [enable, append, disable] =
        ["enable", "append", "disable"].map(|verb| section.get(&format!("{verb}AdmissionPlugins")));
    let enabled = [enable.items(), append.items()].concat();
    let disabled = disable.texts();
    for item in &enabled {
        match item.text().unwrap_or_default().as_str() {
            name @ ("PodSecurityPolicy"
            | "SecurityContextDeny"
            | "PersistentVolumeLabel"
            | "Initializers") => {
                let message = format!(
                    "{} is obsolete: Kubernetes has dropped the plugin {name}",
                    item.path
                );
                item.report(found, Code::Obsolete, message)
                    .hint("remove it; the plugin PodSecurity is what restricts pods now");
            }
            name if disabled.iter().any(|other| other == name) => {
                item.invalid(found, "this plugin is disabled too")
                    .hint("remove it from one list");
            }
            _ => {}
        }
    }
    for item in disable
        .items()
        .iter()
        .filter(|item| item.text().as_deref() == Some("NodeRestriction"))
    {
        item.invalid(
            found,
            "without NodeRestriction, any node could pose as a control plane",
        )
        .hint("remove it");
    }
    if !append.texts().is_empty() {
        let all: Vec<String> = enabled.iter().filter_map(Field::text).collect();
        set_flag(
            api,
            "enable-admission-plugins",
            Value::from(all.join(",")),
            &append,
        );
    }
}

/// The API server refuses each of these when it starts, which is a costly place to learn of it.
fn authentication(api: &Component, section: &Field, found: &mut Diagnostics) {
    let has = |flag: &str| api.flags.contains_key(flag);
    let issuer = section.get("oidcIssuerURL");
    let client = section.get("oidcClientID");
    if has("oidc-issuer-url") != has("oidc-client-id") {
        let missing = if has("oidc-client-id") {
            &issuer
        } else {
            &client
        };
        missing.report(
            found,
            Code::Missing,
            "OIDC needs both oidcIssuerURL and oidcClientID".into(),
        );
    }
    if issuer
        .word()
        .is_some_and(|url| !url.starts_with("https://"))
    {
        issuer.invalid(found, "an issuer's URL starts with https://");
    }
    if has("oidc-issuer-url") && has("authentication-config") {
        issuer
            .invalid(found, "authenticationConfigFile is set too")
            .hint("describe the issuer in that file");
    }
}
