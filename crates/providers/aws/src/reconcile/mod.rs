//! Finds what exists of the model's resources, and carries out the steps that a plan has for them.

pub(crate) mod conflicts;
pub(crate) mod execution;
pub(crate) mod inventory;
pub(crate) mod load_balancer_moves;
