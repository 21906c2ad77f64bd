//! One line of the log for each request to Google. No line has a header, a body or a query, which
//! can hold tokens and keys.

use reqwest::{RequestBuilder, Response};
use tokio::time::Instant;

pub(crate) async fn send(request: RequestBuilder) -> reqwest::Result<Response> {
    let (http, request) = request.build_split();
    let request = request?;
    let url = request.url().clone();
    let action = format!("{} {}", request.method(), url.path());
    let start = Instant::now();
    let result = http.execute(request).await;

    // Google's replies have no request id. A request that changes something has the id that we gave
    // it, which its operation shows as `clientOperationId`.
    let request_id = url
        .query_pairs()
        .find(|(key, _)| key == "requestId")
        .map(|(_, id)| id);
    let status = result.as_ref().ok().map(Response::status);
    let has_succeeded = status.is_some_and(|status| status.is_success());
    tracing::debug!(
        service = url.host_str(),
        action,
        outcome = if has_succeeded { "ok" } else { "failed" },
        status = status.map(|status| status.as_u16()),
        request_id = request_id.as_deref(),
        duration = ?start.elapsed(),
        "called Google"
    );
    result
}
