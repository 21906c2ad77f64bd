//! What a machine runs at its first boot. It holds no secret, no authority and no Kubernetes version.

use std::io::Write;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use windlass_node::{Boot, Identity, agent_unit, paths};
use windlass_spec::aws::Fleet;
use windlass_spec::{Revision, Role};

use super::Model;
use crate::properties::Read;

/// EC2's limit, before Base64.
const MOST_BYTES: usize = 16 << 10;
const DISKS: &str = "/mnt/windlass/etcd";

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

fn mount(item: &Value) -> String {
    let (kind, options) = (
        item["filesystem"].as_str().unwrap_or("ext4"),
        [vec!["nofail".into()], item.texts("mountOptions")].concat(),
    );
    let words = [
        item.text("device"),
        item.text("path"),
        Some(kind.into()),
        Some(options.join(",")),
    ]
    .into_iter()
    .flatten();
    let words: Vec<String> = words
        .chain(item.texts("formatOptions"))
        .map(|word| quoted(&word))
        .collect();
    format!("mount_disk {}\n", words.join(" "))
}

impl Model<'_> {
    /// In Base64, and absent if there is nothing to run.
    pub(super) fn user_data(&self, fleet: &Fleet) -> Result<Option<String>> {
        let part = |item: &Value| {
            [item.word("name"), item.word("type"), item.word("content")].map(str::to_owned)
        };
        let mut parts: Vec<_> = fleet
            .spec
            .items("additionalUserData")
            .iter()
            .map(part)
            .collect();
        // cloud-init runs scripts in the order of their names, and the operator's come first.
        parts.extend(
            self.script(fleet)?
                .map(|script| ["zz-windlass.sh".into(), "text/x-shellscript".into(), script]),
        );
        let mut bytes = match parts.as_slice() {
            [] => return Ok(None),
            [[name, _, script]] if name == "zz-windlass.sh" => script.clone().into_bytes(),
            _ => multipart(&parts).into_bytes(),
        };
        if fleet.spec["compressUserData"] == true || bytes.len() > MOST_BYTES {
            let mut compressed = GzEncoder::new(Vec::new(), Compression::best());
            compressed.write_all(&bytes)?;
            bytes = compressed.finish()?;
        }
        ensure!(
            bytes.len() <= MOST_BYTES,
            "the user data of group {} has {} bytes when compressed, and EC2 takes {MOST_BYTES}\nhint: move files from additionalUserData to fileAssets, which have no limit",
            fleet.name,
            bytes.len()
        );
        Ok(Some(BASE64_STANDARD.encode(bytes)))
    }

    pub(super) fn boot(&self, fleet: &Fleet) -> Boot {
        let places = self.places;
        let identity = match self.member(fleet) {
            Some(member) => Identity::ControlPlane {
                state: places.state.clone(),
                keys: places.keys.clone(),
                member: member.clone(),
                disk: DISKS.into(),
                backups: places.backups.clone(),
            },
            None => Identity::Cloud,
        };
        Boot {
            in_place: None,
            cluster_id: self.lock.id.clone(),
            name: String::new(),
            discovery: places.discovery.clone(),
            reports: places.reports.clone(),
            dumps: places.dumps.clone(),
            identity,
            cloud: Some(json!({ "name": "aws", "region": self.aws.place.region })),
        }
    }

    pub(super) fn member(&self, fleet: &Fleet) -> Option<&String> {
        self.cluster
            .etcd_members
            .get(&format!("{}-1", fleet.name))
            .filter(|_| fleet.role == Some(Role::ControlPlane))
    }

    fn script(&self, fleet: &Fleet) -> Result<Option<String>> {
        let mounts: String = fleet.spec.items("volumeMounts").iter().map(mount).collect();
        let script = format!("{}\n{mounts}", include_str!("boot.sh"));
        if fleet.role.is_none() {
            return Ok((!mounts.is_empty()).then_some(script));
        }
        let (download, checksum) = match self.aws.agents.get(&fleet.architecture) {
            Some(own) => (
                format!("from_url {}", quoted(&own.url)),
                own.sha256.as_str(),
            ),
            None => {
                let path = format!(
                    "{}/agents/{}",
                    self.places.discovery.trim_start_matches("s3://"),
                    self.agent
                );
                (
                    format!(
                        "from_bucket {} {} {}",
                        quoted(&self.places.region),
                        self.aws.place.partition().1,
                        quoted(&path)
                    ),
                    self.agent,
                )
            }
        };
        let files = [
            (
                paths::BOOT,
                String::from_utf8(windlass_state::encode(&self.boot(fleet)))?,
            ),
            (paths::AGENT_UNIT, agent_unit()),
        ];
        let files: String = files
            .iter()
            .map(|(path, text)| format!("write {path} {}\n", quoted(text)))
            .collect();
        Ok(Some(format!(
            "{script}{files}start_agent {} {checksum} {download}\n",
            paths::AGENT
        )))
    }
}

fn multipart(parts: &[[String; 3]]) -> String {
    let boundary = format!("windlass-{}", Revision::of(&parts));
    let part = |[name, kind, text]: &[String; 3]| {
        format!(
            "--{boundary}\nContent-Type: {kind}; charset=\"utf-8\"\nContent-Disposition: attachment; filename={name:?}\n\n{text}\n"
        )
    };
    let parts: String = parts.iter().map(part).collect();
    format!(
        "Content-Type: multipart/mixed; boundary=\"{boundary}\"\nMIME-Version: 1.0\n\n{parts}--{boundary}--\n"
    )
}
