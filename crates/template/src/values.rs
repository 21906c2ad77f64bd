//! What a template is rendered with.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::File;

const MAX_INDEX: usize = 65_536;

#[derive(Debug, Clone)]
pub struct Values(pub(crate) Value);

impl Values {
    /// Mappings are merged, and anything else replaces what an earlier file had.
    pub fn from_files(files: &[File]) -> Result<Self> {
        let mut all = json!({});
        for (name, text) in files {
            match windlass_spec::yaml::from_str(text).with_context(|| format!("{name} is not YAML"))? {
                Value::Null => {}
                values @ Value::Object(_) => merge(&mut all, values),
                _ => bail!("{name} is not a mapping of values"),
            }
        }
        Ok(Self(all))
    }

    pub fn get(&self, key: &str) -> &Value {
        &self.0[key]
    }

    pub fn set_default(&mut self, key: &str, value: &str) {
        if !self.0[key].is_string() {
            self.0[key] = value.into();
        }
    }

    /// Helm's syntax: `a.b=1,list[0]=x,other={y,z}`, with `\` before a character that would mean something.
    pub fn set(&mut self, assignments: &str, as_text: bool) -> Result<()> {
        for assignment in split(assignments, ',') {
            let (path, value) = match &split(assignment, '=')[..] {
                [path, _, ..] => (*path, &assignment[path.len() + 1..]),
                _ => bail!("{assignment:?} has no value\nhint: write it like key=value"),
            };
            let mut target = &mut self.0;
            for part in split(path, '.') {
                let mut pieces = split(part, '[').into_iter();
                let key = pieces
                    .next()
                    .filter(|key| !key.is_empty())
                    .with_context(|| format!("{path:?} has an empty key"))?;
                *target = Value::Object(if let Value::Object(entries) = target.take() { entries } else { Map::new() });
                target = &mut target[unescape(key)];
                for index in pieces {
                    let index: usize = index
                        .strip_suffix(']')
                        .and_then(|index| index.parse().ok())
                        .with_context(|| format!("{path:?} has a bad index"))?;
                    ensure!(index < MAX_INDEX, "{path:?} has an index of {MAX_INDEX} or more");
                    let mut items = if let Value::Array(items) = target.take() { items } else { Vec::new() };
                    items.resize(items.len().max(index + 1), Value::Null);
                    *target = items.into();
                    target = &mut target[index];
                }
            }
            *target = match value.strip_prefix('{').and_then(|items| items.strip_suffix('}')) {
                Some(items) => split(items, ',')
                    .into_iter()
                    .filter(|_| !items.is_empty())
                    .map(|item| typed(item, as_text))
                    .collect(),
                None => typed(value, as_text),
            };
        }
        Ok(())
    }
}

fn merge(target: &mut Value, newer: Value) {
    match newer {
        Value::Object(entries) if target.is_object() => {
            entries.into_iter().for_each(|(key, value)| merge(&mut target[key], value))
        }
        _ => *target = newer,
    }
}

/// Not at a separator that is escaped, or inside braces.
fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut is_escaped, mut depth) = (false, 0usize);
    let ends_part = |character| {
        let is_plain = !std::mem::replace(&mut is_escaped, false);
        match character {
            '\\' if is_plain => is_escaped = true,
            '{' if is_plain => depth += 1,
            '}' if is_plain => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_plain && depth == 0 && character == separator
    };
    text.split(ends_part).collect()
}

fn unescape(text: &str) -> String {
    let mut characters = text.chars();
    std::iter::from_fn(|| characters.next().and_then(|next| if next == '\\' { characters.next() } else { Some(next) }))
        .collect()
}

/// A fraction stays text, and so does a number with a zero in front.
fn typed(text: &str, as_text: bool) -> Value {
    let text = unescape(text);
    match text.to_lowercase().as_str() {
        _ if as_text => text.into(),
        "null" => Value::Null,
        word @ ("true" | "false") => (word == "true").into(),
        _ => text.parse::<i64>().ok().filter(|number| number.to_string() == text).map_or(text.into(), Value::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_merge_and_flags_go_over_them() {
        let files = ["a: {b: 1, c: [1, 2]}", "", "a: {c: [3], d: x}"].map(|text| (String::new(), text.to_owned()));
        let mut values = Values::from_files(&files).unwrap();
        values.set(r"a.b=true,a.c[1]=1.30,zones={p,q},e\.f=g\,h=i", false).unwrap();
        values.set("n=7", true).unwrap();
        assert_eq!(
            values.0,
            json!({ "a": { "b": true, "c": [3, "1.30"], "d": "x" }, "zones": ["p", "q"], "e.f": "g,h=i", "n": "7" })
        );
        assert!(["a", "a[x]=1", "a[99999999]=1", "=1"].iter().all(|bad| values.set(bad, false).is_err()));
    }
}
