//! Folders on the hosts, as prefixes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures::future::join_all;
use windlass_state::documents::handover;
use windlass_state::{AtomicFile, Cause, Prefix, Remote};

use crate::fleet::{Fleet, Host, broadcast, is_absence};
use crate::script::{self, BACKUPS, DUMPS, KEYS, Script};
use crate::shell::locked;
use crate::ssh::OutOfReach;

/// A large file is fetched in parts of this size, so that other scripts get their turn on the connection in between.
const PART_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// The receipt counts only if every control plane has the same. Any other file counts if one has it.
    Keys,
    /// A file counts if any has it.
    Backups,
    /// The same folder, for the backup that a restore starts from. Every control plane must get it, and none loses it.
    Restore,
    Dumps,
}

struct Shelf {
    fleet: Fleet,
    kind: Kind,
    /// They get nothing more, so that they lack the receipt.
    missed: Mutex<HashSet<String>>,
    /// From the last listing: who has each file, and a document's text, which spares a round trip for each.
    listed: Mutex<HashMap<String, (Host, Vec<u8>)>>,
}

impl Fleet {
    pub fn shelf(&self, kind: Kind) -> Prefix {
        Prefix::remote(Arc::new(Shelf {
            fleet: self.clone(),
            kind,
            missed: Mutex::default(),
            listed: Mutex::default(),
        }))
    }
}

/// Orders the versions of a file that control planes disagree on, as after one was off. A checkpoint and its stamp go
/// by their serial. Keyrings can only be of neighbouring stages of a rotation, and the longer has the keys of both.
fn completeness(text: &[u8]) -> (Option<u64>, usize) {
    let data: serde_json::Value =
        windlass_state::decode("a control plane's file", text).unwrap_or_default();
    (
        data["serial"]
            .as_u64()
            .or(data["inventory"]["stamp"]["serial"].as_u64()),
        text.len(),
    )
}

/// Copies a file from the host on which `run` runs scripts. Returns false if the host lacks it.
async fn download<F>(run: impl Fn(Script) -> F, path: &str, target: &Path) -> Result<bool>
where
    F: Future<Output = Result<Vec<u8>>>,
{
    let mut file = AtomicFile::create(target)?;
    let mut offset: u64 = 0;
    loop {
        let get_part = Script::new(
            "get_part",
            [path, &offset.to_string(), &PART_BYTES.to_string()],
        );
        let Some(part) = script::found(run(get_part).await?) else {
            return Ok(false);
        };
        file.write_all(&part)?;
        offset += part.len() as u64;
        if part.len() < PART_BYTES {
            file.commit_in_background().await?;
            return Ok(true);
        }
    }
}

impl Shelf {
    fn path(&self, path: &str) -> String {
        let folder = match self.kind {
            Kind::Keys => KEYS,
            Kind::Backups | Kind::Restore => BACKUPS,
            Kind::Dumps => DUMPS,
        };
        format!("{folder}/{path}")
    }

    async fn hosts(&self) -> Result<Vec<Host>> {
        if self.kind == Kind::Dumps {
            self.fleet.hosts().await
        } else {
            self.fleet.control_planes().await
        }
    }

    /// No host may hand in another's dump.
    fn may_have(&self, host: &Host, path: &str) -> bool {
        self.kind != Kind::Dumps || path.ends_with(&format!("/{}.tar.gz", host.name()))
    }

    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let get = async |host: &Host| {
            host.run(Script::new("get", [self.path(path)]))
                .await
                .map(script::found)
        };
        if self.kind == Kind::Keys {
            let outcomes = join_all(self.hosts().await?.iter().map(get)).await;
            let answers = outcomes
                .into_iter()
                .filter(|own| !own.as_ref().is_err_and(|error| error.is::<OutOfReach>()));
            let mut versions: BTreeSet<_> = answers.map(|own| own.ok().flatten()).collect();
            if path == handover::receipt().into_path() {
                return Ok(versions
                    .pop_first()
                    .flatten()
                    .filter(|_| versions.is_empty()));
            }
            return Ok(versions
                .into_iter()
                .flatten()
                .max_by_key(|text| completeness(text)));
        }
        let listed = locked(&self.listed).get(path).cloned();
        if let Some((_, text)) = listed.as_ref().filter(|(_, text)| !text.is_empty()) {
            return Ok(Some(text.clone()));
        }
        for host in listed
            .map(|(host, _)| host)
            .into_iter()
            .chain(self.hosts().await?)
            .filter(|host| self.may_have(host, path))
        {
            match get(&host).await {
                Ok(None) => {}
                Err(error) if is_absence(&error) => {}
                found => return found,
            }
        }
        Ok(None)
    }

    async fn read_file(&self, path: &str, target: &Path) -> Result<bool> {
        let holder = locked(&self.listed).get(path).map(|(host, _)| host.clone());
        let hosts: Vec<Host> = holder.into_iter().chain(self.hosts().await?).collect();
        for host in &hosts {
            if !self.may_have(host, path) {
                continue;
            }
            match download(|script| host.run(script), &self.path(path), target).await {
                Ok(false) => {}
                Err(error) if is_absence(&error) => {}
                found => return found,
            }
        }
        Ok(false)
    }

    /// Runs the `script` that writes or removes the file on each host that it concerns.
    async fn write(&self, path: &str, script: Script) -> Result<()> {
        let is_removal = script.files.is_empty();
        let holder = locked(&self.listed)
            .remove(path)
            .filter(|_| self.kind == Kind::Dumps);
        let mut hosts = match holder {
            Some((host, _)) => vec![host],
            None if is_removal && self.kind == Kind::Restore => Vec::new(),
            None => self.hosts().await?,
        };
        hosts.retain(|host| !locked(&self.missed).contains(host.name()));
        let missed = broadcast(&hosts, &script).await?;
        ensure!(
            missed.is_empty() || self.kind != Kind::Restore,
            "it did not reach {}",
            missed.join(", ")
        );
        locked(&self.missed).extend(missed.into_iter().filter(|_| self.kind == Kind::Keys));
        Ok(())
    }

    async fn names(&self, folder: &str) -> Result<Vec<String>> {
        let (hosts, mut names) = (self.hosts().await?, BTreeSet::new());
        let outcomes = join_all(
            hosts
                .iter()
                .map(|host| host.run(Script::new("list", [self.path(folder)]))),
        )
        .await;
        for (host, outcome) in hosts
            .iter()
            .zip(outcomes)
            .filter(|(_, own)| !own.as_ref().is_err_and(is_absence))
        {
            let output = outcome?;
            let parts: Vec<&[u8]> = output.split(|byte| *byte == 0).collect();
            for [name, text] in parts.as_chunks().0 {
                let name = String::from_utf8_lossy(name).into_owned();
                if !self.may_have(host, &format!("{folder}{name}")) {
                    continue;
                }
                locked(&self.listed)
                    .insert(format!("{folder}{name}"), (host.clone(), text.to_vec()));
                names.insert(name);
            }
        }
        Ok(names.into_iter().collect())
    }
}

#[async_trait]
impl Remote for Shelf {
    fn place(&self, path: &str) -> String {
        let hosts = match self.kind {
            Kind::Keys | Kind::Restore => "each control plane",
            Kind::Backups => "the control planes",
            Kind::Dumps => "the hosts",
        };
        format!("{} on {hosts}", self.path(path))
    }

    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>, Cause> {
        Ok(self.read(path).await?)
    }

    async fn set(&self, path: &str, bytes: Option<&[u8]>) -> Result<(), Cause> {
        let script = Script::default().set(&self.path(path), bytes.map(Arc::from));
        Ok(self.write(path, script).await?)
    }

    async fn get_file(&self, path: &str, target: &Path) -> Result<bool, Cause> {
        Ok(self.read_file(path, target).await?)
    }

    async fn put_file(&self, path: &str, source: &Path) -> Result<(), Cause> {
        let script = Script::default().put_file(&self.path(path), source)?;
        Ok(self.write(path, script).await?)
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Cause> {
        Ok(self.names(folder).await?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    #[cfg(target_os = "linux")]
    async fn a_large_file_comes_from_a_host_in_parts() {
        let run = |script: Script| async move {
            let text = format!("{}\n{}", include_str!("host.sh"), script.text);
            let output = std::process::Command::new("bash")
                .args(["--norc", "-euc", &text])
                .output()?;
            assert!(output.status.success() && output.stdout.len() <= PART_BYTES + 1);
            anyhow::Ok(output.stdout)
        };
        let folder = tempfile::tempdir().unwrap();
        let source = folder.path().join("a backup.db").display().to_string();
        let target = folder.path().join("copy");
        assert!(!download(run, &source, &target).await.unwrap() && !target.exists());
        for size in [0, PART_BYTES, 2 * PART_BYTES + 7] {
            let contents: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
            std::fs::write(&source, &contents).unwrap();
            assert!(download(run, &source, &target).await.unwrap());
            assert!(std::fs::read(&target).unwrap() == contents, "{size} bytes");
        }
    }

    #[test]
    fn a_newer_checkpoint_wins_over_a_longer_one() {
        let rank = |data| completeness(&windlass_state::encode(&data));
        assert!(
            rank(json!({ "serial": 6 })) > rank(json!({ "serial": 5, "documents": ["lock.json"] }))
        );
        let checkpoint =
            |serial, more| json!({ "inventory": { "stamp": { "serial": serial } }, "more": more });
        assert!(rank(checkpoint(10, "")) > rank(checkpoint(9, "much longer")));
    }
}
