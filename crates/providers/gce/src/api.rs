//! Google's APIs, which are JSON over HTTP.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::{Method, StatusCode};
use serde_json::Value;
use windlass_state::{Access, GoogleLogin};

use crate::api_error::ApiError;

const COMPUTE: &str = "https://compute.googleapis.com/compute/v1/";
pub(crate) const LOGIN_HINT: &str =
    "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS";
/// Each later pause is twice as long.
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(if cfg!(test) { 1 } else { 500 });
const RETRIES: u32 = 5;
/// Google counts requests by the minute, so these pauses add up to more than one.
const RETRIES_WHEN_THROTTLED: u32 = 7;
const OPERATION_LIMIT: Duration = Duration::from_secs(600);

pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(crate) fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The name at the end of a URL.
pub(crate) fn last(value: &Value) -> &str {
    word(value).rsplit('/').next().unwrap_or_default()
}

/// The jitter keeps nodes that were throttled together from coming back together.
async fn pause_before_retry(retries_so_far: u32) {
    let [jitter] = windlass_pki::random::<1>();
    let pause = FIRST_RETRY_PAUSE * (1 << retries_so_far);
    tokio::time::sleep(pause.mul_f64(1.0 + f64::from(jitter) / 512.0)).await;
}

/// The zones and regions that a page of an aggregated list has left out, because Google could not reach them.
fn unreachable_locations<'a>(page: &'a Value, kind: &str) -> Vec<&'a str> {
    let mut locations: Vec<&str> = items(&page["unreachables"]).map(word).collect();
    for (location, list) in page["items"].as_object().into_iter().flatten() {
        let warning = word(&list["warning"]["code"]);
        if ["UNREACHABLE", "PARTIAL_SUCCESS"].contains(&warning)
            || (list[kind].is_null() && !["", "NO_RESULTS_ON_PAGE"].contains(&warning))
        {
            locations.push(location);
        }
    }
    locations
}

pub(crate) struct Api {
    http: reqwest::Client,
    login: Arc<GoogleLogin>,
    base: String,
}

impl Api {
    pub fn new(access: &Access, base: String) -> Result<Self> {
        let login = GoogleLogin::new(access)
            .map_err(|error| anyhow!("can't use Google's credentials: {error}"))?;
        Ok(Self {
            http: reqwest::Client::builder()
                .timeout(Duration::from_secs(60))
                .build()?,
            login: Arc::new(login),
            base,
        })
    }

    /// Its paths are below the project.
    pub fn compute(access: &Access, endpoint: Option<&str>, project: &str) -> Result<Self> {
        Self::new(
            access,
            format!("{}projects/{project}/", endpoint.unwrap_or(COMPUTE)),
        )
    }

    /// The same login, for another service.
    pub fn with_base(&self, base: String) -> Self {
        Self {
            http: self.http.clone(),
            login: self.login.clone(),
            base,
        }
    }

    /// The same service and login, with paths below another project.
    pub fn in_project(&self, project: &str) -> Self {
        let service = self
            .base
            .rsplit_once("projects/")
            .map_or(self.base.as_str(), |(service, _)| service);
        self.with_base(format!("{service}projects/{project}/"))
    }

    pub async fn token(&self) -> Result<String> {
        self.login
            .token()
            .await
            .map_err(|error| anyhow!("Google gives no token: {error}\nhint: {LOGIN_HINT}"))
    }

    /// An empty path stands for the project itself.
    fn url_of(&self, path: &str) -> String {
        format!("{}{path}", self.base)
            .trim_end_matches('/')
            .to_owned()
    }

    /// `None` if there is no such thing. It waits and tries again where Google documents that.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Option<Value>> {
        let mut url: url::Url = self
            .url_of(path)
            .parse()
            .with_context(|| format!("{} is no URL", self.base))?;
        let call = format!("{method} {url}");
        for (key, value) in query.iter().filter(|(_, value)| !value.is_empty()) {
            url.query_pairs_mut().append_pair(key, value);
        }
        let mut retries = 0;
        loop {
            let request = self
                .http
                .request(method.clone(), url.clone())
                .bearer_auth(self.token().await?);
            let request = match body {
                Some(body) => request.json(body),
                None if method == Method::POST => request.header("content-length", 0),
                None => request,
            };
            let exchange = async {
                let reply = request.send().await?;
                Ok::<_, reqwest::Error>((reply.status(), reply.bytes().await?))
            };
            let (error, allowed_retries) = match exchange.await {
                Ok((status, reply)) if status.is_success() => {
                    return serde_json::from_slice(&reply)
                        .map(Some)
                        .with_context(|| format!("{call} failed: the reply is not JSON"));
                }
                Ok((StatusCode::NOT_FOUND, _)) => return Ok(None),
                Ok((status, reply)) => {
                    let error = ApiError::from_reply(&call, status, &reply);
                    let allowed_retries = if error.is_rate_limit() || error.is_resource_busy() {
                        RETRIES_WHEN_THROTTLED
                    } else if status.is_server_error() || status == StatusCode::REQUEST_TIMEOUT {
                        RETRIES
                    } else {
                        0
                    };
                    (anyhow::Error::from(error), allowed_retries)
                }
                Err(error) => (
                    anyhow!(
                        "{call} failed: {:#}",
                        anyhow::Error::from(error.without_url())
                    ),
                    RETRIES,
                ),
            };
            if retries >= allowed_retries {
                return Err(error);
            }
            pause_before_retry(retries).await;
            retries += 1;
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>> {
        self.call(Method::GET, path, &[], None).await
    }

    /// What `take` finds in each page.
    pub async fn pages(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        take: impl Fn(&Value) -> Vec<Value>,
    ) -> Result<Vec<Value>> {
        self.pages_with_body(method, path, query, None, take).await
    }

    pub async fn pages_with_body(
        &self,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<&Value>,
        take: impl Fn(&Value) -> Vec<Value>,
    ) -> Result<Vec<Value>> {
        let (mut all, mut next) = (Vec::new(), String::new());
        loop {
            let page = self
                .call(
                    method.clone(),
                    path,
                    &[query, &[("pageToken", &next)]].concat(),
                    body,
                )
                .await?;
            let page = page
                .with_context(|| format!("{method} {} failed with HTTP 404", self.url_of(path)))?;
            all.extend(take(&page));
            next = word(&page["nextPageToken"]).into();
            if next.is_empty() {
                return Ok(all);
            }
        }
    }

    /// In every zone. `fields` are those to return of each.
    pub async fn everywhere(&self, kind: &str, filter: &str, fields: &str) -> Result<Vec<Value>> {
        self.aggregated(None, kind, filter, fields).await
    }

    /// The same for resources that can only be in `region`, so that an outage elsewhere does not matter.
    pub async fn in_region(
        &self,
        region: &str,
        kind: &str,
        filter: &str,
        fields: &str,
    ) -> Result<Vec<Value>> {
        self.aggregated(Some(region), kind, filter, fields).await
    }

    /// It never returns a partial list. Callers would take the missing machines for terminated ones.
    async fn aggregated(
        &self,
        region: Option<&str>,
        kind: &str,
        filter: &str,
        fields: &str,
    ) -> Result<Vec<Value>> {
        let path = format!("aggregated/{kind}");
        let fields =
            format!("nextPageToken,unreachables,items/*/warning/code,items/*/{kind}({fields})");
        let query = [("filter", filter), ("fields", fields.as_str())];
        let pages = self
            .pages(Method::GET, &path, &query, |page| vec![page.clone()])
            .await?;
        let is_elsewhere = |location: &str| {
            (location.contains("zones/") || location.contains("regions/"))
                && region.is_some_and(|region| !location.contains(region))
        };
        let mut all = Vec::new();
        for page in &pages {
            let mut missing = unreachable_locations(page, kind);
            missing.retain(|location| !is_elsewhere(location));
            ensure!(
                missing.is_empty(),
                "GET {} returned an incomplete list, because Google can't reach {}\n\
                 hint: check https://status.cloud.google.com, and try again later",
                self.url_of(&path),
                missing.join(", ")
            );
            all.extend(
                page["items"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .flat_map(|(_, list)| items(&list[kind]))
                    .cloned(),
            );
        }
        Ok(all)
    }

    /// Returns once its operation is done, and says whether the thing existed. A request that is sent twice counts once.
    pub async fn change(&self, method: Method, path: &str, body: Option<&Value>) -> Result<bool> {
        let call = format!("{method} {}", self.url_of(path));
        let mut retries = 0;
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
            // A controller, or an earlier command, has deleted it meanwhile.
            if method == Method::DELETE && error.status == StatusCode::NOT_FOUND {
                return Ok(false);
            }
            if retries >= RETRIES_WHEN_THROTTLED
                || !(error.is_rate_limit() || error.is_resource_busy())
            {
                return Err(error.into());
            }
            pause_before_retry(retries).await;
            retries += 1;
        }
    }

    /// `path` is that of the resource, whose zone or region has the operation.
    async fn await_operation(&self, call: &str, path: &str, mut operation: Value) -> Result<Value> {
        let location: Vec<&str> = path
            .split('/')
            .take(if path.starts_with("global/") { 1 } else { 2 })
            .collect();
        let operation_path = format!(
            "{}/operations/{}",
            location.join("/"),
            word(&operation["name"])
        );
        let start = Instant::now();
        while operation["status"] != "DONE" {
            ensure!(
                start.elapsed() < OPERATION_LIMIT,
                "{call} has not finished after {} minutes; its operation is {operation_path}",
                OPERATION_LIMIT.as_secs() / 60
            );
            tokio::time::sleep(
                (start.elapsed() / 4).clamp(Duration::from_millis(250), Duration::from_secs(5)),
            )
            .await;
            operation = self
                .get(&operation_path)
                .await?
                .with_context(|| format!("{call} failed: its operation has gone"))?;
        }
        Ok(operation)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fake_google::{FakeGoogle, error_reply, failed_operation};

    #[tokio::test]
    async fn throttled_calls_are_retried_for_longer_than_server_errors_and_refused_ones_never() {
        let cases = [
            (403, "rateLimitExceeded", 8),
            (429, "", 8),
            (400, "resourceNotReady", 8),
            (503, "backendError", 6),
            (403, "quotaExceeded", 1),
            (400, "invalid", 1),
        ];
        for (status, reason, calls) in cases {
            let google = FakeGoogle::start(move |_, _| error_reply(status, reason));
            let error = google
                .compute()
                .get("global/networks/a")
                .await
                .unwrap_err()
                .to_string();
            let call = format!("GET {}compute/projects/shop/global/networks/a", google.url);
            assert_eq!(error, format!("{call} failed with HTTP {status}: refused"));
            assert_eq!(google.requests().len(), calls, "{reason}");
        }
    }

    #[tokio::test]
    async fn a_throttled_operation_is_started_again_with_a_new_request_id() {
        let google = FakeGoogle::start(|_, earlier_calls| match earlier_calls {
            0 => failed_operation(403, "RESOURCE_OPERATION_RATE_EXCEEDED"),
            _ => (200, json!({ "status": "DONE" })),
        });
        assert!(
            google
                .compute()
                .change(Method::POST, "zones/z/instances/a/attachDisk", None)
                .await
                .unwrap()
        );
        let requests = google.requests();
        assert!(
            requests.len() == 2 && requests[0] != requests[1],
            "{requests:?}"
        );
    }

    #[tokio::test]
    async fn a_resource_that_goes_during_its_deletion_counts_as_deleted() {
        let google = FakeGoogle::start(|_, _| failed_operation(404, "RESOURCE_NOT_FOUND"));
        assert!(
            !google
                .compute()
                .change(Method::DELETE, "global/routes/a", None)
                .await
                .unwrap()
        );
        assert!(
            google
                .compute()
                .change(Method::POST, "zones/z/instances/a/attachDisk", None)
                .await
                .is_err()
        );
    }

    #[tokio::test]
    async fn a_list_without_one_of_the_clusters_zones_is_an_error() {
        let reachable = json!({ "instances": [{ "name": "a" }] });
        let empty = json!({ "warning": { "code": "NO_RESULTS_ON_PAGE" } });
        let pages = [
            json!({ "items": { "zones/us-east1-b": reachable, "zones/us-east1-c": empty }, "unreachables": ["zones/us-west1-a"] }),
            json!({ "items": { "zones/us-east1-b": reachable, "zones/us-west1-a": { "warning": { "code": "UNREACHABLE" } } } }),
        ];
        for page in pages {
            let google = FakeGoogle::start(move |_, _| (200, page.clone()));
            let api = google.compute();
            assert_eq!(
                api.in_region("us-east1", "instances", "", "name")
                    .await
                    .unwrap()
                    .len(),
                1
            );
            let error = api
                .in_region("us-west1", "instances", "", "name")
                .await
                .unwrap_err();
            assert!(
                error.to_string().contains("can't reach zones/us-west1-a"),
                "{error}"
            );
            assert!(api.everywhere("instances", "", "name").await.is_err());
        }
    }
}
