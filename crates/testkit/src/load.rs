//! Puts load on a real cluster, and watches the version skew of its components. None of this goes
//! through Windlass's own probes.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{Rig, eventually};

const REQUEST_EVERY: Duration = Duration::from_millis(80);
const WRITE_EVERY: Duration = Duration::from_millis(160);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// What the load has counted while it ran.
#[derive(Debug, Default)]
pub struct Tally {
    pub seconds: f64,
    pub requests: usize,
    pub failed_requests: Vec<String>,
    /// The names of the ConfigMaps whose creation the API has confirmed.
    pub acknowledged: BTreeSet<String>,
    /// The error of each write that failed at first, and was tried once more.
    pub retried_writes: Vec<String>,
    /// The error of each write that failed the second time too.
    pub failed_writes: Vec<String>,
    /// Each pair of minor versions that ran together: the newest kubelet's, and the oldest API
    /// server's.
    pub skews: BTreeSet<(u32, u32)>,
}

#[derive(Default)]
struct Shared {
    is_over: AtomicBool,
    tally: Mutex<Tally>,
}

impl Shared {
    fn is_running(&self) -> bool {
        !self.is_over.load(SeqCst)
    }

    fn count(&self, change: impl FnOnce(&mut Tally)) {
        change(&mut self.tally.lock().expect("the tally"));
    }
}

pub struct Load {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    start: Instant,
}

impl Load {
    /// Starts to request a Service from every node's network namespace, and to create ConfigMaps,
    /// each on a new connection.
    pub fn start(rig: &Rig, service: &str) -> Self {
        Self::start_on(rig, service, rig.id())
    }

    /// As [`Load::start`], for machines that the local provider runs under the cluster id `id`.
    pub(crate) fn start_on(rig: &Rig, service: &str, id: String) -> Self {
        let address = rig
            .kubectl(&format!(
                "get service {service} -o jsonpath={{.spec.clusterIP}}:80"
            ))
            .ok();
        let address: SocketAddr = address.parse().expect("an address");
        let containers = Path::new("/run/windlass").join(&id).join("containers");
        let bundles: Vec<PathBuf> = rig
            .instances("name")
            .iter()
            .map(|node| containers.join(format!("node-{node}")))
            .collect();
        // Each kube-proxy hears of a new Service in its own time. A machine that boots later gets
        // no such grace.
        for bundle in &bundles {
            let namespace = eventually(|| network_of(boot_of(bundle).as_ref()).ok_or(bundle));
            eventually(|| inside(&namespace, || request(address)));
        }
        let mut load = Self {
            shared: Arc::default(),
            threads: Vec::new(),
            start: Instant::now(),
        };
        for bundle in bundles {
            load.spawn(move |shared| request_from(&bundle, address, shared));
        }
        let config = rig.kubectl("config view --raw --minify -o json").json();
        load.spawn(move |shared| write(&config, shared));
        load.spawn(move |shared| watch_skew(&id, shared));
        load
    }

    fn spawn(&mut self, work: impl FnOnce(&Arc<Shared>) + Send + 'static) {
        let shared = self.shared.clone();
        self.threads.push(thread::spawn(move || work(&shared)));
    }

    pub fn stop(mut self) -> Tally {
        let seconds = self.start.elapsed().as_secs_f64();
        self.shared.is_over.store(true, SeqCst);
        self.threads
            .drain(..)
            .for_each(|thread| thread.join().expect("a thread of the load"));
        Tally {
            seconds,
            ..std::mem::take(&mut *self.shared.tally.lock().expect("the tally"))
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.is_over.store(true, SeqCst);
    }
}

fn document(path: PathBuf) -> Option<Value> {
    Some(serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok()?["data"].take())
}

/// Returns the pid of the first process of a node's machine, which identifies one boot. `bundle` is
/// the container's runtime folder.
fn boot_of(bundle: &Path) -> Option<Value> {
    document(bundle.join("run.json")).map(|run| run["process"]["pid"].clone())
}

fn network_of(pid: Option<&Value>) -> Option<File> {
    File::open(format!("/proc/{}/ns/net", pid?)).ok()
}

fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> T + Send) -> T {
    let moved = || {
        crate::test_network::enter(namespace);
        work()
    };
    thread::scope(|scope| scope.spawn(moved).join().expect("the requests"))
}

/// Sends requests from each boot of one node, once the node could run a client's pod. A request
/// that fails because its machine was terminated does not count.
fn request_from(bundle: &Path, address: SocketAddr, shared: &Shared) {
    let boot = || boot_of(bundle);
    while shared.is_running() {
        let pid = boot();
        let on_host = || {
            document(
                format!(
                    "/proc/{}/root/run/windlass/report/report.json",
                    pid.as_ref()?
                )
                .into(),
            )
        };
        let report = document(bundle.join("report/report.json")).or_else(on_host);
        let is_ready = report
            .is_some_and(|report| report["wasHealthy"] == true && report["dnsProblem"].is_null());
        let Some(namespace) = network_of(pid.as_ref()).filter(|_| is_ready) else {
            thread::sleep(REQUEST_EVERY);
            continue;
        };
        inside(&namespace, || {
            while shared.is_running() && boot() == pid {
                let outcome = request(address);
                shared.count(|tally| tally.requests += 1);
                if let Err(error) = outcome
                    && boot() == pid
                {
                    let failure = format!(
                        "{:.3} {}: {error}",
                        jiff::Timestamp::now(),
                        bundle.display()
                    );
                    shared.count(|tally| tally.failed_requests.push(failure));
                }
                thread::sleep(REQUEST_EVERY);
            }
        });
    }
}

fn request(address: SocketAddr) -> std::io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&address, REQUEST_TIMEOUT)?;
    let mut answer = String::new();
    stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    stream.read_to_string(&mut answer)?;
    if answer.contains(" 200 OK") {
        Ok(())
    } else {
        Err(std::io::Error::other(format!("it answered {answer:?}")))
    }
}

/// Creates ConfigMaps at a fixed rate, however long each write takes.
fn write(config: &Value, shared: &Arc<Shared>) {
    let pem = |value: &Value| {
        BASE64_STANDARD
            .decode(value.as_str().expect("a certificate"))
            .expect("Base64")
    };
    let cluster = &config["clusters"][0]["cluster"];
    let user = &config["users"][0]["user"];
    let identity = [
        pem(&user["client-certificate-data"]),
        pem(&user["client-key-data"]),
    ]
    .concat();
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only(
            reqwest::Certificate::from_pem_bundle(&pem(&cluster["certificate-authority-data"]))
                .expect("the CA"),
        )
        .identity(reqwest::Identity::from_pem(&identity).expect("the credential"))
        .pool_max_idle_per_host(0)
        .timeout(3 * REQUEST_TIMEOUT)
        .build()
        .expect("a client");
    let url = format!(
        "{}/api/v1/namespaces/default/configmaps",
        cluster["server"].as_str().expect("the server")
    );
    let one = |name: String| {
        let client = client.clone();
        let url = url.clone();
        let shared = shared.clone();
        async move {
            let attempt = async |is_retry: bool| match client
                .post(&url)
                .json(&json!({ "metadata": { "name": name } }))
                .send()
                .await
            {
                Ok(answer) if answer.status() == 201 || (is_retry && answer.status() == 409) => {
                    Ok(())
                }
                Ok(answer) => Err(answer.text().await.unwrap_or_default()),
                Err(error) => Err(format!("{error:?}")),
            };
            let mut outcome = attempt(false).await;
            if let Err(cause) = outcome {
                shared.count(|tally| tally.retried_writes.push(cause));
                outcome = attempt(true).await;
            }
            shared.count(|tally| match outcome {
                Ok(()) => drop(tally.acknowledged.insert(name)),
                Err(cause) => tally.failed_writes.push(cause),
            });
        }
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("a runtime")
        .block_on(async {
            let mut writes = tokio::task::JoinSet::new();
            let mut ticks = tokio::time::interval(WRITE_EVERY);
            let run = fastrand::u32(..);
            while shared.is_running() {
                ticks.tick().await;
                writes.spawn(one(format!("load-{run}-{}", writes.len())));
            }
            writes.join_all().await;
        });
}

/// Records which minor versions of kubelet and the API server run together. It reads them from the
/// paths of the running binaries, whose directories are named after their versions.
fn watch_skew(id: &str, shared: &Shared) {
    while shared.is_running() {
        let processes = fs::read_dir("/proc")
            .expect("/proc")
            .flatten()
            .map(|entry| entry.path());
        let binaries = processes
            .filter_map(|process| Some((fs::read_link(process.join("exe")).ok()?, process)));
        let is_ours = |process: &Path| {
            fs::read_to_string(process.join("cgroup")).is_ok_and(|text| text.contains(id))
        };
        let binaries: Vec<PathBuf> = binaries
            .filter(|(file, process)| file.to_string_lossy().contains("/kube") && is_ours(process))
            .map(|(file, _)| file)
            .collect();
        let minors = |name: &'static str| {
            let files = binaries.iter().filter(move |file| file.ends_with(name));
            files.map(|file| {
                file.to_str()
                    .and_then(|path| {
                        path.split_once("-1.")?
                            .1
                            .split('.')
                            .next()?
                            .parse::<u32>()
                            .ok()
                    })
                    .expect("a version")
            })
        };
        shared.count(|tally| {
            tally
                .skews
                .extend(minors("kubelet").max().zip(minors("kube-apiserver").min()))
        });
        thread::sleep(Duration::from_millis(250));
    }
}
