//! The network of a rig, and bare machines on it. They are the local provider's, with a stand-in for cloud-init as their agent.

use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;
use windlass_spec::Revision;

use super::{ADDRESS, FRONT, NETWORK};
use crate::cache::{cache, newest_image};
use crate::{Outcome, run};

/// What a cloud's image has, and that of local nodes lacks.
const TOOLS: [&str; 2] = ["curl", "mkfs.ext4"];
/// Where machines see the shared folder.
const SHARED: &str = "/mnt/windlass/discovery";

const CLOUD_INIT: &str = r#"#!/bin/bash
set -eu
cp -r SHARED/tools/* /usr/local/bin/
umount --lazy /opt/windlass/windlass /var/cache/windlass
rm /opt/windlass/windlass /etc/windlass/boot.json
variables=(AWS_ENDPOINT_URL=http://FRONT AWS_EC2_METADATA_SERVICE_ENDPOINT=http://FRONT)
systemctl set-environment "${variables[@]}"
exec systemd-run --unit=cloud-final --collect bash -c '
    systemctl stop windlass-agent
    rm /etc/systemd/system/windlass-agent.service /etc/systemd/system/multi-user.target.wants/windlass-agent.service
    systemctl daemon-reload
    exec bash SHARED/user-data/"$$(cat /etc/hostname)"'
"#;

pub(super) struct Hosts {
    program: PathBuf,
    pub id: String,
    folder: TempDir,
    agent: String,
}

impl Hosts {
    pub fn start(program: &Path) -> Self {
        let (folder, script) = (crate::scratch(), CLOUD_INIT.replace("SHARED", SHARED).replace("FRONT", FRONT));
        let shared = folder.path().join("discovery");
        for name in ["agents", "tools", "libraries", "user-data"] {
            fs::create_dir_all(shared.join(name)).expect("the folder");
        }
        fs::write(shared.join("agents/new"), script).expect("the script");
        let agent = windlass_assets::sha256_of_file(&shared.join("agents/new")).expect("its checksum");
        fs::rename(shared.join("agents/new"), shared.join("agents").join(&agent)).expect("the script");
        let copy = r#"path=$(PATH=$PATH:/usr/sbin command -v "$0"); cp -L "$path" $(ldd "$path" | grep -o '/[^ ]*') "$1/libraries/"
            printf '#!/bin/sh\nexec %s/ld-linux* --library-path %s %s/%s "$@"\n' "$2" "$2" "$2" "$0" > "$1/tools/$0"; chmod 755 "$1/tools/$0""#;
        for tool in TOOLS {
            run(Command::new("sh").args(["-ec", copy, tool]).arg(&shared).arg(format!("{SHARED}/libraries")), "").ok();
        }
        let hosts = Self { program: program.into(), id: Revision::of(&folder.path()).to_string(), folder, agent };
        let origin = json!({ "store": hosts.folder.path(), "name": "hosts" });
        let stock = json!({ "owner": { "user": 0, "group": 0 }, "origin": origin, "image_archive": newest_image(), "cache": cache().root(), "programs": [] });
        hosts.step(json!({ "MakeFolder": stock }));
        for name in ["cache", "dumps"] {
            fs::create_dir_all(hosts.home().join(name)).expect("the folder");
        }
        hosts.step(json!({ "StartNetwork": Self::network() }));
        hosts
    }

    fn network() -> Value {
        json!({ "nodes": NETWORK, "pods": "100.96.0.0/11", "services": "100.64.0.0/13", "nonMasquerade": "100.64.0.0/10", "dnsDomain": "", "nodePrefix": 24 })
    }

    fn home(&self) -> PathBuf {
        Path::new("/var/lib/windlass/clusters").join(&self.id)
    }

    fn step(&self, operation: Value) {
        let mut command = Command::new(&self.program);
        let mut child =
            command.args(["local", "step"]).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().expect("the step");
        let mut input = child.stdin.take().expect("its input");
        writeln!(input, "{}", json!({ "Cluster": [self.id, operation] })).expect("the request");
        assert!(child.wait().expect("its end").success() || std::thread::panicking(), "{operation}");
    }

    /// The folder in `/proc` of a container's first process.
    pub fn process(&self, container: &str) -> PathBuf {
        let record =
            fs::read(format!("/run/windlass/{}/containers/{container}/run.json", self.id)).expect("its record");
        Path::new("/proc")
            .join(serde_json::from_slice::<Value>(&record).expect("JSON")["data"]["process"]["pid"].to_string())
    }

    pub fn boot(&self, name: &str, address: Ipv4Addr, user_data: &[u8]) {
        assert_ne!(address.to_string(), ADDRESS);
        fs::write(self.folder.path().join("discovery/user-data").join(name), user_data).expect("the user data");
        // A machine gets the address after the last one's.
        let last = json!({ "format": 1, "windlass": "", "data": Ipv4Addr::from_bits(address.to_bits() - 1) });
        fs::write(self.home().join("last-address.json"), last.to_string()).expect("the address");
        let (instance, source) = (
            json!({ "name": name, "group": "", "role": "Node" }),
            json!({ "state": self.folder.path(), "agent": self.agent }),
        );
        self.step(json!({ "StartMachine": { "instance": instance, "network": Self::network(), "source": source, "anew": true, "backups": "" } }));
    }

    pub fn end(&self, name: &str) {
        self.step(json!({ "RemoveMachine": { "name": name } }));
    }

    pub fn on(&self, name: &str, script: &str) -> Outcome {
        run(Command::new(&self.program).args(["local", "exec", &self.id, name, "--", "bash", "-euc", script]), "")
    }

    pub fn disk_file(&self, volume: &str) -> PathBuf {
        self.folder.path().join(volume)
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.step(json!("RemoveFolder"));
    }
}
