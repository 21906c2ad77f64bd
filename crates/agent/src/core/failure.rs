//! The cause that a report gives beside an error's message.

use windlass_protocol::FailureCause;
use windlass_protocol::join::Refused;

/// An error, or the context of one, whose cause the agent knows.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct KnownFailure {
    cause: FailureCause,
    message: String,
}

impl KnownFailure {
    pub fn new(cause: FailureCause, message: impl ToString) -> Self {
        Self {
            cause,
            message: message.to_string(),
        }
    }
}

pub(super) fn cause_of(error: &anyhow::Error) -> FailureCause {
    // A refusal comes first, because it is also why a certificate can't be renewed.
    if error.is::<Refused>() {
        FailureCause::RefusedJoin
    } else if let Some(known) = error.downcast_ref::<KnownFailure>() {
        known.cause
    } else if let Some(windlass_assets::Error::Download { .. }) = error.downcast_ref() {
        FailureCause::FailedDownload
    } else {
        FailureCause::Other
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Error, anyhow};

    use super::*;

    #[test]
    fn a_cause_is_found_below_any_context_and_never_read_from_a_message() {
        let expiring = || KnownFailure::new(FailureCause::ExpiredCertificate, "they expire");
        let download = windlass_assets::Error::Download {
            url: "https://example.test".into(),
            source: "reset".into(),
        };
        let cases = [
            (
                anyhow!("timed out").context(expiring()),
                FailureCause::ExpiredCertificate,
            ),
            (
                Error::new(Refused("no".into())).context(expiring()),
                FailureCause::RefusedJoin,
            ),
            (Error::new(download), FailureCause::FailedDownload),
            (anyhow!("can't download"), FailureCause::Other),
        ];
        for (error, expected) in cases {
            assert_eq!(cause_of(&error.context("outer")), expected);
        }
    }
}
