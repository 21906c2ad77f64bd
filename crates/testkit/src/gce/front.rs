//! The mock's HTTP. Each call and its reply are checked against the discovery documents, and a machine's against its rights.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::account::Account;
use super::compute::{Compute, Reply};
use super::discovery::{Call, Discovery};
use super::dns::Dns;
use super::iam::Iam;
use super::metadata::{Flaw, Signer};
use super::{KEYS_PATH, OPERATOR, PROJECT, word};

#[derive(Default)]
pub struct Project {
    pub account: Account,
    pub compute: Compute,
    pub dns: Dns,
    pub iam: Iam,
    /// Calls and replies that break the documents, and machines' calls that their rights don't allow.
    pub faults: Vec<String>,
    /// The permissions that machines have used.
    pub used: std::collections::BTreeSet<String>,
    /// For the instances whose names start so.
    pub flaw: Option<(String, Flaw)>,
}

pub(super) struct Front {
    project: Mutex<Project>,
    discovery: Discovery,
    signer: Signer,
}

impl Project {
    fn machine_at(&self, address: IpAddr) -> Option<Value> {
        self.compute
            .of_kind("instances")
            .map(|(_, own)| own)
            .find(|own| own["networkInterfaces"][0]["networkIP"] == address.to_string())
            .cloned()
    }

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

    /// Whether an instance's service account has a permission, such as `get`, on an object of the bucket.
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

    /// The bucket knows a machine by its address.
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
        // Its cipher only keeps the two texts apart.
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

impl Front {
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

    fn answer(
        &self,
        head: &http::request::Parts,
        body: &[u8],
        caller: IpAddr,
    ) -> Result<String, (u16, String)> {
        let query: HashMap<String, String> =
            url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect();
        let (mut project, path) = (self.project(), head.uri.path().replace("%40", "@"));
        let (machine, header) = (project.machine_at(caller), |name| {
            head.headers
                .get(name)
                .and_then(|own| own.to_str().ok())
                .unwrap_or_default()
        });
        if path == KEYS_PATH {
            return Ok(self.signer.keys().to_string());
        } else if let Some(own) = machine
            .as_ref()
            .filter(|_| header("metadata-flavor") == "Google")
        {
            let flaw = project
                .flaw
                .as_ref()
                .filter(|(start, _)| word(&own["name"]).starts_with(start))
                .map(|(_, flaw)| *flaw);
            return self
                .signer
                .answer(
                    own,
                    &path,
                    |name| query.get(name).cloned().unwrap_or_default(),
                    flaw,
                )
                .ok_or((404, path));
        } else if header("authorization").strip_prefix("Bearer ")
            != Some(machine.as_ref().map_or(OPERATOR, |own| word(&own["name"])))
        {
            return Err((401, "the token is not the caller's".into()));
        }
        let Some(call) = self.discovery.find(head.method.as_str(), &path) else {
            project
                .faults
                .push(format!("Google has no {} {path}", head.method));
            return Err((400, path));
        };
        let body = serde_json::from_slice(body).unwrap_or_default();
        let mut faults = call.faults_of_request(&query, &body);
        if machine.is_some_and(|own| !project.permits_call(&own, &call)) {
            return Err((403, format!("{} is not allowed", call.id())));
        }
        let reply = project.answer(&call, &query, body).map(without_blanks);
        faults.extend(reply.iter().flat_map(|own| call.faults_of_reply(own)));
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
        reply.map(|own| own.to_string())
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        while let Ok((stream, peer)) = listener.accept().await {
            let (front, _) = (self.clone(), stream.set_nodelay(true));
            let service = hyper::service::service_fn(move |request: Request<Incoming>| {
                let (front, (head, body)) = (front.clone(), request.into_parts());
                async move {
                    let refusal = |(code, message): (u16, String)| {
                        (
                            code,
                            json!({ "error": { "code": code, "message": message } }).to_string(),
                        )
                    };
                    let (code, text) = front
                        .answer(&head, &body.collect().await?.to_bytes(), peer.ip())
                        .map_or_else(refusal, |text| (200, text));
                    Ok::<_, hyper::Error>(
                        Response::builder()
                            .status(code)
                            .header("content-type", "application/json")
                            // Google's libraries take a token only from a server that says this.
                            .header("metadata-flavor", "Google")
                            .body(Full::new(Bytes::from(text)))
                            .expect("a reply"),
                    )
                }
            });
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service),
            );
        }
    }
}

/// Google leaves out what is not set.
fn without_blanks(value: Value) -> Value {
    let is_set = |own: &Value| ![json!(null), json!(""), json!([]), json!({})].contains(own);
    match value {
        Value::Object(all) => all
            .into_iter()
            .map(|(key, own)| (key, without_blanks(own)))
            .filter(|(_, own)| is_set(own))
            .collect(),
        Value::Array(all) => all.into_iter().map(without_blanks).filter(is_set).collect(),
        other => other,
    }
}
