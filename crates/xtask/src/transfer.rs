//! `bench transfer`: the memory and time that a 2 GB snapshot takes on its way to an S3 store and
//! back.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use wait4::Wait4;
use windlass_state::documents::backups;
use windlass_state::{Access, Store};
use windlass_testkit::TestStore;

const BYTES: u64 = 2_000_000_000;

#[derive(Clone, Copy, ValueEnum)]
pub enum Way {
    /// The baseline: the whole file is read, and sent in one request.
    OneRequest,
    Upload,
    Download,
}

pub fn run() -> Result<()> {
    let store = TestStore::minio();
    let folder = windlass_testkit::scratch();
    let file = folder.path().join("snapshot.db");
    std::fs::File::create(&file)?.set_len(BYTES)?;
    for way in ["one-request", "upload", "download"] {
        let start = Instant::now();
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["transfer", way, &store.location])
            .arg(&file)
            .env_clear()
            .envs(store.variables.clone());
        let used = command.spawn()?.wait4()?;
        ensure!(used.status.success(), "{way} has failed");
        println!(
            "{way}: {:.0} MB at the peak, {:.0} s",
            used.rusage.maxrss as f64 / 1e6,
            start.elapsed().as_secs_f64()
        );
    }
    Ok(())
}

/// Transfers the file. This runs in a process of its own, so that only its memory is measured.
pub fn measure(way: Way, location: &str, file: &Path) -> Result<()> {
    let prefix = Store::open(
        location,
        Access {
            variables: std::env::vars().collect(),
            ..Access::default()
        },
    )?
    .root();
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(async {
            match way {
                Way::OneRequest => {
                    prefix
                        .put_bytes(&backups::file("baseline"), &std::fs::read(file)?)
                        .await?
                }
                Way::Upload => prefix.put_file(&backups::file("in-parts"), file).await?,
                Way::Download => prefix.get_file(&backups::file("in-parts"), file).await?,
            }
            Ok(())
        })
}
