//! Presents the hosts' folders for keys, backups and dumps as a [`Prefix`], so that operations can
//! use them like part of a state store. One such folder stands for its copies on several hosts, and
//! [`FolderKind`] says how those copies are combined.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures::future::join_all;
use windlass_state::documents::key_sync;
use windlass_state::{AtomicFile, Cause, Prefix, Remote};

use crate::connection::locked;
use crate::fleet::{Fleet, Host, broadcast, is_absence};
use crate::script::{self, BACKUPS, DUMPS, KEYS, Script};
use crate::ssh::Unreachable;

/// A large file is fetched in parts of this size, so that other scripts get their turn on the
/// connection in between.
const PART_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FolderKind {
    /// The control planes' copy of the keys. The receipt, which is the file that a key sync writes
    /// last to prove that it finished, counts only if all reachable control planes have the same
    /// one. Any other file counts if one control plane has it.
    Keys,
    /// The backups that control planes have taken. A file counts if any control plane has it.
    Backups,
    /// The same folder as `Backups`, for the backup that a restore starts from. A write must reach
    /// every control plane, and a removal does nothing.
    Restore,
    /// The nodes' diagnostic archives. Every host has this folder, with only its own dumps.
    Dumps,
}

struct RemoteFolder {
    fleet: Fleet,
    kind: FolderKind,
    /// The hosts that have missed a write of keys. They get no later write, so that they lack the
    /// receipt that ends a key sync, and the next plan syncs them again.
    missed: Mutex<HashSet<String>>,
    /// The files of the last listing by their paths, which saves a round trip for each.
    listed: Mutex<HashMap<String, ListedFile>>,
}

#[derive(Clone)]
struct ListedFile {
    host: Host,
    /// The text of a JSON document. It is empty for any other file.
    text: Vec<u8>,
}

impl Fleet {
    pub fn remote_folder(&self, kind: FolderKind) -> Prefix {
        Prefix::remote(Arc::new(RemoteFolder {
            fleet: self.clone(),
            kind,
            missed: Mutex::default(),
            listed: Mutex::default(),
        }))
    }
}

/// Returns a sort key for the versions of a file that control planes disagree on, as after one was
/// switched off. The greatest version wins.
///
/// A checkpoint (the control planes' copy of the state's essential documents) and its stamp go by
/// their serial number. Keyrings go by their length: they can only be of neighbouring stages of a
/// key rotation, and the longer has the keys of both.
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

impl RemoteFolder {
    fn path(&self, path: &str) -> String {
        let folder = match self.kind {
            FolderKind::Keys => KEYS,
            FolderKind::Backups | FolderKind::Restore => BACKUPS,
            FolderKind::Dumps => DUMPS,
        };
        format!("{folder}/{path}")
    }

    async fn hosts(&self) -> Result<Vec<Host>> {
        if self.kind == FolderKind::Dumps {
            self.fleet.hosts().await
        } else {
            self.fleet.control_planes().await
        }
    }

    /// Whether to accept this file from this host. Of the dumps, a host may supply only its own.
    fn may_have(&self, host: &Host, path: &str) -> bool {
        self.kind != FolderKind::Dumps || path.ends_with(&format!("/{}.tar.gz", host.name()))
    }

    async fn read_on(&self, host: &Host, path: &str) -> Result<Option<Vec<u8>>> {
        let output = host.run(Script::new("get", [self.path(path)])).await?;
        Ok(script::found(output))
    }

    /// Returns the hosts to ask for a file, with the one that had it in the last listing first.
    async fn hosts_to_ask(&self, path: &str) -> Result<Vec<Host>> {
        let holder = locked(&self.listed).get(path).map(|file| file.host.clone());
        let mut hosts = Vec::from_iter(holder);
        hosts.extend(self.hosts().await?);
        hosts.retain(|host| self.may_have(host, path));
        Ok(hosts)
    }

    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        if self.kind == FolderKind::Keys {
            return self.read_from_all(path).await;
        }
        let listed = locked(&self.listed).get(path).cloned();
        if let Some(file) = listed.filter(|file| !file.text.is_empty()) {
            return Ok(Some(file.text));
        }
        for host in self.hosts_to_ask(path).await? {
            match self.read_on(&host, path).await {
                Ok(None) => {}
                Err(error) if is_absence(&error) => {}
                found => return found,
            }
        }
        Ok(None)
    }

    /// Reads a file from every control plane, and returns the most complete version. The key sync's
    /// receipt is returned only if all versions are the same.
    async fn read_from_all(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let hosts = self.hosts().await?;
        let mut versions = BTreeSet::new();
        for result in join_all(hosts.iter().map(|host| self.read_on(host, path))).await {
            // An unreachable host is left out. A host that answers with an error counts as lacking
            // the file.
            if !result
                .as_ref()
                .is_err_and(|error| error.is::<Unreachable>())
            {
                versions.insert(result.ok().flatten());
            }
        }
        if path == key_sync::receipt().into_path() {
            let all_agree = versions.len() == 1;
            return Ok(versions.pop_first().flatten().filter(|_| all_agree));
        }
        Ok(versions
            .into_iter()
            .flatten()
            .max_by_key(|text| completeness(text)))
    }

    async fn read_file(&self, path: &str, target: &Path) -> Result<bool> {
        let hosts = self.hosts_to_ask(path).await?;
        for host in &hosts {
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
            .filter(|_| self.kind == FolderKind::Dumps);
        let mut hosts = match holder {
            Some(file) => vec![file.host],
            None if is_removal && self.kind == FolderKind::Restore => Vec::new(),
            None => self.hosts().await?,
        };
        hosts.retain(|host| !locked(&self.missed).contains(host.name()));
        let missed = broadcast(&hosts, &script).await?;
        ensure!(
            missed.is_empty() || self.kind != FolderKind::Restore,
            "the file could not be written on {}",
            missed.join(", ")
        );
        if self.kind == FolderKind::Keys {
            locked(&self.missed).extend(missed);
        }
        Ok(())
    }

    /// Lists the files that any host has in `folder`, and remembers which host has each.
    async fn names(&self, folder: &str) -> Result<Vec<String>> {
        let hosts = self.hosts().await?;
        let list = Script::new("list", [self.path(folder)]);
        let results = join_all(hosts.iter().map(|host| host.run(list.clone()))).await;
        let mut names = BTreeSet::new();
        for (host, result) in hosts.iter().zip(results) {
            let output = match result {
                Err(error) if is_absence(&error) => continue,
                result => result?,
            };
            let parts: Vec<&[u8]> = output.split(|byte| *byte == 0).collect();
            for [name, text] in parts.as_chunks().0 {
                let name = String::from_utf8_lossy(name).into_owned();
                let path = format!("{folder}{name}");
                if self.may_have(host, &path) {
                    let file = ListedFile {
                        host: host.clone(),
                        text: text.to_vec(),
                    };
                    locked(&self.listed).insert(path, file);
                    names.insert(name);
                }
            }
        }
        Ok(names.into_iter().collect())
    }
}

#[async_trait]
impl Remote for RemoteFolder {
    fn place(&self, path: &str) -> String {
        let hosts = match self.kind {
            FolderKind::Keys | FolderKind::Restore => "each control plane",
            FolderKind::Backups => "the control planes",
            FolderKind::Dumps => "the hosts",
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
