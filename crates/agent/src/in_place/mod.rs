//! In-place updates of an SSH host, which is never replaced. A command gives the host each new
//! config as an [`Assignment`](windlass_protocol::Assignment), and the agent applies and validates
//! it.

mod assignment;
mod validation;

pub(crate) use assignment::{finish_assignment, prepare_assignment};
pub(crate) use validation::Validation;
