//! The download cache that all tests of real clusters share. Filling it is the only thing in the
//! tests that downloads from outside.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use windlass_assets::{Cache, Silent};
use windlass_spec::{Architecture, Asset, AssetSettings, catalog};

use crate::run;

pub fn cache() -> Cache {
    assert!(
        rustix::process::geteuid().is_root(),
        "real clusters need root: run these through scripts/test"
    );
    Cache::new("/var/cache/windlass-tests".into(), false)
}

/// Returns the binary of the release 0.1.0.
pub fn first_release() -> PathBuf {
    let binary = cache().root().join("windlass-0.1.0");
    assert!(
        binary.exists(),
        "{} is missing: run this through scripts/test, which builds it",
        binary.display()
    );
    binary
}

/// Downloads an asset if necessary, and returns the directory of its binaries.
pub fn fetch(asset: &Asset) -> PathBuf {
    crate::block_on(cache().fetch(asset, &Silent)).expect("the download")
}

/// Returns the assets of a Kubernetes version.
pub fn packages(version: &str) -> Vec<Asset> {
    catalog::assets(
        &version.parse().expect("a version"),
        &AssetSettings::default(),
        Architecture::Amd64,
    )
    .expect("assets")
}

/// Returns the path of one of the default version's binaries.
pub(crate) fn binary(name: &str) -> PathBuf {
    binary_of(&catalog::default_version().to_string(), name)
}

pub(crate) fn binary_of(version: &str, name: &str) -> PathBuf {
    let assets = packages(version);
    fetch(
        assets
            .iter()
            .find(|asset| asset.binaries.iter().any(|binary| binary == name))
            .expect("a known program"),
    )
    .join(name)
}

/// Creates a cache in `folder` that belongs to `owner`, with hard links to these parts of the
/// common cache, such as `images`.
pub fn link_cache(folder: &Path, parts: &[&str], owner: u32) {
    fs::create_dir_all(folder).expect("the cache folder");
    let sources = parts.iter().map(|part| cache().root().join(part));
    run(
        Command::new("cp")
            .arg("--archive")
            .arg("--link")
            .args(sources)
            .arg(folder),
        "",
    )
    .ok();
    let owner = owner.to_string();
    run(
        Command::new("find").arg(folder).args([
            "-name", "*.lock", "-delete", "-o", "-type", "d", "-exec", "chown", &owner, "{}", "+",
        ]),
        "",
    )
    .ok();
}

/// Returns the archive of the local provider's node image that was built last.
pub(crate) fn newest_image() -> PathBuf {
    let archives = fs::read_dir(cache().root().join("images"))
        .expect("the node image")
        .flatten()
        .map(|entry| entry.path());
    let archives = archives.filter(|path| path.extension().is_some_and(|end| end == "tar"));
    archives
        .max_by_key(|path| path.metadata().and_then(|found| found.modified()).ok())
        .expect("the node image")
}

/// Copies files of the node image, by their absolute paths, to the same paths below `folder`.
pub(crate) fn extract_from_image(paths: &[String], folder: &Path) {
    let mut tar = Command::new("tar");
    run(
        tar.arg("-xf")
            .arg(newest_image())
            .arg("-C")
            .arg(folder)
            .args(paths.iter().map(|path| format!(".{path}"))),
        "",
    )
    .ok();
}
