//! The limits that end a runaway template with an error, before it fills the stack or the memory.

use std::cell::Cell;

use anyhow::{Result, ensure};
use windlass_hint::hinted;

/// This limits parentheses and blocks within one file, and lists and mappings within one value.
pub const MAX_NESTING: usize = 100;
/// This limits parentheses and blocks, counted through all the `template` and `include` calls that
/// are under way.
pub const MAX_CALL_DEPTH: usize = 300;
/// The most items that a list may have.
pub const MAX_ITEMS: usize = 100_000;
/// The limit for any text, which is the largest size that a manifest may have.
const MAX_TEXT_BYTES: usize = 32 << 20;
const MAX_STEPS: usize = 5_000_000;
const BYTES_PER_STEP: usize = 64;

pub fn check_text(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_TEXT_BYTES,
        "the text would be larger than the limit of {} MiB",
        MAX_TEXT_BYTES >> 20
    );
    Ok(())
}

pub fn check_items(count: usize) -> Result<()> {
    ensure!(
        count <= MAX_ITEMS,
        "the list would be longer than the limit of {MAX_ITEMS} items"
    );
    Ok(())
}

pub fn check_value_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MAX_NESTING,
        "a value contains itself, or is nested more than {MAX_NESTING} levels deep"
    );
    Ok(())
}

/// Counts the work of one rendering, which bounds both its time and its memory. A step is one
/// action, one iteration of a loop, one item of a list or mapping, or 64 bytes of text.
#[derive(Debug, Default)]
pub struct WorkLimit {
    steps: Cell<usize>,
}

impl WorkLimit {
    /// Adds `steps` to the work so far, and fails if that passes the limit.
    pub fn count(&self, steps: usize) -> Result<()> {
        self.steps.set(self.steps.get().saturating_add(steps));
        ensure!(
            self.steps.get() <= MAX_STEPS,
            hinted(
                format!("rendering takes more than the limit of {MAX_STEPS} steps"),
                "look for a loop that runs too often"
            )
        );
        Ok(())
    }

    pub fn count_text(&self, bytes: usize) -> Result<()> {
        self.count(bytes / BYTES_PER_STEP)
    }
}
