//! Changes, which Compute Engine carries out as operations that take a while.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use reqwest::{Method, StatusCode};
use serde_json::Value;
use windlass_retry::{Backoff, Pace, Poller};
use windlass_terraform::json::text_or_empty;

use crate::api::client::{Api, THROTTLED_ATTEMPTS};
use crate::api::error::ApiError;

const OPERATION_TIMEOUT: Duration = Duration::from_secs(600);

impl Api {
    /// Makes a change and waits for its operation. Returns false if the resource does not exist.
    /// The request has an id, so that Google carries it out only once even if it is sent twice.
    pub async fn change(&self, method: Method, path: &str, body: Option<&Value>) -> Result<bool> {
        let call = format!("{method} {}", self.url_of(path));
        let mut backoff = Backoff::with_attempts(THROTTLED_ATTEMPTS);
        loop {
            // With the id of a failed operation, Google would only return that failure again.
            let request = windlass_tofu::uuid(&windlass_pki::random::<16>());
            let Some(operation) = self
                .call(method.clone(), path, &[("requestId", &request)], body)
                .await?
            else {
                return Ok(false);
            };
            let operation = self.await_operation(&call, path, operation).await?;
            let Some(error) = ApiError::from_operation(&call, &operation) else {
                return Ok(true);
            };
            // A controller, or an earlier command, has deleted the resource meanwhile.
            if method == Method::DELETE && error.status == StatusCode::NOT_FOUND {
                return Ok(false);
            }
            if !error.is_throttled() || !backoff.wait(&error).await {
                return Err(error.into_error());
            }
        }
    }

    /// Polls the operation until it is done, and returns it. `path` is that of the changed
    /// resource, whose zone or region has the operation. `call` names the request in errors.
    async fn await_operation(&self, call: &str, path: &str, mut operation: Value) -> Result<Value> {
        let location: Vec<&str> = path
            .split('/')
            .take(if path.starts_with("global/") { 1 } else { 2 })
            .collect();
        let operation_path = format!(
            "{}/operations/{}",
            location.join("/"),
            text_or_empty(&operation["name"])
        );
        let mut poller = Poller::new(OPERATION_TIMEOUT, Pace::Cloud);
        let reason = format!("waiting for Compute Engine to finish {operation_path}");
        while operation["status"] != "DONE" {
            ensure!(
                poller.wait(&reason).await,
                "{call} has not finished after {} minutes; its operation is {operation_path}",
                OPERATION_TIMEOUT.as_secs() / 60
            );
            operation = self.get(&operation_path).await?.with_context(|| {
                format!("{call} failed: its operation {operation_path} no longer exists")
            })?;
        }
        Ok(operation)
    }
}
