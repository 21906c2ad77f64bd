//! A node's part of a dump. It holds no file of the folder of keys, and all else is redacted.

use std::fs;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use windlass_spec::{NodeConfig, Revision};
use windlass_state::Prefix;
use windlass_state::documents::requests;

use crate::cloud::Cloud;
use crate::process::run;
use crate::report::Report;
use crate::{paths, redact};

const LINES: &str = "--lines=20000";
const UNITS: &str = "windlass-agent windlass-forwarder containerd kubelet kube-proxy etcd etcd-events kube-apiserver \
    kube-controller-manager kube-scheduler";
const FILES: [&str; 5] = [
    "/etc/kubernetes/kubelet.json",
    "/etc/containerd/config.toml",
    "/etc/cni/net.d/10-kubenet.conflist",
    "/etc/hosts",
    "/etc/resolv.conf",
];
const COMMANDS: [(&str, &str); 7] = [
    ("units", "systemctl list-units --all --no-pager"),
    ("addresses", "ip address"),
    ("routes", "ip route"),
    ("rules", "nft list ruleset"),
    ("disks", "df --human-readable"),
    ("memory", "cat /proc/meminfo"),
    ("system", "uname --all"),
];

pub(crate) async fn upload(
    dumps: &Prefix,
    dump: &Revision,
    node: &str,
    cloud: Option<&dyn Cloud>,
    report: Report,
    config: Option<&NodeConfig>,
) -> Result<()> {
    // In memory, since a full disk may be what is wrong.
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let mut add = |name: &str, text: String| {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, name, text.as_bytes())
    };
    let document = |mut value: Value| {
        redact::document(&mut value);
        format!("{value:#}\n")
    };
    let output = async |words: &[&str]| {
        redact::text(
            &run(words[0], &words[1..])
                .await
                .unwrap_or_else(|error| format!("{error:#}\n")),
        )
    };

    add("report.json", document(json!(report)))?;
    add("config.json", document(json!(config)))?;
    let hooks = config
        .iter()
        .flat_map(|config| config.settings.hooks.keys().map(String::as_str));
    for unit in UNITS.split_whitespace().chain(hooks) {
        let journal = output(&[
            "journalctl",
            "--quiet",
            "--output=short-iso-precise",
            LINES,
            "--unit",
            unit,
        ])
        .await;
        if !journal.is_empty() {
            add(&format!("journals/{unit}.log"), journal)?;
        }
    }
    add(
        "journals/warnings.log",
        output(&["journalctl", "--quiet", "--priority=warning", LINES]).await,
    )?;
    let units = UNITS
        .split_whitespace()
        .map(|unit| format!("{}/{unit}.service", paths::UNITS));
    for path in units.chain(FILES.map(String::from)) {
        if let Ok(text) = fs::read_to_string(&path) {
            let lines = text
                .lines()
                .filter(|line| !line.starts_with("Environment="))
                .map(|line| format!("{line}\n"));
            add(
                &format!("files{path}"),
                redact::text(&lines.collect::<String>()),
            )?;
        }
    }
    for (name, command) in COMMANDS {
        add(
            &format!("system/{name}.txt"),
            output(&command.split(' ').collect::<Vec<_>>()).await,
        )?;
    }
    let mut bundle = archive.into_inner()?.finish()?;
    if let Some(cloud) = cloud {
        bundle = cloud.sign_bundle(dump, bundle).await?;
    }
    let name = cloud.map_or(node.into(), Cloud::dump_name);
    Ok(dumps
        .put_bytes(&requests::bundle(dump, &name), &bundle)
        .await?)
}
