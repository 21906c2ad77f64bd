//! Turns the error of a call into the finding of a check.

use reqwest::StatusCode;
use windlass_protocol::Explanation;
use windlass_provider::{AccountCheck, Subject};

use crate::api::error::ApiError;

pub(super) fn api_error(error: &anyhow::Error) -> Option<&ApiError> {
    error.downcast_ref()
}

pub(super) fn has_status(error: &anyhow::Error, status: StatusCode) -> bool {
    api_error(error).is_some_and(|error| error.status == status)
}

/// An error's message with its causes, and without its hints.
pub(super) fn summary(error: &anyhow::Error) -> String {
    Explanation::of(error).summary()
}

/// The warning for something that could not be read. `what` names that thing, and `permission` is
/// the IAM permission that is needed to read it.
pub(super) fn unreadable(
    subject: Subject,
    what: &str,
    permission: &str,
    error: &anyhow::Error,
) -> AccountCheck {
    let fix = match api_error(error).and_then(ApiError::hint) {
        Some(hint) => hint,
        None if has_status(error, StatusCode::FORBIDDEN) => {
            format!("ask for the permission {permission}")
        }
        None => "check the connection to Google's APIs, and try again".into(),
    };
    AccountCheck::unknown(
        subject,
        format!("{what} could not be checked: {}", summary(error)),
        fix,
    )
}
