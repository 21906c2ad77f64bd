//! Writes HCL in the format of `tofu fmt`. The `hcl-rs` crate is not used for this, because it
//! can't line up the equals signs.

use std::collections::HashMap;

use serde_json::Value;
use windlass_plan::reference::{pieces, reference};

/// An object with only this key stands for an expression, which is written without quotes.
pub(crate) const EXPRESSION: &str = "=";

pub(crate) struct Writer<'a> {
    /// The HCL that has been written so far.
    pub text: String,
    /// The Terraform address of each block, by its identity, the name by which references know it.
    pub known: &'a HashMap<&'a str, &'a str>,
}

/// Whether a value is a real object, and not the wrapper of an expression.
fn is_mapping(value: &Value) -> bool {
    // A map of tags may have the key `=` too, but never as its only key.
    value
        .as_object()
        .is_some_and(|entries| entries.len() != 1 || !entries.contains_key(EXPRESSION))
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_array().is_some_and(Vec::is_empty)
}

fn escape(text: &str) -> String {
    let escape_char = |(at, c): (usize, char)| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        '$' | '%' if text[at + 1..].starts_with('{') => format!("{c}{c}"),
        // Directly before an escaped `${` or `%{`, this character would be read as part of the
        // escape.
        '$' | '%' if text[at..].trim_start_matches(c).starts_with('{') => format!("${{\"{c}\"}}"),
        c if c.is_control() => format!("\\u{:04x}", c as u32),
        c => c.into(),
    };
    text.char_indices().map(escape_char).collect()
}

pub(crate) fn quoted(text: &str) -> String {
    format!("\"{}\"", escape(text))
}

impl Writer<'_> {
    /// Writes a top-level block. `head` is the text before its opening brace.
    pub fn block(&mut self, head: &str, body: &Value) {
        self.text.push('\n');
        self.nested(head, body, "");
    }

    /// Writes a block at this indentation. Objects in `body` become nested blocks, unless their key
    /// ends in `=`.
    fn nested(&mut self, head: &str, body: &Value, indent: &str) {
        let entries = body
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !is_empty(value));
        let is_block = |(key, value): &(&String, &Value)| {
            !key.ends_with('=') && (is_mapping(value) || is_mapping(&value[0]))
        };
        let (blocks, attributes): (Vec<_>, Vec<_>) = entries.partition(is_block);
        let inner = format!("{indent}  ");
        self.text += &format!("{indent}{head} {{\n");
        self.attributes(
            attributes
                .into_iter()
                .map(|(key, value)| (key.trim_end_matches('=').to_owned(), value))
                .collect(),
            &inner,
        );
        for (key, value) in blocks {
            for item in value
                .as_array()
                .map_or(std::slice::from_ref(value), Vec::as_slice)
            {
                self.nested(key, item, &inner);
            }
        }
        self.text += &format!("{indent}}}\n");
    }

    /// Writes the one-line attributes first, because a map in between would split the run of lines
    /// whose equals signs are lined up.
    fn attributes(&mut self, all: Vec<(String, &Value)>, indent: &str) {
        let (mappings, lines): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(_, value)| is_mapping(value));
        let width = lines
            .iter()
            .map(|(key, _)| key.chars().count())
            .max()
            .unwrap_or(0);
        for (key, value) in lines {
            self.text += &format!("{indent}{key:width$} = {}\n", self.value(value));
        }
        for (key, value) in mappings {
            let entries = value
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(_, value)| !value.is_null());
            self.text += &format!("{indent}{key} = {{\n");
            self.attributes(
                entries.map(|(key, value)| (quoted(key), value)).collect(),
                &format!("{indent}  "),
            );
            self.text += &format!("{indent}}}\n");
        }
    }

    fn value(&self, value: &Value) -> String {
        match value {
            Value::String(text) => self.template(text),
            Value::Array(items) => {
                format!(
                    "[{}]",
                    items
                        .iter()
                        .map(|item| self.value(item))
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
            _ => value[EXPRESSION]
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned),
        }
    }

    /// Writes a string, with an interpolation for each reference to a known block. A string that is
    /// only a reference is written as a bare expression.
    fn template(&self, text: &str) -> String {
        let resolve = |target: &str| {
            let (identity, attribute) = target.rsplit_once('#').unwrap_or((target, "id"));
            Some(format!("{}.{attribute}", self.known.get(identity)?))
        };
        let mut written = String::new();
        for (plain, target) in pieces(text) {
            match target.and_then(resolve) {
                Some(expression) if target.map(reference).as_deref() == Some(text) => {
                    return expression;
                }
                Some(expression) => {
                    let plain = escape(plain);
                    written += &plain
                        .strip_suffix('$')
                        .map_or(plain.clone(), |start| format!("{start}${{\"$\"}}"));
                    written += &format!("${{{expression}}}");
                }
                None => {
                    written += &escape(&format!(
                        "{plain}{}",
                        target.map(reference).unwrap_or_default()
                    ))
                }
            }
        }
        format!("\"{written}\"")
    }
}
