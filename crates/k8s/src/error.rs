//! The ways in which a request to the API fails.

use kube::core::Status;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The API server has answered with an HTTP error.
    #[error("{message}")]
    Refused { code: u16, message: String },
    /// No usable answer came, for instance because the connection was refused.
    #[error("the API does not answer: {cause}")]
    Unreachable { cause: String },
    #[error("the API does not answer in time")]
    TimedOut,
}

impl Error {
    /// The HTTP status, if the API server has answered.
    pub fn status_code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            Self::Unreachable { .. } | Self::TimedOut => None,
        }
    }

    pub(crate) fn watch_ended() -> Self {
        Self::Unreachable {
            cause: "the watch has ended".into(),
        }
    }
}

impl From<&Status> for Error {
    fn from(status: &Status) -> Self {
        let mut parts = vec![status.message.trim()];
        if let Some(details) = &status.details {
            parts.extend(details.causes.iter().map(|cause| cause.message.as_str()));
        }
        Self::Refused {
            code: status.code,
            message: parts.join(" "),
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::from(&*status),
            // The outer layers only name the parts of the HTTP stack that the error has passed.
            error => Self::Unreachable {
                cause: anyhow::Error::from(error).root_cause().to_string(),
            },
        }
    }
}
