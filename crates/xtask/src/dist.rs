//! `dist`: builds static binaries, which run as the agent whatever the version of an image's glibc.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Each architecture has its name in Rust, and its name in `spec.assets.agents`.
const ARCHITECTURES: [(&str, &str); 2] = [("x86_64", "Amd64"), ("aarch64", "Arm64")];

fn has_target(target: &str) -> bool {
    let printed = Command::new("rustc")
        .args(["--print", "target-libdir", "--target", target])
        .output();
    printed.is_ok_and(|output| Path::new(String::from_utf8_lossy(&output.stdout).trim()).is_dir())
}

/// Builds an agent for each architecture into `folder`. It uses musl if that target is installed.
/// Otherwise it links glibc statically, which may still load the image's modules to resolve names.
pub fn run(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .with_context(|| format!("can't create {}", folder.display()))?;
    let mut built = 0;
    for (architecture, key) in ARCHITECTURES {
        let targets = ["musl", "gnu"].map(|libc| format!("{architecture}-unknown-linux-{libc}"));
        let Some(target) = targets.iter().find(|target| has_target(target)) else {
            eprintln!(
                "{key} is NOT BUILT: run `rustup target add {}`, and give Cargo a linker and a C compiler for it",
                targets[0]
            );
            continue;
        };
        let binary = crate::build_with(&[
            "--target",
            target,
            "--config",
            &format!("target.{target}.rustflags=['-Ctarget-feature=+crt-static']"),
        ]);
        let Ok(binary) = binary else {
            eprintln!("{key} is NOT BUILT: the build for {target} has failed");
            continue;
        };
        let file = folder.join(format!("windlass-linux-{}", key.to_lowercase()));
        std::fs::copy(binary, &file).with_context(|| format!("can't write {}", file.display()))?;
        println!(
            "{}: hash{key} {}",
            file.display(),
            windlass_assets::sha256_of_file(&file)?
        );
        built += 1;
    }
    ensure!(built > 0, "no agent was built");
    Ok(())
}
