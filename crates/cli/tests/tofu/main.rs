//! Promises about the clouds that OpenTofu writes to, shown with the real providers. `scripts/test --all` runs these as root.

#![cfg(target_os = "linux")]

mod eks;
mod files;
mod gce;
mod gce_account;
mod gce_ownership;

use windlass_testkit::Rig;

const PROGRAM: &str = env!("CARGO_BIN_EXE_windlass");

#[track_caller]
fn assert_settled(rig: &Rig) {
    assert_eq!(rig.windlass("update cluster").ok(), "No changes.\n");
}

/// Puts a script among the programs that commands find.
fn with_program(rig: &Rig, name: &str, script: &str) -> String {
    use std::os::unix::fs::PermissionsExt;
    std::fs::create_dir_all(rig.path("bin")).unwrap();
    std::fs::write(rig.path("bin").join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
    std::fs::set_permissions(
        rig.path("bin").join(name),
        std::fs::Permissions::from_mode(0o755),
    )
    .unwrap();
    format!(
        "{}:{}",
        rig.path("bin").display(),
        std::env::var("PATH").unwrap()
    )
}
