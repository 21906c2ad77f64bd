//! Proves which instance has sent a join request, a health report or a log dump. All workers share
//! one service account, so only an identity token from Google can tell them apart.

pub(crate) mod reports;
pub(crate) mod signing;
pub(crate) mod token;
