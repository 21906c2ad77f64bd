//! The command's way to the API. It leads through the SSH connections, because the hosts may be
//! behind a jump host.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use windlass_protocol::API_PORT;
use windlass_retry::Backoff;

use crate::connection::locked;
use crate::fleet::{Fleet, Host};
use crate::script::Script;

/// The port on which this process listens for each cluster, by the cluster's id.
static PORTS: Mutex<BTreeMap<String, u16>> = Mutex::new(BTreeMap::new());
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const TLS_HEADER_BYTES: usize = 5;

#[derive(Clone, Copy)]
enum Route {
    SshTunnel,
    /// An sshd may forbid forwarding, or be unreachable while its host's API server is not.
    Direct,
}

impl Fleet {
    /// Returns a port on loopback that leads to the API servers in turn, until this process exits.
    pub async fn api_port(&self) -> Result<u16> {
        if let Some(port) = locked(&PORTS).get(self.id.as_str()) {
            return Ok(*port);
        }
        // This logs in, and tells which control planes serve.
        self.machines().await?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .await
            .context("can't listen on 127.0.0.1")?;
        let port = listener.local_addr()?.port();
        tokio::spawn(serve(listener, self.clone()));
        Ok(*locked(&PORTS).entry(self.id.to_string()).or_insert(port))
    }
}

async fn serve(listener: TcpListener, fleet: Fleet) {
    let mut backoff = Backoff::unlimited();
    for number in 0.. {
        match listener.accept().await {
            Ok((client, _)) => {
                backoff = Backoff::unlimited();
                tokio::spawn(relay(client, fleet.clone(), number));
            }
            Err(error) => {
                backoff.wait(&error).await;
            }
        }
    }
}

/// Connects a client to an API server. The connection's `number` spreads the clients over those
/// that serve.
async fn relay(mut client: TcpStream, fleet: Fleet, number: usize) -> Option<()> {
    let control_planes = fleet.control_planes().await.ok()?;
    let hello = read_tls_record(&mut client).await?;
    let (mut hosts, not_serving): (Vec<Host>, Vec<Host>) = control_planes
        .into_iter()
        .partition(|host| host.connection.state().serves_api);
    let offset = number % hosts.len().max(1);
    hosts.rotate_left(offset);
    hosts.extend(not_serving);
    for route in [Route::SshTunnel, Route::Direct] {
        for host in &hosts {
            if let Ok(Some(mut server)) =
                timeout(CONNECT_TIMEOUT, connect(host, route, &hello)).await
            {
                let _ = client.set_nodelay(true);
                let _ = server.set_nodelay(true);
                tokio::io::copy_bidirectional(&mut client, &mut server)
                    .await
                    .ok()?;
                return Some(());
            }
        }
    }
    None
}

/// Reads the client's first TLS record, which is its hello. A record may come in parts, and its
/// header says how long it is.
async fn read_tls_record(client: &mut TcpStream) -> Option<Vec<u8>> {
    let is_complete = |bytes: &[u8]| {
        bytes.len() >= TLS_HEADER_BYTES
            && bytes.len()
                >= TLS_HEADER_BYTES + usize::from(u16::from_be_bytes([bytes[3], bytes[4]]))
    };
    let mut record = Vec::with_capacity(1 << 14);
    while !is_complete(&record) {
        if client.read_buf(&mut record).await.ok()? == 0 {
            return None;
        }
    }
    Some(record)
}

/// Connects to the host's API server, sends it the client's TLS `hello`, and returns the connection
/// once the server answers. `ssh` accepts any connection, so only an answer shows that a server is
/// behind it.
async fn connect(host: &Host, route: Route, hello: &[u8]) -> Option<TcpStream> {
    let address = match route {
        Route::SshTunnel => {
            // The empty script opens the connection again if it has dropped.
            host.run(Script::default()).await.ok()?;
            let port = host.connection.state().tunnel_port?;
            SocketAddr::from((Ipv4Addr::LOCALHOST, port))
        }
        Route::Direct => SocketAddr::from((host.record.private_address, API_PORT)),
    };
    let mut server = TcpStream::connect(address).await.ok()?;
    server.write_all(hello).await.ok()?;
    let answered = server.peek(&mut [0]).await.ok()?;
    (answered > 0).then_some(server)
}
