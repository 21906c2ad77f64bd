//! Reads a resource's properties (the JSON object that describes it), and normalizes them so that a
//! plan sees no change in what AWS reorders or leaves out.

use serde_json::Value;

/// Typed access to the fields of a JSON object.
pub(crate) trait Properties {
    fn text(&self, key: &str) -> Option<String>;
    /// An absent property is read as the empty string.
    fn text_or_empty(&self, key: &str) -> &str;
    fn int(&self, key: &str) -> Option<i32>;
    fn flag(&self, key: &str) -> Option<bool>;
    fn items(&self, key: &str) -> &[Value];
    fn texts(&self, key: &str) -> Vec<String>;
    /// Returns the strings in the list `key` that `other`'s list lacks.
    fn missing_from(&self, other: &Value, key: &str) -> Vec<String>;
}

impl Properties for Value {
    fn text(&self, key: &str) -> Option<String> {
        self[key].as_str().map(str::to_owned)
    }

    fn text_or_empty(&self, key: &str) -> &str {
        self[key].as_str().unwrap_or_default()
    }

    fn int(&self, key: &str) -> Option<i32> {
        self[key].as_i64()?.try_into().ok()
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self[key].as_bool()
    }

    fn items(&self, key: &str) -> &[Value] {
        self[key].as_array().map_or(&[], Vec::as_slice)
    }

    fn texts(&self, key: &str) -> Vec<String> {
        self.items(key)
            .iter()
            .filter_map(|item| item.as_str().map(str::to_owned))
            .collect()
    }

    fn missing_from(&self, other: &Value, key: &str) -> Vec<String> {
        let theirs = other.texts(key);
        self.texts(key)
            .into_iter()
            .filter(|text| !theirs.contains(text))
            .collect()
    }
}

/// Sorts and deduplicates lists, sorts keys, and removes nested values that are null or empty. An
/// empty top-level property becomes null instead, so that a plan still compares it.
pub(crate) fn normalize(properties: &mut Value) {
    fn inner(value: &mut Value) {
        match value {
            Value::Array(items) => {
                items.iter_mut().for_each(inner);
                items.sort_by_cached_key(Value::to_string);
                items.dedup();
            }
            Value::Object(entries) => {
                entries.values_mut().for_each(inner);
                entries.retain(|_, value| !value.is_null());
                entries.sort_keys();
            }
            _ => {}
        }
        if value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|fields| fields.is_empty())
        {
            value.take();
        }
    }
    if let Some(fields) = properties.as_object_mut() {
        fields.values_mut().for_each(inner);
    }
}

/// Removes the properties that are null, so that no plan compares or changes them.
pub(crate) fn drop_nulls(properties: &mut Value) {
    if let Some(fields) = properties.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
}

/// Replaces each list of one string with that string, because IAM returns a policy in that form.
pub(crate) fn normalize_policy(mut document: Value) -> Value {
    fn inner(value: &mut Value) {
        match value {
            Value::Array(items)
                if items.first().is_some_and(|first| {
                    !first.is_object() && items.iter().all(|item| item == first)
                }) =>
            {
                *value = items.remove(0)
            }
            Value::Array(items) => items.iter_mut().for_each(inner),
            Value::Object(entries) => entries.values_mut().for_each(inner),
            _ => {}
        }
    }
    inner(&mut document);
    document
}

/// Returns a copy of an object with the fields of `overrides` added, or replaced where they exist.
/// Any value that is not an object counts as an empty one.
pub(crate) fn merged(properties: &Value, overrides: Value) -> Value {
    let mut fields = properties.as_object().cloned().unwrap_or_default();
    if let Value::Object(overrides) = overrides {
        fields.extend(overrides);
    }
    Value::Object(fields)
}

/// Returns a copy of an object without these keys.
pub(crate) fn without_keys(properties: &Value, keys: &[&str]) -> Value {
    let mut fields = properties.as_object().cloned().unwrap_or_default();
    fields.retain(|key, _| !keys.contains(&key.as_str()));
    Value::Object(fields)
}
