//! Carrying out what the operator's commands ask of this node, at any stage of its boot.

mod dump;
#[cfg(test)]
mod exec_tests;
mod requests;
pub(crate) mod update;

pub(crate) use requests::serve;
