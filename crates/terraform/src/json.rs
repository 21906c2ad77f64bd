//! Reads JSON whose schema is somebody else's: a cloud's replies, and OpenTofu's plans and states.
//!
//! Those leave out empty lists and empty strings, so an absent value is read as an empty one.

use serde_json::Value;

/// Returns the items of a list. Any other value has none.
pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Returns the text of a string. Any other value is read as the empty string.
pub fn text_or_empty(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
