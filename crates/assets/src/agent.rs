//! The binaries that nodes run as their agent, and the checksum that names one in every plan.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use tempfile::NamedTempFile;
use windlass_spec::Download;

use crate::{Cache, Error, Progress, sha256_of_file};

const NOTE: &str = "own-checksum";

impl Cache {
    /// The agent of the nodes for which the manifest names none: the binary that the operator chose, or else this one.
    pub fn agent_file(&self) -> Result<PathBuf, Error> {
        match self.chosen_agent() {
            Some(file) => Ok(file.into()),
            None => std::env::current_exe().map_err(Error::io("this program's file")),
        }
    }

    pub fn agent_checksum(&self) -> Result<String, Error> {
        static KNOWN: Mutex<BTreeMap<Option<PathBuf>, String>> = Mutex::new(BTreeMap::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let key = self.chosen_agent().map(Path::to_owned);
        if let Some(sum) = known.get(&key) {
            return Ok(sum.clone());
        }
        let file = self.agent_file()?;
        let sum = noted_checksum(&file, self.root()).map_err(Error::io(&file))?;
        known.insert(key, sum.clone());
        Ok(sum)
    }

    /// Downloads an agent that the manifest names, unless the cache has it.
    pub async fn fetch_agent(
        &self,
        agent: &Download,
        progress: &dyn Progress,
    ) -> Result<PathBuf, Error> {
        let file = self.root().join("agents").join(&agent.sha256);
        let is_intact = || sha256_of_file(&file).is_ok_and(|found| found == agent.sha256);
        if !is_intact() {
            self.require_online(&agent.url)?;
            let _turn = Self::wait_for_turn(&file).await.map_err(Error::io(&file))?;
            if !is_intact() {
                self.download(&agent.url, &agent.sha256, &file, progress)
                    .await?;
            }
        }
        Ok(file)
    }
}

/// Hashing the program can take longer than all the rest of a plan, so its checksum is noted in `folder`, if that exists.
fn noted_checksum(program: &Path, folder: &Path) -> io::Result<String> {
    let found = fs::metadata(program)?;
    // Unlike the time of modification, nobody can set the time of change back.
    let identity = format!(
        "{} {} {} {}.{} ",
        found.dev(),
        found.ino(),
        found.len(),
        found.ctime(),
        found.ctime_nsec()
    );
    let note = fs::read_to_string(folder.join(NOTE)).unwrap_or_default();
    if let Some(sum) = note
        .strip_prefix(&identity)
        .filter(|sum| sum.len() == 64 && hex::decode(sum).is_ok())
    {
        return Ok(sum.into());
    }
    let sum = sha256_of_file(program)?;
    let _ = NamedTempFile::new_in(folder).and_then(|mut file| {
        write!(file, "{identity}{sum}")?;
        Ok(file.persist(folder.join(NOTE))?)
    });
    Ok(sum)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sha256;

    #[test]
    fn a_note_counts_only_for_the_very_file_and_only_when_whole() {
        let folder = tempfile::tempdir().unwrap();
        let [program, other, note] =
            ["program", "other", NOTE].map(|name| folder.path().join(name));
        let sum = || noted_checksum(&program, folder.path()).unwrap();
        fs::write(&program, "one").unwrap();
        assert_eq!(sum(), sha256("one"));

        let text = fs::read_to_string(&note).unwrap();
        fs::write(&note, &text[..text.len() - 2]).unwrap();
        assert_eq!(sum(), sha256("one"));
        fs::write(&note, text.replace(&sha256("one"), &sha256("noted"))).unwrap();
        assert_eq!(sum(), sha256("noted"));

        fs::write(&other, "two").unwrap();
        fs::File::open(&other)
            .unwrap()
            .set_modified(program.metadata().unwrap().modified().unwrap())
            .unwrap();
        fs::rename(&other, &program).unwrap();
        assert_eq!(sum(), sha256("two"));

        assert_eq!(noted_checksum(&program, &other).unwrap(), sha256("two"));
        assert!(!other.exists());
    }
}
