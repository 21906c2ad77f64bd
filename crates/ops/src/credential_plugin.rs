//! The short-lived admin credential that kubectl asks Windlass for, and its cache on this host.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_spec::ClusterId;

use crate::kubeconfig;
use crate::session::Session;

const CERTIFICATE_LIFETIME: SignedDuration = SignedDuration::from_hours(1);
/// kubectl is told that a credential expires this much sooner than it does, in case the clocks
/// differ.
const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_mins(5);

/// Returns an `ExecCredential` as JSON, for a context that was exported from the cluster with this
/// `id`. It is cached, because kubectl asks at every start, and the store may be far away.
pub async fn exec_credential(session: &Session, id: &ClusterId) -> Result<String> {
    let path = cache_file(session, id);
    let is_good = |cached: &Value| {
        let end = cached["status"]["expirationTimestamp"]
            .as_str()
            .and_then(|end| end.parse::<Timestamp>().ok());
        end.is_some_and(|end| Timestamp::now() < end)
    };
    if let Some(cached) = std::fs::read(&path)
        .ok()
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .filter(is_good)
    {
        return Ok(Value::to_string(&cached));
    }
    let admin = kubeconfig::admin(session, CERTIFICATE_LIFETIME).await?;
    let is_same = session
        .stored_lockfile()
        .await?
        .is_some_and(|lockfile| lockfile.id == *id);
    ensure!(
        is_same,
        hinted(
            format!(
                "cluster {} was deleted and recreated after this context was exported",
                session.name
            ),
            "run `windlass export kubeconfig --auth-plugin`"
        )
    );
    let end = Timestamp::now() + CERTIFICATE_LIFETIME - EXPIRY_MARGIN;
    let credential = json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {
            "expirationTimestamp": format!("{end:.0}"),
            "clientCertificateData": admin.certificate,
            "clientKeyData": admin.key.expose(),
        },
    });
    let text = credential.to_string();
    // The credential works even if it can't be cached.
    let _ = windlass_state::write_atomically(&path, text.as_bytes());
    Ok(text)
}

/// Deletes the cached credential, which a rotation of the CA makes invalid.
pub(crate) async fn forget_cached(session: &Session) -> Result<()> {
    if let Some(lockfile) = session.stored_lockfile().await? {
        let _ = std::fs::remove_file(cache_file(session, &lockfile.id));
    }
    Ok(())
}

fn cache_file(session: &Session, id: &ClusterId) -> PathBuf {
    session.cache.root().join(format!("credentials/{id}.json"))
}
