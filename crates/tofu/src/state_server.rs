//! The server on loopback from which OpenTofu's `http` backend reads its state, and to which it
//! writes it.

use std::io;
use std::net::TcpListener;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::get;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use windlass_spec::Revision;

pub(crate) struct StateServer {
    /// A saved plan holds the server's address, so all runs of a workspace share one port.
    listener: TcpListener,
    /// The path is the password. The state holds secrets, and any user of this host can connect.
    path: String,
}

type Reply = (StatusCode, String);

/// A request from OpenTofu. axum runs handlers as separate tasks, which can't borrow Windlass's
/// state store, so they pass each request on to [`StateServer::serve`].
struct Request {
    /// The state that OpenTofu wants to store, or `None` if it wants to read.
    new_state: Option<Value>,
    reply: oneshot::Sender<Reply>,
}

fn empty(status: StatusCode) -> Reply {
    (status, String::new())
}

async fn pass_on(requests: mpsc::Sender<Request>, new_state: Option<Value>) -> Reply {
    let (reply, answer) = oneshot::channel();
    // If the run is over, the request is dropped, and so is the sender of its answer.
    let _ = requests.send(Request { new_state, reply }).await;
    answer
        .await
        .unwrap_or(empty(StatusCode::SERVICE_UNAVAILABLE))
}

async fn read_state(State(requests): State<mpsc::Sender<Request>>) -> Reply {
    pass_on(requests, None).await
}

async fn write_state(State(requests): State<mpsc::Sender<Request>>, body: Bytes) -> Reply {
    match serde_json::from_slice(&body) {
        Ok(state) => pass_on(requests, Some(state)).await,
        Err(_) => empty(StatusCode::CONFLICT),
    }
}

impl StateServer {
    pub fn bind() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").context("can't listen on 127.0.0.1")?;
        listener.set_nonblocking(true)?;
        let random = || Revision::from_random(windlass_pki::random());
        let path = format!("/{}{}", random(), random());
        Ok(Self { listener, path })
    }

    pub fn address(&self) -> Result<String> {
        Ok(format!(
            "http://{}{}",
            self.listener.local_addr()?,
            self.path
        ))
    }

    /// Serves one run, which starts from `state`. `write` is called with each new state, and
    /// returns whether it has stored that state. This function returns only if the server fails.
    pub async fn serve(&self, state: &Value, write: impl AsyncFn(Value) -> bool) -> anyhow::Error {
        let (sender, mut requests) = mpsc::channel::<Request>(1);
        let router = Router::new()
            .route(&self.path, get(read_state).post(write_state))
            .fallback(async || StatusCode::FORBIDDEN)
            // A large cluster's state exceeds axum's default of 2 MB, and a refusal would lose it.
            .layer(DefaultBodyLimit::disable())
            .with_state(sender);
        let accept = async {
            let listener = tokio::net::TcpListener::from_std(self.listener.try_clone()?)?;
            axum::serve(listener, router).await
        };
        let answer = async {
            let mut current = state.clone();
            while let Some(Request { new_state, reply }) = requests.recv().await {
                let answer = match new_state {
                    None if current.is_null() => empty(StatusCode::NO_CONTENT),
                    None => (StatusCode::OK, current.to_string()),
                    Some(state) if write(state.clone()).await => {
                        current = state;
                        empty(StatusCode::OK)
                    }
                    Some(_) => empty(StatusCode::CONFLICT),
                };
                let _ = reply.send(answer);
            }
        };
        let error = tokio::select! {
            result = accept => result.err(),
            () = answer => None,
        };
        let error = error.unwrap_or(io::ErrorKind::ConnectionAborted.into());
        anyhow::Error::from(error).context("can't serve OpenTofu's state on 127.0.0.1")
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use serde_json::json;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    /// Returns the status and the body of the reply.
    async fn ask(server: &StateServer, method: &str, path: &str, body: &str) -> (u16, String) {
        let address = server.listener.local_addr().unwrap();
        let mut stream = TcpStream::connect(address).await.unwrap();
        let length = body.len();
        let request = format!(
            "{method} {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
        );
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (
            head.split(' ').nth(1).unwrap().parse().unwrap(),
            body.into(),
        )
    }

    #[tokio::test]
    async fn only_the_secret_path_reaches_the_state_and_only_a_stored_write_counts() {
        let server = StateServer::bind().unwrap();
        let path = server.path.as_str();
        let stored = RefCell::new(Vec::new());
        let write = async |state: Value| {
            let is_stored = state["serial"] == 1;
            if is_stored {
                stored.borrow_mut().push(state);
            }
            is_stored
        };
        let large = json!({ "serial": 1, "padding": "x".repeat(3 << 20) });
        let first_run = async {
            assert_eq!(ask(&server, "GET", path, "").await.0, 204);
            assert_eq!(ask(&server, "POST", path, &large.to_string()).await.0, 200);
            assert_eq!(ask(&server, "POST", path, r#"{"serial":2}"#).await.0, 409);
            assert_eq!(ask(&server, "POST", path, "not JSON").await.0, 409);
            assert_eq!(ask(&server, "DELETE", path, "").await.0, 405);
            assert_eq!(ask(&server, "GET", "/", "").await, (403, String::new()));
            assert_eq!(
                ask(&server, "POST", "/other", r#"{"serial":1}"#).await.0,
                403
            );
            assert!(ask(&server, "GET", path, "").await == (200, large.to_string()));
        };
        tokio::select! {
            () = first_run => {}
            error = server.serve(&Value::Null, write) => panic!("{error:#}"),
        }
        assert!(stored.into_inner() == [large]);

        let next = json!({ "serial": 7 });
        tokio::select! {
            reply = ask(&server, "GET", path, "") => assert_eq!(reply, (200, next.to_string())),
            error = server.serve(&next, async |_| false) => panic!("{error:#}"),
        }
    }
}
