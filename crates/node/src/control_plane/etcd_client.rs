//! etcd's membership calls, through its JSON gateway.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::certificates::AGENT_ETCD;
use crate::credentials::{self, https_client};
use crate::services::etcd::host_name;
use crate::{files, paths};

const LOCAL: &str = "127.0.0.1";
/// A member that needs longer to serve a read counts as lagging.
const CATCH_UP: Duration = Duration::from_secs(2);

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
        let status = self.status().await;
        let status = status.map_err(|error| anyhow!("etcd is starting, or has no quorum: {}", error.root_cause()))?;
        if status["isLearner"] == true {
            self.ask_peers::<Value>("cluster/member/promote", json!({ "ID": status["header"]["member_id"] })).await?;
        }
        Ok(())
    }

    pub async fn status(&self) -> Result<Value> {
        self.ask(LOCAL, "maintenance/status", &json!({})).await
    }

    /// Succeeds only on a voter that has a quorum, and has applied all that was committed before.
    async fn read_through(&self, host: &str) -> Result<()> {
        let read = json!({ "key": "aGVhbHRo", "count_only": true });
        tokio::time::timeout(CATCH_UP, self.ask::<Value>(host, "kv/range", &read)).await?.map(drop)
    }

    /// This machine's member's list, if that is current, and whether the member has no alarm.
    pub async fn own_view(&self) -> Result<(Vec<Listed>, bool)> {
        self.read_through(LOCAL).await?;
        let members = self.ask::<Members>(LOCAL, "cluster/member/list", &json!({})).await?.members;
        Ok((members, self.status().await?["errors"].is_null()))
    }

    /// Deletes every key that starts with `prefix`, whose last character is not the highest.
    pub async fn delete_all(&self, prefix: &str) -> Result<()> {
        let mut end = prefix.as_bytes().to_vec();
        end.last_mut().into_iter().for_each(|last| *last += 1);
        let range = json!({ "key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(end) });
        self.ask::<Value>(LOCAL, "kv/deleterange", &range).await.map(drop)
    }

    pub async fn is_listening(&self) -> bool {
        let connected = tokio::net::TcpStream::connect((LOCAL, self.port)).await;
        !connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
    }

    /// Has this machine's member take another out.
    pub async fn expel(&self, peer_url: &String) -> Result<()> {
        for listed in self.own_view().await?.0.iter().filter(|listed| listed.peer_urls.contains(peer_url)) {
            self.ask::<Value>(LOCAL, "cluster/member/remove", &json!({ "ID": listed.id })).await?;
        }
        Ok(())
    }

    /// If this machine's member leads, makes a healthy one lead instead. By name, that is one which has rolled already.
    pub async fn hand_over_leadership(&self) -> Result<()> {
        let status = self.status().await?;
        let own = &status["header"]["member_id"];
        let mut others = if status["leader"] == *own { self.own_view().await?.0 } else { Vec::new() };
        others.sort_by(|a, b| a.name.cmp(&b.name));
        for other in others.iter().filter(|other| *own != other.id && !other.is_learner) {
            if self.read_through(&host_name(&other.name)).await.is_ok() {
                let target = json!({ "targetID": other.id });
                return self.ask::<Value>(LOCAL, "maintenance/transfer-leadership", &target).await.map(drop);
            }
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
