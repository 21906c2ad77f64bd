//! A host with a kernel of its own, under user-mode Linux. It has cgroup v2, whatever the machine
//! that runs the tests has.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use windlass_assets::Cache;
use windlass_spec::Revision;

use super::{ADDRESS, Metal};
use crate::cache::cache;
use crate::{Outcome, eventually, run};

const RECIPE: &str = include_str!("image.sh");

/// A running virtual machine, which is switched off when this is dropped.
pub struct VirtualMachine {
    process: Child,
    scratch: TempDir,
    /// The fields of a `Cluster` that installs containerd 2 and its runc from the test's mirror.
    pub spec: Value,
}

/// Returns the directory of a bare host's files, which is built once. Its subdirectory `unpacked`
/// has the kernel, the binaries and the machine's disk.
fn root() -> PathBuf {
    let archive = super::image();
    let root = cache().root().join(format!(
        "hosts/virtual-machine-{}",
        Revision::of(&(&archive, RECIPE))
    ));
    let _cache_lock = crate::block_on(Cache::lock_entry(&root));
    if !root.exists() {
        let script = r#"rm -rf "$1.partial"; mkdir "$1.partial"; cd "$1.partial"
            tar -xf "$0" --numeric-owner; cp -L /etc/resolv.conf /etc/hosts etc/
            chroot . bash -c "$2"; chmod 755 .
            mkfs.ext4 -q -F -d . "$1.disk" 8G; mv "$1.disk" unpacked/disk; chmod 700 .; mv "$1.partial" "$1""#;
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "--pid", "--fork", "sh", "-ec", script])
            .arg(&archive)
            .arg(&root)
            .arg(RECIPE);
        run(&mut command, "").ok();
    }
    root
}

fn version_of(unpacked: &Path, package: &str) -> String {
    fs::read_to_string(unpacked.join(format!("{package}.version")))
        .expect("its version")
        .trim()
        .into()
}

impl Metal {
    /// Downloads what a virtual machine needs. Call it before [`Metal::start`], whose network has
    /// no way out.
    pub fn prepare_virtual_machine(binary: impl AsRef<Path>) {
        drop(crate::Rig::new(binary, "warm"));
        root();
    }

    /// Boots one more host. Its kernel has no packet filter, so it reaches Services through the
    /// kube-proxy of the host named `services_via`.
    pub fn boot_virtual_machine(&mut self, name: &str, services_via: &str) -> VirtualMachine {
        self.names.push(name.into());
        self.configure_ssh("");
        let root = root();
        let unpacked = root.join("unpacked");
        let containerd = version_of(&unpacked, "containerd");
        let runc = version_of(&unpacked, "runc");
        self.mirror
            .add_containerd(&containerd, &unpacked.join("usr/bin"));
        self.mirror.add_runc(&runc, &unpacked.join("usr/sbin/runc"));

        let scratch = crate::scratch();
        let key = fs::read_to_string(self.rig.path("key.pub")).expect("the operator's key");
        let console = File::create(scratch.path().join("console")).expect("the console's file");
        let process = Command::new("unshare")
            .args([
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "bash",
                "-c",
                include_str!("boot.sh"),
                "boot.sh",
            ])
            .arg(&root)
            .arg(scratch.path())
            .arg(format!("NAME={name}"))
            .arg(format!("ADDRESS={}", self.address(name)))
            .arg(format!("GATEWAY={ADDRESS}"))
            .arg(format!("SERVICES_VIA={}", self.address(services_via)))
            .arg(format!(
                "SSH_KEY={}",
                key.split(' ').nth(1).expect("the key's text")
            ))
            .stdin(Stdio::null())
            .stdout(console.try_clone().expect("the console's file"))
            .stderr(console)
            .spawn()
            .expect("the virtual machine");
        let spec = json!({ "containerd": { "version": containerd, "runc": { "version": runc } } });
        let machine = VirtualMachine {
            process,
            scratch,
            spec,
        };
        eventually(|| {
            self.over_ssh(name, "systemctl is-active multi-user.target")
                .result()
        });
        machine
    }

    /// Runs a shell script on a host, as root.
    pub fn over_ssh(&self, name: &str, script: &str) -> Outcome {
        let mut ssh = self.rig.command(self.rig.path("bin/ssh"));
        run(
            ssh.args([
                "-o",
                "ConnectTimeout=5",
                &format!("root@{name}"),
                "bash",
                "-eu",
            ]),
            script,
        )
    }
}

impl Drop for VirtualMachine {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let console = fs::read(self.scratch.path().join("console")).unwrap_or_default();
            let end = &console[console.len().saturating_sub(3000)..];
            eprintln!(
                "the virtual machine's console ends with:\n{}",
                String::from_utf8_lossy(end)
            );
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
