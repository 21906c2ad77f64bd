//! Go templates with the functions of sprig, the library that Helm uses too, rendered as
//! `kops toolbox template` renders them.
//!
//! Where kOps gives a value, this crate gives the same value or an error. Apart from the random
//! functions and the time zone database, it reads nothing that it is not given.
//!
//! It has its own interpreter, because sprig's results depend on Go's types (`int`, `int64`,
//! `float64`), and because `set` and `merge` change a mapping for everyone who holds it.

mod errors;
mod functions;
mod interpreter;
mod limits;
mod literals;
mod parser;
mod print;
mod printf;
mod render;
mod syntax;
mod value;
mod values;

pub use render::{Options, render};
pub use values::Values;

/// A file's name, for messages, and its text.
pub type File = (String, String);
