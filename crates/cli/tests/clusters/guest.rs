//! A local cluster as a guest on its host: it needs sudo only to start, and changes no setting.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};

use serde_json::json;
use windlass_testkit::{OUTSIDE, OUTSIDE_NAME, Rig, SUDOER, eventually, host, in_sandbox, run};

use crate::rig;

/// This address stands in for a cloud's metadata service and resolver. It exists only in the
/// sandbox, and no cloud uses it.
const LINK_LOCAL: &str = "169.254.77.7";

#[test]
#[ignore = "needs root: see scripts/test"]
fn the_quick_start_works_for_a_sudoer_and_pods_get_out_without_forwarding() {
    let rig = rig("local").as_user(SUDOER);
    // The cluster is not isolated, but it runs in a network namespace that has no way out itself.
    in_sandbox(move || {
        let settings = host::Settings::read();
        let mut up = rig.bare("up --yes");
        up.env("KOPS_STATE_STORE", "s3://production")
            .env("KOPS_CLUSTER_NAME", "production");
        // A process group stands in for a terminal. It is killed afterwards, and the cluster must
        // survive that.
        let mut terminal = up.process_group(0).spawn().unwrap();
        assert!(terminal.wait().unwrap().success());
        host::kill(&mut terminal, true);

        // From here on, the user may not use sudo.
        let rule = "/etc/sudoers.d/windlass-test";
        std::fs::rename(rule, format!("{rule}.off")).unwrap();
        let without_sudo = std::panic::catch_unwind(|| {
            assert_eq!(
                rig.kubectl("get nodes --no-headers")
                    .ok()
                    .matches(" Ready ")
                    .count(),
                3
            );
            assert_eq!(run(&mut rig.bare("up --yes"), "").ok(), "No changes.\n");
            run(&mut rig.bare("validate cluster"), "").ok();
            rig.load_busybox();
        });
        std::fs::rename(format!("{rule}.off"), rule).unwrap();
        without_sudo.unwrap();

        rig.deploy("web", 1, json!({}));
        assert_eq!(
            eventually(|| rig
                .fetch_from("web", &format!("http://{OUTSIDE_NAME}"))
                .result()),
            "outside"
        );
        assert_eq!(rig.on("nodes-1", "id -u").ok(), "0\n");
        settings.assert_unchanged();
        let foreign = run(
            rig.command("find")
                .args([".local", ".kube", "!", "-user", &SUDOER.to_string()]),
            "",
        )
        .ok();
        assert_eq!(foreign, "", "these are not the user's");

        assert!(
            rig.windlass("up --isolated --yes")
                .ok()
                .contains("delete  egress")
        );
        rig.fetch_from("web", &format!("http://{OUTSIDE}"))
            .fails_with(&["unreachable"]);
        rig.windlass("up --isolated=false --yes").ok();
        assert_eq!(
            rig.fetch_from("web", &format!("http://{OUTSIDE}")).ok(),
            "outside"
        );

        assert_link_local_range_is_blocked(&rig);

        let id = rig.id();
        rig.windlass("delete cluster --yes").ok();
        assert_eq!(host::traces(&id), [""; 0]);
    });
}

fn assert_link_local_range_is_blocked(rig: &Rig) {
    let dns_queries = serve_on_link_local_address();
    let fetch_credentials = || rig.fetch_from("web", &format!("http://{LINK_LOCAL}"));
    fetch_credentials().fails_with(&["unreachable"]);
    rig.on("nodes-1", &format!("exec 3<>/dev/tcp/{LINK_LOCAL}/80"))
        .fails_with(&["unreachable"]);

    fs::write("/etc/resolv.conf", format!("nameserver {LINK_LOCAL}\n")).unwrap();
    eventually(|| {
        let answer = rig
            .on("nodes-1", &format!("getent hosts {OUTSIDE_NAME}"))
            .result()?;
        let is_from_new_resolver =
            answer.contains(&OUTSIDE.to_string()) && dns_queries.try_recv().is_ok();
        if is_from_new_resolver {
            Ok(())
        } else {
            Err(answer)
        }
    });

    // Without the table and its copy, the cluster is as the first release started it. The stand-in
    // then answers.
    let containers = format!("/run/windlass/{}/containers", rig.id());
    let pid_of =
        |container: &str| fs::read_to_string(format!("{containers}/{container}/pid")).unwrap();
    let egress = pid_of("egress");
    let mut in_cluster_network = Command::new("nsenter");
    in_cluster_network.args(["--net", "--mount", "--target", pid_of("network").trim()]);
    run(
        in_cluster_network.args(["/usr/sbin/nft", "delete table ip metadata"]),
        "",
    )
    .ok();
    fs::remove_file(format!("{containers}/egress/firewall.nft")).unwrap();
    assert_eq!(fetch_credentials().ok(), "credentials");

    assert!(rig.windlass("up --yes").ok().contains("link-local"));
    fetch_credentials().fails_with(&["unreachable"]);
    assert_eq!(
        pid_of("egress"),
        egress,
        "a restart of slirp4netns would cut the pods' connections"
    );
    assert_eq!(
        rig.fetch_from("web", &format!("http://{OUTSIDE}")).ok(),
        "outside"
    );
}

/// Starts a web server, and a relay to the sandbox's resolver. The channel gets a message for each
/// DNS query.
fn serve_on_link_local_address() -> Receiver<()> {
    run(
        Command::new("ip").args(["address", "add", LINK_LOCAL, "dev", "lo"]),
        "",
    )
    .ok();
    let web = TcpListener::bind((LINK_LOCAL, 80)).unwrap();
    std::thread::spawn(move || {
        for mut stream in web.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ = write!(stream, "HTTP/1.0 200 OK\r\n\r\ncredentials");
        }
    });

    let relay = UdpSocket::bind((LINK_LOCAL, 53)).unwrap();
    let resolver = UdpSocket::bind("127.0.0.1:0").unwrap();
    resolver.connect("127.0.0.53:53").unwrap();
    let (sender, queries) = channel();
    std::thread::spawn(move || {
        let mut message = [0; 512];
        while let Ok((length, client)) = relay.recv_from(&mut message) {
            let _ = sender.send(());
            resolver.send(&message[..length]).unwrap();
            let length = resolver.recv(&mut message).unwrap();
            relay.send_to(&message[..length], client).unwrap();
        }
    });
    queries
}
