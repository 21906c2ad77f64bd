//! A stand-in for a user's machine: a network namespace with no way out, and an `/etc` with users
//! of its own.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::process::Command;

use rustix::thread::UnshareFlags;

use crate::run;

/// The id of a user who may use sudo without a password.
pub const SUDOER: u32 = 61001;
/// The id of a user who may not use sudo.
pub const NO_SUDO: u32 = 61002;
/// The address of a web server in the sandbox, which is outside any cluster there. It is from a
/// range that is reserved for documentation.
pub const OUTSIDE: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 7);
/// The sandbox's resolver answers this name with [`OUTSIDE`]. The resolver is on loopback, as a
/// desktop's is.
pub const OUTSIDE_NAME: &str = "outside.test";

/// Runs `test` on a thread whose commands see the sandbox. IP forwarding is off there, and must
/// still be off afterwards.
pub fn in_sandbox(test: impl FnOnce() + Send) {
    let scratch = crate::scratch();
    let sandboxed = || {
        // SAFETY: only unsharing the file table can break Rust's guarantees.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET) }
            .expect("namespaces");
        let script = format!(
            "mount --make-rprivate /
             mkdir upper work
             mount -t overlay overlay -o lowerdir=/etc,upperdir=$PWD/upper,workdir=$PWD/work /etc
             ip link set lo up
             ip address add {OUTSIDE} dev lo
             echo 0 > /proc/sys/net/ipv4/ip_forward
             rm -f /etc/resolv.conf
             echo 'nameserver 127.0.0.53' > /etc/resolv.conf
             echo 'windlass-sudoer ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/windlass-test"
        );
        run(
            Command::new("sh")
                .args(["-euc", &script])
                .current_dir(scratch.path()),
            "",
        )
        .ok();
        for (name, id) in [("windlass-sudoer", SUDOER), ("windlass-plain", NO_SUDO)] {
            for (file, line) in [
                ("/etc/passwd", format!("{name}:x:{id}:{id}::/:/bin/sh")),
                ("/etc/shadow", format!("{name}:*:20000::::::")),
            ] {
                File::options()
                    .append(true)
                    .open(file)
                    .and_then(|mut file| writeln!(file, "{line}"))
                    .expect("a user");
            }
        }
        serve_outside();
        test();
        assert_eq!(
            fs::read_to_string("/proc/sys/net/ipv4/ip_forward").expect("the sysctl"),
            "0\n"
        );
    };
    if let Err(panic) = std::thread::scope(|scope| scope.spawn(sandboxed).join()) {
        std::panic::resume_unwind(panic);
    }
}

fn serve_outside() {
    let web = TcpListener::bind((OUTSIDE, 80)).expect("the web server's port");
    std::thread::spawn(move || {
        for mut stream in web.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ = write!(stream, "HTTP/1.0 200 OK\r\n\r\noutside");
        }
    });
    let resolver = UdpSocket::bind("127.0.0.53:53").expect("the resolver's port");
    std::thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((_, client)) = resolver.recv_from(&mut query) {
            let _ = resolver.send_to(&answer(&query), client);
        }
    });
}

/// Answers a DNS query. Only [`OUTSIDE_NAME`] exists.
fn answer(query: &[u8; 512]) -> Vec<u8> {
    let name_end = 12
        + query[12..500]
            .iter()
            .position(|byte| *byte == 0)
            .unwrap_or(0);
    let is_known = query[12..name_end] == *b"\x07outside\x04test";
    let wants_address = query[name_end + 2] == 1;
    let header = [
        query[0],
        query[1],
        0x81,
        if is_known { 0x80 } else { 0x83 },
        0,
        1,
        0,
        u8::from(is_known && wants_address),
        0,
        0,
        0,
        0,
    ];
    let record = [
        &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 30, 0, 4][..],
        &OUTSIDE.octets(),
    ]
    .concat();
    [
        &header[..],
        &query[12..name_end + 5],
        if is_known && wants_address {
            &record
        } else {
            &[]
        },
    ]
    .concat()
}
