//! The join service's HTTP side.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use jiff::Timestamp;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use serde::de::DeserializeOwned;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use windlass_pki::{Credential, Facts};
use windlass_spec::Revision;
use windlass_state::Prefix;
use windlass_state::documents::backups;

use super::{Gate, Refused, View, ViewRequest, ViewResponse};
use crate::control_plane::certificates::AGENT_USER_PREFIX;
use crate::control_plane::copies;
use crate::control_plane::registration::Registrar;

const MAX_BODY: usize = 64 << 10;
/// For a handshake or a body. The port is open to every pod.
const PATIENCE: Duration = Duration::from_secs(10);
/// Connections that have shown no certificate. More wait in the kernel, and cost the agent nothing.
const STRANGERS: usize = 128;
pub(super) const HOLD: Duration = Duration::from_secs(25);

pub(crate) struct Server {
    pub gate: Gate,
    /// Those that the other control planes may copy.
    pub backups: Option<Prefix>,
    /// The authorities whose nodes it knows.
    pub trusted: String,
    pub view: watch::Receiver<View>,
    pub registrar: Registrar,
    /// The checksum of this agent's binary, once it is known.
    pub running_agent: watch::Receiver<Option<String>>,
}

impl Server {
    pub async fn serve(self, listener: TcpListener, credential: &Credential) -> Result<Infallible> {
        let acceptor = acceptor(&self.trusted, credential)?;
        let server = Arc::new(self);
        let strangers = Arc::new(Semaphore::new(STRANGERS));
        loop {
            let seat = strangers.clone().acquire_owned().await?;
            match listener.accept().await {
                Ok((stream, SocketAddr::V4(peer))) => drop(tokio::spawn(
                    server
                        .clone()
                        .connection(acceptor.clone(), stream, *peer.ip(), seat),
                )),
                _ => sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn connection(
        self: Arc<Self>,
        acceptor: TlsAcceptor,
        stream: TcpStream,
        address: Ipv4Addr,
        seat: OwnedSemaphorePermit,
    ) {
        let _ = (
            stream.set_nodelay(true),
            crate::forwarder::notice_death(&stream),
        );
        let Ok(Ok(stream)) = timeout(PATIENCE, acceptor.accept(stream)).await else {
            return;
        };
        let certificate = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(|chain| Facts::from_der(chain.first()?).ok());
        let (server, certificate) = (&self, certificate.as_ref());
        let service = hyper::service::service_fn(|request| async move {
            let (status, body) = match server.answer(request, address, certificate).await {
                Ok(body) => (StatusCode::OK, body),
                Err(error) if error.is::<Refused>() => {
                    eprintln!("refused a request from {address}: {error}");
                    (StatusCode::FORBIDDEN, error.to_string())
                }
                Err(error) => (StatusCode::SERVICE_UNAVAILABLE, format!("{error:#}")),
            };
            Response::builder()
                .status(status)
                .body(Full::new(Bytes::from(body)))
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new())
            .keep_alive(certificate.is_some());
        let served = http.serve_connection(TokioIo::new(stream), service);
        if certificate.is_some() {
            drop(seat);
            let _ = served.await;
        } else {
            let _ = timeout(PATIENCE, served).await;
        }
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
        address: Ipv4Addr,
        certificate: Option<&Facts>,
    ) -> Result<String> {
        let path = request.uri().path().to_owned();
        if path == "/v1/join" {
            return Ok(serde_json::to_string(
                &self
                    .gate
                    .join(&body(request).await?, address, Timestamp::now())
                    .await?,
            )?);
        }
        if path == "/v1/rejoin" {
            return Ok(serde_json::to_string(
                &self
                    .gate
                    .rejoin(&body(request).await?, address, Timestamp::now())
                    .await?,
            )?);
        }
        let is_peer =
            certificate.is_some_and(|facts| facts.common_name.starts_with(AGENT_USER_PREFIX));
        match (self.backups.as_ref().filter(|_| is_peer), path.as_str()) {
            (Some(shelf), "/v1/backups") => {
                let (known, mut all): (Vec<String>, _) =
                    (body(request).await?, backups::all(shelf).await?.0);
                all.retain(|backup| !known.contains(&backup.id));
                return Ok(serde_json::to_string(&all)?);
            }
            (Some(shelf), "/v1/backup") => {
                return Ok(serde_json::to_string(&copies::read_part(
                    shelf,
                    body(request).await?,
                )?)?);
            }
            _ => {}
        }
        let node = self.gate.recognise(certificate).await?;
        Ok(match path.as_str() {
            "/v1/renew" => {
                serde_json::to_string(&self.gate.renew(&node, address, Timestamp::now()).await?)?
            }
            "/v1/register" => {
                self.current_view()?;
                let config = self.gate.config_of(&node, body(request).await?).await?;
                self.registrar
                    .register(&node.name, &config, !node.is_registered)
                    .await?;
                // A host's copy of the state is the command's alone to write.
                if !config.summary()?.is_in_place {
                    self.gate.mark_registered(&node).await?;
                }
                serde_json::to_string(&())?
            }
            "/v1/view" => {
                let ViewRequest { known } = body(request).await?;
                let mut changes = self.view.clone();
                changes.mark_unchanged();
                if Some(self.current_view()?.revision) == known {
                    let _ = timeout(HOLD, changes.changed()).await;
                }
                serde_json::to_string(&self.current_view()?)?
            }
            _ => bail!(Refused(format!("there is no {path}"))),
        })
    }

    /// Fails while this control plane's API server is down, so that the node turns to another.
    fn current_view(&self) -> Result<ViewResponse> {
        let mut view = self.view.borrow().clone();
        // Workers move to a new agent only after a control plane has shown that it works.
        if view
            .agents
            .get(&crate::architecture())
            .map(|build| &build.sha256)
            != self.running_agent.borrow().as_ref()
        {
            view.agents.clear();
        }
        view.routes
            .as_ref()
            .context("the API server is not ready")?;
        Ok(ViewResponse {
            revision: Revision::of(&view),
            view,
        })
    }
}

async fn body<T: DeserializeOwned>(request: Request<Incoming>) -> Result<T> {
    let collected = timeout(
        PATIENCE,
        Limited::new(request.into_body(), MAX_BODY).collect(),
    )
    .await;
    let parsed = collected
        .ok()
        .and_then(Result::ok)
        .and_then(|body| serde_json::from_slice(&body.to_bytes()).ok());
    Ok(parsed.ok_or(Refused("the request is malformed".into()))?)
}

fn acceptor(authority: &str, credential: &Credential) -> Result<TlsAcceptor> {
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(authority.as_bytes()) {
        roots.add(certificate?)?;
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    // A node that joins has no certificate yet.
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .allow_unauthenticated()
        .build()?;
    let chain = vec![CertificateDer::from_pem_slice(
        credential.certificate.as_bytes(),
    )?];
    let key = PrivateKeyDer::from_pem_slice(credential.key.expose().as_bytes())?;
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?;
    let config = config
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)?;
    Ok(Arc::new(config).into())
}
