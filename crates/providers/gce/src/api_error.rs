//! An error that one of Google's APIs has returned, with the call that caused it and the fix where one is known.

use std::fmt;

use reqwest::StatusCode;
use serde_json::Value;

use crate::api::{items, word};

/// Of a reply that is not one of Google's errors, such as a proxy's page.
const LONGEST_QUOTED_REPLY: usize = 200;

#[derive(Debug)]
pub(crate) struct ApiError {
    /// The method and the URL, which names the service and the resource.
    call: String,
    pub status: StatusCode,
    /// Google's codes for the cause. Calls write them as `rateLimitExceeded`, and operations as `RESOURCE_NOT_FOUND`.
    reasons: Vec<String>,
    pub message: String,
    /// What Google adds to the reason, such as the API that is disabled.
    metadata: Value,
}

impl ApiError {
    pub fn from_reply(call: &str, status: StatusCode, body: &[u8]) -> Self {
        let reply: Value = serde_json::from_slice(body).unwrap_or_default();
        let error = &reply["error"];
        let causes = || items(&error["errors"]).chain(items(&error["details"]));
        let message = match error["message"].as_str() {
            Some(message) => message.to_owned(),
            None => {
                let start: String = String::from_utf8_lossy(body)
                    .chars()
                    .take(LONGEST_QUOTED_REPLY)
                    .collect();
                format!("the reply is {start:?}")
            }
        };
        Self {
            call: call.into(),
            status,
            reasons: causes()
                .filter_map(|cause| cause["reason"].as_str())
                .map(str::to_owned)
                .collect(),
            message,
            metadata: causes()
                .find_map(|cause| cause.get("metadata"))
                .cloned()
                .unwrap_or_default(),
        }
    }

    /// Returns `None` if the finished operation has succeeded.
    pub fn from_operation(call: &str, operation: &Value) -> Option<Self> {
        let errors: Vec<&Value> = items(&operation["error"]["errors"]).collect();
        if errors.is_empty() {
            return None;
        }
        let status = operation["httpErrorStatusCode"]
            .as_u64()
            .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        Some(Self {
            call: call.into(),
            status: status.unwrap_or(StatusCode::BAD_REQUEST),
            reasons: errors
                .iter()
                .map(|error| word(&error["code"]).to_owned())
                .collect(),
            message: errors
                .iter()
                .map(|error| word(&error["message"]))
                .collect::<Vec<_>>()
                .join("; "),
            metadata: Value::Null,
        })
    }

    fn has_reason(&self, wanted: &[&str]) -> bool {
        self.reasons
            .iter()
            .any(|reason| wanted.contains(&reason.as_str()))
    }

    /// Compute Engine reports a rate limit with the status 403, and the other APIs with 429.
    pub fn is_rate_limit(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS
            || self.has_reason(&[
                "rateLimitExceeded",
                "userRateLimitExceeded",
                "RATE_LIMIT_EXCEEDED",
                "RESOURCE_OPERATION_RATE_EXCEEDED",
            ])
    }

    /// Another operation on the resource has not finished yet.
    pub fn is_resource_busy(&self) -> bool {
        self.has_reason(&["resourceNotReady", "RESOURCE_NOT_READY"])
    }

    /// The resource has changed since its fingerprint was read.
    pub fn is_fingerprint_stale(&self) -> bool {
        self.status == StatusCode::PRECONDITION_FAILED
            || self.has_reason(&["conditionNotMet", "CONDITION_NOT_MET"])
    }

    /// Google reports this as a disabled API too, but in a project of its own.
    fn lacks_quota_project(&self) -> bool {
        self.message.contains("quota project")
    }

    pub fn is_api_disabled(&self) -> bool {
        self.has_reason(&[
            "SERVICE_DISABLED",
            "accessNotConfigured",
            "BILLING_DISABLED",
        ]) && !self.lacks_quota_project()
    }

    pub fn hint(&self) -> Option<String> {
        if self.lacks_quota_project() {
            return Some(
                "give your credentials a quota project with gcloud auth application-default set-quota-project".into(),
            );
        }
        if self.has_reason(&["BILLING_DISABLED"]) {
            return Some(
                "link the project to a billing account at https://console.cloud.google.com/billing"
                    .into(),
            );
        }
        if self.is_api_disabled() {
            // It may be the project of the credentials, rather than that of the cluster.
            let project = self.metadata["consumer"]
                .as_str()?
                .trim_start_matches("projects/");
            let service = self.metadata["service"].as_str()?;
            return Some(format!(
                "run `gcloud services enable {service} --project {project}`"
            ));
        }
        (self.status == StatusCode::UNAUTHORIZED).then(|| crate::api::LOGIN_HINT.into())
    }

    /// Without the hint.
    pub fn summary(&self) -> String {
        format!(
            "{} failed with HTTP {}: {}",
            self.call,
            self.status.as_u16(),
            self.message
        )
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.summary())?;
        self.hint()
            .map_or(Ok(()), |hint| write!(formatter, "\nhint: {hint}"))
    }
}

impl std::error::Error for ApiError {}
