//! Turns the error of a call into the finding of a check.

use windlass_protocol::Explanation;
use windlass_provider::{AccountCheck, Subject};

/// An error's message with its causes, and its most specific hint.
pub(super) fn cause_and_hint(error: &anyhow::Error) -> (String, String) {
    let explanation = Explanation::of(error);
    let hint = explanation
        .hints
        .first()
        .map_or("fix that, and run `windlass doctor` again", String::as_str);
    (explanation.summary(), hint.into())
}

/// The result of a check whose own call has failed. That says nothing about the cluster.
pub(super) fn unchecked(subject: Subject, what: &str, error: &anyhow::Error) -> AccountCheck {
    let (cause, hint) = cause_and_hint(error);
    AccountCheck::unknown(
        subject,
        format!("{what} could not be checked: {cause}"),
        hint,
    )
}
