//! Adding a cluster's entries to a parsed kubeconfig, and removing them, without harming anybody
//! else's.

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};
use windlass_spec::ClusterName;

use crate::{CertificateInfo, Credential};

/// The common name of the admin certificates that Windlass issues.
pub const ADMIN_USER: &str = "windlass-admin";
pub(super) const LISTS: [&str; 3] = ["clusters", "contexts", "users"];
/// The command of our credential plugin, and the name of the extension that marks a user entry as
/// ours.
const PLUGIN: &str = "windlass";
const CA_DATA: &str = "certificate-authority-data";
const CERTIFICATE: &str = "client-certificate-data";

/// How kubectl reaches and verifies a cluster's API.
#[derive(Debug, Clone)]
pub struct Endpoint {
    pub name: ClusterName,
    pub server: String,
    /// The name to expect in the API's certificate, if that does not include the host in `server`.
    pub tls_name: Option<&'static str>,
    /// The certificates of the cluster's CA, in PEM.
    pub ca_bundle: String,
    /// The certificates of its former CAs, by which an old entry is recognised as this cluster's.
    pub former_cas: String,
}

/// What to do about the context's credentials.
#[derive(Debug, Clone)]
pub enum User {
    /// Leave the credentials as they are.
    Untouched,
    /// Use this user entry, which the operator created.
    Named(String),
    /// Write this admin certificate and key.
    Admin(Credential),
    /// kubectl runs `windlass` with these arguments for a credential.
    Plugin(Vec<String>),
    /// kubectl runs a cloud's own credential plugin, as this `exec` says, unless the operator chose
    /// a user.
    CloudPlugin(Value),
    /// Do the same as `Admin`, unless the operator chose a user or the existing admin certificate
    /// is still good. The timestamp is the current time.
    AdminIfNeeded(Credential, Timestamp),
}

/// The state of the cluster's context after an export.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Exported {
    pub user: Option<String>,
    pub is_current: bool,
    /// When the context's credential expires, if it is an admin certificate that Windlass issued.
    pub admin_expiry: Option<Timestamp>,
}

/// Returns the body of a named entry, as in `clusters[name].cluster`, or null.
pub(super) fn body<'a>(config: &'a Value, list: &str, name: &str) -> &'a Value {
    let mut entries = config[list].as_array().into_iter().flatten();
    entries
        .find(|entry| entry["name"] == name)
        .map_or(&Value::Null, |entry| &entry[list.trim_end_matches('s')])
}

/// Returns the body of a named entry, and creates the entry if it is missing.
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

/// Returns the certificate of a user entry, if it is an admin certificate that Windlass issued.
fn our_admin(user: &Value) -> Option<CertificateInfo> {
    CertificateInfo::from_pem(&decode(&user[CERTIFICATE])?)
        .ok()
        .filter(|info| info.common_name == ADMIN_USER)
}

/// When this user's certificate expires, if it is an admin certificate that Windlass issued.
pub(super) fn admin_expiry(config: &Value, user: &str) -> Option<Timestamp> {
    our_admin(body(config, "users", user)).map(|info| info.validity.not_after)
}

fn is_our_user(user: &Value) -> bool {
    our_admin(user).is_some()
        || user["exec"]["command"] == PLUGIN
        || user["extensions"][0]["name"] == PLUGIN
}

/// Whether a cluster entry trusts one of these CA certificates. One in common is enough, because a
/// rotation changes them one at a time.
fn is_ours(cluster: &Value, ca_bundle: &str) -> bool {
    let is_known = |certificate: &str| {
        !certificate.trim().is_empty() && ca_bundle.contains(certificate.trim())
    };
    decode(&cluster[CA_DATA]).is_some_and(|found| {
        found
            .split_inclusive("-----END CERTIFICATE-----")
            .any(is_known)
    })
}

/// Describes an entry with this name that belongs to somebody else, if there is one. Overwriting it
/// would lose a login.
pub(super) fn conflicting_entry(
    config: &Value,
    name: &str,
    ca_bundle: Option<&str>,
    writes_user: bool,
) -> Option<String> {
    let [cluster, context, user] = LISTS.map(|list| body(config, list, name));
    let is_this_cluster = ca_bundle.is_some_and(|ca_bundle| is_ours(cluster, ca_bundle));
    if let Some(server) = cluster["server"].as_str().filter(|_| !is_this_cluster) {
        // The leftover entry of an earlier local cluster with this name may be overwritten.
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
    if writes_user && is_foreign {
        return Some(format!("a user {name:?} that Windlass did not create"));
    }
    None
}

/// Writes the cluster's entries. Returns true if the cluster's context had no user before.
pub(super) fn export(config: &mut Value, endpoint: &Endpoint, user: &User) -> bool {
    let name = endpoint.name.as_str();
    let chosen = body(config, "contexts", name)["user"]
        .as_str()
        .filter(|user| !user.is_empty())
        .map(str::to_owned);
    let user_entry = body(config, "users", name);
    let admin = match user {
        User::AdminIfNeeded(credential, now) => {
            let is_operators = chosen.as_ref().is_some_and(|chosen| {
                chosen != name || (user_entry.is_object() && our_admin(user_entry).is_none())
            });
            let is_good = chosen.is_some()
                && is_ours(body(config, "clusters", name), &endpoint.ca_bundle)
                && our_admin(user_entry).is_some_and(|info| {
                    !info.validity.is_due(*now) && info.is_signed_by_first_of(&endpoint.ca_bundle)
                });
            (!is_operators && !is_good).then_some(credential)
        }
        User::Admin(credential) => Some(credential),
        User::Untouched | User::Named(_) | User::Plugin(_) | User::CloudPlugin(_) => None,
    };
    let is_free = chosen
        .as_ref()
        .is_none_or(|chosen| chosen == name && is_our_user(user_entry));

    let cluster = body_mut(config, "clusters", name);
    cluster["server"] = json!(endpoint.server);
    cluster[CA_DATA] = json!(BASE64_STANDARD.encode(&endpoint.ca_bundle));
    if let Some(fields) = cluster.as_object_mut() {
        // kubectl refuses either of these together with `certificate-authority-data`.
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
    if is_free && let User::CloudPlugin(exec) = user {
        *body_mut(config, "users", name) =
            json!({ "exec": exec, "extensions": [{ "name": PLUGIN, "extension": {} }] });
        body_mut(config, "contexts", name)["user"] = json!(name);
    }
    if let User::Named(user) = user {
        body_mut(config, "contexts", name)["user"] = json!(user);
    }
    chosen.is_none()
}

/// Removes the cluster's entry, the contexts that use it and its admin. Returns the names of those
/// contexts.
pub(super) fn remove(config: &mut Value, name: &str, ca_bundle: &str) -> Vec<Value> {
    if !is_ours(body(config, "clusters", name), ca_bundle) {
        return Vec::new();
    }
    let has_admin = is_our_user(body(config, "users", name));
    let mut take = |list: &str, is_removed: &dyn Fn(&Value) -> bool| -> Vec<Value> {
        let entries = config
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter();
        entries
            .flat_map(|entries| entries.extract_if(.., |entry| is_removed(entry)))
            .map(|entry| entry["name"].clone())
            .collect()
    };
    take("clusters", &|entry| entry["name"] == name);
    take("users", &|entry| has_admin && entry["name"] == name);
    take("contexts", &|entry| entry["context"]["cluster"] == name)
}
