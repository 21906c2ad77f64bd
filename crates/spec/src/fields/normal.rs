//! Converts a section's values to their declared types, so that `"yes"` is `true` and `"7"` is `7`.

use serde_json::Value;

use super::{Entry, Type};

/// Returns `value` with all its parts converted to their declared types. `entry` is the field's row
/// in the field tables, and `kind` is the type of `value`, which may be one item of that field. It
/// leaves out unknown fields and values of the wrong type. Empty strings are left out too, as in
/// kOps.
pub(crate) fn normalized(value: &Value, entry: &Entry, kind: Type) -> Option<Value> {
    let field = |(key, value): (&String, &Value)| {
        let field = entry.field(key)?;
        Some((
            key.clone(),
            normalized(value, field, field.kind).filter(|value| value != "")?,
        ))
    };
    match (value, kind.entry(), kind.item()) {
        (Value::Null, ..) => None,
        _ if kind == Type::Anything => Some(value.clone()),
        (Value::Object(fields), ..) if kind == Type::Section => {
            Some(Value::Object(fields.iter().filter_map(field).collect()))
        }
        (Value::Object(entries), Some(part), _) => Some(Value::Object(
            entries
                .iter()
                .filter_map(|(key, value)| Some((key.clone(), normalized(value, entry, part)?)))
                .collect(),
        )),
        (Value::Array(items), _, Some(part)) => Some(
            items
                .iter()
                .filter_map(|item| normalized(item, entry, part))
                .collect(),
        ),
        _ => kind.read(value),
    }
}
