//! Collects a node's logs and files for `windlass toolbox dump`. Nothing from the directory of keys
//! is included, and everything else is redacted.

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use windlass_protocol::redact;
use windlass_protocol::requests;
use windlass_spec::Revision;
use windlass_state::Prefix;

use crate::core::Agent;
use crate::host::Diagnostic;
use crate::services::{AGENT_SERVICE, Service};

pub(super) async fn upload(agent: &Agent, dumps: &Prefix, id: &Revision) -> Result<()> {
    let mut archive = collect(agent).await?;
    let name = match &agent.cloud {
        Some(cloud) => {
            archive = cloud.sign_bundle(id, archive).await?;
            cloud.dump_name()
        }
        None => agent.boot.name.clone(),
    };
    Ok(dumps
        .put_bytes(&requests::bundle(id, &name), &archive)
        .await?)
}

/// Returns the node's part of the dump, as a gzipped tar archive. The archive is built in memory,
/// because a full disk may be what is wrong.
async fn collect(agent: &Agent) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    let mut add = |name: &str, text: String| {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, name, text.as_bytes())
    };
    let config = agent.config.get();
    add("report.json", redacted(json!(agent.status.report())))?;
    add("config.json", redacted(json!(config)))?;

    let mut units = vec![AGENT_SERVICE];
    units.extend(Service::ALL.map(Service::name));
    if let Some(config) = config {
        units.extend(config.settings.hooks.keys().map(String::as_str));
    }
    let mut add_redacted =
        |file: Diagnostic| anyhow::Ok(add(&file.name, redact::text(&file.text))?);
    agent
        .host
        .system()
        .collect_diagnostics(&units, &mut add_redacted)
        .await?;
    Ok(archive.into_inner()?.finish()?)
}

fn redacted(mut document: Value) -> String {
    redact::document(&mut document);
    format!("{document:#}\n")
}
