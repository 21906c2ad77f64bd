//! The HTTP endpoint of the mocked Google APIs. Each call and its reply are checked against
//! Google's discovery documents, and a machine's calls also against its IAM permissions.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, State};
use axum::response::Response;
use axum::routing::get;
use http::request::Parts;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::account::Account;
use super::compute::{Compute, Reply};
use super::discovery::{Call, Discovery};
use super::dns::Dns;
use super::iam::Iam;
use super::metadata::{Flaw, Signer};
use super::{KEYS_PATH, OPERATOR, PROJECT, word};

/// A reply's text, or the status and the message of a refusal.
type Answer = Result<String, (u16, String)>;

/// All that the mocked project holds, and what the mock has recorded. Tests read and change it.
#[derive(Default)]
pub struct Project {
    /// The project's quotas, and its bucket's settings.
    pub account: Account,
    pub compute: Compute,
    pub dns: Dns,
    pub iam: Iam,
    /// The calls and replies that violate the discovery documents, and the machines' calls that IAM
    /// has denied.
    pub faults: Vec<String>,
    /// The permissions that machines have used.
    pub used: std::collections::BTreeSet<String>,
    /// The instances whose names have this prefix get identity tokens with this flaw.
    pub flaw: Option<(String, Flaw)>,
}

pub(super) struct MockApi {
    project: Mutex<Project>,
    discovery: Discovery,
    signer: Signer,
}

impl Project {
    fn machine_at(&self, address: IpAddr) -> Option<Value> {
        self.compute
            .of_kind("instances")
            .map(|(_, instance)| instance)
            .find(|instance| instance["networkInterfaces"][0]["networkIP"] == address.to_string())
            .cloned()
    }

    /// Whether the machine's service account has a permission. The use is recorded, and so is a
    /// denial. `resource` is one whose policy applies besides the project's, and `name` is what IAM
    /// conditions test.
    fn permits(&mut self, machine: &Value, permission: &str, resource: &str, name: &str) -> bool {
        let is_allowed = self.iam.allows(
            word(&machine["serviceAccounts"][0]["email"]),
            permission,
            resource,
            name,
        );
        self.faults.extend(
            (!is_allowed).then(|| format!("{} may not {permission} {name}", machine["name"])),
        );
        self.used.insert(permission.into());
        is_allowed
    }

    /// Whether an instance's service account has a permission, such as `get`, on an object of the
    /// bucket.
    pub fn may_access_object(&self, instance: &str, verb: &str, object: &str) -> bool {
        let (_, machine) = self
            .compute
            .of_kind("instances")
            .find(|(_, found)| found["name"] == instance)
            .expect("the instance");
        let account = word(&machine["serviceAccounts"][0]["email"]);
        self.iam.allows(
            account,
            &format!("storage.objects.{verb}"),
            "b/state",
            &format!("projects/_/buckets/state/objects/{object}"),
        )
    }

    /// Whether a caller may use `method` on an object of the bucket. A machine is known by its
    /// address, and any other caller is the operator, who may do anything.
    pub(super) fn permits_object(&mut self, caller: IpAddr, method: &str, object: &str) -> bool {
        let Some(machine) = self.machine_at(caller) else {
            return true;
        };
        if method.starts_with("multipartUploads.") {
            let name = format!("projects/_/buckets/state/objects/{object}");
            return self.permits(&machine, &format!("storage.{method}"), "b/state", &name);
        }
        let verbs: &[&str] = match method {
            _ if object.is_empty() => &["list"],
            "CREATE" => &["create"],
            "PUT" => &["create", "delete"],
            "DELETE" => &["delete"],
            _ => &["get"],
        };
        verbs.iter().all(|verb| {
            self.permits(
                &machine,
                &format!("storage.objects.{verb}"),
                "b/state",
                &format!("projects/_/buckets/state/objects/{object}"),
            )
        })
    }

    fn permits_call(&mut self, machine: &Value, call: &Call) -> bool {
        let key = call
            .path
            .trim_start_matches("v1/")
            .split(':')
            .next()
            .unwrap_or_default();
        let account = format!(
            "projects/{PROJECT}/serviceAccounts/{}",
            word(&machine["serviceAccounts"][0]["email"])
        );
        let id = call
            .id()
            .replace("aggregatedList", "list")
            .replace("listManagedInstances", "list");
        let needed = match id.as_str() {
            "compute.instances.attachDisk" => {
                vec![
                    (&*id, ""),
                    ("compute.disks.use", ""),
                    ("iam.serviceAccounts.actAs", &account),
                ]
            }
            _ if id.ends_with(".decrypt") => vec![("cloudkms.cryptoKeyVersions.useToDecrypt", key)],
            _ => vec![(&*id, "")],
        };
        needed
            .into_iter()
            .all(|(permission, resource)| self.permits(machine, permission, resource, ""))
    }

    fn answer(&mut self, call: &Call, query: &HashMap<String, String>, body: Value) -> Reply {
        if let Some(reply) = self.account.answer(call.id(), &call.path, &body) {
            return reply;
        }
        let verb = call.id().rsplit('.').next().unwrap_or_default();
        // The mock's encryption only adds a prefix, so that ciphertext differs from plaintext.
        match verb {
            "encrypt" => Ok(json!({ "ciphertext": format!("KMS0{}", word(&body["plaintext"])) })),
            "decrypt" => Ok(json!({ "plaintext": word(&body["ciphertext"]).strip_prefix("KMS0") })),
            "listManagedInstances" if matches!(self.flaw, Some((_, Flaw::OfNoGroup))) => {
                Ok(json!({}))
            }
            _ if call.id().starts_with("compute.") => {
                self.compute.answer(verb, &call.path, query, body)
            }
            _ if call.id().starts_with("dns.") => {
                self.dns.answer(call.id(), &call.path, query, body)
            }
            _ => self.iam.answer(verb, &call.path, body),
        }
    }
}

impl MockApi {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            project: Mutex::default(),
            discovery: Discovery::load(),
            signer: Signer::new(),
        })
    }

    pub fn project(&self) -> MutexGuard<'_, Project> {
        self.project.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn answer_metadata(&self, head: &Parts, caller: IpAddr) -> Answer {
        let project = self.project();
        let machine = project
            .machine_at(caller)
            .filter(|_| header(head, "metadata-flavor") == "Google")
            .ok_or((401, "only a machine may ask, and with the header".into()))?;
        let flaw = project
            .flaw
            .as_ref()
            .filter(|(start, _)| word(&machine["name"]).starts_with(start))
            .map(|(_, flaw)| *flaw);
        let query = query_of(head);
        let parameter = |name: &str| query.get(name).cloned().unwrap_or_default();
        let path = head.uri.path();
        let answer = self.signer.answer(&machine, path, parameter, flaw);
        answer.ok_or((404, path.into()))
    }

    /// Answers a call to any of the APIs. The discovery documents say which calls exist, so the
    /// mock has no routes for them.
    fn answer_call(&self, head: &Parts, body: &[u8], caller: IpAddr) -> Answer {
        let query = query_of(head);
        let path = head.uri.path().replace("%40", "@");
        let mut project = self.project();
        let machine = project.machine_at(caller);
        let token = machine
            .as_ref()
            .map_or(OPERATOR, |machine| word(&machine["name"]));
        if header(head, "authorization").strip_prefix("Bearer ") != Some(token) {
            return Err((401, "the token is not the caller's".into()));
        }
        let Some(call) = self.discovery.find(head.method.as_str(), &path) else {
            project
                .faults
                .push(format!("Google has no {} {path}", head.method));
            return Err((400, path));
        };
        let body = serde_json::from_slice(body).unwrap_or_default();
        let mut faults = call.request_problems(&query, &body);
        if machine.is_some_and(|machine| !project.permits_call(&machine, &call)) {
            return Err((403, format!("{} is not allowed", call.id())));
        }
        let reply = project.answer(&call, &query, body).map(without_blanks);
        faults.extend(reply.iter().flat_map(|reply| call.reply_problems(reply)));
        faults.extend(
            reply
                .as_ref()
                .err()
                .filter(|(code, _)| *code == 501)
                .map(|(_, cause)| cause.clone()),
        );
        project
            .faults
            .extend(faults.iter().map(|fault| format!("{}: {fault}", call.id())));
        reply.map(|reply| reply.to_string())
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let routes = Router::new()
            .route(KEYS_PATH, get(signing_keys))
            .route("/computeMetadata/{*path}", get(metadata))
            .fallback(api_call);
        crate::cloud::http::serve(listener, routes.with_state(self)).await;
    }
}

async fn signing_keys(State(api): State<Arc<MockApi>>) -> Response {
    respond(Ok(api.signer.keys().to_string()))
}

async fn metadata(
    State(api): State<Arc<MockApi>>,
    ConnectInfo(caller): ConnectInfo<SocketAddr>,
    head: Parts,
) -> Response {
    respond(api.answer_metadata(&head, caller.ip()))
}

async fn api_call(
    State(api): State<Arc<MockApi>>,
    ConnectInfo(caller): ConnectInfo<SocketAddr>,
    head: Parts,
    body: Bytes,
) -> Response {
    respond(api.answer_call(&head, &body, caller.ip()))
}

fn respond(answer: Answer) -> Response {
    let (code, text) = match answer {
        Ok(text) => (200, text),
        Err((code, message)) => {
            let refusal = json!({ "error": { "code": code, "message": message } });
            (code, refusal.to_string())
        }
    };
    Response::builder()
        .status(code)
        .header("content-type", "application/json")
        // Google's libraries take a token only from a server that says this.
        .header("metadata-flavor", "Google")
        .body(Body::from(text))
        .expect("a reply")
}

fn header<'a>(head: &'a Parts, name: &str) -> &'a str {
    let value = head.headers.get(name);
    value
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

fn query_of(head: &Parts) -> HashMap<String, String> {
    let query = head.uri.query().unwrap_or_default();
    url::form_urlencoded::parse(query.as_bytes())
        .into_owned()
        .collect()
}

/// Removes null and empty values from a reply, as Google leaves out what is not set.
fn without_blanks(value: Value) -> Value {
    let is_set = |value: &Value| ![json!(null), json!(""), json!([]), json!({})].contains(value);
    match value {
        Value::Object(all) => all
            .into_iter()
            .map(|(key, value)| (key, without_blanks(value)))
            .filter(|(_, value)| is_set(value))
            .collect(),
        Value::Array(all) => all.into_iter().map(without_blanks).filter(is_set).collect(),
        other => other,
    }
}
