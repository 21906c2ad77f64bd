//! Finds which of the model's resources exist, and applies the steps that a plan has for them.

pub(crate) mod conflicts;
pub(crate) mod execution;
pub(crate) mod inventory;
pub(crate) mod load_balancer_moves;
