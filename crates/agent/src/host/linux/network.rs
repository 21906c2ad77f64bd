//! The machine's real sockets.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, bail};
use async_trait::async_trait;
use serde_json::Value;
use tokio::net::{TcpListener, UdpSocket};
use tokio::time::timeout;
use windlass_pki::Credential;
use windlass_protocol::https_client;

use crate::host::{HttpClient, HttpResponse, Network};
use crate::services::LOCAL_API;

pub(super) struct LinuxNetwork;

#[async_trait(?Send)]
impl Network for LinuxNetwork {
    async fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        TcpListener::bind(address).await
    }

    fn locate(&self, address: SocketAddr) -> SocketAddr {
        address
    }

    fn source_address(&self) -> Option<Ipv4Addr> {
        None
    }

    fn http_client(
        &self,
        ca: &str,
        credential: Option<&Credential>,
    ) -> Result<Box<dyn HttpClient>> {
        Ok(Box::new(Https(https_client(ca, credential)?.build()?)))
    }

    fn kubernetes_client(&self, ca: &str, credential: &Credential) -> Result<kube::Client> {
        windlass_k8s::client(LOCAL_API, ca, credential)
    }

    async fn check_dns(&self, server: Ipv4Addr, name: &str, expected: Ipv4Addr) -> Result<()> {
        // The header has an id, the flag for recursion, and one question.
        let mut query = vec![0x77, 0x6c, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in name.split('.') {
            query.push(label.len() as u8);
            query.extend(label.as_bytes());
        }
        query.extend([0, 0, 1, 0, 1]);
        // Each attempt has a longer timeout, in milliseconds.
        for limit in [300, 700, 2000] {
            // Each attempt has a new socket, so that kube-proxy chooses an endpoint again.
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).await?;
            socket.connect((server, 53)).await?;
            let mut answer = [0; 512];
            let exchange = async {
                socket
                    .send(&query)
                    .await
                    .and(socket.recv(&mut answer).await)
            };
            match timeout(Duration::from_millis(limit), exchange).await {
                Ok(Ok(length)) if answer[..length].ends_with(&expected.octets()) => {
                    return Ok(());
                }
                Ok(Ok(_)) => bail!("cluster DNS at {server} does not resolve {name} to {expected}"),
                Ok(Err(error)) => bail!("cluster DNS at {server} does not answer: {error}"),
                Err(_) => {}
            }
        }
        bail!("cluster DNS at {server} does not answer in time")
    }
}

struct Https(reqwest::Client);

#[async_trait(?Send)]
impl HttpClient for Https {
    async fn get(&self, url: &str, timeout: Duration) -> Result<HttpResponse> {
        send(self.0.get(url).timeout(timeout)).await
    }

    async fn post(&self, url: &str, body: &Value, timeout: Duration) -> Result<HttpResponse> {
        send(self.0.post(url).json(body).timeout(timeout)).await
    }
}

async fn send(request: reqwest::RequestBuilder) -> Result<HttpResponse> {
    let response = request.send().await?;
    Ok(HttpResponse {
        status: response.status(),
        body: response.text().await?,
    })
}
