//! The product's own OpenTofu and providers, for a test to run by itself.

use std::path::Path;
use std::process::Command;

use windlass_assets::Silent;

use crate::Outcome;

/// Downloads OpenTofu and these providers into the cache, which needs network access the first
/// time.
pub fn fetch(providers: &[&str]) {
    crate::block_on(windlass_tofu::install(
        &crate::cache(),
        providers,
        crate::scratch().path(),
        &Silent,
    ))
    .expect("OpenTofu");
}

/// Runs OpenTofu in `folder` with the arguments `words`. `env` must be a command for the binary
/// `env`, with the environment that OpenTofu is to have.
pub fn run(mut env: Command, provider: &str, folder: &Path, words: &str) -> Outcome {
    let mirror = folder.join(".mirror");
    let _ = std::fs::remove_dir_all(&mirror);
    let (binary, settings) = crate::block_on(windlass_tofu::install(
        &crate::cache(),
        &[provider],
        &mirror,
        &Silent,
    ))
    .expect("OpenTofu");
    env.env("TF_CLI_CONFIG_FILE", settings)
        .env("CHECKPOINT_DISABLE", "1")
        .current_dir(folder);
    crate::run(env.arg(binary).args(words.split(' ')).arg("-no-color"), "")
}
