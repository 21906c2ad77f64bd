//! Makes a mocked cloud's resources real: each instance gets a container, each attached etcd volume
//! a loop device, and the load balancer a port.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use windlass_protocol::{HEALTH_PORT, PUBLIC_PORT};

use super::hosts;
use crate::run;
use crate::test_network::TestNetwork;

const DISK_BYTES: u64 = 2 << 30;

pub(super) struct Machines {
    pub hosts: Arc<TestNetwork>,
    /// The address of each running machine, by name. An instance whose address has changed is a new
    /// machine.
    pub running: HashMap<String, Value>,
    /// The loop device of each volume.
    pub devices: HashMap<String, String>,
    /// The addresses behind the load balancer.
    pub targets: Arc<Mutex<Vec<String>>>,
}

impl Machines {
    /// Starts and terminates machines, and attaches disks, to match the mock's account.
    pub fn follow(&mut self, account: &Value) {
        let instances = &account["instances"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        // Old machines are terminated first, so that two machines never share a disk.
        self.running
            .extract_if(|name, address| instances[name]["address"] != *address)
            .for_each(|(name, _)| self.hosts.terminate(&name));
        for (name, instance) in
            instances
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(name, instance)| {
                    self.running
                        .insert((*name).clone(), instance["address"].clone())
                        .is_none()
                })
        {
            let user_data = BASE64_STANDARD
                .decode(text(&instance["userData"]))
                .expect("Base64");
            hosts::boot(
                &self.hosts,
                name,
                text(&instance["address"]).parse().expect("an address"),
                &user_data,
            );
        }
        let volumes = account["volumes"].as_object().into_iter().flatten();
        for (name, volume) in
            volumes.filter(|(_, volume)| self.running.contains_key(&text(&volume["instance"])))
        {
            let node = self
                .hosts
                .process(&format!("node-{}", text(&volume["instance"])))
                .join(format!("root{}", text(&volume["device"])));
            if !node.exists()
                && ["windlass/etcd-member", "windlass-etcd-member"]
                    .iter()
                    .any(|key| volume["tags"][key].is_string())
            {
                node.parent()
                    .into_iter()
                    .try_for_each(std::fs::create_dir_all)
                    .expect("its folder");
                let device = self.devices.entry(name.clone()).or_insert_with(|| {
                    File::create(self.hosts.folder.path().join(name))
                        .and_then(|file| file.set_len(DISK_BYTES))
                        .expect("the disk");
                    run(
                        Command::new("losetup")
                            .args(["--find", "--show"])
                            .arg(self.hosts.folder.path().join(name)),
                        "",
                    )
                    .ok()
                    .trim()
                    .into()
                });
                mknodat(
                    CWD,
                    &node,
                    FileType::BlockDevice,
                    Mode::RWXU,
                    std::fs::metadata(device).expect("the device").rdev(),
                )
                .expect("its node");
            }
        }
        let behind = account["targetGroups"]
            .as_object()
            .into_iter()
            .flatten()
            .flat_map(|(_, members)| members.as_array().into_iter().flatten());
        *self.targets.lock().expect("the targets") = behind
            .map(|name| text(&instances[text(name)]["address"]))
            .filter(|address| !address.is_empty())
            .collect();
    }
}

impl Drop for Machines {
    fn drop(&mut self) {
        self.running
            .keys()
            .for_each(|name| self.hosts.terminate(name));
        for device in self.devices.values() {
            run(Command::new("losetup").args(["--detach", device]), "");
        }
    }
}

/// Passes each connection to a target whose health port answers.
pub(super) async fn balance(listener: TcpListener, targets: Arc<Mutex<Vec<String>>>) {
    while let Ok((mut client, _)) = listener.accept().await {
        let targets = targets.lock().expect("the targets").clone();
        tokio::spawn(async move {
            for target in targets {
                if let Ok(Ok(_)) = tokio::time::timeout(
                    Duration::from_secs(1),
                    TcpStream::connect((&*target, HEALTH_PORT)),
                )
                .await
                {
                    return tokio::io::copy_bidirectional(
                        &mut client,
                        &mut TcpStream::connect((&*target, PUBLIC_PORT)).await?,
                    )
                    .await
                    .map(drop);
                }
            }
            Ok(())
        });
    }
}
