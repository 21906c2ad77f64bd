//! A container that lives just long enough to read a snapshot of etcd.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;

use super::container::Container;
use super::network::service;
use super::oci::{NetworkNamespace, bind};
use super::system;
use crate::layout::{Layout, last_lines};

const NAME: &str = "scratch";

/// `etcd` is the folder of etcd's programs, on the host unless it `is_in_image`. Returns the container's last words.
pub(super) fn examine(
    layout: &Layout,
    snapshot: &Path,
    etcd: &Path,
    is_in_image: bool,
) -> Result<String> {
    let container = Container::lock(layout, NAME)?;
    container.stop()?;
    let program = if is_in_image {
        etcd
    } else {
        Path::new("/run/etcd")
    }
    .join("etcd")
    .display()
    .to_string();
    let mut description = service(
        layout,
        &[
            "/run/windlass",
            "node",
            "examine",
            &program,
            "/run/snapshot.db",
        ],
        NetworkNamespace::New,
    )?;
    // To read the snapshot, which is the operator's alone.
    description.capabilities = vec!["DAC_OVERRIDE"];
    description.mounts = vec![
        bind(&std::env::current_exe()?, "/run/windlass", false),
        bind(snapshot, "/run/snapshot.db", false),
    ];
    description
        .mounts
        .extend((!is_in_image).then(|| bind(etcd, "/run/etcd", false)));
    // An earlier run that was killed may have left its database.
    let data = layout.disks().join(NAME);
    system::remove_all(&data)?;
    std::fs::create_dir_all(&data)?;
    std::fs::set_permissions(&data, std::fs::Permissions::from_mode(0o700))?;
    description.mounts.push(bind(&data, "/run/scratch", true));
    let process = container.create(&description, Stdio::null())?;
    container.start()?;
    while process.is_alive() {
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(last_lines(&layout.console(NAME)).join(" "))
}
