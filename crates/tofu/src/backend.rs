//! OpenTofu's backend `http`, on loopback.

use std::convert::Infallible;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpListener;
use windlass_spec::Revision;

pub(crate) struct Backend {
    listener: TcpListener,
    /// Random, since the state holds secrets, and any user of this host can connect.
    path: String,
}

impl Backend {
    pub async fn bind() -> Result<Self> {
        let path = format!(
            "/{}{}",
            Revision::from_random(windlass_pki::random()),
            Revision::from_random(windlass_pki::random())
        );
        Ok(Self {
            listener: TcpListener::bind("127.0.0.1:0")
                .await
                .context("can't listen on 127.0.0.1")?,
            path,
        })
    }

    pub fn address(&self) -> Result<String> {
        Ok(format!(
            "http://{}{}",
            self.listener.local_addr()?,
            self.path
        ))
    }

    /// `write` says whether it has stored the state.
    pub async fn serve(&self, state: &Value, write: impl AsyncFn(Value) -> bool) -> Infallible {
        let current = std::cell::RefCell::new(state.clone());
        let answer = async |request: Request<Incoming>| {
            let (head, body) = request.into_parts();
            let (status, text) = match head.method {
                _ if head.uri.path() != self.path => (StatusCode::FORBIDDEN, String::new()),
                Method::GET if current.borrow().is_null() => {
                    (StatusCode::NO_CONTENT, String::new())
                }
                Method::GET => (StatusCode::OK, current.borrow().to_string()),
                Method::POST => {
                    match serde_json::from_slice::<Value>(&body.collect().await?.to_bytes()) {
                        Ok(state) if write(state.clone()).await => {
                            (StatusCode::OK, (current.replace(state), String::new()).1)
                        }
                        _ => (StatusCode::CONFLICT, String::new()),
                    }
                }
                _ => (StatusCode::METHOD_NOT_ALLOWED, String::new()),
            };
            anyhow::Ok(
                Response::builder()
                    .status(status)
                    .body(Full::new(Bytes::from(text)))?,
            )
        };
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = self.listener.accept() => if let Ok((stream, _)) = accepted {
                    let service = hyper::service::service_fn(&answer);
                    connections.push(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service));
                },
                Some(_) = connections.next() => {}
            }
        }
    }
}
