//! Turns the error of a call into the result of an account check.

use windlass_protocol::Explanation;
use windlass_provider::{AccountCheck, Subject};

/// Returns the error's most specific hint, or general advice if it has none.
pub(super) fn fix_for(explanation: &Explanation) -> &str {
    explanation.hints.first().map_or(
        "fix the cause, and run `windlass doctor` again",
        String::as_str,
    )
}

/// Returns the result of a check whose error shows that the cluster can't come up.
pub(super) fn failed(subject: Subject, error: &anyhow::Error) -> AccountCheck {
    let explanation = Explanation::of(error);
    AccountCheck::failed(subject, explanation.summary(), fix_for(&explanation))
}

/// Returns the result of a check that could not be run, which says nothing about the cluster.
/// `what` is the subject of the finding's sentence.
pub(super) fn unchecked(subject: Subject, what: &str, error: &anyhow::Error) -> AccountCheck {
    let explanation = Explanation::of(error);
    let finding = format!("{what} could not be checked: {}", explanation.summary());
    AccountCheck::unknown(subject, finding, fix_for(&explanation))
}
