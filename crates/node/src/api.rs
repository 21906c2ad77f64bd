//! Clients of the Kubernetes API.

use std::time::Duration;

use anyhow::{Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::api::ListParams;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use windlass_pki::Credential;

/// How many objects one request lists. A whole list of a large cluster takes longer than a request may.
const PAGE_SIZE: u32 = 500;

/// The annotation by which anyone can ask for the replacement of a Node's machine.
pub const NEEDS_UPDATE: &str = "kops.k8s.io/needs-update";

/// A client that uses nothing from the environment, and makes one attempt at each request.
pub fn client(server: &str, authority: &str, credential: &Credential) -> Result<kube::Client> {
    client_of(server, None, authority, credential)
}

/// As [`client`], for a server whose certificate has `tls_name`.
pub fn client_of(
    server: &str,
    tls_name: Option<&str>,
    authority: &str,
    credential: &Credential,
) -> Result<kube::Client> {
    let mut config = config(server, authority)?;
    config.tls_server_name = tls_name.map(str::to_owned);
    config.auth_info.client_certificate_data =
        Some(BASE64_STANDARD.encode(&credential.certificate));
    config.auth_info.client_key_data = Some(BASE64_STANDARD.encode(credential.key.expose()).into());
    Ok(config.try_into()?)
}

/// As [`client`], with the credential that a kubeconfig's `exec` would get.
pub fn client_through(
    server: &str,
    authority: &str,
    exec: &serde_json::Value,
) -> Result<kube::Client> {
    let mut config = config(server, authority)?;
    config.auth_info.exec = Some(kube::config::ExecConfig {
        provide_cluster_info: false,
        ..serde_json::from_value(exec.clone())?
    });
    let (program, hint) = (
        &exec["command"],
        exec["installHint"].as_str().unwrap_or_default(),
    );
    config.try_into().map_err(|error| {
        anyhow!("{program} gives no credential: {error}\nhint: {hint}, and log in")
    })
}

fn config(server: &str, authority: &str) -> Result<kube::Config> {
    let mut config = kube::Config::new(server.parse()?);
    let roots = CertificateDer::pem_slice_iter(authority.as_bytes())
        .map(|root| root.map(|root| root.to_vec()));
    config.root_cert = Some(roots.collect::<Result<_, _>>()?);
    config.connect_timeout = Some(Duration::from_secs(5));
    config.default_retry = false;
    Ok(config)
}

/// Awaits one request, for a limited time. The error is worded for a person, and [`status_code`] reads it.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    call_within(Duration::from_secs(10), request).await
}

/// As [`call`], for a request that may take longer.
pub async fn call_within<T>(
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(limit, request).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(kube::Error::Api(status))) => {
            let causes = status
                .details
                .iter()
                .flat_map(|details| &details.causes)
                .map(|cause| cause.message.as_str());
            let message = std::iter::once(status.message.trim())
                .chain(causes)
                .collect::<Vec<_>>()
                .join(" ");
            Err(Refusal {
                code: status.code,
                message,
            }
            .into())
        }
        Ok(Err(error)) => Err(anyhow!(
            "the API does not answer: {}",
            anyhow::Error::from(error).root_cause()
        )),
        Err(_) => Err(anyhow!("the API does not answer in time")),
    }
}

pub fn status_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.code)
}

/// As [`call`], with `None` for an object that does not exist.
pub async fn call_if_found<T>(request: impl Future<Output = kube::Result<T>>) -> Result<Option<T>> {
    match call(request).await {
        Err(error) if status_code(&error) == Some(404) => Ok(None),
        result => result.map(Some),
    }
}

/// Lists page by page, and holds on to only the objects that `keep` accepts.
pub async fn list_where<T: Clone + DeserializeOwned + std::fmt::Debug>(
    api: &kube::Api<T>,
    selection: ListParams,
    keep: impl Fn(&T) -> bool,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    let mut page = selection.limit(PAGE_SIZE);
    loop {
        let list = call(api.list(&page)).await?;
        items.extend(list.items.into_iter().filter(&keep));
        match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(items),
        }
    }
}

#[derive(Debug)]
struct Refusal {
    code: u16,
    message: String,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// The address that a node's kubelet reports.
pub fn node_address(node: &k8s_openapi::api::core::v1::Node) -> Option<std::net::Ipv4Addr> {
    let addresses = node.status.as_ref()?.addresses.as_ref()?;
    addresses
        .iter()
        .filter(|address| address.type_ == "InternalIP")
        .find_map(|address| address.address.parse().ok())
}
