//! The worker's side of the join service.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::StatusCode;
use serde::Serialize;
use serde::de::DeserializeOwned;
use windlass_pki::Credential;
use windlass_state::Prefix;
use windlass_state::documents::discovery;

use super::SERVER_NAME;
use super::server::HOLD;
use crate::credentials::https_client;

/// The service understood the request and said no, so asking another control plane would not help.
#[derive(Debug)]
pub(crate) struct Refused(pub String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

pub(crate) struct Client {
    discovery: Prefix,
    authority: String,
    credential: Option<Credential>,
    port: u16,
    /// The control planes that were listed last, the one that answered last first.
    servers: RefCell<Vec<(SocketAddr, reqwest::Client)>>,
}

impl Client {
    pub fn new(
        discovery: &Prefix,
        authority: &str,
        credential: Option<Credential>,
        port: u16,
    ) -> Self {
        Self {
            discovery: discovery.clone(),
            authority: authority.into(),
            credential,
            port,
            servers: RefCell::default(),
        }
    }

    /// Asks the control plane that answered last. Only if that fails does it read the store, and ask the others.
    pub async fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        request: &impl Serialize,
    ) -> Result<T> {
        let mut failure = anyhow!("no control plane has published its address yet");
        let mut tried = Vec::new();
        loop {
            if tried.len() == 1 || self.servers.borrow().is_empty() {
                self.refresh().await?;
            }
            let next = self
                .servers
                .borrow()
                .iter()
                .find(|(address, _)| !tried.contains(address))
                .cloned();
            let Some((address, http)) = next else {
                return Err(failure);
            };
            match self.ask(&http, operation, request).await {
                Err(error) if error.is::<Refused>() => {
                    return Err(error.context("the join service refuses"));
                }
                Err(error) => {
                    failure = anyhow!("control plane {}: {}", address.ip(), error.root_cause())
                }
                Ok(answer) => {
                    self.servers
                        .borrow_mut()
                        .sort_by_key(|(other, _)| *other != address);
                    return Ok(answer);
                }
            }
            tried.push(address);
        }
    }

    /// Asks this one control plane.
    pub async fn call_at<T: DeserializeOwned>(
        &self,
        server: Ipv4Addr,
        operation: &str,
        request: &impl Serialize,
    ) -> Result<T> {
        self.refresh().await?;
        let found = self
            .servers
            .borrow()
            .iter()
            .find(|(address, _)| address.ip() == server)
            .cloned();
        let (_, http) = found.with_context(|| format!("{server} is no control plane"))?;
        self.ask(&http, operation, request)
            .await
            .map_err(|error| anyhow!("control plane {server}: {}", error.root_cause()))
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        http: &reqwest::Client,
        operation: &str,
        request: &impl Serialize,
    ) -> Result<T> {
        let response = http
            .post(format!(
                "https://{SERVER_NAME}:{}/v1/{operation}",
                self.port
            ))
            .json(request)
            .send()
            .await?;
        match response.status() {
            StatusCode::OK => Ok(response.json().await?),
            StatusCode::FORBIDDEN => bail!(Refused(response.text().await?)),
            _ => bail!(response.text().await?),
        }
    }

    async fn refresh(&self) -> Result<()> {
        let listed = self
            .discovery
            .read(&discovery::control_planes())
            .await?
            .unwrap_or_default();
        let listed: Vec<SocketAddr> = listed
            .into_values()
            .map(|address| (address, self.port).into())
            .collect();
        let mut servers = self.servers.borrow_mut();
        servers.retain(|(address, _)| listed.contains(address));
        for address in listed {
            if !servers.iter().any(|(known, _)| *known == address) {
                let http = https_client(&self.authority, self.credential.as_ref())?
                    .resolve(SERVER_NAME, address)
                    .timeout(HOLD + Duration::from_secs(10))
                    // A control plane that dies while it holds a request sends no reset.
                    .tcp_keepalive(Duration::from_secs(3))
                    .tcp_keepalive_interval(Duration::from_secs(1));
                #[cfg(target_os = "linux")]
                let http = http.tcp_user_timeout(Duration::from_secs(6));
                servers.push((address, http.build()?));
            }
        }
        Ok(())
    }
}
