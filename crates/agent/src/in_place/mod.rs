//! A host that is never replaced. It is handed each config, and tries it out.

mod assignment;
mod trial;

pub(crate) use assignment::{finish_assignment, prepare_assignment};
pub(crate) use trial::Trial;
