//! The command's way to the API: through its SSH connections, since hosts may be behind a jump host.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use windlass_node::API_PORT;

use crate::fleet::{Fleet, Host};
use crate::script::Script;
use crate::shell::locked;

/// By cluster id.
static PORTS: Mutex<BTreeMap<String, u16>> = Mutex::new(BTreeMap::new());
const ATTEMPT: Duration = Duration::from_secs(2);

impl Fleet {
    pub async fn api_port(&self) -> Result<u16> {
        if let Some(port) = locked(&PORTS).get(self.id.as_str()) {
            return Ok(*port);
        }
        // It logs in, and tells which control planes serve.
        self.machines().await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .context("can't listen on 127.0.0.1")?;
        let (port, fleet) = (listener.local_addr()?.port(), self.clone());
        tokio::spawn(async move {
            for turn in 0.. {
                match listener.accept().await {
                    Ok((client, _)) => drop(tokio::spawn(relay(client, fleet.clone(), turn))),
                    Err(_) => tokio::time::sleep(ATTEMPT).await,
                }
            }
        });
        Ok(*locked(&PORTS).entry(self.id.to_string()).or_insert(port))
    }
}

/// `ssh` takes any connection, so only an answer to the client's first bytes shows that a server is behind it.
async fn relay(mut client: TcpStream, fleet: Fleet, turn: usize) -> Option<()> {
    let (mut hello, hosts) = (
        Vec::with_capacity(1 << 14),
        fleet.control_planes().await.ok()?,
    );
    // A TLS record says its length, and may come in parts.
    while hello.len() < 5 || hello.len() < 5 + usize::from(u16::from_be_bytes([hello[3], hello[4]]))
    {
        client
            .read_buf(&mut hello)
            .await
            .ok()
            .filter(|count| *count > 0)?;
    }
    let (mut first, rest): (Vec<Host>, Vec<Host>) = hosts
        .into_iter()
        .partition(|host| locked(&host.shell.known).serves_api);
    let offset = turn % first.len().max(1);
    first.rotate_left(offset);
    // An sshd may forbid forwarding, or be out of reach while its API server is not.
    let ways: Vec<(bool, Host)> = [false, true]
        .into_iter()
        .flat_map(|way| {
            [&first[..], &rest]
                .concat()
                .into_iter()
                .map(move |host| (way, host))
        })
        .collect();
    for (is_direct, host) in ways {
        let attempt = async {
            let address = if is_direct {
                SocketAddr::from((host.record.private_address, API_PORT))
            } else {
                tunnel(&host).await?
            };
            let mut server = TcpStream::connect(address).await.ok()?;
            server.write_all(&hello).await.ok()?;
            server
                .peek(&mut [0])
                .await
                .ok()
                .filter(|count| *count > 0)
                .map(|_| server)
        };
        if let Ok(Some(mut server)) = timeout(ATTEMPT, attempt).await {
            let _ = (client.set_nodelay(true), server.set_nodelay(true));
            return tokio::io::copy_bidirectional(&mut client, &mut server)
                .await
                .ok()
                .map(drop);
        }
    }
    None
}

async fn tunnel(host: &Host) -> Option<SocketAddr> {
    host.run(Script::default()).await.ok()?;
    Some((Ipv4Addr::LOCALHOST, locked(&host.shell.known).tunnel?).into())
}
