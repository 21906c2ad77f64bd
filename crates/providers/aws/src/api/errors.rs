//! The errors of calls to AWS: their messages and hints, and whether a call should be retried.

use std::error::Error;
use std::fmt;

use anyhow::Result;
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use windlass_hint::{Hinted, hinted};
use windlass_retry::Backoff;

/// Each SDK crate, the name of its service, and the prefix of that service's actions in IAM
/// policies.
const SERVICES: [(&str, &str, &str); 13] = [
    ("aws_sdk_autoscaling", "Auto Scaling", "autoscaling"),
    ("aws_sdk_ec2", "EC2", "ec2"),
    ("aws_sdk_ecr", "ECR", "ecr"),
    (
        "aws_sdk_elasticloadbalancing",
        "Elastic Load Balancing (classic)",
        "elasticloadbalancing",
    ),
    (
        "aws_sdk_elasticloadbalancingv2",
        "Elastic Load Balancing",
        "elasticloadbalancing",
    ),
    ("aws_sdk_eventbridge", "EventBridge", "events"),
    ("aws_sdk_iam", "IAM", "iam"),
    ("aws_sdk_kms", "KMS", "kms"),
    ("aws_sdk_route53", "Route 53", "route53"),
    ("aws_sdk_servicequotas", "Service Quotas", "servicequotas"),
    ("aws_sdk_sqs", "SQS", "sqs"),
    ("aws_sdk_ssm", "SSM", "ssm"),
    ("aws_sdk_sts", "STS", "sts"),
];

const DENIED: [&str; 3] = [
    "AccessDenied",
    "AccessDeniedException",
    "UnauthorizedOperation",
];
const BAD_CREDENTIALS: [&str; 6] = [
    "AuthFailure",
    "ExpiredToken",
    "ExpiredTokenException",
    "InvalidClientTokenId",
    "SignatureDoesNotMatch",
    "UnrecognizedClientException",
];
const THROTTLED: [&str; 5] = [
    "PriorRequestNotComplete",
    "RequestLimitExceeded",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
];

// The following lists hold parts of error codes, and parts of messages in lower case. Auto Scaling
// and IAM report some causes only in their messages.
const NOT_FOUND_CODES: [&str; 6] = [
    "NotFound",
    "NotAttached",
    "NoSuch",
    "NonExistent",
    "DoesNotExist",
    "InvalidVPCId",
];
const NOT_FOUND_MESSAGES: [&str; 5] = [
    "invalid iam instance profile",
    "invalid principal",
    "not found",
    "does not exist",
    "target groups may not be valid",
];
const EXISTS_CODES: [&str; 5] = [
    "AlreadyExists",
    "Duplicate",
    "AlreadyAssociated",
    ".Conflict",
    "CidrConflict",
];
const EXISTS_MESSAGES: [&str; 2] = ["already exists", "instancesessionsperinstanceprofile"];
const IN_USE_CODES: [&str; 8] = [
    "ConcurrentModification",
    "DeleteConflict",
    "DeletedRecently",
    "DependencyViolation",
    "InProgress",
    "InUse",
    "IncorrectState",
    // A target group serves one load balancer, and a deleted load balancer keeps its target group
    // for a moment.
    "TargetGroupAssociationLimit",
];

/// How often [`relist`] runs a listing. The pauses in between add up to at least three seconds.
const MAX_LISTINGS: u32 = 5;

/// What a failed call means for its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// The resource has been deleted, or is so new that not every part of AWS knows it yet.
    NotFound,
    Exists,
    /// Something else holds the resource, or is changing it.
    InUse,
    /// The reply was lost or is a server error, so the call may or may not have taken effect.
    MaybeApplied,
    Throttled,
    /// The credentials are missing or invalid, or don't allow the call.
    Denied,
    Other,
}

impl ErrorKind {
    fn parse(action: &str, code: &str, message: &str) -> Self {
        let message = message.to_lowercase();
        let has = |text: &str, parts: &[&str]| parts.iter().any(|part| text.contains(part));
        if action == "ReleaseAddress" && code == "AuthFailure" {
            // This is how EC2 says that a NAT gateway still has the address, even for a while after
            // the gateway's deletion.
            Self::InUse
        } else if DENIED.contains(&code) || BAD_CREDENTIALS.contains(&code) {
            Self::Denied
        } else if THROTTLED.contains(&code) {
            Self::Throttled
        } else if has(code, &NOT_FOUND_CODES) || has(&message, &NOT_FOUND_MESSAGES) {
            Self::NotFound
        } else if has(code, &EXISTS_CODES) || has(&message, &EXISTS_MESSAGES) {
            Self::Exists
        } else if has(code, &IN_USE_CODES) {
            Self::InUse
        } else {
            Self::Other
        }
    }
}

/// Returns the operator's next move, if there is a known one. `permission` is the call's action as
/// an IAM policy names it.
fn hint(error_kind: ErrorKind, code: &str, permission: &str) -> Option<String> {
    let hint = match error_kind {
        ErrorKind::Denied if DENIED.contains(&code) => {
            &format!("allow {permission} for the identity that `aws sts get-caller-identity` shows")
        }
        ErrorKind::Denied => {
            "sign in again, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        }
        ErrorKind::Throttled => "AWS is throttling this account; run the command again",
        ErrorKind::Other if code.ends_with("LimitExceeded") || code.starts_with("TooMany") => {
            "the account has reached a quota; delete what it no longer needs, or raise it in \
             Service Quotas"
        }
        _ => return None,
    };
    Some(hint.to_owned())
}

#[derive(Debug)]
struct CallError {
    service: &'static str,
    action: &'static str,
    /// The reply's HTTP status, or `None` if no reply came.
    status: Option<u16>,
    /// AWS's error code, or `None` if no reply came or the reply can't be read.
    code: Option<String>,
    message: String,
    lacks_credentials: bool,
    error_kind: ErrorKind,
    /// `message` together with advice for the operator, if there is any. It serves as this error's
    /// `source()`, which is where `Explanation` finds hints.
    hinted_message: Option<Hinted>,
}

impl CallError {
    fn new<E: ProvideErrorMetadata + Error + 'static>(error: &SdkError<E>) -> Self {
        // The SDK's errors don't say which call they are from, but each call has its own type of
        // error, such as `aws_sdk_iam::operation::get_role::GetRoleError`.
        let path = std::any::type_name::<E>();
        let sdk = path.split("::").next().unwrap_or(path);
        let type_name = path.rsplit("::").next().unwrap_or(path);
        let (_, service, policy_prefix) = SERVICES
            .into_iter()
            .find(|(name, ..)| *name == sdk)
            .unwrap_or((sdk, sdk, sdk));
        let causes = std::iter::successors(Some(error as &dyn Error), |&cause| cause.source());
        let causes: Vec<String> = causes.map(ToString::to_string).collect();
        let status = error
            .raw_response()
            .map(|response| response.status().as_u16());
        let message = match error.code() {
            Some(_) => error.message().unwrap_or_default().to_owned(),
            None => causes.last().cloned().unwrap_or_default(),
        };
        let action = type_name.strip_suffix("Error").unwrap_or(type_name);
        let lacks_credentials =
            status.is_none() && causes.iter().any(|cause| cause.contains("credential"));
        let error_kind = match error.code() {
            _ if lacks_credentials => ErrorKind::Denied,
            Some(code) => ErrorKind::parse(action, code, &message),
            None => ErrorKind::Other,
        };
        let permission = format!("{policy_prefix}:{action}");
        let hinted_message =
            hint(error_kind, error.code().unwrap_or_default(), &permission).map(|hint| {
                let text = if message.is_empty() {
                    "AWS gave no details"
                } else {
                    &message
                };
                hinted(text, hint)
            });
        Self {
            service,
            action,
            status,
            code: error.code().map(str::to_owned),
            message,
            lacks_credentials,
            error_kind,
            hinted_message,
        }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} failed", self.service, self.action)?;
        match (&self.code, self.status) {
            (Some(code), _) => write!(f, " with {code}")?,
            (None, Some(status)) => write!(f, " with HTTP {status}: the reply can't be read")?,
            (None, None) if self.lacks_credentials => {
                f.write_str(": there are no usable credentials")?
            }
            (None, None) => f.write_str(": no reply came")?,
        }
        if self.hinted_message.is_none() && !self.message.is_empty() {
            write!(f, ": {}", self.message)?;
        }
        Ok(())
    }
}

impl Error for CallError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        let message = self.hinted_message.as_ref()?;
        Some(message)
    }
}

/// Awaits a request. Its error names the service and the action.
pub(crate) async fn call<T, E>(request: impl Future<Output = Result<T, SdkError<E>>>) -> Result<T>
where
    E: ProvideErrorMetadata + Error + 'static,
{
    Box::pin(request)
        .await
        .map_err(|error| CallError::new(&error).into())
}

/// Takes the error of a call that was sent only once, and reclassifies it as
/// [`ErrorKind::MaybeApplied`] unless AWS has clearly rejected the call.
pub(crate) fn mark_if_unsure(mut error: anyhow::Error) -> anyhow::Error {
    if let Some(failed) = error.downcast_mut::<CallError>() {
        let is_refusal = failed.code.is_some() && failed.status.is_some_and(|status| status < 500);
        if !is_refusal && failed.error_kind == ErrorKind::Other {
            failed.error_kind = ErrorKind::MaybeApplied;
            failed.hinted_message = None;
        }
    }
    error
}

pub(crate) fn error_kind(error: &anyhow::Error) -> ErrorKind {
    error
        .downcast_ref::<CallError>()
        .map_or(ErrorKind::Other, |failed| failed.error_kind)
}

/// Returns whether the error comes from a call to AWS, whether or not a reply came.
pub(crate) fn is_call_error(error: &anyhow::Error) -> bool {
    error.downcast_ref::<CallError>().is_some()
}

/// Turns the error for a resource that does not exist into `None`.
pub(crate) fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error_kind(&error) == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Runs a listing that reads each resource that it finds. It starts over if one of them no longer
/// exists, because AWS keeps listing a deleted resource for a moment.
pub(crate) async fn relist<T>(listing: impl AsyncFn() -> Result<T>) -> Result<T> {
    let backoff = Backoff::with_attempts(MAX_LISTINGS);
    windlass_retry::retry(
        backoff,
        |error| error_kind(error) == ErrorKind::NotFound,
        || async { listing().await },
    )
    .await
}
