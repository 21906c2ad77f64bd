//! Go templates, rendered as `kops toolbox template` renders them. Everything here is pure.

mod render;
mod values;

pub use render::{Options, render};
pub use values::Values;

/// A file's name, for messages, and its text.
pub type File = (String, String);
