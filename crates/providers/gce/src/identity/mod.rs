//! Proves which instance has said something. All workers share one service account, so only an
//! identity token from Google can tell them apart.

pub(crate) mod reports;
pub(crate) mod signing;
pub(crate) mod token;
