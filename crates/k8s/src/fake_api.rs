//! A Kubernetes API for unit tests, in which a function answers each request.
//!
//! It uses no sockets, so it works on a paused clock. It needs a tokio runtime.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::channel::mpsc::UnboundedReceiver;
use futures::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Bytes, Frame};
use kube::client::Body;
use serde_json::{Value, json};
use tower::BoxError;

pub struct Request {
    pub method: String,
    pub path: String,
    pub query: String,
    pub impersonated: Option<String>,
    pub body: Value,
}

impl Request {
    pub fn is_watch(&self) -> bool {
        self.query.split('&').any(|pair| pair == "watch=true")
    }
}

/// An HTTP status and a body.
pub type Reply = (u16, Value);

pub enum Behaviour {
    Reply(Reply),
    /// Sends each event of a watch, until the channel closes.
    Stream(UnboundedReceiver<Value>),
    RefuseConnection,
    NeverAnswer,
}

pub fn list(items: impl IntoIterator<Item = Value>) -> Reply {
    let items = Vec::from_iter(items);
    (
        200,
        json!({ "metadata": { "resourceVersion": "1" }, "items": items }),
    )
}

pub fn failure(code: u16, message: &str) -> Reply {
    let status = json!({
        "kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": message,
    });
    (code, status)
}

/// Serves all requests but watches. A [`crate::Watch`] falls back on listing again.
pub fn serve(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> kube::Client {
    serve_with(move |request| {
        if request.is_watch() {
            return Behaviour::Reply(failure(405, "this server has no watches"));
        }
        Behaviour::Reply(answer(request))
    })
}

pub fn serve_with(answer: impl FnMut(&Request) -> Behaviour + Send + 'static) -> kube::Client {
    let answer = Arc::new(Mutex::new(answer));
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let answer = answer.clone();
        async move {
            let request = read(request).await?;
            let behaviour = answer.lock().expect("an earlier answer has panicked")(&request);
            let (code, lines) = match behaviour {
                Behaviour::Reply((code, body)) => (code, stream::iter([body]).boxed()),
                Behaviour::Stream(events) => (200, events.boxed()),
                Behaviour::RefuseConnection => return Err(BoxError::from("connection refused")),
                Behaviour::NeverAnswer => std::future::pending().await,
            };
            let body = StreamBody::new(lines.map(frame));
            Ok(http::Response::builder().status(code).body(body)?)
        }
    });
    kube::Client::new(service, "default")
}

fn frame(line: Value) -> Result<Frame<Bytes>, Infallible> {
    Ok(Frame::data(Bytes::from(format!("{line}\n"))))
}

async fn read(request: http::Request<Body>) -> Result<Request, BoxError> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let impersonated = head.headers.get("impersonate-user");
    Ok(Request {
        method: head.method.to_string(),
        path: head.uri.path().into(),
        query: head.uri.query().unwrap_or_default().into(),
        impersonated: impersonated.and_then(|user| Some(user.to_str().ok()?.to_owned())),
        body: serde_json::from_slice(&body).unwrap_or_default(),
    })
}
