//! The cluster's instances, as a rolling update sees them.

pub(crate) mod bastions;
pub(crate) mod listing;
pub(crate) mod surge;
pub(crate) mod termination;
