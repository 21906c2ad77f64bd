//! A container that lives just long enough to read a snapshot of etcd.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, bail};
use windlass_protocol::Contents;

use super::container::Container;
use super::network::service_spec;
use super::oci::{NetworkNamespace, bind};
use super::system;
use crate::layout::{Layout, last_lines};
use crate::reply::Reply;

const NAME: &str = "scratch";
const ETCD_MOUNT: &str = "/run/etcd";

/// Restores the snapshot in a container with no network, and returns what it holds. `etcd` is the
/// folder of etcd's binaries. It is on the host, unless `is_in_image` is set.
pub(super) fn examine(
    layout: &Layout,
    snapshot: &Path,
    etcd: &Path,
    is_in_image: bool,
) -> Result<Contents> {
    let container = Container::lock(layout, NAME)?;
    container.stop()?;
    let etcd_folder = if is_in_image {
        etcd
    } else {
        Path::new(ETCD_MOUNT)
    };
    let etcd_binary = etcd_folder.join("etcd").display().to_string();
    let command = [
        "/run/windlass",
        "local",
        "examine",
        &etcd_binary,
        "/run/snapshot.db",
    ];
    let mut spec = service_spec(layout, &command, NetworkNamespace::New)?;
    // The snapshot is readable only by the operator, so root in the container needs this capability
    // to read it.
    spec.capabilities = vec!["DAC_OVERRIDE"];
    spec.mounts = vec![
        bind(&std::env::current_exe()?, "/run/windlass", false),
        bind(snapshot, "/run/snapshot.db", false),
    ];
    if !is_in_image {
        spec.mounts.push(bind(etcd, ETCD_MOUNT, false));
    }
    // An earlier run that was killed may have left its database.
    let data = layout.disks().join(NAME);
    system::remove_all(&data)?;
    fs::create_dir_all(&data)?;
    fs::set_permissions(&data, Permissions::from_mode(0o700))?;
    spec.mounts.push(bind(&data, "/run/scratch", true));

    let process = container.create(&spec, Stdio::null())?;
    container.start()?;
    while process.is_alive() {
        system::pause_briefly();
    }
    let console = last_lines(&layout.console(NAME));
    match console.iter().rev().find_map(|line| Reply::parse(line)) {
        Some(Reply::Examined(contents)) => Ok(contents),
        Some(Reply::Failed(failure)) => Err(failure.into_error()),
        Some(Reply::Started | Reply::Progress(_)) | None => bail!("{}", console.join(" ")),
    }
}
