//! etcd's calls for membership and maintenance, through its JSON gateway.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::core::credentials::{self, AGENT_ETCD};
use crate::host::{Host, HttpClient};
use crate::paths;
use crate::services::etcd::{EtcdCluster, host_name};

pub(super) const LOCAL: &str = "127.0.0.1";
pub(super) const NO_SPACE: &str = "NOSPACE";
pub(crate) const CORRUPT: &str = "CORRUPT";
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout of the calls that go through the whole database.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(600);
/// A member that needs longer to serve a read counts as lagging.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Deserialize)]
pub(crate) struct ListedMember {
    #[serde(rename = "ID")]
    pub id: String,
    /// The name is empty until the member has started once.
    #[serde(default)]
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "isLearner", default)]
    pub is_learner: bool,
}

impl ListedMember {
    /// Returns the member's name from its peer URL, because a member that has never started has no
    /// name yet. A member that Windlass did not add still has a vote, so it is listed by its id.
    pub fn name_in(&self, cluster: EtcdCluster) -> String {
        self.peer_urls
            .iter()
            .find_map(|url| cluster.member_of(url))
            .unwrap_or(&self.id)
            .to_owned()
    }
}

/// The cluster as this machine's member sees it.
pub(crate) struct LocalView {
    pub members: Vec<ListedMember>,
    /// Whether the member's status lists any error, such as an alarm.
    pub has_alarm: bool,
}

/// An error that etcd has answered with. Each holds etcd's message.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("{0}")]
    AlreadyCompacted(String),
    #[error("{0}")]
    Other(String),
}

impl Refusal {
    /// etcd gives several errors the same code, so only the message tells them apart.
    fn parse(body: &Value) -> Self {
        let message = body["message"].as_str().unwrap_or("refused").to_owned();
        if message.contains("required revision has been compacted") {
            Self::AlreadyCompacted(message)
        } else {
            Self::Other(message)
        }
    }
}

#[derive(Deserialize)]
struct Members {
    members: Vec<ListedMember>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Alarm {
    pub name: String,
    pub member_id: String,
}

/// A status lists each alarm among its errors, as `memberID:7 alarm:NOSPACE`. The id 0 is left out.
pub(super) fn alarms_in(status: &Value) -> Vec<Alarm> {
    let parse = |error: &Value| {
        let (member, name) = error.as_str()?.split_once("alarm:")?;
        let member_id = member
            .strip_prefix("memberID:")
            .unwrap_or("0")
            .trim()
            .to_owned();
        Some(Alarm {
            name: name.trim().to_owned(),
            member_id,
        })
    };
    status["errors"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(parse)
        .collect()
}

pub(crate) struct EtcdClient {
    http: Box<dyn HttpClient>,
    /// Where this process reaches the local member.
    local_socket: SocketAddr,
    port: u16,
    /// The names of the other members.
    peers: Vec<String>,
}

impl EtcdClient {
    pub fn new(host: &dyn Host, port: u16, peers: Vec<String>) -> Result<Self> {
        let ca = host.files().read(paths::certificate("etcd-ca"))?;
        let credential = credentials::read(host.files(), AGENT_ETCD)?;
        Ok(Self {
            http: host.network().http_client(&ca, Some(&credential))?,
            local_socket: host.network().locate((Ipv4Addr::LOCALHOST, port).into()),
            port,
            peers,
        })
    }

    /// Lists the members, according to the first of the other members that has a quorum.
    pub async fn members(&self) -> Result<Vec<ListedMember>> {
        // A member that is cut off from the quorum would answer from a list that may be old.
        Ok(self
            .call_peers::<Members>("cluster/member/list", json!({ "linearizable": true }))
            .await?
            .members)
    }

    pub async fn add_learner(&self, peer_url: &str) -> Result<Vec<ListedMember>> {
        Ok(self
            .call_peers::<Members>(
                "cluster/member/add",
                json!({ "peerURLs": [peer_url], "isLearner": true }),
            )
            .await?
            .members)
    }

    pub async fn remove(&self, id: &str) -> Result<()> {
        self.call_peers::<Value>("cluster/member/remove", json!({ "ID": id }))
            .await?;
        Ok(())
    }

    /// Makes this machine's member a voter, if it is a learner.
    pub async fn promote_self(&self) -> Result<()> {
        let status = self.status().await;
        let status = status.map_err(|error| {
            anyhow!("etcd is starting, or has no quorum: {}", error.root_cause())
        })?;
        if status["isLearner"] == true {
            self.call_peers::<Value>(
                "cluster/member/promote",
                json!({ "ID": status["header"]["member_id"] }),
            )
            .await?;
        }
        Ok(())
    }

    pub async fn status(&self) -> Result<Value> {
        self.status_of(LOCAL).await
    }

    pub async fn status_of(&self, host: &str) -> Result<Value> {
        self.call(host, "maintenance/status", &json!({})).await
    }

    /// Returns etcd's revision, the counter that rises with each write.
    pub async fn revision(&self) -> Result<u64> {
        Ok(self.status().await?["header"]["revision"]
            .as_str()
            .context("etcd's status has no revision")?
            .parse()?)
    }

    /// The names of the voting members, according to the first member that has a quorum.
    pub async fn voters(&self, cluster: EtcdCluster) -> Result<Vec<String>> {
        let members = match self
            .call::<Members>(
                LOCAL,
                "cluster/member/list",
                &json!({ "linearizable": true }),
            )
            .await
        {
            Ok(answer) => answer.members,
            Err(_) if !self.peers.is_empty() => self.members().await?,
            Err(error) => return Err(error),
        };
        Ok(members
            .iter()
            .filter(|listed| !listed.is_learner)
            .map(|listed| listed.name_in(cluster))
            .collect())
    }

    pub async fn has_alarm(&self, name: &str) -> Result<bool> {
        Ok(alarms_in(&self.status().await?)
            .iter()
            .any(|alarm| alarm.name == name))
    }

    /// Clears every alarm of this name. Each member raises an alarm of its own, and the cluster is
    /// limited until all of them are gone.
    pub async fn disarm(&self, name: &str) -> Result<()> {
        // Unlike the status, this list goes through the leader, so it has the alarms that were
        // raised a moment ago.
        let raised: Value = self
            .call(
                LOCAL,
                "maintenance/alarm",
                &json!({ "action": "GET", "alarm": name }),
            )
            .await?;
        for alarm in raised["alarms"].as_array().into_iter().flatten() {
            let member_id = alarm["memberID"].as_str().unwrap_or("0");
            let request = json!({ "action": "DEACTIVATE", "memberID": member_id, "alarm": name });
            self.call::<Value>(LOCAL, "maintenance/alarm", &request)
                .await?;
        }
        Ok(())
    }

    /// Drops all but the current revision, and returns once this machine's member has freed their
    /// pages.
    pub async fn compact(&self) -> Result<()> {
        self.compact_to(self.revision().await?).await
    }

    /// Returns once this machine's member has finished all earlier compactions. Each member frees
    /// its pages at its own pace. A request for a revision that is compacted already is refused
    /// only once this machine's member has finished the earlier compactions.
    pub async fn wait_for_compactions(&self) -> Result<()> {
        self.compact_to(1).await
    }

    async fn compact_to(&self, revision: u64) -> Result<()> {
        let request = json!({ "revision": revision.to_string(), "physical": true });
        match self
            .call_within::<Value>(MAINTENANCE_TIMEOUT, LOCAL, "kv/compaction", &request)
            .await
        {
            Err(error) if matches!(error.downcast_ref(), Some(Refusal::AlreadyCompacted(_))) => {
                Ok(())
            }
            outcome => outcome.map(drop).context("can't compact etcd"),
        }
    }

    /// Defragments this machine's member, which answers no read and no write until that is done.
    pub async fn defragment(&self) -> Result<()> {
        self.call_within::<Value>(
            MAINTENANCE_TIMEOUT,
            LOCAL,
            "maintenance/defragment",
            &json!({}),
        )
        .await?;
        Ok(())
    }

    /// Returns a hash that is the same on two members only if they have the same revisions, with
    /// the same keys and values.
    pub async fn hash_of(&self, host: &str) -> Result<String> {
        let answer: Value = self
            .call_within(MAINTENANCE_TIMEOUT, host, "maintenance/hashkv", &json!({}))
            .await?;
        let revision = answer["header"]["revision"]
            .as_str()
            .context("etcd's hash has no revision")?;
        Ok(format!(
            "{} at revision {revision}",
            answer["hash"].as_u64().unwrap_or(0)
        ))
    }

    /// Creates `key`, and returns the id of the etcd lease with which it expires. Returns `None` if
    /// the key exists, which means that another member holds the lock.
    pub async fn try_lock(&self, key: &str) -> Result<Option<String>> {
        let granted: Value = self
            .call(
                LOCAL,
                "lease/grant",
                &json!({ "TTL": MAINTENANCE_TIMEOUT.as_secs() }),
            )
            .await?;
        let lease = granted["ID"]
            .as_str()
            .context("etcd granted no lease")?
            .to_owned();
        let key = BASE64_STANDARD.encode(key);
        let request = json!({
            "compare": [{ "key": key, "target": "CREATE", "result": "EQUAL", "create_revision": "0" }],
            "success": [{ "request_put": { "key": key, "lease": lease } }],
        });
        if self.call::<Value>(LOCAL, "kv/txn", &request).await?["succeeded"] == true {
            return Ok(Some(lease));
        }
        self.unlock(&lease).await?;
        Ok(None)
    }

    pub async fn unlock(&self, lease: &str) -> Result<()> {
        self.call::<Value>(LOCAL, "lease/revoke", &json!({ "ID": lease }))
            .await?;
        Ok(())
    }

    /// Makes a linearizable read through the member at `host`. That succeeds only on a voter that
    /// has a quorum, and has applied all that was committed before.
    pub async fn read_through(&self, host: &str) -> Result<()> {
        let read = json!({ "key": "aGVhbHRo", "count_only": true });
        tokio::time::timeout(
            CATCH_UP_TIMEOUT,
            self.call::<Value>(host, "kv/range", &read),
        )
        .await??;
        Ok(())
    }

    /// Returns the member list and the alarm state. Fails unless this machine's member has caught
    /// up with the cluster.
    pub async fn local_view(&self) -> Result<LocalView> {
        self.read_through(LOCAL).await?;
        let members = self
            .call::<Members>(LOCAL, "cluster/member/list", &json!({}))
            .await?
            .members;
        let has_alarm = !self.status().await?["errors"].is_null();
        Ok(LocalView { members, has_alarm })
    }

    /// Deletes every key that starts with `prefix`, whose last byte must be below 255.
    pub async fn delete_all(&self, prefix: &str) -> Result<()> {
        let mut end = prefix.as_bytes().to_vec();
        if let Some(last) = end.last_mut() {
            *last += 1;
        }
        let range = json!({ "key": BASE64_STANDARD.encode(prefix), "range_end": BASE64_STANDARD.encode(end) });
        self.call::<Value>(LOCAL, "kv/deleterange", &range).await?;
        Ok(())
    }

    pub async fn is_listening(&self) -> bool {
        let connected = tokio::net::TcpStream::connect(self.local_socket).await;
        !connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
    }

    /// Removes another member from the cluster, through this machine's member.
    pub async fn remove_peer(&self, peer_url: &String) -> Result<()> {
        for listed in self
            .local_view()
            .await?
            .members
            .iter()
            .filter(|listed| listed.peer_urls.contains(peer_url))
        {
            self.call::<Value>(LOCAL, "cluster/member/remove", &json!({ "ID": listed.id }))
                .await?;
        }
        Ok(())
    }

    /// If this machine's member is the leader, makes a healthy member the leader instead. The first
    /// by name is chosen, because a rolling update has updated that one already.
    pub async fn transfer_leadership(&self) -> Result<()> {
        let status = self.status().await?;
        let local_id = &status["header"]["member_id"];
        let mut others = if status["leader"] == *local_id {
            self.local_view().await?.members
        } else {
            Vec::new()
        };
        others.sort_by(|a, b| a.name.cmp(&b.name));
        for other in others
            .iter()
            .filter(|other| *local_id != other.id && !other.is_learner)
        {
            if self.read_through(&host_name(&other.name)).await.is_ok() {
                let target = json!({ "targetID": other.id });
                return self
                    .call::<Value>(LOCAL, "maintenance/transfer-leadership", &target)
                    .await
                    .map(drop);
            }
        }
        Ok(())
    }

    /// Sends a request to the other members in turn, and returns the first successful answer.
    async fn call_peers<T: DeserializeOwned>(&self, operation: &str, request: Value) -> Result<T> {
        let mut failures = Vec::new();
        for peer in &self.peers {
            match self.call(&host_name(peer), operation, &request).await {
                Ok(answer) => return Ok(answer),
                Err(error) => failures.push(format!("{peer}: {}", error.root_cause())),
            }
        }
        bail!(
            "etcd's call {operation} failed on every other member ({})",
            failures.join("; ")
        )
    }

    async fn call<T: DeserializeOwned>(
        &self,
        host: &str,
        operation: &str,
        request: &Value,
    ) -> Result<T> {
        self.call_within(CALL_TIMEOUT, host, operation, request)
            .await
    }

    async fn call_within<T: DeserializeOwned>(
        &self,
        limit: Duration,
        host: &str,
        operation: &str,
        request: &Value,
    ) -> Result<T> {
        let url = format!("https://{host}:{}/v3/{operation}", self.port);
        let response = self.http.post(&url, request, limit).await?;
        if !response.status.is_success() {
            return Err(Refusal::parse(&serde_json::from_str(&response.body)?).into());
        }
        Ok(serde_json::from_str(&response.body)?)
    }
}
