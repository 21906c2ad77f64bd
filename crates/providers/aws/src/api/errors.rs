//! The errors of calls to AWS: what they tell the operator, and what they mean for a retry.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};

/// Each SDK crate, the name of its service, and the prefix of that service's actions in IAM policies.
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

// Parts of error codes, and of messages in lower case. Auto Scaling and IAM give some causes only in words.
const UNKNOWN_CODES: [&str; 6] = [
    "NotFound",
    "NotAttached",
    "NoSuch",
    "NonExistent",
    "DoesNotExist",
    "InvalidVPCId",
];
const UNKNOWN_MESSAGES: [&str; 5] = [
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
    // A target group serves one load balancer, and one that was deleted keeps it for a moment.
    "TargetGroupAssociationLimit",
];

const MOST_LISTINGS: u32 = 4;

/// What a failed call means for its caller.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The resource is gone, or so new that not all of AWS knows it.
    Unknown,
    Exists,
    /// Something else holds the resource, or is changing it.
    InUse,
    /// The call may have been carried out or not.
    Unsure,
    Throttled,
    /// The credentials are missing or invalid, or don't allow the call.
    Denied,
    Other,
}

#[derive(Debug)]
struct CallError {
    service: &'static str,
    policy_prefix: &'static str,
    action: &'static str,
    /// Absent if no reply came.
    status: Option<u16>,
    /// Absent if the reply can't be read either.
    code: Option<String>,
    message: String,
    lacks_credentials: bool,
    is_unsure: bool,
}

impl CallError {
    fn new<E: ProvideErrorMetadata + Error + 'static>(error: &SdkError<E>) -> Self {
        // The SDK's errors don't say which call they are from, but each call has its own type of error, such as
        // `aws_sdk_iam::operation::get_role::GetRoleError`.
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
        Self {
            service,
            policy_prefix,
            action: type_name.strip_suffix("Error").unwrap_or(type_name),
            status,
            code: error.code().map(str::to_owned),
            message,
            lacks_credentials: status.is_none()
                && causes.iter().any(|cause| cause.contains("credential")),
            is_unsure: false,
        }
    }

    fn fault(&self) -> Fault {
        let code = self.code.as_deref().unwrap_or_default();
        let message = if self.code.is_some() {
            self.message.to_lowercase()
        } else {
            String::new()
        };
        let has = |text: &str, parts: &[&str]| parts.iter().any(|part| text.contains(part));
        if self.is_unsure {
            Fault::Unsure
        } else if self.action == "ReleaseAddress" && code == "AuthFailure" {
            // That is how EC2 says that a NAT gateway still has the address, also for a while after its deletion.
            Fault::InUse
        } else if self.lacks_credentials
            || DENIED.contains(&code)
            || BAD_CREDENTIALS.contains(&code)
        {
            Fault::Denied
        } else if THROTTLED.contains(&code) {
            Fault::Throttled
        } else if has(code, &UNKNOWN_CODES) || has(&message, &UNKNOWN_MESSAGES) {
            Fault::Unknown
        } else if has(code, &EXISTS_CODES) || has(&message, &EXISTS_MESSAGES) {
            Fault::Exists
        } else if has(code, &IN_USE_CODES) {
            Fault::InUse
        } else {
            Fault::Other
        }
    }

    fn hint(&self) -> Option<String> {
        let code = self.code.as_deref().unwrap_or_default();
        match self.fault() {
            Fault::Denied if DENIED.contains(&code) => Some(format!(
                "allow {}:{} for the identity that `aws sts get-caller-identity` shows",
                self.policy_prefix, self.action
            )),
            Fault::Denied => {
                Some("sign in again, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into())
            }
            Fault::Throttled => Some("AWS is throttling this account; run the command again".into()),
            Fault::Other if code.ends_with("LimitExceeded") || code.starts_with("TooMany") => Some(
                "the account has reached a quota; delete what it no longer needs, or raise it in Service Quotas".into(),
            ),
            _ => None,
        }
    }
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} failed", self.service, self.action)?;
        match (&self.code, self.status) {
            (Some(code), _) if self.message.is_empty() => write!(f, " with {code}")?,
            (Some(code), _) => write!(f, " with {code}: {}", self.message)?,
            (None, Some(status)) => write!(
                f,
                " with HTTP {status}: the reply can't be read: {}",
                self.message
            )?,
            (None, None) if self.lacks_credentials => {
                write!(f, ": there are no usable credentials: {}", self.message)?
            }
            (None, None) => write!(f, ": no reply came: {}", self.message)?,
        }
        match self.hint() {
            Some(hint) => write!(f, "\nhint: {hint}"),
            None => Ok(()),
        }
    }
}

impl Error for CallError {}

/// Awaits a request. Its error names the service and the action.
pub(crate) async fn call<T, E>(request: impl Future<Output = Result<T, SdkError<E>>>) -> Result<T>
where
    E: ProvideErrorMetadata + Error + 'static,
{
    Box::pin(request)
        .await
        .map_err(|error| CallError::new(&error).into())
}

/// For a call that was sent only once. Unless AWS has plainly refused it, its fault becomes [`Fault::Unsure`].
pub(crate) fn mark_if_unsure(mut error: anyhow::Error) -> anyhow::Error {
    if let Some(failed) = error.downcast_mut::<CallError>() {
        let is_refusal = failed.code.is_some() && failed.status.is_some_and(|status| status < 500);
        failed.is_unsure = !is_refusal && failed.fault() == Fault::Other;
    }
    error
}

pub(crate) fn fault(error: &anyhow::Error) -> Fault {
    error.downcast_ref().map_or(Fault::Other, CallError::fault)
}

/// Whether a call has failed, with a reply or without one.
pub(crate) fn is_call_error(error: &anyhow::Error) -> bool {
    error.downcast_ref::<CallError>().is_some()
}

/// `None` for what does not exist.
pub(crate) fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if fault(&error) == Fault::Unknown => Ok(None),
        result => result.map(Some),
    }
}

/// Runs a listing that reads each resource that it finds. It starts over if one of those is gone by then, since AWS
/// goes on listing a deleted resource for a moment.
pub(crate) async fn relist<T>(listing: impl AsyncFn() -> Result<T>) -> Result<T> {
    for attempt in 1..MOST_LISTINGS {
        match listing().await {
            Err(error) if fault(&error) == Fault::Unknown => {
                tokio::time::sleep(Duration::from_millis(500) * attempt).await
            }
            result => return result,
        }
    }
    listing().await
}
