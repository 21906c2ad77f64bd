//! Google's APIs, which are JSON over HTTP.

pub(crate) mod client;
pub(crate) mod cluster;
pub(crate) mod error;
#[cfg(test)]
pub(crate) mod fake;
mod lists;
pub(crate) mod logging;
mod operations;
#[cfg(test)]
mod tests;
