//! An error that one of Google's APIs has returned, with the call that caused it and the fix where
//! one is known.

use std::fmt;

use reqwest::StatusCode;
use serde_json::Value;
use windlass_hint::hinted;
use windlass_state::GOOGLE_LOGIN_HINT;
use windlass_terraform::json::{items, text_or_empty};

/// A reply that is not one of Google's errors, such as a proxy's page, is cut to this length.
const LONGEST_QUOTED_REPLY: usize = 200;
const RATE_LIMIT_REASONS: [&str; 4] = [
    "rateLimitExceeded",
    "userRateLimitExceeded",
    "RATE_LIMIT_EXCEEDED",
    "RESOURCE_OPERATION_RATE_EXCEEDED",
];

/// What a failed call means for its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    RateLimited,
    /// Another operation on the resource has not finished yet.
    ResourceBusy,
    /// The resource has changed since its fingerprint was read.
    StaleFingerprint,
    /// A user's credentials name no project that the call is billed to.
    NoQuotaProject,
    BillingDisabled,
    ApiDisabled,
    Unauthenticated,
    Other,
}

impl ErrorKind {
    /// `reasons` are Google's codes for the cause. Calls write them as `rateLimitExceeded`, and
    /// operations as `RESOURCE_NOT_FOUND`.
    fn parse(status: StatusCode, reasons: &[&str], message: &str) -> Self {
        let has = |wanted: &[&str]| reasons.iter().any(|reason| wanted.contains(reason));
        // Compute Engine reports a rate limit with the status 403, and the other APIs with 429.
        if status == StatusCode::TOO_MANY_REQUESTS || has(&RATE_LIMIT_REASONS) {
            Self::RateLimited
        } else if has(&["resourceNotReady", "RESOURCE_NOT_READY"]) {
            Self::ResourceBusy
        } else if status == StatusCode::PRECONDITION_FAILED
            || has(&["conditionNotMet", "CONDITION_NOT_MET"])
        {
            Self::StaleFingerprint
        } else if message.contains("quota project") {
            // This error's code says that an API is disabled, but in a project of Google's own, so
            // it must be recognised before `ApiDisabled`.
            Self::NoQuotaProject
        } else if has(&["BILLING_DISABLED"]) {
            Self::BillingDisabled
        } else if has(&["SERVICE_DISABLED", "accessNotConfigured"]) {
            Self::ApiDisabled
        } else if status == StatusCode::UNAUTHORIZED {
            Self::Unauthenticated
        } else {
            Self::Other
        }
    }
}

#[derive(Debug)]
pub(crate) struct ApiError {
    /// The method and the URL, which names the service and the resource.
    call: String,
    pub status: StatusCode,
    pub kind: ErrorKind,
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
        let reasons: Vec<&str> = causes()
            .filter_map(|cause| cause["reason"].as_str())
            .collect();
        Self {
            call: call.into(),
            status,
            kind: ErrorKind::parse(status, &reasons, &message),
            message,
            metadata: causes()
                .find_map(|cause| cause.get("metadata"))
                .cloned()
                .unwrap_or_default(),
        }
    }

    /// Returns the error of a finished operation, or `None` if the operation has succeeded.
    pub fn from_operation(call: &str, operation: &Value) -> Option<Self> {
        let errors: Vec<&Value> = items(&operation["error"]["errors"]).collect();
        if errors.is_empty() {
            return None;
        }
        let status = operation["httpErrorStatusCode"]
            .as_u64()
            .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok());
        let status = status.unwrap_or(StatusCode::BAD_REQUEST);
        let fields = |name: &str| -> Vec<&str> {
            errors
                .iter()
                .map(|error| text_or_empty(&error[name]))
                .collect()
        };
        let message = fields("message").join("; ");
        Some(Self {
            call: call.into(),
            status,
            kind: ErrorKind::parse(status, &fields("code"), &message),
            message,
            metadata: Value::Null,
        })
    }

    /// Whether the same call may succeed after a longer pause.
    pub fn is_throttled(&self) -> bool {
        matches!(self.kind, ErrorKind::RateLimited | ErrorKind::ResourceBusy)
    }

    pub fn is_api_disabled(&self) -> bool {
        matches!(
            self.kind,
            ErrorKind::ApiDisabled | ErrorKind::BillingDisabled
        )
    }

    pub fn hint(&self) -> Option<String> {
        match self.kind {
            ErrorKind::NoQuotaProject => {
                Some("run `gcloud auth application-default set-quota-project PROJECT`".into())
            }
            ErrorKind::BillingDisabled => {
                Some("enable billing at https://console.cloud.google.com/billing".into())
            }
            ErrorKind::ApiDisabled => {
                // The API may be disabled in the project of the credentials, rather than in that of
                // the cluster.
                let project = self.metadata["consumer"]
                    .as_str()?
                    .trim_start_matches("projects/");
                let service = self.metadata["service"].as_str()?;
                Some(format!(
                    "run `gcloud services enable {service} --project {project}`"
                ))
            }
            ErrorKind::Unauthenticated => Some(GOOGLE_LOGIN_HINT.into()),
            ErrorKind::RateLimited
            | ErrorKind::ResourceBusy
            | ErrorKind::StaleFingerprint
            | ErrorKind::Other => None,
        }
    }

    /// Converts the error, and attaches its hint if it has one. The result can still be downcast.
    pub fn into_error(self) -> anyhow::Error {
        match self.hint() {
            Some(hint) => hinted("Google refused the request", hint).caused_by(self),
            None => self.into(),
        }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{} failed with HTTP {}: {}",
            self.call,
            self.status.as_u16(),
            self.message
        )
    }
}

impl std::error::Error for ApiError {}
