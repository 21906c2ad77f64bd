//! From a snapshot of etcd to a member's files, and to a scratch etcd that shows what it holds.

mod volumes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use windlass_protocol::Contents;
use windlass_retry::{Pace, Poller};

use crate::host::Host;
use crate::host::linux::process::{self, run};
use crate::paths;

/// Each epoch's revisions start this far above the last one's, which no cluster's writes make up.
const REVISIONS_PER_EPOCH: u64 = 100_000_000_000;
const SCRATCH_START_TIMEOUT: Duration = Duration::from_secs(300);
const SCRATCH: &str = "http://127.0.0.1:2379";

/// The program beside `etcd` that reads snapshots.
fn tool(etcd: &Path) -> Result<String> {
    let etcd =
        std::fs::canonicalize(etcd).with_context(|| format!("can't find {}", etcd.display()))?;
    let newer = etcd.with_file_name("etcdutl");
    Ok(if newer.exists() {
        newer
    } else {
        etcd.with_file_name("etcdctl")
    }
    .display()
    .to_string())
}

/// Raises the revision above all that a watcher can have seen, and marks the older ones compacted, so that every
/// watcher lists again. `flags` name the member and its folder.
pub(crate) async fn restore(
    host: &dyn Host,
    snapshot: &Path,
    epoch: u32,
    flags: &[String],
) -> Result<()> {
    let tool = tool(&host.files().locate(paths::program("etcd")))?;
    let snapshot = snapshot.display().to_string();
    let status = host
        .programs()
        .run(
            &tool,
            &["snapshot", "status", "--write-out=json", &snapshot],
        )
        .await?;
    let status: Value = serde_json::from_str(&status)?;
    let revision = status["revision"]
        .as_u64()
        .context("the snapshot has no revision")?;
    let first_revision = u64::from(epoch) * REVISIONS_PER_EPOCH;
    let bump = format!(
        "--bump-revision={}",
        first_revision.saturating_sub(revision).max(1)
    );
    let mut arguments = vec!["snapshot", "restore", &snapshot, &bump, "--mark-compacted"];
    arguments.extend(flags.iter().map(String::as_str));
    host.programs().run(&tool, &arguments).await.map(drop)
}

/// Restores a snapshot below `/run/scratch`, starts an etcd on it, and reads. It needs a network of its own. The caller
/// mounts a folder of a disk there, since the database is as large as the snapshot.
pub async fn examine_snapshot(etcd: PathBuf, snapshot: PathBuf) -> Result<Contents> {
    let data = "--data-dir=/run/scratch/etcd";
    run(
        &tool(&etcd)?,
        &["snapshot", "restore", &snapshot.display().to_string(), data],
    )
    .await?;
    let urls = ["listen", "advertise"].map(|verb| format!("--{verb}-client-urls={SCRATCH}"));
    let mut command = process::command(
        &etcd.display().to_string(),
        &[
            data,
            &urls[0],
            &urls[1],
            "--listen-peer-urls=http://127.0.0.1:2380",
        ],
    );
    let mut server = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .context("can't start etcd")?;

    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(Duration::from_secs(30))
        .build()?;
    let range = async |from: &[u8], folder: &str, limit: u32| -> Result<Value> {
        let [key, end] = [
            from,
            format!("{}0", folder.trim_end_matches('/')).as_bytes(),
        ]
        .map(|text| BASE64_STANDARD.encode(text));
        let request = http
            .post(format!("{SCRATCH}/v3/kv/range"))
            .json(&json!({ "key": key, "range_end": end, "limit": limit }));
        Ok(request.send().await?.error_for_status()?.json().await?)
    };
    let mut poller = Poller::new(SCRATCH_START_TIMEOUT, Pace::Local);
    let all = loop {
        match range(b"/registry/", "/registry/", 1).await {
            Err(error) if server.try_wait()?.is_none() && !poller.has_timed_out() => {
                poller.wait(&error).await;
            }
            answer => break answer.context("etcd does not serve the restored data")?,
        }
    };
    let objects = all["count"]
        .as_str()
        .and_then(|count| count.parse().ok())
        .unwrap_or(0);
    ensure!(objects > 0, "it holds no Kubernetes object");

    let mut contents = Contents {
        objects,
        secrets: 0,
        key_names: BTreeSet::new(),
        volumes: Vec::new(),
    };
    let decode = |text: &Value| BASE64_STANDARD.decode(text.as_str().unwrap_or_default());
    let folder = "/registry/secrets/";
    let mut from = folder.as_bytes().to_vec();
    while let Some(page) = range(&from, folder, 50).await?["kvs"].as_array() {
        for entry in page {
            let value = decode(&entry["value"])?;
            let name = value
                .strip_prefix(b"k8s:enc:secretbox:v1:")
                .and_then(|rest| rest.split(|byte| *byte == b':').next());
            contents.key_names.extend(
                name.map(|name| String::from_utf8_lossy(name).into_owned())
                    .filter(|name| name.starts_with("windlass-")),
            );
            contents.secrets += 1;
            from = [decode(&entry["key"])?, vec![0]].concat();
        }
    }
    let folder = "/registry/persistentvolumes/";
    from = folder.as_bytes().to_vec();
    while let Some(page) = range(&from, folder, 500).await?["kvs"].as_array() {
        for entry in page {
            contents
                .volumes
                .extend(volumes::decode(&decode(&entry["value"])?));
            from = [decode(&entry["key"])?, vec![0]].concat();
        }
    }
    Ok(contents)
}
