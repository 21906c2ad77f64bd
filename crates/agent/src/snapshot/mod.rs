//! Restores an etcd snapshot, either into a member's data directory or into a scratch etcd that
//! shows what the snapshot holds.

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

/// Each restore begins a new epoch, whose etcd revisions start this far above those of the previous
/// epoch. No cluster writes often enough to close that gap.
const REVISIONS_PER_EPOCH: u64 = 100_000_000_000;
const SCRATCH_START_TIMEOUT: Duration = Duration::from_secs(300);
const SCRATCH: &str = "http://127.0.0.1:2379";

/// Finds the binary beside `etcd` that reads snapshots: `etcdutl`, or else the older `etcdctl`.
fn snapshot_tool(etcd: &Path) -> Result<String> {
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

/// Restores a snapshot into a member's data directory. It raises etcd's revision above any that a
/// watcher can have seen, and marks the older ones compacted, so that every watcher lists again.
/// `flags` name the member and its directory.
pub(crate) async fn restore(
    host: &dyn Host,
    snapshot: &Path,
    epoch: u32,
    flags: &[String],
) -> Result<()> {
    let tool = snapshot_tool(&host.files().locate(paths::binary("etcd")))?;
    let snapshot = snapshot.display().to_string();
    let status = host
        .binaries()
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
    host.binaries().run(&tool, &arguments).await?;
    Ok(())
}

/// Restores a snapshot below `/run/scratch`, starts an etcd on it, and reads what it holds.
///
/// The caller must provide a network namespace, because etcd listens on its usual ports. It must
/// also mount a directory on a disk there, because the database is as large as the snapshot.
pub async fn examine_snapshot(etcd: PathBuf, snapshot: PathBuf) -> Result<Contents> {
    let data = "--data-dir=/run/scratch/etcd";
    run(
        &snapshot_tool(&etcd)?,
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
    let mut poller = Poller::new(SCRATCH_START_TIMEOUT, Pace::Local);
    let all = loop {
        match read_page(&http, "/registry/", b"/registry/", 1).await {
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
    ensure!(objects > 0, "the snapshot holds no Kubernetes objects");

    let mut contents = Contents {
        objects,
        secrets: 0,
        key_names: BTreeSet::new(),
        volumes: Vec::new(),
    };
    for_each_value(&http, "/registry/secrets/", 50, |secret| {
        contents.secrets += 1;
        contents.key_names.extend(encryption_key_name(secret));
    })
    .await?;
    for_each_value(&http, "/registry/persistentvolumes/", 500, |volume| {
        contents.volumes.extend(volumes::decode(volume));
    })
    .await?;
    Ok(contents)
}

/// Returns the name of the cluster's own key with which a stored Secret is encrypted, if it is.
fn encryption_key_name(stored: &[u8]) -> Option<String> {
    let after_prefix = stored.strip_prefix(b"k8s:enc:secretbox:v1:")?;
    let name = after_prefix.split(|byte| *byte == b':').next()?;
    Some(String::from_utf8_lossy(name).into_owned()).filter(|name| name.starts_with("windlass-"))
}

/// Visits the value of each key below `prefix`. It reads in pages, because all the values together
/// may not fit in memory.
async fn for_each_value(
    http: &reqwest::Client,
    prefix: &str,
    page_size: u32,
    mut visit: impl FnMut(&[u8]),
) -> Result<()> {
    let decode = |text: &Value| BASE64_STANDARD.decode(text.as_str().unwrap_or_default());
    let mut first_key = prefix.as_bytes().to_vec();
    loop {
        let page = read_page(http, prefix, &first_key, page_size).await?;
        let Some(entries) = page["kvs"].as_array() else {
            return Ok(());
        };
        for entry in entries {
            visit(&decode(&entry["value"])?);
            // A key followed by a zero byte is the lowest key that sorts after it.
            first_key = decode(&entry["key"])?;
            first_key.push(0);
        }
    }
}

async fn read_page(
    http: &reqwest::Client,
    prefix: &str,
    first_key: &[u8],
    limit: u32,
) -> Result<Value> {
    // `0` is the character after `/`, so the range ends with the last key below the prefix.
    let range_end = format!("{}0", prefix.trim_end_matches('/'));
    let range = json!({
        "key": BASE64_STANDARD.encode(first_key),
        "range_end": BASE64_STANDARD.encode(range_end),
        "limit": limit,
    });
    let request = http.post(format!("{SCRATCH}/v3/kv/range")).json(&range);
    Ok(request.send().await?.error_for_status()?.json().await?)
}
