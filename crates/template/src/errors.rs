//! Saying where an error happened, on the same line as its message.

use windlass_hint::Hinted;

use crate::File;

/// Puts the file's name and the line of a byte offset in front of an error.
pub fn located(error: anyhow::Error, (name, text): &File, offset: usize) -> anyhow::Error {
    let line = 1 + text[..offset].matches('\n').count();
    prefixed(&format!("{name}:{line}"), &error)
}

/// Puts `prefix` in front of an error and its causes, and keeps its hints.
pub fn prefixed(prefix: &str, error: &anyhow::Error) -> anyhow::Error {
    let hints = error
        .downcast_ref::<Hinted>()
        .map_or(Vec::new(), |hinted| hinted.hints().to_vec());
    Hinted::new(format!("{prefix}: {error:#}"), hints).into()
}
