//! Applies a Terraform module with a pinned OpenTofu, for the providers that do not call their
//! cloud's API directly.
//!
//! OpenTofu's state is stored in Windlass's state store, in a document that this crate calls the
//! *record*. OpenTofu's plan is translated into the steps of a Windlass plan. Start at [`Tofu`].

mod adoption;
mod diagnostic;
mod engine;
mod install;
mod process;
mod record;
mod replacement;
mod state;
mod state_server;
mod steps;
mod tags;
mod workspace;

pub use engine::{Recorded, SpecialTypes, Tofu};
pub use install::install;
pub use state::{Attributes, Part};

/// Returns text in the form of a random UUID, which is the same for the same `seed`.
pub fn uuid(seed: &impl serde::Serialize) -> String {
    let digits = format!(
        "{}{}",
        windlass_spec::Revision::of(seed),
        windlass_spec::Revision::of(&(seed,))
    );
    format!(
        "{}-{}-4{}-8{}-{}",
        &digits[..8],
        &digits[8..12],
        &digits[13..16],
        &digits[17..20],
        &digits[20..32]
    )
}
