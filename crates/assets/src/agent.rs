//! Finds, hashes and downloads the `windlass` binary that nodes run as their agent. Plans name that
//! binary by its checksum.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tempfile::NamedTempFile;
use windlass_spec::Download;

use crate::{Cache, Error, Progress, sha256_of_file};

/// The file in the cache that holds the checksum of the last agent binary.
const CHECKSUM_FILE: &str = "own-checksum";

impl Cache {
    /// Returns the agent for nodes whose manifest names none: the binary that the operator chose,
    /// or else the running one.
    pub fn agent_file(&self) -> Result<PathBuf, Error> {
        match self.chosen_agent() {
            Some(file) => Ok(file.into()),
            None => std::env::current_exe().map_err(Error::io("the windlass binary")),
        }
    }

    /// Returns the SHA-256 checksum of [`Cache::agent_file`]. It is computed at most once in a
    /// process.
    pub fn agent_checksum(&self) -> Result<String, Error> {
        static KNOWN: Mutex<BTreeMap<Option<PathBuf>, String>> = Mutex::new(BTreeMap::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let key = self.chosen_agent().map(Path::to_owned);
        if let Some(sum) = known.get(&key) {
            return Ok(sum.clone());
        }
        let file = self.agent_file()?;
        let sum = cached_checksum(&file, self.root()).map_err(Error::io(&file))?;
        known.insert(key, sum.clone());
        Ok(sum)
    }

    /// Downloads an agent binary that the manifest names, unless the cache has it. Returns its path
    /// in the cache.
    pub async fn fetch_agent(
        &self,
        agent: &Download,
        progress: &dyn Progress,
    ) -> Result<PathBuf, Error> {
        let file = self.root().join("agents").join(&agent.sha256);
        let is_intact = || sha256_of_file(&file).is_ok_and(|found| found == agent.sha256);
        if !is_intact() {
            self.require_online(&agent.url)?;
            let _lock = Self::lock_entry(&file).await.map_err(Error::io(&file))?;
            if !is_intact() {
                self.download(&agent.url, &agent.sha256, &file, progress)
                    .await?;
            }
        }
        Ok(file)
    }
}

/// Returns a binary's checksum. Hashing it can take longer than all the rest of a plan, so the
/// result is cached in `folder`, if that exists.
fn cached_checksum(binary: &Path, folder: &Path) -> io::Result<String> {
    let found = fs::metadata(binary)?;
    // The ctime is used because, unlike the mtime, nobody can set it back.
    let identity = format!(
        "{} {} {} {}.{} ",
        found.dev(),
        found.ino(),
        found.len(),
        found.ctime(),
        found.ctime_nsec()
    );
    let cached = fs::read_to_string(folder.join(CHECKSUM_FILE)).unwrap_or_default();
    if let Some(sum) = cached
        .strip_prefix(&identity)
        .filter(|sum| sum.len() == 64 && hex::decode(sum).is_ok())
    {
        return Ok(sum.into());
    }
    let sum = sha256_of_file(binary)?;
    let _ = NamedTempFile::new_in(folder).and_then(|mut file| {
        write!(file, "{identity}{sum}")?;
        Ok(file.persist(folder.join(CHECKSUM_FILE))?)
    });
    Ok(sum)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sha256;

    #[test]
    fn a_cached_checksum_is_used_only_for_the_same_file_and_only_if_complete() {
        let folder = tempfile::tempdir().unwrap();
        let [binary, other, cached] =
            ["program", "other", CHECKSUM_FILE].map(|name| folder.path().join(name));
        let sum = || cached_checksum(&binary, folder.path()).unwrap();
        fs::write(&binary, "one").unwrap();
        assert_eq!(sum(), sha256("one"));

        let text = fs::read_to_string(&cached).unwrap();
        fs::write(&cached, &text[..text.len() - 2]).unwrap();
        assert_eq!(sum(), sha256("one"));
        fs::write(&cached, text.replace(&sha256("one"), &sha256("noted"))).unwrap();
        assert_eq!(sum(), sha256("noted"));

        fs::write(&other, "two").unwrap();
        fs::File::open(&other)
            .unwrap()
            .set_modified(binary.metadata().unwrap().modified().unwrap())
            .unwrap();
        fs::rename(&other, &binary).unwrap();
        assert_eq!(sum(), sha256("two"));

        assert_eq!(cached_checksum(&binary, &other).unwrap(), sha256("two"));
        assert!(!other.exists());
    }
}
