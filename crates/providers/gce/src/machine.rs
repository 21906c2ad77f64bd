//! What the agent of an instance does on GCE.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windlass_node::{Attached, Cloud, Vouched};
use windlass_spec::{ClusterId, ClusterName, Revision, gce};
use windlass_state::Access;

use crate::api::{Api, items, last, word};
use crate::instances::{Scope, path_of};
use crate::names;
use crate::signing::{CertifiedKey, Signer};
use crate::token::{self, GoogleKeys};

/// The part `cloud` of a boot document.
#[derive(Serialize, Deserialize)]
#[serde(tag = "name", rename = "gce")]
pub(crate) struct Settings {
    pub cluster: ClusterName,
    pub project: String,
    pub endpoint: Option<String>,
}

pub struct Machine {
    scope: Scope,
    settings: Settings,
    metadata: Metadata,
    name: String,
    zone: String,
    /// Its id, a colon, and its name.
    writer: String,
    google_keys: GoogleKeys,
    signer: Signer,
}

struct Metadata(reqwest::Client, String);

impl Metadata {
    async fn ask(&self, path: &str) -> Result<String> {
        let request = self
            .0
            .get(format!(
                "http://{}/computeMetadata/v1/instance/{path}",
                self.1
            ))
            .header("metadata-flavor", "Google");
        async { request.send().await?.error_for_status()?.text().await }
            .await
            .with_context(|| format!("can't read instance/{path} from the metadata server"))
    }

    async fn identity_token(&self, audience: String) -> Result<String> {
        Ok(self
            .ask(&format!(
                "service-accounts/default/identity?format=full&audience={audience}"
            ))
            .await?
            .trim()
            .into())
    }
}

impl Machine {
    pub async fn connect(cluster: &ClusterId, settings: &Value, access: &Access) -> Result<Self> {
        let settings: Settings =
            serde_json::from_value(settings.clone()).context("the boot document is damaged")?;
        let http = reqwest::Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(10))
            .build()?;
        let metadata = Metadata(
            http,
            access
                .variable("GCE_METADATA_HOST")
                .unwrap_or("169.254.169.254".into()),
        );
        let (name, id, zone) = tokio::try_join!(
            metadata.ask("name"),
            metadata.ask("id"),
            metadata.ask("zone")
        )?;
        let zone = last(&json!(zone)).to_owned();
        Ok(Self {
            scope: Scope {
                region: zone.rsplit_once('-').unwrap_or_default().0.into(),
                api: Api::compute(access, settings.endpoint.as_deref(), &settings.project)?,
                id: cluster.clone(),
            },
            google_keys: GoogleKeys::new(access),
            signer: Signer::new(cluster)?,
            writer: format!("{id}:{name}"),
            zone,
            settings,
            metadata,
            name,
        })
    }

    async fn signing_key(&self) -> Result<CertifiedKey<'_>> {
        self.signer
            .certified(|audience| self.metadata.identity_token(audience))
            .await
    }

    async fn disk(&self, member: &str, etcd: &str) -> Result<Value> {
        let found = self
            .scope
            .api
            .get(&format!(
                "zones/{}/disks/{}",
                self.zone,
                names::disk(&self.settings.cluster, member, etcd)
            ))
            .await?;
        let own = found.filter(|own| own["labels"][names::ID] == self.scope.id.as_str());
        own.with_context(|| {
            format!("member {member} has no disk for etcd {etcd}; `windlass update cluster --yes` makes a blank one")
        })
    }
}

#[async_trait]
impl Cloud for Machine {
    fn machine(&self) -> &str {
        &self.name
    }

    fn account(&self) -> &str {
        &self.settings.project
    }

    fn report_name(&self) -> &str {
        &self.writer
    }

    /// Workers may create a dump but not replace one. So nobody can take the name first if nobody can guess it.
    fn dump_name(&self) -> String {
        format!(
            "{}:{}",
            Revision::from_random(windlass_pki::random()),
            self.name
        )
    }

    async fn sign_report(&self, report: Value) -> Result<Value> {
        self.signing_key().await?.sign_report(report)
    }

    async fn sign_bundle(&self, dump: &Revision, bundle: Vec<u8>) -> Result<Vec<u8>> {
        self.signing_key().await?.sign_bundle(dump, bundle)
    }

    async fn prove(&self, message: &str) -> Result<Value> {
        Ok(self
            .metadata
            .identity_token(token::audience(message))
            .await?
            .into())
    }

    async fn verify(
        &self,
        machine: &str,
        message: &str,
        proof: &Value,
    ) -> Result<Result<Vouched, String>> {
        let keys = self.google_keys.for_token(word(proof)).await?;
        let now = Some(jiff::Timestamp::now().as_second());
        let claims = match token::verify(
            word(proof),
            &keys,
            &token::audience(message),
            &self.settings.project,
            now,
        ) {
            Ok(claims) => claims,
            Err(cause) => return Ok(Err(cause.into())),
        };
        let Some(own) = self.scope.instances(Some(machine)).await?.pop() else {
            return Ok(Err("the machine is in no group of the cluster".into()));
        };
        if claims["instance_id"] != own["id"] {
            return Ok(Err("the token is another machine's".into()));
        }
        // Anybody's instance could have our labels, but only a group knows its members.
        let group = word(&own["labels"][names::GROUP]);
        let manager = json!({ "zone": own["zone"], "name": gce::manager_name(&self.settings.cluster, group, last(&own["zone"])) });
        let is_ours = self
            .scope
            .api
            .get(&path_of("instanceGroupManagers", &manager))
            .await?
            .is_some_and(|own| own["description"] == names::mark(&self.scope.id));
        if !is_ours || !self.scope.has_member(&manager, machine).await? {
            return Ok(Err("the machine is in no group of the cluster".into()));
        }
        Ok(Ok(Vouched {
            group: group.into(),
            is_in_group: true,
            life: word(&own["id"]).into(),
        }))
    }

    async fn address_of(&self, machine: &str) -> Result<Option<Ipv4Addr>> {
        Ok(self
            .scope
            .instances(Some(machine))
            .await?
            .pop()
            .and_then(|own| word(&own["networkInterfaces"][0]["networkIP"]).parse().ok()))
    }

    async fn note_revision(&self, machine: &str, revision: &Revision) -> Result<()> {
        let own = self
            .scope
            .instances(Some(machine))
            .await?
            .pop()
            .context("GCE does not list this machine as the cluster's")?;
        self.scope
            .set_label("instances", &own, names::REVISION, revision.as_str())
            .await
    }

    async fn machines(&self) -> Result<HashSet<String>> {
        Ok(self
            .scope
            .instances(None)
            .await?
            .iter()
            .map(|own| word(&own["name"]).into())
            .collect())
    }

    async fn attach(&self, member: &str, etcd: &str) -> Result<Result<Attached, String>> {
        let (disk, device) = (self.disk(member, etcd).await?, format!("etcd-{etcd}"));
        let name = word(&disk["name"]);
        match items(&disk["users"]).map(last).next() {
            Some(holder) if holder != self.name => {
                return Ok(Err(format!("{holder} still has the disk {name}")));
            }
            Some(_) => {}
            None if disk["status"] != "READY" => {
                return Ok(Err(format!("the disk {name} is not ready yet")));
            }
            None => {
                let body = json!({ "source": disk["selfLink"], "deviceName": device, "mode": "READ_WRITE", "autoDelete": false });
                self.scope
                    .api
                    .change(
                        Method::POST,
                        &format!("zones/{}/instances/{}/attachDisk", self.zone, self.name),
                        Some(&body),
                    )
                    .await?;
            }
        }
        let (device, was_formatted) = (
            PathBuf::from(format!("/dev/disk/by-id/google-{device}")),
            disk["labels"][names::FORMATTED].is_string(),
        );
        Ok(device
            .exists()
            .then_some(Attached {
                device,
                was_formatted,
            })
            .ok_or(format!("the disk {name} has no device yet")))
    }

    async fn note_formatted(&self, member: &str, etcd: &str) -> Result<()> {
        self.scope
            .set_label(
                "disks",
                &self.disk(member, etcd).await?,
                names::FORMATTED,
                "true",
            )
            .await
    }

    /// The record names the balancer, which stays.
    async fn keep_record(&self) -> Result<()> {
        Ok(())
    }

    async fn registry_login(&self, _: &str) -> Result<(String, String)> {
        let answer: Value =
            serde_json::from_str(&self.metadata.ask("service-accounts/default/token").await?)?;
        Ok((
            "oauth2accesstoken".into(),
            answer["access_token"]
                .as_str()
                .context("the machine has no service account")?
                .into(),
        ))
    }

    async fn issuer_store(&self) -> Result<Option<String>> {
        Ok(None)
    }
}
