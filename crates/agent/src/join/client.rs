//! The caller's side of the join service.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::StatusCode;
use serde::Serialize;
use serde::de::DeserializeOwned;
use windlass_pki::Credential;
use windlass_protocol::https_client;
use windlass_protocol::join::{LONG_POLL_TIMEOUT, Operation, PORT, Refused, SERVER_NAME};
use windlass_state::Prefix;
use windlass_state::documents::discovery;

use crate::host::Network;

pub(crate) struct Client<'a> {
    network: &'a dyn Network,
    /// The part of the state that nodes may read, which lists the control planes' addresses.
    discovery: Prefix,
    ca_bundle: String,
    credential: Option<Credential>,
    /// The control planes from the last read of the store, starting with the one that answered
    /// last.
    servers: RefCell<Vec<Server>>,
}

#[derive(Clone)]
struct Server {
    address: Ipv4Addr,
    port: u16,
    http: reqwest::Client,
}

impl<'a> Client<'a> {
    pub fn new(
        network: &'a dyn Network,
        discovery: &Prefix,
        ca_bundle: &str,
        credential: Option<Credential>,
    ) -> Self {
        Self {
            network,
            discovery: discovery.clone(),
            ca_bundle: ca_bundle.into(),
            credential,
            servers: RefCell::default(),
        }
    }

    /// Asks the control plane that answered last. Only if that fails does it read the store, and
    /// ask the others.
    pub async fn call<T: DeserializeOwned>(
        &self,
        operation: Operation,
        request: &impl Serialize,
    ) -> Result<T> {
        let mut failure = anyhow!("no control plane has published its address yet");
        let mut tried = Vec::new();
        loop {
            if tried.len() == 1 || self.servers.borrow().is_empty() {
                self.refresh().await?;
            }
            let Some(server) = self.find(|address| !tried.contains(&address)) else {
                return Err(failure);
            };
            match server.call(operation, request).await {
                Err(error) if error.is::<Refused>() => {
                    return Err(error.context("the join service refuses this node"));
                }
                Err(error) => {
                    failure = anyhow!("control plane {}: {}", server.address, error.root_cause())
                }
                Ok(answer) => {
                    self.servers
                        .borrow_mut()
                        .sort_by_key(|other| other.address != server.address);
                    return Ok(answer);
                }
            }
            tried.push(server.address);
        }
    }

    /// Asks this one control plane.
    pub async fn call_at<T: DeserializeOwned>(
        &self,
        address: Ipv4Addr,
        operation: Operation,
        request: &impl Serialize,
    ) -> Result<T> {
        self.refresh().await?;
        let server = self
            .find(|listed| listed == address)
            .with_context(|| format!("no control plane has the address {address}"))?;
        server
            .call(operation, request)
            .await
            .map_err(|error| anyhow!("control plane {address}: {}", error.root_cause()))
    }

    fn find(&self, is_wanted: impl Fn(Ipv4Addr) -> bool) -> Option<Server> {
        self.servers
            .borrow()
            .iter()
            .find(|server| is_wanted(server.address))
            .cloned()
    }

    async fn refresh(&self) -> Result<()> {
        let listed = self.discovery.read(&discovery::control_planes()).await?;
        let listed: Vec<Ipv4Addr> = listed.unwrap_or_default().into_values().collect();
        let mut servers = self.servers.borrow_mut();
        servers.retain(|server| listed.contains(&server.address));
        for address in listed {
            if !servers.iter().any(|server| server.address == address) {
                servers.push(self.server_at(address)?);
            }
        }
        Ok(())
    }

    fn server_at(&self, address: Ipv4Addr) -> Result<Server> {
        let socket = self.network.locate((address, PORT).into());
        let http = https_client(&self.ca_bundle, self.credential.as_ref())?
            .local_address(self.network.source_address().map(IpAddr::V4))
            .resolve(SERVER_NAME, socket)
            .timeout(LONG_POLL_TIMEOUT + Duration::from_secs(10))
            // A control plane that dies while it holds a request sends no reset.
            .tcp_keepalive(Duration::from_secs(3))
            .tcp_keepalive_interval(Duration::from_secs(1));
        #[cfg(target_os = "linux")]
        let http = http.tcp_user_timeout(Duration::from_secs(6));
        Ok(Server {
            address,
            port: socket.port(),
            http: http.build()?,
        })
    }
}

impl Server {
    async fn call<T: DeserializeOwned>(
        &self,
        operation: Operation,
        request: &impl Serialize,
    ) -> Result<T> {
        let url = format!("https://{SERVER_NAME}:{}{}", self.port, operation.path());
        let response = self.http.post(url).json(request).send().await?;
        let status = response.status();
        tracing::debug!(?operation, server = %self.address, %status, "called the join service");
        match status {
            StatusCode::OK => Ok(response.json().await?),
            StatusCode::FORBIDDEN => bail!(Refused(response.text().await?)),
            _ => bail!(response.text().await?),
        }
    }
}
