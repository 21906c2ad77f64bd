//! Connecting to the Kubernetes API of a cluster as its administrator.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use windlass_hint::{ContextWithHint, hinted};
use windlass_pki::kubeconfig::ADMIN_USER;
use windlass_pki::{Credential, Keyring, Profile};
use windlass_provider::{ApiAddress, ApiLogin, Backend, ControlPlane, api_address};
use windlass_spec::Lockfile;

use crate::keystore::keyring;
use crate::session::Session;

/// The command's own credential must outlast the longest roll.
const CREDENTIAL_LIFETIME: SignedDuration = SignedDuration::from_hours(24);

/// Returns a client for the cluster's Kubernetes API. The operator's kubeconfig plays no part: a
/// self-hosted cluster gets an admin certificate that is never stored, and a managed cluster gets
/// its credential from the cloud's own tool.
pub(crate) async fn api(session: &Session, lockfile: &Lockfile) -> Result<kube::Client> {
    match &*session.backend(lockfile.platform)? {
        Backend::Managed(_) => control_plane(session, lockfile).await?.client(),
        Backend::SelfHosted(backend) => {
            let keyring = keyring(session).await?;
            let login = ApiLogin {
                ca_bundle: &keyring.bundle(),
                credential: &admin(&keyring, CREDENTIAL_LIFETIME)?,
            };
            backend.api.connect(lockfile, login).await
        }
    }
}

/// Where the operator reaches the API of a self-hosted cluster.
pub(crate) async fn api_url(session: &Session, lockfile: &Lockfile) -> Result<ApiAddress> {
    api_address(&*session.self_hosted(lockfile)?.api, lockfile).await
}

/// The control plane of a managed cluster.
pub(crate) async fn control_plane(session: &Session, lockfile: &Lockfile) -> Result<ControlPlane> {
    let found = session
        .backend(lockfile.platform)?
        .control_plane(lockfile)
        .await?;
    found.context_with_hint(|| {
        hinted(
            format!("cluster {} has no control plane yet", session.name),
            "run `windlass up --yes`",
        )
    })
}

/// Issues a client certificate in the group `system:masters`, from the cluster's CA.
pub(crate) fn admin(keyring: &Keyring, lifetime: SignedDuration) -> Result<Credential> {
    let profile = Profile::client(ADMIN_USER, Some("system:masters"));
    Ok(keyring
        .cluster
        .issue(&profile, Timestamp::now(), lifetime)?)
}
