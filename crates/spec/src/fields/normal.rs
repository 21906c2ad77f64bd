//! A section with each value in its one proper form, so that `"yes"` is `true` and `"7"` is `7`.

use serde_json::Value;

use super::{Entry, Type};

/// What has no field, or not its type, is left out. So is empty text, as in kOps.
pub(crate) fn normal(value: &Value, entry: &Entry, kind: Type) -> Option<Value> {
    let field = |(key, value): (&String, &Value)| {
        let field = entry.field(key)?;
        Some((
            key.clone(),
            normal(value, field, field.kind).filter(|value| value != "")?,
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
                .filter_map(|(key, value)| Some((key.clone(), normal(value, entry, part)?)))
                .collect(),
        )),
        (Value::Array(items), _, Some(part)) => Some(
            items
                .iter()
                .filter_map(|item| normal(item, entry, part))
                .collect(),
        ),
        _ => kind.read(value),
    }
}
