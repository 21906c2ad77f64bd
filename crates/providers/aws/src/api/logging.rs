//! Logs one line for each call to AWS. Requests hold user data and keys, so no line has a body, or
//! any header but the request's id.

use std::time::Duration;

use anyhow::Result;
use aws_smithy_runtime_api::box_error::BoxError;
use aws_smithy_runtime_api::client::interceptors::Intercept;
use aws_smithy_runtime_api::client::interceptors::context::{
    BeforeSerializationInterceptorContextRef, FinalizerInterceptorContextRef,
};
use aws_smithy_runtime_api::client::orchestrator::Metadata;
use aws_smithy_runtime_api::client::retries::RequestAttempts;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use aws_smithy_types::config_bag::{ConfigBag, Storable, StoreReplace};
use tokio::time::Instant;

/// The headers that hold a request's id. S3 uses the second, and every other service the first.
const REQUEST_ID_HEADERS: [&str; 2] = ["x-amzn-requestid", "x-amz-request-id"];

struct Call<'a> {
    service: &'a str,
    action: &'a str,
    has_succeeded: bool,
    /// The reply's HTTP status, or `None` if no reply came.
    status: Option<u16>,
    request_id: Option<&'a str>,
    attempts: u32,
    duration: Duration,
}

impl Call<'_> {
    fn log(&self) {
        tracing::debug!(
            service = self.service,
            action = self.action,
            outcome = if self.has_succeeded { "ok" } else { "failed" },
            status = self.status,
            request_id = self.request_id,
            attempts = self.attempts,
            duration = ?self.duration,
            "called AWS"
        );
    }
}

/// Logs each call of an SDK client once, after the SDK's retries.
#[derive(Debug)]
pub(super) struct LogCalls;

#[derive(Debug)]
struct Started(Instant);

impl Storable for Started {
    type Storer = StoreReplace<Self>;
}

impl Intercept for LogCalls {
    fn name(&self) -> &'static str {
        "LogCalls"
    }

    fn read_before_execution(
        &self,
        _: &BeforeSerializationInterceptorContextRef<'_>,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        config
            .interceptor_state()
            .store_put(Started(Instant::now()));
        Ok(())
    }

    fn read_after_execution(
        &self,
        context: &FinalizerInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let operation = config.load::<Metadata>();
        let reply = context.response();
        let header = |name: &str| reply?.headers().get(name);
        let call = Call {
            service: operation.map_or("", Metadata::service),
            action: operation.map_or("", Metadata::name),
            has_succeeded: matches!(context.output_or_error(), Some(Ok(_))),
            status: reply.map(|reply| reply.status().as_u16()),
            request_id: REQUEST_ID_HEADERS.into_iter().find_map(header),
            attempts: config
                .load::<RequestAttempts>()
                .map_or(0, RequestAttempts::attempts),
            duration: config
                .load::<Started>()
                .map(|started| started.0.elapsed())
                .unwrap_or_default(),
        };
        call.log();
        Ok(())
    }
}

/// Sends and logs a request that was signed without an SDK client.
pub(crate) async fn send_signed(
    service: &str,
    action: &str,
    request: reqwest::RequestBuilder,
) -> reqwest::Result<reqwest::Response> {
    let start = Instant::now();
    let result = request.send().await;
    let reply = result.as_ref().ok();
    let header = |name: &str| reply?.headers().get(name)?.to_str().ok();
    let call = Call {
        service,
        action,
        has_succeeded: reply.is_some_and(|reply| reply.status().is_success()),
        status: reply.map(|reply| reply.status().as_u16()),
        request_id: REQUEST_ID_HEADERS.into_iter().find_map(header),
        attempts: 1,
        duration: start.elapsed(),
    };
    call.log();
    result
}
