//! Errors that tell the operator what to do next.
//!
//! A hint is kept apart from its error's message, so that it is printed after all the causes, and
//! so that no code has to search a message for it. Formatting an error therefore leaves its hints
//! out. `windlass_protocol::Explanation` gathers the message, the causes and the hints.
//!
//! ```
//! use anyhow::{Result, ensure};
//! use windlass_hint::{ContextWithHint, hinted};
//!
//! fn read_key(path: &str) -> Result<String> {
//!     let key = std::fs::read_to_string(path)
//!         .context_with_hint(|| hinted(format!("can't read {path}"), "run `ssh-keygen`"))?;
//!     ensure!(!key.is_empty(), hinted("the key is empty", "run `ssh-keygen` again"));
//!     Ok(key)
//! }
//! ```

use std::fmt;

/// A message with the operator's possible next moves.
///
/// Return it as an error, or add it to another with [`ContextWithHint`]. Do not pass it to
/// anyhow's `context`, which would hide the hints of the contexts below it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hinted {
    message: String,
    hints: Vec<String>,
}

/// Makes an error whose `message` says what is wrong, and whose `hint` says what to do about it.
pub fn hinted(message: impl Into<String>, hint: impl Into<String>) -> Hinted {
    Hinted::new(message, vec![hint.into()])
}

impl Hinted {
    pub fn new(message: impl Into<String>, hints: Vec<String>) -> Self {
        Self {
            message: message.into(),
            hints,
        }
    }

    /// Adds another possible next move, which is printed on a line of its own.
    pub fn and_hint(mut self, hint: impl Into<String>) -> Self {
        self.hints.push(hint.into());
        self
    }

    pub fn hints(&self) -> &[String] {
        &self.hints
    }

    /// Puts this message on top of `cause`, which can still be downcast to its own type.
    pub fn caused_by(mut self, cause: impl Into<anyhow::Error>) -> anyhow::Error {
        let cause = cause.into();
        // anyhow can find only the outermost context of a type, so that one carries all the hints.
        if let Some(inner) = cause.downcast_ref::<Self>() {
            self.hints.splice(..0, inner.hints.iter().cloned());
        }
        cause.context(self)
    }
}

impl fmt::Display for Hinted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Hinted {}

/// The counterpart of anyhow's `with_context` for a message that has a hint.
pub trait ContextWithHint<T> {
    fn context_with_hint(self, context: impl FnOnce() -> Hinted) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> ContextWithHint<T> for Result<T, E> {
    fn context_with_hint(self, context: impl FnOnce() -> Hinted) -> anyhow::Result<T> {
        self.map_err(|cause| context().caused_by(cause))
    }
}

impl<T> ContextWithHint<T> for Option<T> {
    fn context_with_hint(self, context: impl FnOnce() -> Hinted) -> anyhow::Result<T> {
        self.ok_or_else(|| context().into())
    }
}
