//! Awaiting one request.

use std::time::Duration;

use crate::error::Error;

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Awaits a request for at most ten seconds.
pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    call_within(REQUEST_TIMEOUT, request).await
}

/// Awaits a request that may take longer than [`call`] allows.
pub async fn call_within<T>(
    timeout: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(timeout, request).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(Error::TimedOut),
    }
}

/// Awaits a request like [`call`], and returns `None` if the object does not exist.
pub async fn call_if_found<T>(
    request: impl Future<Output = kube::Result<T>>,
) -> Result<Option<T>, Error> {
    match call(request).await {
        Err(Error::Refused { code: 404, .. }) => Ok(None),
        result => result.map(Some),
    }
}
