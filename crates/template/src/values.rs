//! The values that a template is rendered with, from the values files and `--set`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use windlass_hint::hinted;

use crate::limits::{MAX_ITEMS, WorkLimit};
use crate::{File, print, value};

/// How many keys and indexes a `--set` path may have. Helm and kOps stop at about as many.
const MAX_PATH_LENGTH: usize = 32;

#[derive(Debug, Clone)]
pub struct Values {
    pub(crate) root: Value,
    /// How many list items the indexes in `--set` have created so far.
    items_created: usize,
}

enum PathStep {
    Key(String),
    Index(usize),
}

impl Values {
    /// Reads the values files in order. Mappings are merged, and anything else replaces what an
    /// earlier file had.
    pub fn from_files(files: &[File]) -> Result<Self> {
        let mut root = json!({});
        for (name, text) in files {
            match windlass_spec::yaml::go::first_document(text)
                .with_context(|| format!("can't read the values in {name}"))?
            {
                Value::Null => {}
                values @ Value::Object(_) => merge(&mut root, values),
                _ => bail!("{name} is not a mapping of values"),
            }
        }
        value::make_numbers_floats(&mut root);
        Ok(Self {
            root,
            items_created: 0,
        })
    }

    /// Returns one top-level value as a template prints it, or `null` if there is none.
    pub fn to_text(&self, key: &str) -> Result<String> {
        match self.root.get(key) {
            Some(found) => print::to_text(&value::Value::from_json(found), &WorkLimit::default()),
            None => Ok("null".into()),
        }
    }

    /// Sets a top-level value, unless it is already a string.
    pub fn set_default(&mut self, key: &str, value: &str) {
        if !self.root[key].is_string() {
            self.root[key] = value.into();
        }
    }

    /// Applies a `--set` in Helm's syntax: `a.b=1,list[0]=x,other={y,z}`, with `\` to escape a
    /// special character. With `as_text`, every value stays a string.
    pub fn set(&mut self, assignments: &str, as_text: bool) -> Result<()> {
        let mut rest = assignments;
        while !rest.is_empty() {
            let path = read_path(&mut rest)?;
            *self.entry(path)? = read_value(&mut rest, as_text)?;
        }
        Ok(())
    }

    /// Returns the value at a path, and creates the mappings and lists that lead to it.
    fn entry(&mut self, path: Vec<PathStep>) -> Result<&mut Value> {
        let mut target = &mut self.root;
        for step in path {
            target = match step {
                PathStep::Key(key) => {
                    if !target.is_object() {
                        *target = json!({});
                    }
                    &mut target[key]
                }
                PathStep::Index(index) => {
                    let mut items = if let Value::Array(items) = target.take() {
                        items
                    } else {
                        Vec::new()
                    };
                    let missing = index.saturating_add(1).saturating_sub(items.len());
                    self.items_created = self.items_created.saturating_add(missing);
                    ensure!(
                        self.items_created <= MAX_ITEMS,
                        "the indexes in --set make more than {MAX_ITEMS} list items"
                    );
                    items.resize(items.len() + missing, Value::Null);
                    *target = items.into();
                    &mut target[index]
                }
            };
        }
        Ok(target)
    }
}

fn merge(target: &mut Value, newer: Value) {
    match newer {
        Value::Object(entries) if target.is_object() => entries
            .into_iter()
            .for_each(|(key, value)| merge(&mut target[key], value)),
        _ => *target = newer,
    }
}

/// Reads a path and its `=`.
fn read_path(rest: &mut &str) -> Result<Vec<PathStep>> {
    const AFTER_KEY: &str = ".[=,";
    let mut path = Vec::new();
    loop {
        let (key, mut next) = read_until(rest, AFTER_KEY);
        ensure!(!key.is_empty(), "--set has an empty key");
        path.push(PathStep::Key(key.clone()));
        while next == Some('[') {
            let index = read_until(rest, "]").0.parse().ok();
            let (stray_text, after_index) = read_until(rest, AFTER_KEY);
            let index = index.filter(|_| stray_text.is_empty());
            path.push(PathStep::Index(index.with_context(|| {
                format!("--set has a bad index after {key:?}")
            })?));
            next = after_index;
        }
        ensure!(
            path.len() <= MAX_PATH_LENGTH,
            "--set has a path that is nested more than {MAX_PATH_LENGTH} levels deep"
        );
        match next {
            Some('=') => return Ok(path),
            Some('.') => {}
            _ => bail!(hinted(
                format!("--set has no value for {key:?}"),
                "write it like key=value, and a comma in a value as \\,"
            )),
        }
    }
}

/// Reads a value, and the comma after it.
fn read_value(rest: &mut &str, as_text: bool) -> Result<Value> {
    let Some(list) = rest.strip_prefix('{') else {
        return Ok(typed(read_until(rest, ",").0, as_text));
    };
    *rest = list;
    let mut items = Vec::new();
    loop {
        let (item, next) = read_until(rest, ",}");
        items.push(typed(item, as_text));
        if next.context("--set has a list that is not closed with }")? == '}' {
            *rest = rest.strip_prefix(',').unwrap_or(rest);
            return Ok(items.into());
        }
    }
}

/// Reads up to the first of the `ends` that is not escaped. Returns the text, and which end it was.
fn read_until(rest: &mut &str, ends: &str) -> (String, Option<char>) {
    let mut characters = rest.chars();
    let mut text = String::new();
    let end = loop {
        match characters.next() {
            Some('\\') => text.extend(characters.next()),
            Some(character) if !ends.contains(character) => text.push(character),
            end => break end,
        }
    };
    *rest = characters.as_str();
    (text, end)
}

/// Infers a value's type as Helm does. A fraction stays text, and so does a number with a leading
/// zero.
fn typed(text: String, as_text: bool) -> Value {
    match text.to_lowercase().as_str() {
        _ if as_text => text.into(),
        "null" => Value::Null,
        word @ ("true" | "false") => (word == "true").into(),
        word if word.starts_with('0') && word != "0" => text.into(),
        word => word.parse::<i64>().map_or(text.into(), Value::from),
    }
}
