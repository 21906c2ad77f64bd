//! Serves each service's metrics port at the node's address, to the cluster's pods and nodes only.
//!
//! The services themselves stay on loopback. They can't tell the cluster from the internet, which
//! an SSH host may face with no firewall, and kube-proxy serves its whole configuration beside its
//! metrics.

use std::cell::RefCell;
use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::{HeaderMap, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use ipnet::Ipv4Net;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch::Receiver;
use tokio::time::{sleep, timeout};
use windlass_protocol::join::View;
use windlass_spec::NodeConfig;

use super::endpoints::{Endpoint, Protocol, loopback_endpoints};
use crate::host::Network;
use crate::services::Node;

/// These are the only paths that are served without authentication.
const OPEN_PATHS: [&str; 6] = [
    "/metrics",
    "/metrics/slis",
    "/health",
    "/healthz",
    "/livez",
    "/readyz",
];
/// The most connections at a time. This many are served on each port. More wait in the kernel, so
/// that no pod can use up the agent's memory or file descriptors.
const MAX_CONNECTIONS: usize = 64;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(30);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// The shared address space of RFC 6598, which VPCs use besides the private ranges.
const SHARED_ADDRESSES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);

pub(crate) async fn serve(network: &dyn Network, node: &Node, mut view: Receiver<View>) -> ! {
    let node_addresses = RefCell::new(HashSet::new());
    let follow_nodes = async {
        loop {
            // The last addresses stay while the API is down, which is when metrics matter most.
            if let Some(routes) = &view.borrow_and_update().routes {
                node_addresses.replace(routes.values().filter_map(|route| route.address).collect());
            }
            if view.changed().await.is_err() {
                break;
            }
        }
    };
    let admits = |peer: Ipv4Addr| {
        peer == node.facts.address || is_in_cluster(&node.config, &node_addresses.borrow(), peer)
    };
    let admits = &admits;
    let relay = |endpoint: Endpoint| async move {
        let listener = bind(network, node.facts.address, endpoint).await;
        let service = network.locate((Ipv4Addr::LOCALHOST, endpoint.port).into());
        accept(listener, service, endpoint.protocol, admits).await;
    };
    tokio::join!(
        follow_nodes,
        join_all(loopback_endpoints(node).into_iter().map(relay))
    );
    std::future::pending().await
}

fn is_in_cluster(config: &NodeConfig, node_addresses: &HashSet<Ipv4Addr>, peer: Ipv4Addr) -> bool {
    let network = &config.network;
    // Without a `networkCIDR`, the nodes' range is every address.
    let is_in_node_range = network.nodes.prefix_len() > 0 && network.nodes.contains(&peer);
    // Pods can have addresses of any of a VPC's ranges, and the cloud's firewall admits only the
    // cluster.
    let is_in_vpc = config.is_in_cloud && (peer.is_private() || SHARED_ADDRESSES.contains(&peer));
    network.pods.contains(&peer) || node_addresses.contains(&peer) || is_in_node_range || is_in_vpc
}

/// Listens on the endpoint's port at `address`, and keeps trying while the port is taken. It may
/// belong to a proxy of the operator's. That is not a problem of the node, so it is only logged.
async fn bind(network: &dyn Network, address: Ipv4Addr, endpoint: Endpoint) -> TcpListener {
    let mut has_logged = false;
    loop {
        match network.listen((address, endpoint.port).into()).await {
            Ok(listener) => return listener,
            Err(error) if !has_logged => {
                tracing::warn!(
                    "can't serve the metrics of {} at {address}:{}: {error}",
                    endpoint.service.name(),
                    endpoint.port
                );
                has_logged = true;
            }
            Err(_) => {}
        }
        sleep(BIND_RETRY_INTERVAL).await;
    }
}

async fn accept(
    listener: TcpListener,
    service: SocketAddr,
    protocol: Protocol,
    admits: &impl Fn(Ipv4Addr) -> bool,
) {
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                Ok((stream, SocketAddr::V4(peer))) if admits(*peer.ip()) => {
                    connections.push(handle(stream, service, protocol));
                }
                Ok(_) => {}
                Err(_) => sleep(ACCEPT_RETRY_INTERVAL).await,
            },
            Some(()) = connections.next() => {}
        }
    }
}

async fn handle(mut client: TcpStream, service: SocketAddr, protocol: Protocol) {
    let _ = windlass_protocol::notice_death(&client);
    match protocol {
        // The service ends a connection that stays idle.
        Protocol::Https => {
            if let Ok(mut server) = TcpStream::connect(service).await {
                let _ = tokio::io::copy_bidirectional(&mut client, &mut server).await;
            }
        }
        Protocol::Http => {
            let answer = TowerToHyperService::new(router(service));
            let mut http = hyper::server::conn::http1::Builder::new();
            http.keep_alive(false);
            let _ = timeout(
                REQUEST_TIMEOUT,
                http.serve_connection(TokioIo::new(client), answer),
            )
            .await;
        }
    }
}

fn router(service: SocketAddr) -> Router {
    let mut router = Router::new();
    for path in OPEN_PATHS {
        router = router.route(
            path,
            get(relay_request).head(not_served).fallback(not_served),
        );
    }
    router.fallback(not_served).with_state(service)
}

async fn not_served() -> (StatusCode, &'static str) {
    (
        StatusCode::NOT_FOUND,
        "only metrics and health checks are served here\n",
    )
}

async fn relay_request(
    State(service): State<SocketAddr>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    fetch(service, &uri, &headers)
        .await
        .unwrap_or_else(|error| {
            let text = format!("{service} does not answer: {}\n", error.root_cause());
            (StatusCode::BAD_GATEWAY, text).into_response()
        })
}

async fn fetch(service: SocketAddr, uri: &Uri, headers: &HeaderMap) -> Result<Response> {
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .build()?;
    let mut upstream = client.get(format!("http://{service}{target}"));
    if let Some(formats) = headers.get(ACCEPT) {
        upstream = upstream.header(ACCEPT, formats);
    }
    let answer = upstream.send().await?;
    let mut response = Response::builder().status(answer.status());
    if let Some(format) = answer.headers().get(CONTENT_TYPE) {
        response = response.header(CONTENT_TYPE, format);
    }
    Ok(response.body(Body::from(answer.bytes().await?))?)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
    use windlass_spec::Role;

    use super::*;
    use crate::fixtures::config;

    #[test]
    fn a_host_with_a_public_address_admits_only_pods_and_nodes() {
        let mut config = config(Role::Node);
        config.network.nodes = Ipv4Net::default();
        let nodes = HashSet::from([Ipv4Addr::new(203, 0, 113, 7)]);
        let admitted = |config: &NodeConfig| {
            let peers = ["100.96.1.2", "203.0.113.7", "203.0.113.8", "10.1.2.3"];
            peers.map(|peer| is_in_cluster(config, &nodes, peer.parse().unwrap()))
        };
        assert_eq!(admitted(&config), [true, true, false, false]);
        config.is_in_cloud = true;
        assert_eq!(admitted(&config), [true, true, false, true]);
    }

    /// Sends a request through a relay, to a service that answers each request with its first line.
    async fn ask(protocol: Protocol, is_admitted: bool, request: &str) -> String {
        let relay = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let backend = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(relay.local_addr().unwrap())
            .await
            .unwrap();
        let service = backend.local_addr().unwrap();
        let echo = async {
            let mut stream = BufReader::new(backend.accept().await.unwrap().0);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
            let body = format!("served {}", head.lines().next().unwrap());
            let answer = format!(
                "HTTP/1.1 200 OK\r\ncontent-type: text/plain\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            );
            stream.write_all(answer.as_bytes()).await.unwrap();
            drop(stream);
            std::future::pending::<()>().await;
        };
        let exchange = async {
            let mut answer = String::new();
            // A connection that is not admitted may be reset at any point.
            let _ = client
                .write_all(format!("{request} HTTP/1.1\r\nhost: node\r\n\r\n").as_bytes())
                .await;
            let _ = client.read_to_string(&mut answer).await;
            answer
        };
        let admits = |_: Ipv4Addr| is_admitted;
        tokio::select! {
            answer = exchange => answer,
            () = echo => unreachable!(),
            () = accept(relay, service, protocol, &admits) => unreachable!(),
        }
    }

    #[tokio::test]
    async fn only_metrics_and_health_are_relayed_without_authentication() {
        let metrics = ask(Protocol::Http, true, "GET /metrics?a=b").await;
        assert!(
            metrics.contains("text/plain") && metrics.ends_with("served GET /metrics?a=b HTTP/1.1"),
            "{metrics}"
        );
        for request in [
            "GET /configz",
            "GET /metrics/../configz",
            "DELETE /metrics/slis",
            "HEAD /metrics",
        ] {
            let refusal = ask(Protocol::Http, true, request).await;
            assert!(refusal.starts_with("HTTP/1.1 404"), "{request}: {refusal}");
        }
        assert!(
            ask(Protocol::Https, true, "GET /configz")
                .await
                .ends_with("served GET /configz HTTP/1.1")
        );
        for protocol in [Protocol::Http, Protocol::Https] {
            assert_eq!(ask(protocol, false, "GET /metrics").await, "");
        }
    }
}
