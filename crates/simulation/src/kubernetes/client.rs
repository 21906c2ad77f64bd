//! A `kube::Client` that reaches the simulated API servers through their load balancer.

use std::io;
use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use kube::client::Body;

use super::handlers::{self, Reply};
use super::request::Request;
use crate::clock::TICK;
use crate::keys::TlsIdentity;
use crate::objects::NAMESPACE;
use crate::process::Process;
use crate::world::World;

type Frames = BoxStream<'static, io::Result<Frame<Bytes>>>;

/// Returns a client for the command. `tls` says which CA signed its certificate, and which CAs it
/// trusts.
pub fn connect(process: Arc<Process>, tls: TlsIdentity) -> kube::Client {
    let service = tower::service_fn(move |request: http::Request<Body>| {
        send(process.clone(), tls.clone(), request)
    });
    kube::Client::new(service, NAMESPACE)
}

async fn send(
    process: Arc<Process>,
    tls: TlsIdentity,
    request: http::Request<Body>,
) -> io::Result<http::Response<StreamBody<Frames>>> {
    let (head, body) = request.into_parts();
    let body = body.collect_bytes().await.map_err(io::Error::other)?;
    let request = Request::new(head.method, &head.uri, &body);
    if request.is_watch() {
        let server = choose_server(&mut process.world(), &tls)?;
        return Ok(response(200, watch(process, server, request)));
    }

    let handle = |world: &mut World| -> io::Result<Reply> {
        let server = choose_server(world, &tls)?;
        // This counts the full lists of Nodes. A watch probes the API with a list of one object,
        // which costs next to nothing and is not counted.
        let is_first_page = request.parameter("continue").is_none();
        if request.target == ["nodes"] && is_first_page && request.parameter("limit") != Some("1") {
            world.node_lists += 1;
        }
        Ok(handlers::handle(world, &server, &request))
    };
    let reply = if request.is_write() {
        let label = format!("{} {}", request.method, request.target.join("/"));
        process.effect(label, handle).await?
    } else {
        handle(&mut process.world())?
    };
    let frames = stream::iter([Ok(Frame::data(Bytes::from(reply.body)))]);
    Ok(response(reply.code, frames.boxed()))
}

fn response(code: u16, frames: Frames) -> http::Response<StreamBody<Frames>> {
    let response = http::Response::builder().status(code);
    response.body(StreamBody::new(frames)).expect("a response")
}

/// Returns the name of the control plane that gets the next connection.
fn choose_server(world: &mut World, tls: &TlsIdentity) -> io::Result<String> {
    world.api_requests += 1;
    let servers = world.api_servers();
    if servers.is_empty() {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let server = servers[world.api_requests % servers.len()];
    match &server.keys {
        Some(keys) if tls.can_talk_to(&keys.tls) => Ok(server.instance.name.clone()),
        _ => Err(io::Error::other("certificate signed by an unknown CA")),
    }
}

/// Returns the body of a watch on the control plane named `server`. The stream ends when that API
/// server goes down.
fn watch(process: Arc<Process>, server: String, request: Request) -> Frames {
    let start = request.parameter("resourceVersion");
    let start: u64 = start.and_then(|text| text.parse().ok()).unwrap_or(0);
    let watch = Arc::new(Watch {
        process,
        server,
        request,
    });
    let frames = stream::unfold(start, move |revision| watch.clone().next_events(revision));
    frames
        .map(|lines| Ok(Frame::data(Bytes::from(lines))))
        .boxed()
}

struct Watch {
    process: Arc<Process>,
    server: String,
    request: Request,
}

impl Watch {
    /// Waits for events after the resource version `revision`, and returns them with the resource
    /// version that they lead to.
    async fn next_events(self: Arc<Self>, mut revision: u64) -> Option<(String, u64)> {
        loop {
            let lines = self.take_events(&mut revision)?;
            if !lines.is_empty() {
                return Some((lines, revision));
            }
            tokio::time::sleep(TICK / 2).await;
        }
    }

    /// Returns the events after `revision`, and advances it. It returns `None` if the API server is
    /// down.
    fn take_events(&self, revision: &mut u64) -> Option<String> {
        let mut world = self.process.world();
        let servers = world.api_servers();
        if !servers
            .iter()
            .any(|server| server.instance.name == self.server)
        {
            return None;
        }
        if world.are_node_watches_silent && self.request.target == ["nodes"] {
            return Some(String::new());
        }
        handlers::refresh(&mut world);
        let lines = handlers::watch_events(&world, &self.request, *revision);
        *revision = world.watch_cache.revision;
        Some(lines)
    }
}
