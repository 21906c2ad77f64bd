//! YAML as kubectl and kOps read it, through `sigs.k8s.io/yaml`.
//!
//! That library reads only the first document of a text, lets the last of two equal keys win, and
//! types plain scalars by the rules of YAML 1.1. It also turns keys such as `n` and `on` into
//! `false` and `true`; here they stay as written.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use serde_saphyr::granit_parser::{ScalarStyle, Tag};

use super::{Dialect, Positions, Reader, join, split_first_document, to_string};
use crate::diagnostic::{Diagnostics, Source};
use crate::names::InvalidValue;

/// The first document of a text, such as a kubeconfig, with all that is needed to write the text
/// back after a change.
#[derive(Debug, Clone)]
pub struct Document {
    /// The document's contents. It is null if the document is empty.
    pub value: Value,
    /// Each comment's line, with the [stable path](stable_paths) of the field that it belongs to,
    /// if there is one.
    comments: Vec<(Option<String>, String)>,
    /// The rest of the text, which is written back unchanged.
    later_documents: String,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self, InvalidValue> {
        let (first, later_documents) = split_first_document(text);
        let Parsed {
            value,
            positions,
            comments,
        } = parse_one(first)?;
        let source = Source::new("", first.to_owned());
        let mut fields: Vec<(usize, String)> = stable_paths(&value)
            .into_iter()
            .filter_map(|(path, stable_path)| Some((positions.get(&path)?.key.start, stable_path)))
            .collect();
        fields.sort();
        // A comment belongs to the field on its own line, or else to the next one.
        let with_field = |(offset, comment): (usize, String)| {
            let line_start = source.line_at(offset).1.start;
            let field = fields.get(fields.partition_point(|(start, _)| *start < line_start));
            (field.map(|(_, path)| path.clone()), comment)
        };
        let comments = comments.into_iter().map(with_field).collect();
        Ok(Self {
            value,
            comments,
            later_documents: later_documents.to_owned(),
        })
    }

    /// The text with the current `value`. Each comment goes above its field, or to the end if that
    /// field is gone.
    pub fn to_text(&self) -> Result<String, InvalidValue> {
        let plain = to_string(&self.value)?;
        let positions = parse_one(&plain)?.positions;
        let source = Source::new("", plain.clone());
        let line_of: HashMap<String, usize> = stable_paths(&self.value)
            .into_iter()
            .filter_map(|(path, stable_path)| {
                Some((
                    stable_path,
                    source.line_at(positions.get(&path)?.key.start).0,
                ))
            })
            .collect();
        let mut comments_above: HashMap<Option<usize>, Vec<&str>> = HashMap::new();
        for (path, comment) in &self.comments {
            let line = path.as_ref().and_then(|path| line_of.get(path)).copied();
            comments_above.entry(line).or_default().push(comment);
        }

        let mut text = String::new();
        for (line, number) in plain.lines().zip(1..) {
            let indent = &line[..line.len() - line.trim_start_matches(' ').len()];
            for comment in comments_above.remove(&Some(number)).unwrap_or_default() {
                text += &format!("{indent}{comment}\n");
            }
            text += &format!("{line}\n");
        }
        for comment in comments_above.into_values().flatten() {
            text += &format!("{comment}\n");
        }
        Ok(text + &self.later_documents)
    }
}

/// The first document of a text, or null if that is empty.
pub fn first_document(text: &str) -> Result<Value, InvalidValue> {
    Ok(parse_one(split_first_document(text).0)?.value)
}

/// Every document of a text that is not empty.
pub fn documents(text: &str) -> Result<Vec<Value>, InvalidValue> {
    Ok(parse(text)?.0.into_iter().map(|(value, _)| value).collect())
}

struct Parsed {
    value: Value,
    positions: Positions,
    comments: Comments,
}

/// Lines that start with `#`, each with its offset in the text.
pub(super) type Comments = Vec<(usize, String)>;

fn parse_one(text: &str) -> Result<Parsed, InvalidValue> {
    let (mut documents, comments) = parse(text)?;
    let (value, positions) = documents.pop().unwrap_or_default();
    Ok(Parsed {
        value,
        positions,
        comments,
    })
}

fn parse(text: &str) -> Result<(Vec<(Value, Positions)>, Comments), InvalidValue> {
    let source = Source::new("", text.to_owned());
    let mut unused = Diagnostics::default();
    let mut reader = Reader::new(&source, Dialect::Go, &mut unused);
    let mut documents = Vec::new();
    // The message does not show the line itself, which may hold a key or a password.
    reader.documents(&mut documents).map_err(|error| {
        InvalidValue(format!(
            "line {}: {}",
            error.line().unwrap_or(1),
            error.message
        ))
    })?;
    Ok((documents, reader.comments))
}

/// Returns each field's path together with its stable path. A stable path identifies list items by
/// their `name`, so it survives the removal of other items.
fn stable_paths(root: &Value) -> Vec<(String, String)> {
    let mut paths = Vec::new();
    let mut pending = vec![(root, String::new(), String::new())];
    while let Some((value, path, stable_path)) = pending.pop() {
        for (key, field) in value.as_object().into_iter().flatten() {
            pending.push((field, join(&path, key), join(&stable_path, key)));
        }
        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            let name = item["name"]
                .as_str()
                .map_or(index.to_string(), |name| format!("name={name}"));
            pending.push((
                item,
                format!("{path}[{index}]"),
                format!("{stable_path}[{name}]"),
            ));
        }
        if !path.is_empty() {
            paths.push((path, stable_path));
        }
    }
    paths
}

/// Gives a scalar the type that Go's library would, by its tag, its quoting and its text.
pub(super) fn scalar(
    text: &str,
    style: ScalarStyle,
    tag: Option<&Tag>,
) -> Result<Value, &'static str> {
    let Some(tag) = tag else {
        return if style == ScalarStyle::Plain {
            plain_scalar(text)
        } else {
            Ok(text.into())
        };
    };
    match tag.core_suffix() {
        Some("bool" | "int" | "float" | "null") => plain_scalar(text),
        _ if tag.suffix() == "binary" => {
            let bytes = BASE64_STANDARD
                .decode(text.replace(['\r', '\n', ' '], ""))
                .ok();
            let decoded = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            decoded
                .map(Value::from)
                .ok_or("this !!binary value is not text in base64")
        }
        _ => Ok(text.into()),
    }
}

fn plain_scalar(text: &str) -> Result<Value, &'static str> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => {
            false.into()
        }
        ".nan" | ".NaN" | ".NAN" => {
            return Err("NaN is not allowed; put it in quotes if it is text");
        }
        _ if matches!(
            text.strip_prefix(['+', '-']).unwrap_or(text),
            ".inf" | ".Inf" | ".INF"
        ) =>
        {
            return Err("infinity is not allowed; put it in quotes if it is text");
        }
        _ => number(text).unwrap_or_else(|| text.into()),
    })
}

fn number(text: &str) -> Option<Value> {
    let digits = match text.chars().next()? {
        '0'..='9' | '+' | '-' => text.replace('_', ""),
        '.' => text.to_owned(),
        _ => return None,
    };
    match parse_integer(&digits) {
        Some(integer) => Some(integer.into()),
        None => parse_float(&digits)
            .filter(|number| number.is_finite())
            .map(Value::from),
    }
}

/// A decimal number as Go writes it, which may have `_` between two digits.
pub fn parse_float(text: &str) -> Option<f64> {
    let is_digit = |character: char| character.is_ascii_digit();
    let is_between_digits =
        |at: usize| text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit);
    text.replace('_', "")
        .parse()
        .ok()
        .filter(|_| text.match_indices('_').all(|(at, _)| is_between_digits(at)))
}

/// An integer as Go writes it: `0x1f`, `0b11`, `0o17`, and `017`, which is octal too.
pub fn parse_integer(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with(['+', '-']) {
        return None;
    }
    let magnitude = i128::from_str_radix(digits, radix).ok()?;
    i64::try_from(if text.starts_with('-') {
        -magnitude
    } else {
        magnitude
    })
    .ok()
}
