//! Runs `windlass` as a user with an empty home directory, no root and no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Outcome, run};

pub struct Home {
    folder: TempDir,
    binary: PathBuf,
    pub variables: Vec<(String, String)>,
}

impl Home {
    /// Creates an empty home directory. `binary` is the path of `windlass`.
    pub fn new(binary: &str) -> Self {
        Self {
            folder: tempfile::tempdir().expect("a folder"),
            binary: binary.into(),
            variables: Vec::new(),
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name).components().collect()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))
            .and_then(|()| fs::write(&path, contents))
            .expect("a file");
    }

    /// Returns a `windlass` command with the arguments `words`, which are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(&self.binary);
        let home = self.folder.path();
        command
            .env_clear()
            .env("HOME", home)
            .env("TMPDIR", home)
            .env("PATH", "/usr/bin:/bin")
            .env("USER", "tester");
        command
            .env("WINDLASS_OFFLINE", "1")
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("NO_GCE_CHECK", "true")
            .envs(self.variables.iter().cloned());
        command.current_dir(home).args(words.split_whitespace());
        command
    }

    pub fn windlass(&self, words: &str) -> Outcome {
        run(&mut self.command(words), "")
    }

    /// Lists every file below a directory, with its checksum.
    pub fn files(&self, folder: &str) -> String {
        let script = r#"[ ! -d "$0" ] || find "$0" -type f -exec sha256sum {} + | sort"#;
        run(
            Command::new("sh")
                .args(["-c", script])
                .arg(self.path(folder)),
            "",
        )
        .ok()
    }
}
