//! The table of every field that a manifest may contain. The checks, the components' flags, the
//! field reference and the JSON Schema are all derived from it.

mod normal;
mod reference;
mod schema;
mod table;
mod types;

pub(crate) use normal::normalized;
pub use reference::field_reference;
pub use schema::schema;
pub(crate) use table::{Class, Entry, Obsolete, document, shared};
pub(crate) use types::{Type, as_boolean, as_integer};
pub use types::{parse_amount, parse_duration};
