//! Boots the machines of a mocked cloud, with a stand-in for cloud-init.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use crate::cache::newest_image;
use crate::run;
use crate::test_network::{SHARED, TestNetwork};

/// A cloud's image has these tools, and the image of local nodes does not.
const TOOLS: [&str; 2] = ["curl", "mkfs.ext4"];

/// The script that a machine runs in the agent's place. It removes what the local provider has set
/// up, and then runs the machine's user data. `SHARED` and `VARIABLES` are placeholders.
const CLOUD_INIT: &str = r#"#!/bin/bash
set -eu
cp -r SHARED/tools/* /usr/local/bin/
umount --lazy /opt/windlass/windlass /var/cache/windlass
rm /opt/windlass/windlass /etc/windlass/boot.json
systemctl set-environment VARIABLES
exec systemd-run --unit=cloud-final --collect bash -c '
    systemctl stop windlass-agent
    rm /etc/systemd/system/windlass-agent.service /etc/systemd/system/multi-user.target.wants/windlass-agent.service
    systemctl daemon-reload
    exec bash SHARED/user-data/"$$(cat /etc/hostname)"'
"#;

/// Creates the network, with no machine yet. `binary` is the path of `windlass`. Every service on
/// the machines gets the environment `variables`.
pub(super) fn start(binary: &Path, variables: &[(&str, String)]) -> TestNetwork {
    let variables: Vec<String> = variables
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    let network = TestNetwork::start(
        binary,
        &newest_image(),
        &CLOUD_INIT
            .replace("SHARED", SHARED)
            .replace("VARIABLES", &variables.join(" ")),
    );
    for name in ["tools", "libraries", "user-data"] {
        fs::create_dir_all(network.shared().join(name)).expect("the folder");
    }
    let copy = r#"path=$(PATH=$PATH:/usr/sbin command -v "$0"); cp -L "$path" $(ldd "$path" | grep -o '/[^ ]*') "$1/libraries/"
        printf '#!/bin/sh\nexec %s/ld-linux* --library-path %s %s/%s "$@"\n' "$2" "$2" "$2" "$0" > "$1/tools/$0"; chmod 755 "$1/tools/$0""#;
    for tool in TOOLS {
        run(
            Command::new("sh")
                .args(["-ec", copy, tool])
                .arg(network.shared())
                .arg(format!("{SHARED}/libraries")),
            "",
        )
        .ok();
    }
    network
}

pub(super) fn boot(network: &TestNetwork, name: &str, address: Ipv4Addr, user_data: &[u8]) {
    fs::write(network.shared().join("user-data").join(name), user_data).expect("the user data");
    network.boot(name, address, true);
}
