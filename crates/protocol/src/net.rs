//! Connections between the machines of a cluster.

use std::time::Duration;

use anyhow::Result;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use windlass_pki::Credential;

/// A client that trusts `ca` alone, and never goes through a proxy.
pub fn https_client(ca: &str, credential: Option<&Credential>) -> Result<reqwest::ClientBuilder> {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only(reqwest::Certificate::from_pem_bundle(ca.as_bytes())?)
        .connect_timeout(Duration::from_secs(1));
    Ok(match credential {
        Some(Credential { certificate, key }) => builder.identity(reqwest::Identity::from_pem(
            format!("{certificate}{}", key.expose()).as_bytes(),
        )?),
        None => builder,
    })
}

/// Makes a connection fail within seconds if its peer dies. A machine that dies sends no reset, so
/// without this a kubelet's watch would hang until its node is NotReady.
pub fn notice_death(stream: &TcpStream) -> std::io::Result<()> {
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(Duration::from_secs(8)))?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new()
            .with_time(Duration::from_secs(3))
            .with_interval(Duration::from_secs(2)),
    )
}
