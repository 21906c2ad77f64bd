//! Serves a mock's HTTP routes.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;

/// Serves `routes` until the future is dropped. The handlers can ask for the caller's
/// `ConnectInfo<SocketAddr>`, by which a mock knows a machine.
pub(crate) async fn serve(listener: TcpListener, routes: Router) {
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    // An agent's binary is uploaded through the mocks.
    let routes = routes.layer(DefaultBodyLimit::disable());
    let service = routes.into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listener, service).await.expect("the server");
}
