//! An isolated network with bare machines on it. The local provider creates both, but the machines
//! run a test's script instead of the agent.

use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};
use tempfile::TempDir;
use windlass_spec::Revision;

use crate::cache::cache;
use crate::{Outcome, run};

/// The network's range, which is that of a default cluster's VPC.
const NETWORK: &str = "172.20.0.0/16";
/// The test's own address on the network, where its mocks listen.
pub const ADDRESS: &str = "172.20.0.1";
/// Where the machines see [`TestNetwork::shared`].
pub(crate) const SHARED: &str = "/mnt/windlass/discovery";

pub(crate) struct TestNetwork {
    /// The `windlass` binary.
    binary: PathBuf,
    /// The cluster id under which the local provider runs the network and the machines.
    pub id: String,
    pub folder: TempDir,
    /// The checksum of the script that the machines run as their agent.
    agent_checksum: String,
}

/// While this guard lives, the thread that created it is in the test network, and so is every
/// process that the thread starts.
pub(crate) struct NamespaceGuard(File);

pub(crate) fn enter(network: &File) {
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))
        .expect("the network");
}

impl Drop for NamespaceGuard {
    fn drop(&mut self) {
        enter(&self.0);
    }
}

impl TestNetwork {
    /// Creates the network. Its machines will boot from the archive `image`, and run `script` in
    /// the agent's place.
    pub fn start(binary: &Path, image: &Path, script: &str) -> Self {
        let folder = crate::scratch();
        let agents = folder.path().join("discovery/agents");
        let agent_checksum = windlass_assets::sha256(script);
        fs::create_dir_all(&agents)
            .and_then(|()| fs::write(agents.join(&agent_checksum), script))
            .expect("the script");
        let network = Self {
            binary: binary.into(),
            id: Revision::of(&folder.path()).to_string(),
            folder,
            agent_checksum,
        };
        let origin = json!({ "store": network.folder.path(), "name": "hosts" });
        let contents = json!({ "owner": { "user": 0, "group": 0 }, "origin": origin, "image_archive": image, "cache": cache().root(), "programs": [] });
        network.step(json!({ "CreateFolder": contents }));
        for name in ["cache", "dumps"] {
            fs::create_dir_all(network.home().join(name)).expect("the folder");
        }
        network.step(json!({ "StartNetwork": Self::network() }));
        network
    }

    pub fn enter_namespace(&self) -> NamespaceGuard {
        let guard = NamespaceGuard(File::open("/proc/thread-self/ns/net").expect("our network"));
        enter(&File::open(self.process("network").join("ns/net")).expect("the rig's network"));
        run(Command::new("ip").args(["link", "set", "lo", "up"]), "").ok();
        guard
    }

    fn network() -> Value {
        json!({ "nodes": NETWORK, "pods": "100.96.0.0/11", "services": "100.64.0.0/13", "nonMasquerade": "100.64.0.0/10", "dnsDomain": "", "nodePrefix": 24 })
    }

    /// Returns the local provider's folder for this network, which has the machines' disks.
    pub fn home(&self) -> PathBuf {
        Path::new("/var/lib/windlass/clusters").join(&self.id)
    }

    /// Returns a folder that the test writes, and that every machine can read.
    pub fn shared(&self) -> PathBuf {
        self.folder.path().join("discovery")
    }

    /// Asks the local provider's privileged helper to carry out one operation.
    fn step(&self, operation: Value) {
        let mut command = Command::new(&self.binary);
        let mut child = command
            .args(["local", "step"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .expect("the step");
        let mut input = child.stdin.take().expect("its input");
        writeln!(input, "{}", json!({ "Cluster": [self.id, operation] })).expect("the request");
        assert!(
            child.wait().expect("its end").success() || std::thread::panicking(),
            "{operation}"
        );
    }

    /// The folder in `/proc` of a container's first process.
    pub fn process(&self, container: &str) -> PathBuf {
        let record = fs::read(format!(
            "/run/windlass/{}/containers/{container}/run.json",
            self.id
        ))
        .expect("its record");
        Path::new("/proc").join(
            serde_json::from_slice::<Value>(&record).expect("JSON")["data"]["process"]["pid"]
                .to_string(),
        )
    }

    /// Boots a machine. It keeps the disk of its last boot, unless `anew` is set.
    pub fn boot(&self, name: &str, address: Ipv4Addr, anew: bool) {
        assert_ne!(address.to_string(), ADDRESS);
        // The local provider gives a machine the address after the last one that it gave out, so
        // this records the address before the wanted one.
        let last = json!({ "format": 1, "windlass": "", "data": Ipv4Addr::from_bits(address.to_bits() - 1) });
        fs::write(self.home().join("last-address.json"), last.to_string()).expect("the address");
        let instance = json!({ "name": name, "group": "", "role": "Node" });
        let source = json!({ "state": self.folder.path(), "agent": self.agent_checksum });
        self.step(json!({ "StartMachine": { "instance": instance, "network": Self::network(), "source": source, "anew": anew, "backups": "" } }));
    }

    pub fn terminate(&self, name: &str) {
        self.step(json!({ "RemoveMachine": { "name": name } }));
    }

    pub fn on(&self, name: &str, script: &str) -> Outcome {
        run(
            Command::new(&self.binary).args([
                "local", "exec", &self.id, name, "--", "bash", "-euc", script,
            ]),
            "",
        )
    }
}

impl Drop for TestNetwork {
    fn drop(&mut self) {
        self.step(json!("RemoveFolder"));
    }
}
