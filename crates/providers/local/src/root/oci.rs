//! A container's OCI runtime spec, as runc reads it.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::system::PATH;
use super::toolbox::host_path;

/// The kernel's capabilities, in the order of their numbers.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";
/// A machine gets none of these, because the clock and the audit system are the host's.
const WITHHELD: [&str; 3] = ["SYS_TIME", "AUDIT_CONTROL", "AUDIT_READ"];

/// Returns a machine's capabilities. `host` is the bit set of the capabilities that this process
/// may have, and asking runc for any other would fail.
pub(super) fn machine_capabilities(host: u64) -> Vec<&'static str> {
    let held = CAPABILITIES
        .split_whitespace()
        .enumerate()
        .filter(|(number, _)| host >> number & 1 == 1);
    held.map(|(_, name)| name)
        .filter(|name| !WITHHELD.contains(name))
        .collect()
}

pub(super) enum NetworkNamespace {
    New,
    Join(PathBuf),
    Host,
}

pub(super) struct ContainerSpec {
    pub root: PathBuf,
    pub command: Vec<String>,
    pub capabilities: Vec<&'static str>,
    pub network: NetworkNamespace,
    /// The mounts other than `/proc`, `/dev` and `/run`.
    pub mounts: Vec<Value>,
    /// Only a machine has a host name, so this also says whether the container is a machine. A
    /// machine gets a writable root, its own cgroups and every device.
    pub hostname: Option<String>,
    /// Whether the container gets a smaller share of a busy CPU. Workers do, because all of them
    /// depend on the control plane.
    pub has_low_priority: bool,
}

pub(super) fn bind(source: &Path, destination: &str, writable: bool) -> Value {
    json!({ "destination": destination, "type": "bind", "source": host_path(source), "options": ["bind", if writable { "rw" } else { "ro" }] })
}

/// Describes the mount of a file system that has no source, such as `proc` or `tmpfs`.
pub(super) fn virtual_mount(kind: &str, destination: &str, options: &str) -> Value {
    json!({ "destination": destination, "type": kind, "source": kind, "options": options.split(',').collect::<Vec<_>>() })
}

impl ContainerSpec {
    /// Returns runc's `config.json`. `open_files` is the container's limit on open files.
    pub fn to_json(&self, cgroups_path: &str, open_files: u64) -> Value {
        let is_machine = self.hostname.is_some();
        let mut mounts = vec![
            virtual_mount("proc", "/proc", "nosuid,noexec,nodev"),
            virtual_mount("tmpfs", "/dev", "nosuid,mode=755,size=65536k"),
            virtual_mount(
                "devpts",
                "/dev/pts",
                "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5",
            ),
            virtual_mount("tmpfs", "/run", "nosuid,nodev,mode=755"),
        ];
        let mut namespaces = ["pid", "mount", "ipc", "uts"]
            .map(|kind| json!({ "type": kind }))
            .to_vec();
        if is_machine {
            mounts.extend([
                virtual_mount("tmpfs", "/dev/shm", "nosuid,nodev,mode=1777"),
                virtual_mount("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
                virtual_mount("sysfs", "/sys", "nosuid,noexec,nodev,ro"),
                virtual_mount("cgroup", "/sys/fs/cgroup", "nosuid,noexec,nodev,rw"),
            ]);
            namespaces.push(json!({ "type": "cgroup" }));
        }
        mounts.extend(self.mounts.iter().cloned());
        match &self.network {
            NetworkNamespace::New => namespaces.push(json!({ "type": "network" })),
            NetworkNamespace::Join(path) => {
                namespaces.push(json!({ "type": "network", "path": path }))
            }
            NetworkNamespace::Host => {}
        }
        let device = |path: &str, major: u32, minor: u32| json!({ "path": path, "type": "c", "major": major, "minor": minor, "fileMode": 0o666 });
        let tun = json!({ "allow": true, "type": "c", "major": 10, "minor": 200, "access": "rwm" });
        let all = json!({ "allow": is_machine, "access": "rwm" });
        let capabilities: Vec<String> = self
            .capabilities
            .iter()
            .map(|name| format!("CAP_{name}"))
            .collect();
        json!({
            "ociVersion": "1.0.2",
            "hostname": self.hostname.as_deref().unwrap_or("windlass"),
            "root": { "path": host_path(&self.root), "readonly": !is_machine },
            "process": {
                "args": self.command,
                "cwd": "/",
                "user": { "uid": 0, "gid": 0 },
                "env": [format!("PATH={}:{PATH}", windlass_protocol::paths::BIN), "HOME=/root", "container=windlass"],
                "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
                "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files }],
                "noNewPrivileges": !is_machine,
            },
            "mounts": mounts,
            // The host's systemd waits only five seconds for the scope at shutdown, because a
            // container's init ignores the signal with which systemd stops a scope.
            "annotations": {
                "org.systemd.property.TimeoutStopUSec": "uint64 5000000",
                "org.systemd.property.CollectMode": "'inactive-or-failed'",
            },
            "linux": {
                "cgroupsPath": cgroups_path,
                "namespaces": namespaces,
                // kubelet insists on a /dev/kmsg. It gets the null device, because the kernel's log
                // is the host's.
                "devices": [device("/dev/kmsg", 1, 3), device("/dev/net/tun", 10, 200), device("/dev/fuse", 10, 229)],
                "resources": { "devices": if is_machine { vec![all] } else { vec![all, tun] }, "cpu": self.has_low_priority.then(|| json!({ "shares": 256 })) },
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_asks_only_for_what_the_host_has() {
        let capabilities = machine_capabilities(0x1ff_feff_ffff);
        assert!(
            capabilities.contains(&"SYS_ADMIN") && capabilities.contains(&"CHECKPOINT_RESTORE")
        );
        assert!(!capabilities.contains(&"SYS_RESOURCE") && !capabilities.contains(&"SYS_TIME"));
        let machine = ContainerSpec {
            root: "/root".into(),
            command: vec!["init".into()],
            capabilities,
            network: NetworkNamespace::New,
            mounts: vec![bind(Path::new("/a"), "/b", false)],
            hostname: Some("node".into()),
            has_low_priority: true,
        };
        let spec: oci_spec::runtime::Spec =
            serde_json::from_value(machine.to_json("path", 1024)).unwrap();
        assert_eq!(
            spec.linux()
                .as_ref()
                .unwrap()
                .namespaces()
                .as_ref()
                .unwrap()
                .len(),
            6
        );
    }
}
