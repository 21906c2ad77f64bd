//! The cache of verified programs.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use windlass_spec::{Asset, Origin};

use crate::digest::{sha256, sha256_of_file};
use crate::{Error, download, unpack};

const RECEIPT: &str = "receipt.json";

/// Hears how downloads go.
pub trait Progress {
    fn downloading(&self, _what: &str, _done: u64, _total: Option<u64>) {}
    fn downloaded(&self, _what: &str) {}
}

pub struct Silent;

impl Progress for Silent {}

/// What a program was when it came out of a verified download.
#[derive(Serialize, Deserialize)]
struct Receipt {
    sha256: String,
    length: u64,
    modified: SystemTime,
}

#[derive(Debug, Clone)]
pub struct Cache {
    root: PathBuf,
    offline: bool,
    chosen_agent: Option<PathBuf>,
}

impl Cache {
    /// An `offline` cache downloads nothing.
    pub fn new(root: PathBuf, offline: bool) -> Self {
        Self {
            root,
            offline,
            chosen_agent: None,
        }
    }

    /// Nodes get this binary as their agent, in place of the running one.
    pub fn with_agent(self, file: Option<PathBuf>) -> Self {
        Self {
            chosen_agent: file,
            ..self
        }
    }

    pub fn chosen_agent(&self) -> Option<&Path> {
        self.chosen_agent.as_deref()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Fails, naming `what` is missing, if the cache must not download.
    pub fn require_online(&self, what: &str) -> Result<(), Error> {
        if self.offline {
            Err(Error::Offline {
                what: what.into(),
                cache: self.root.clone(),
            })
        } else {
            Ok(())
        }
    }

    /// The folder of an asset's programs, whether or not they are there.
    pub fn folder(&self, asset: &Asset) -> PathBuf {
        match (&asset.origin, &asset.sha256) {
            (Origin::System { folder }, _) => folder.into(),
            (_, sum) => {
                let sum = sum.as_deref().unwrap_or("unpinned");
                self.root
                    .join("programs")
                    .join(format!("{}-{}-{sum:.16}", asset.name, asset.version))
            }
        }
    }

    /// The asset, with its publisher's checksum if it had none. Offline, only a checksum that was read before counts.
    pub async fn pin(&self, asset: &Asset) -> Result<Asset, Error> {
        let (Origin::Release { url, checksum_url }, None) = (&asset.origin, &asset.sha256) else {
            return Ok(asset.clone());
        };
        let sha256 = match self.offline {
            true => fs::read_to_string(self.checksum_path(url))
                .ok()
                .filter(|sum| sum.len() == 64),
            false => Some(download::checksum(url, checksum_url).await?),
        };
        Ok(Asset {
            sha256,
            ..asset.clone()
        })
    }

    /// Downloads a release file as its publisher has it, and checks it.
    pub async fn download(
        &self,
        url: &str,
        sha256: &str,
        to: &Path,
        progress: &dyn Progress,
    ) -> Result<(), Error> {
        self.require_online(url)?;
        download::file(url, sha256, to, &|done, total| {
            progress.downloading(url, done, total)
        })
        .await?;
        progress.downloaded(url);
        Ok(())
    }

    fn checksum_path(&self, url: &str) -> PathBuf {
        self.root.join("checksums").join(sha256(url))
    }

    /// Makes sure that the asset's programs are there and intact, and returns their folder.
    pub async fn fetch(&self, asset: &Asset, progress: &dyn Progress) -> Result<PathBuf, Error> {
        let asset = self.pin(asset).await?;
        let folder = self.folder(&asset);
        let url = match &asset.origin {
            Origin::System { .. } => return Ok(folder),
            _ if is_intact(&folder, &asset.programs) => return Ok(folder),
            Origin::Release { url, .. } => url.clone(),
            Origin::Conda { file } => download::conda_url(file),
        };
        let what = format!("{} {}", asset.name, asset.version);
        self.require_online(&what)?;

        let staging = folder.with_added_extension("partial");
        let _turn = Self::wait_for_turn(&folder)
            .await
            .map_err(Error::io(&folder))?;
        if is_intact(&folder, &asset.programs) {
            return Ok(folder);
        }
        let sum = asset.sha256.unwrap_or_default();
        let result = async {
            let _ = fs::remove_dir_all(&staging);
            fs::create_dir(&staging).map_err(Error::io(&staging))?;
            download::file(&url, &sum, &staging.join(".download"), &|done, total| {
                progress.downloading(&what, done, total)
            })
            .await?;
            let (staging, folder, url) = (staging.clone(), folder.clone(), url.clone());
            let installed = tokio::task::spawn_blocking(move || {
                install(&staging, &url, &asset.programs, &folder)
            })
            .await;
            let installed = installed.unwrap_or_else(|error| Err(io::Error::other(error)));
            installed.map_err(|error| Error::Unpack {
                what: what.clone(),
                cause: error.to_string(),
            })
        }
        .await;
        let _ = fs::remove_dir_all(&staging);
        result?;
        progress.downloaded(&what);

        let remembered = self.checksum_path(&url);
        let written = fs::create_dir_all(self.root.join("checksums"))
            .and_then(|()| fs::write(&remembered, sum));
        written.map(|()| folder).map_err(Error::io(remembered))
    }

    /// The name and checksum of each file in a fetched asset's folder. The last says that the folder is whole.
    pub fn files(&self, asset: &Asset) -> Result<Vec<(String, String)>, Error> {
        let path = self.folder(asset).join(RECEIPT);
        let bytes = fs::read(&path).map_err(Error::io(&path))?;
        let receipts: BTreeMap<String, Receipt> = serde_json::from_slice(&bytes)
            .map_err(io::Error::from)
            .map_err(Error::io(&path))?;
        Ok(receipts
            .into_iter()
            .map(|(name, own)| (name, own.sha256))
            .chain([(RECEIPT.into(), sha256(bytes))])
            .collect())
    }

    /// Waits until no other process is making the entry at `path`, and keeps the others out until the file is closed.
    pub async fn wait_for_turn(path: &Path) -> io::Result<File> {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let file = File::create(path.with_added_extension("lock"))?;
        tokio::task::spawn_blocking(move || file.lock().map(|()| file)).await?
    }
}

fn install(staging: &Path, url: &str, programs: &[String], folder: &Path) -> io::Result<()> {
    let download = staging.join(".download");
    unpack::unpack(&download, url, programs, staging)?;
    let _ = fs::remove_file(download);
    let mut receipts = BTreeMap::new();
    for program in programs {
        let (path, found) = (staging.join(program), fs::metadata(staging.join(program))?);
        receipts.insert(
            program,
            Receipt {
                sha256: sha256_of_file(&path)?,
                length: found.len(),
                modified: found.modified()?,
            },
        );
    }
    fs::write(staging.join(RECEIPT), serde_json::to_vec(&receipts)?)?;
    let _ = fs::remove_dir_all(folder);
    fs::rename(staging, folder)
}

/// A program is hashed again only if it was touched: hashing all of them would take longer than booting a node.
fn is_intact(folder: &Path, programs: &[String]) -> bool {
    let receipts: BTreeMap<String, Receipt> = fs::read(folder.join(RECEIPT))
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default();
    programs.iter().all(|program| {
        let path = folder.join(program);
        let (Some(receipt), Ok(found)) = (receipts.get(program), fs::metadata(&path)) else {
            return false;
        };
        let is_untouched = found.len() == receipt.length
            && found.modified().is_ok_and(|time| time == receipt.modified);
        is_untouched || sha256_of_file(&path).is_ok_and(|sum| sum == receipt.sha256)
    })
}
