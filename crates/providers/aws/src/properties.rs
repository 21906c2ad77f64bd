//! Reading properties, and giving them one form, so that what AWS reorders or leaves out is no
//! change.

use serde_json::Value;

pub(crate) trait Read {
    fn text(&self, key: &str) -> Option<String>;
    /// An absent property is read as the empty string.
    fn text_or_empty(&self, key: &str) -> &str;
    fn int(&self, key: &str) -> Option<i32>;
    fn flag(&self, key: &str) -> Option<bool>;
    fn items(&self, key: &str) -> &[Value];
    fn texts(&self, key: &str) -> Vec<String>;
    /// The texts of a list that `other`'s lacks.
    fn beyond(&self, other: &Value, key: &str) -> Vec<String>;
}

impl Read for Value {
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

    fn beyond(&self, other: &Value, key: &str) -> Vec<String> {
        let theirs = other.texts(key);
        self.texts(key)
            .into_iter()
            .filter(|text| !theirs.contains(text))
            .collect()
    }
}

/// A property that is empty becomes null, and below that it is left out. Lists are sets.
pub(crate) fn tidy(properties: &mut Value) {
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
    properties
        .as_object_mut()
        .into_iter()
        .flat_map(|fields| fields.values_mut())
        .for_each(inner);
}

/// Removes the properties that are null, which leaves them unmanaged.
pub(crate) fn drop_nulls(properties: &mut Value) {
    if let Some(fields) = properties.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
}

/// IAM gives a list of one back as its item.
pub(crate) fn policy(mut document: Value) -> Value {
    fn inner(value: &mut Value) {
        match value {
            Value::Array(items)
                if items.first().is_some_and(|one| {
                    !one.is_object() && items.iter().all(|item| item == one)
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

/// Without these keys, and with those of `more`.
pub(crate) fn reshaped(properties: &Value, without: &[&str], more: Value) -> Value {
    let kept = properties
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| !without.contains(&key.as_str()));
    let all = kept.chain(more.as_object().into_iter().flatten());
    all.map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}
