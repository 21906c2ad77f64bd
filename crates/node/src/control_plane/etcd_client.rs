//! etcd's membership calls, through its JSON gateway.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::certificates::AGENT_ETCD;
use crate::credentials::{self, https_client};
use crate::services::etcd::host_name;
use crate::{files, paths};

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Listed {
    #[serde(rename = "ID")]
    pub id: String,
    /// Empty until the member has started once.
    #[serde(default)]
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "isLearner", default)]
    pub is_learner: bool,
}

#[derive(Deserialize)]
struct Members {
    members: Vec<Listed>,
}

pub(super) struct EtcdClient {
    http: reqwest::Client,
    port: u16,
    /// The other members.
    peers: Vec<String>,
}

impl EtcdClient {
    pub fn new(port: u16, peers: Vec<String>) -> Result<Self> {
        let client = https_client(&files::read(paths::certificate("etcd-ca"))?, Some(&credentials::read(AGENT_ETCD)?))?;
        Ok(Self { http: client.timeout(Duration::from_secs(5)).build()?, port, peers })
    }

    pub async fn members(&self) -> Result<Vec<Listed>> {
        // A member that is cut off from the quorum would answer from a list that may be old.
        Ok(self.ask_peers::<Members>("cluster/member/list", json!({ "linearizable": true })).await?.members)
    }

    pub async fn add_learner(&self, peer_url: &str) -> Result<Vec<Listed>> {
        Ok(self
            .ask_peers::<Members>("cluster/member/add", json!({ "peerURLs": [peer_url], "isLearner": true }))
            .await?
            .members)
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.ask_peers::<Value>("cluster/member/remove", json!({ "ID": id })).await.map(drop)
    }

    /// Makes this machine's member a voter, if it is a learner.
    pub async fn promote_self(&self) -> Result<()> {
        let status = self.ask::<Value>("127.0.0.1", "maintenance/status", &json!({})).await;
        let status = status.map_err(|error| anyhow!("etcd is starting, or has no quorum: {}", error.root_cause()))?;
        if status["isLearner"] == true {
            self.ask_peers::<Value>("cluster/member/promote", json!({ "ID": status["header"]["member_id"] })).await?;
        }
        Ok(())
    }

    async fn ask_peers<T: DeserializeOwned>(&self, operation: &str, request: Value) -> Result<T> {
        let mut failures = Vec::new();
        for peer in &self.peers {
            match self.ask(&host_name(peer), operation, &request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => failures.push(format!("{peer}: {}", error.root_cause())),
            }
        }
        bail!("no etcd member accepts {operation} ({})", failures.join("; "))
    }

    async fn ask<T: DeserializeOwned>(&self, host: &str, operation: &str, request: &Value) -> Result<T> {
        let response =
            self.http.post(format!("https://{host}:{}/v3/{operation}", self.port)).json(request).send().await?;
        if !response.status().is_success() {
            let refusal: Value = response.json().await?;
            bail!("{}", refusal["message"].as_str().unwrap_or("refused"));
        }
        Ok(response.json().await?)
    }
}
