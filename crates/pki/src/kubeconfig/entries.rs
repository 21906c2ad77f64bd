//! Changes to a kubeconfig's contents.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};
use windlass_spec::ClusterName;

use crate::{Credential, Facts};

/// The common name of the admin certificates that Windlass issues.
pub const ADMIN_USER: &str = "windlass-admin";
pub(super) const LISTS: [&str; 3] = ["clusters", "contexts", "users"];
const PLUGIN: &str = "windlass";
const AUTHORITY: &str = "certificate-authority-data";
const CERTIFICATE: &str = "client-certificate-data";

#[derive(Debug, Clone)]
pub struct Endpoint {
    pub name: ClusterName,
    pub server: String,
    /// The name to expect in its certificate, if that lacks the server's own.
    pub tls_name: Option<&'static str>,
    /// The cluster authority's certificates, in PEM.
    pub authority: String,
    /// Those that it had before, by which an old entry is known as this cluster's.
    pub former: String,
}

/// What to do about the context's credentials.
#[derive(Debug, Clone)]
pub enum User {
    Untouched,
    /// Use this entry, which the operator made.
    Named(String),
    Admin(Credential),
    /// kubectl runs `windlass` with these arguments for a credential.
    Plugin(Vec<String>),
    /// kubectl runs a cloud's own program, as this `exec` says, unless the operator chose a user.
    OfCloud(Value),
    /// As `Admin`, unless the operator chose a user or the admin that is there is still good.
    AdminIfNeeded(Credential, Timestamp),
}

/// The state of the cluster's context after an export.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exported {
    pub user: Option<String>,
    pub is_current: bool,
}

/// The body of a named entry, as in `clusters[name].cluster`, or null.
pub(super) fn body<'a>(config: &'a Value, list: &str, name: &str) -> &'a Value {
    let mut entries = config[list].as_array().into_iter().flatten();
    entries
        .find(|entry| entry["name"] == name)
        .map_or(&Value::Null, |entry| &entry[list.trim_end_matches('s')])
}

fn body_mut<'a>(config: &'a mut Value, list: &str, name: &str) -> &'a mut Value {
    let mut entries = if let Value::Array(entries) = config[list].take() {
        entries
    } else {
        Vec::new()
    };
    let index = entries
        .iter()
        .position(|entry| entry["name"] == name)
        .unwrap_or_else(|| {
            entries.push(json!({ "name": name }));
            entries.len() - 1
        });
    config[list] = entries.into();
    let body = &mut config[list][index][list.trim_end_matches('s')];
    if !body.is_object() {
        *body = json!({});
    }
    body
}

fn decode(value: &Value) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(value.as_str()?).ok()?).ok()
}

/// The certificate of a user entry that Windlass wrote.
fn our_admin(user: &Value) -> Option<Facts> {
    Facts::from_pem(&decode(&user[CERTIFICATE])?)
        .ok()
        .filter(|facts| facts.common_name == ADMIN_USER)
}

fn is_our_user(user: &Value) -> bool {
    our_admin(user).is_some()
        || user["exec"]["command"] == PLUGIN
        || user["extensions"][0]["name"] == PLUGIN
}

/// One certificate in common is enough, since a rotation changes them one at a time.
fn is_ours(cluster: &Value, authority: &str) -> bool {
    let is_known = |certificate: &str| {
        !certificate.trim().is_empty() && authority.contains(certificate.trim())
    };
    decode(&cluster[AUTHORITY]).is_some_and(|found| {
        found
            .split_inclusive("-----END CERTIFICATE-----")
            .any(is_known)
    })
}

/// The entry with this name that is somebody else's, in words. Overwriting it would lose a login.
pub(super) fn in_the_way(
    config: &Value,
    name: &str,
    authority: Option<&str>,
    makes_admin: bool,
) -> Option<String> {
    let [cluster, context, user] = LISTS.map(|list| body(config, list, name));
    let is_own = authority.is_some_and(|authority| is_ours(cluster, authority));
    if let Some(server) = cluster["server"].as_str().filter(|_| !is_own) {
        // What is left of an earlier local cluster of this name is worth nothing.
        let has_login = context["user"]
            .as_str()
            .is_some_and(|user| !user.is_empty())
            && !is_our_user(user);
        if has_login || !server.starts_with("https://127.0.0.1:") {
            return Some(format!(
                "an entry {name:?} for another cluster, at {server}"
            ));
        }
    }
    if let Some(other) = context["cluster"]
        .as_str()
        .filter(|other| !other.is_empty() && *other != name)
    {
        return Some(format!("a context {name:?} for another cluster, {other:?}"));
    }
    let is_foreign = user.is_object() && !is_our_user(user) && context["user"] != name;
    (makes_admin && is_foreign).then(|| format!("a user {name:?} that Windlass did not make"))
}

/// Writes the cluster's entries, and says whether its context is new.
pub(super) fn export(config: &mut Value, endpoint: &Endpoint, user: &User) -> bool {
    let name = endpoint.name.as_str();
    let chosen = body(config, "contexts", name)["user"]
        .as_str()
        .filter(|user| !user.is_empty())
        .map(str::to_owned);
    let own_entry = body(config, "users", name);
    let admin = match user {
        User::AdminIfNeeded(credential, now) => {
            let is_operators = chosen.as_ref().is_some_and(|chosen| {
                chosen != name || (own_entry.is_object() && our_admin(own_entry).is_none())
            });
            let is_good = chosen.is_some()
                && is_ours(body(config, "clusters", name), &endpoint.authority)
                && our_admin(own_entry).is_some_and(|facts| {
                    !facts.validity.is_due(*now) && facts.is_signed_by_first_of(&endpoint.authority)
                });
            (!is_operators && !is_good).then_some(credential)
        }
        User::Admin(credential) => Some(credential),
        User::Untouched | User::Named(_) | User::Plugin(_) | User::OfCloud(_) => None,
    };
    let is_free = chosen
        .as_ref()
        .is_none_or(|chosen| chosen == name && is_our_user(own_entry));

    let cluster = body_mut(config, "clusters", name);
    cluster["server"] = json!(endpoint.server);
    cluster[AUTHORITY] = json!(BASE64_STANDARD.encode(&endpoint.authority));
    if let Some(fields) = cluster.as_object_mut() {
        // kubectl refuses either of these beside the authority's data.
        fields.retain(|key, _| key != "certificate-authority" && key != "insecure-skip-tls-verify");
    }
    if let Some(tls_name) = endpoint.tls_name {
        body_mut(config, "clusters", name)["tls-server-name"] = json!(tls_name);
    }
    body_mut(config, "contexts", name)["cluster"] = json!(name);
    if let Some(credential) = admin {
        *body_mut(config, "users", name) = json!({
            CERTIFICATE: BASE64_STANDARD.encode(&credential.certificate),
            "client-key-data": BASE64_STANDARD.encode(credential.key.expose()),
        });
        body_mut(config, "contexts", name)["user"] = json!(name);
    }
    if let User::Plugin(arguments) = user {
        let exec = json!({ "apiVersion": "client.authentication.k8s.io/v1", "command": PLUGIN, "args": arguments, "interactiveMode": "IfAvailable" });
        *body_mut(config, "users", name) = json!({ "exec": exec });
        body_mut(config, "contexts", name)["user"] = json!(name);
    }
    if let (User::OfCloud(exec), true) = (user, is_free) {
        *body_mut(config, "users", name) =
            json!({ "exec": exec, "extensions": [{ "name": PLUGIN, "extension": {} }] });
        body_mut(config, "contexts", name)["user"] = json!(name);
    }
    if let User::Named(user) = user {
        body_mut(config, "contexts", name)["user"] = json!(user);
    }
    chosen.is_none()
}

/// Removes the cluster's entry, the contexts that use it and its admin. Returns the names of those contexts.
pub(super) fn remove(config: &mut Value, name: &str, authority: &str) -> Vec<Value> {
    if !is_ours(body(config, "clusters", name), authority) {
        return Vec::new();
    }
    let has_admin = is_our_user(body(config, "users", name));
    let mut take = |list: &str, goes: &dyn Fn(&Value) -> bool| -> Vec<Value> {
        let entries = config
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter();
        entries
            .flat_map(|entries| entries.extract_if(.., |entry| goes(entry)))
            .map(|entry| entry["name"].clone())
            .collect()
    };
    take("clusters", &|entry| entry["name"] == name);
    take("users", &|entry| has_admin && entry["name"] == name);
    take("contexts", &|entry| entry["context"]["cluster"] == name)
}
