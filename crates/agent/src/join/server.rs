//! The join service's connections: TLS, and the limits that protect a port which every pod can
//! reach.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use http::Request;
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;
use windlass_pki::{CertificateInfo, Credential};
use windlass_protocol::notice_death;

use super::routes::{Caller, IO_TIMEOUT, JoinService};

/// How many connections may be open that have shown no certificate. More wait in the kernel, and
/// cost the agent nothing.
const MAX_UNAUTHENTICATED: usize = 128;
/// A failed `accept` most likely means that the agent is out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves callers with no certificate, and those with one from a CA of `ca_bundle`.
pub(crate) async fn serve(
    service: JoinService,
    listener: TcpListener,
    ca_bundle: &str,
    credential: &Credential,
) -> Result<Infallible> {
    let acceptor = acceptor(ca_bundle, credential)?;
    let router = service.into_router();
    let unauthenticated = Arc::new(Semaphore::new(MAX_UNAUTHENTICATED));
    loop {
        let permit = unauthenticated.clone().acquire_owned().await?;
        match listener.accept().await {
            Ok((stream, SocketAddr::V4(peer))) => {
                tokio::spawn(serve_connection(
                    router.clone(),
                    acceptor.clone(),
                    stream,
                    *peer.ip(),
                    permit,
                ));
            }
            _ => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn serve_connection(
    router: Router,
    acceptor: TlsAcceptor,
    stream: TcpStream,
    address: Ipv4Addr,
    permit: OwnedSemaphorePermit,
) {
    let _ = stream.set_nodelay(true);
    let _ = notice_death(&stream);
    let Ok(Ok(stream)) = timeout(IO_TIMEOUT, acceptor.accept(stream)).await else {
        return;
    };
    let (_, session) = stream.get_ref();
    let certificate = session
        .peer_certificates()
        .and_then(|chain| CertificateInfo::from_der(chain.first()?).ok());
    let is_authenticated = certificate.is_some();
    let caller = Arc::new(Caller {
        address,
        certificate,
    });
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(caller.clone());
        router.clone().oneshot(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).keep_alive(is_authenticated);
    let served = http.serve_connection(TokioIo::new(stream), service);
    if is_authenticated {
        drop(permit);
        let _ = served.await;
    } else {
        let _ = timeout(IO_TIMEOUT, served).await;
    }
}

fn acceptor(ca_bundle: &str, credential: &Credential) -> Result<TlsAcceptor> {
    let mut roots = rustls::RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(ca_bundle.as_bytes()) {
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
