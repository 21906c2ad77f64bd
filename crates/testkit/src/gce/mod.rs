//! A project of Google's cloud, mocked, in a network with no way out. The calling thread is in that network until the rig ends.

mod account;
mod compute;
mod discovery;
mod dns;
mod front;
mod iam;
mod metadata;
pub mod permissions;

use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use front::Front;
pub use front::Project;
pub use metadata::Flaw;
use serde_json::Value;

use crate::cloud::Ground;
use crate::gcs::Bucket;
pub use crate::yard::ADDRESS;
use crate::{Outcome, Rig, run};

pub const PROJECT: &str = "project-1";
pub const METADATA: &str = "172.20.0.2";
/// Each service is below it, under its name.
pub const API: &str = "http://172.20.0.1:8080";
const STORE: &str = "172.20.0.1:8081";
const KEYS_PATH: &str = "/oauth2/v3/certs";
const OPERATOR: &str = "operator";

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub struct Gce {
    /// Its commands reach this project, and keep their state in its bucket `state`.
    pub rig: Rig,
    front: Arc<Front>,
    bucket: Arc<Mutex<Bucket>>,
    ground: Ground,
}

impl Gce {
    pub fn start(program: impl AsRef<Path>, name: &str) -> Self {
        crate::tofu::fetch(&["google"]);
        let shared = [
            ("STORAGE_EMULATOR_HOST", format!("http://{STORE}")),
            ("GOOGLE_KMS_CUSTOM_ENDPOINT", format!("{API}/cloudkms/v1/")),
            ("WINDLASS_GOOGLE_KEYS_URL", format!("{API}{KEYS_PATH}")),
        ];
        let of_machines = [
            ("GCE_METADATA_HOST", METADATA.into()),
            ("GCE_METADATA_IP", METADATA.into()),
        ];
        let endpoints = [
            ("DNS", "dns/v1"),
            ("IAM", "iam/v1"),
            ("IAM_BETA", "iam/v1"),
            ("RESOURCE_MANAGER", "cloudresourcemanager/v1"),
            ("STORAGE", "storage/v1"),
        ];
        let rig = Rig::new(&program, name)
            .with("GOOGLE_OAUTH_ACCESS_TOKEN", OPERATOR)
            .with("WINDLASS_STATE_STORE", "gs://state")
            // Google's provider asks who its user is, and would try for minutes unless that is refused.
            .with("https_proxy", API)
            .with("no_proxy", format!("{ADDRESS},127.0.0.1"));
        let rig = endpoints.iter().fold(rig, |rig, (name, path)| {
            rig.with(
                &format!("GOOGLE_{name}_CUSTOM_ENDPOINT"),
                format!("{API}/{path}/"),
            )
        });
        let rig = shared
            .iter()
            .fold(rig, |rig, (name, value)| rig.with(name, value));

        let (mut ground, front) = (
            Ground::start(program.as_ref(), &[&shared[..], &of_machines].concat()),
            Front::new(),
        );
        run(
            Command::new("ip").args(["address", "add", METADATA, "dev", "bridge0"]),
            "",
        )
        .ok();
        for address in [API.trim_start_matches("http://"), &format!("{METADATA}:80")] {
            let front = front.clone();
            ground.serve(address, move |listener| front.serve(listener));
        }
        let guard = front.clone();
        let allows = Arc::new(move |caller, method: &str, object: &str| {
            guard.project().permits_object(caller, method, object)
        });
        let bucket = crate::gcs::serve(
            std::net::TcpListener::bind(STORE).expect("the port"),
            allows,
        );
        Self {
            rig,
            front,
            bucket,
            ground,
        }
    }

    /// From now on, every instance is a real machine.
    pub fn run_machines(&mut self) {
        let (front, is_sealed) = (self.front.clone(), |own: &Value| {
            own["disks"][0].to_string().contains("cos-cloud")
        });
        self.ground.run_machines(move || {
            front.project().compute.as_account(|own| {
                if is_sealed(own) {
                    include_str!("sealed.sh")
                } else {
                    ""
                }
            })
        });
    }

    pub fn project(&self) -> MutexGuard<'_, Project> {
        self.front.project()
    }

    /// The contents of a document of the cluster's state, such as `lock.json`.
    pub fn document(&self, name: &str) -> Value {
        let bucket = self.bucket.lock().expect("the bucket");
        let bytes = bucket
            .get(&format!("windlass/{}/{name}", self.rig.name))
            .expect("the document");
        serde_json::from_slice::<Value>(bytes).expect("JSON")["data"].take()
    }

    pub fn write_document(&self, name: &str, contents: &Value) {
        let name = format!("windlass/{}/{name}", self.rig.name);
        self.bucket
            .lock()
            .expect("the bucket")
            .put(&name, windlass_state::encode(contents));
    }

    /// The names of the instances that start so.
    pub fn instances(&self, start: &str) -> Vec<String> {
        self.project()
            .compute
            .of_kind("instances")
            .map(|(_, own)| word(&own["name"]).to_owned())
            .filter(|name| name.starts_with(start))
            .collect()
    }

    /// Runs a shell script on an instance's machine.
    pub fn on(&self, instance: &str, script: &str) -> Outcome {
        self.ground.on(instance, script)
    }
}
