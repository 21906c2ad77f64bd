//! The difference between two documents, by property.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Change {
    pub path: String,
    pub from: Value,
    pub to: Value,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |value: &Value| match value {
            Value::Null => "(none)".to_owned(),
            Value::String(text) if !text.is_empty() => text.clone(),
            _ => value.to_string(),
        };
        write!(f, "{}: {} -> {}", self.path, show(&self.from), show(&self.to))
    }
}

/// Every property that differs, under `path`. Null and absent are the same.
pub fn diff(path: &str, from: &Value, to: &Value) -> Vec<Change> {
    let is_object = |value: &Value| value.is_object() || value.is_null();
    if from == to {
        return Vec::new();
    }
    if !is_object(from) || !is_object(to) {
        return vec![Change { path: path.to_owned(), from: from.clone(), to: to.clone() }];
    }
    let mut keys: Vec<&String> =
        [from, to].into_iter().filter_map(Value::as_object).flat_map(|map| map.keys()).collect();
    keys.sort();
    keys.dedup();
    let below = |key: &String| if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
    keys.into_iter().flat_map(|key| diff(&below(key), &from[key], &to[key])).collect()
}
