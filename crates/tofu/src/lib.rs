//! Carries out a module through a pinned OpenTofu. Its state is in our store, and its plan becomes one of ours.

mod adoption;
mod backend;
mod engine;
mod install;
mod process;
mod record;
mod replacement;
mod steps;
mod tags;
mod workspace;

pub use engine::{Known, Part, Recorded, Tofu};
pub use install::install;

/// In the form of a random UUID, and the same for the same `seed`.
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
