//! How an attempt at a stage of the boot can end.

/// Why a stage of the boot is not over.
pub enum Blocked {
    Waiting(String),
    Failed(String),
}

pub type StageResult<T = ()> = Result<T, Blocked>;

pub fn waiting(reason: &str) -> Blocked {
    Blocked::Waiting(reason.into())
}

pub fn failed(cause: &str) -> Blocked {
    Blocked::Failed(cause.into())
}
