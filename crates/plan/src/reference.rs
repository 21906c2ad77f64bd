//! Placeholders in a resource's properties for values that are known only once the cloud has
//! created another resource. `«subnet a»` stands for that subnet's id, and `«balancer
//! api#dns_name»` for an attribute of the load balancer.

use std::fmt::Display;

use serde_json::Value;

/// Returns the placeholder for the resource, or the attribute, that `to` names.
pub fn reference(to: impl Display) -> String {
    format!("«{to}»")
}

/// Splits a text into pieces of plain text, each with the reference that follows it.
pub fn pieces(text: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    text.split_inclusive('»').map(|piece| {
        match piece
            .strip_suffix('»')
            .and_then(|piece| piece.rsplit_once('«'))
        {
            Some((plain, target)) => (plain, Some(target)),
            None => (piece, None),
        }
    })
}

/// Calls `change` on every string in a value, but not on its keys.
pub fn each_text(value: &mut Value, change: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_text(item, change)),
        Value::Object(entries) => entries
            .values_mut()
            .for_each(|item| each_text(item, change)),
        _ => {}
    }
}
