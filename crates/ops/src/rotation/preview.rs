//! What a rotation would do, and what the operator must do afterwards.

use anyhow::{Context, Result, bail, ensure};
use kube::ResourceExt;
use serde::Serialize;
use windlass_pki::Rotated;
use windlass_spec::ClusterName;
use windlass_state::documents::{self, RotationStage};

use super::pods::{ApiClients, list_api_clients};
use super::stages::list_token_secrets;
use crate::api_client::api;
use crate::keystore::inventory;
use crate::manifest::stored;
use crate::session::Session;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RotationPreview {
    pub cluster: ClusterName,
    pub of: Rotated,
    /// The stage that an earlier command has reached.
    pub resumes: Option<RotationStage>,
    /// How many pods restart.
    pub pods: usize,
    pub warnings: Vec<String>,
}

pub async fn preview_rotation(session: &Session, what: Rotated) -> Result<RotationPreview> {
    let lock = stored::lock(session).await?;
    let unfinished = inventory(session).await?.rotation;
    if let Some(other) = unfinished.filter(|rotation| rotation.of != what) {
        bail!(
            "another rotation is not finished\nhint: run `windlass rotate {} --yes` first",
            other.of
        );
    }
    ensure!(
        session.state().read(&documents::restore()).await?.is_none(),
        "a restore is not finished\nhint: `windlass status` names it"
    );
    ensure!(
        unfinished.is_some() || what != Rotated::EncryptionKey || !lock.has_encryption_config,
        "this cluster encrypts with the keys in your secret encryptionconfig\n\
         hint: replace that with one that has both keys, run `windlass up`, and then `windlass upgrade storage`"
    );

    let client = api(session, &lock).await?;
    let pods = if what == Rotated::EncryptionKey {
        ApiClients::default()
    } else if unfinished.is_some() {
        // The node that the last command left halfway may be the one that the API needs.
        list_api_clients(&client).await.unwrap_or_default()
    } else {
        list_api_clients(&client).await.context(
            "a rotation needs a healthy cluster\nhint: `windlass status` says what is wrong",
        )?
    };

    let mut warnings = Vec::new();
    if !pods.without_controller.is_empty() {
        let consequence = if what == Rotated::Ca {
            "may lose the API until you make them again"
        } else {
            "must read their tokens again by themselves"
        };
        warnings.push(format!(
            "these pods have no controller, so they are not restarted, and {consequence}: {}",
            pods.without_controller.join(", ")
        ));
    }
    if what == Rotated::ServiceAccountKey {
        let secrets = list_token_secrets(&client).await.unwrap_or_default();
        let names: Vec<String> = secrets
            .iter()
            .map(|secret| {
                format!(
                    "{}/{}",
                    secret.namespace().unwrap_or_default(),
                    secret.name_any()
                )
            })
            .collect();
        if !names.is_empty() {
            warnings.push(format!(
                "the tokens in these Secrets are made anew, and copies of them stop working: {}",
                names.join(", ")
            ));
        }
    }
    if what == Rotated::Ca {
        warnings.push(
            "every exported credential stops working; this kubeconfig's admin is replaced, and others need a new export".into(),
        );
    }
    if lock.etcd_members.len() == 1 {
        warnings.push("there is only one control plane, so the API will be down for some seconds in each stage".into());
    }
    Ok(RotationPreview {
        cluster: session.name.clone(),
        of: what,
        resumes: unfinished.map(|rotation| rotation.stage),
        pods: pods.with_controller,
        warnings,
    })
}
