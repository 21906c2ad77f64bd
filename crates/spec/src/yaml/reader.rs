//! Builds values from the YAML parser's events, and records where each field is in the source.
//!
//! A value's "weight" estimates the memory that it takes. Limiting it guards against a small file
//! whose aliases expand to gigabytes.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span};

use super::errors::{parser_error, syntax};
use super::{MAX_DEPTH, Position, Positions, go, join, to_string};
use crate::diagnostic::{Diagnostic, Diagnostics, Source};

/// The most memory that parsed values may take. It is counted after aliases are expanded, so that a
/// small file can't exhaust the memory.
const MAX_WEIGHT: usize = 64 << 20;
/// Roughly how many bytes a value takes in addition to its text.
const NODE_WEIGHT: usize = 64;

type Read<T> = Result<T, Box<Diagnostic>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// YAML as manifests are read: a duplicate key is an error, and a number with a fraction stays
    /// a string.
    Manifest,
    /// YAML as kubectl and kOps read it. See [`go`].
    Go,
}

pub(super) struct Reader<'a> {
    dialect: Dialect,
    /// Comments are collected only in Go's dialect.
    pub(super) comments: go::Comments,
    source: &'a Arc<Source>,
    events: Box<dyn Iterator<Item = Read<(Event<'a>, Range<usize>)>> + 'a>,
    /// Each anchored value, with its weight.
    anchors: HashMap<usize, (Value, usize)>,
    positions: Positions,
    /// The weight of everything that has been read so far.
    weight: usize,
    diagnostics: &'a mut Diagnostics,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        source: &'a Arc<Source>,
        dialect: Dialect,
        diagnostics: &'a mut Diagnostics,
    ) -> Self {
        let events = Parser::new_from_str(&source.text).map(|event| match event {
            Ok((event, span)) => Ok((event, byte_range(span))),
            Err(error) => {
                let start = source
                    .text
                    .char_indices()
                    .nth(error.marker().index())
                    .map_or(source.text.len(), |(at, _)| at);
                Err(parser_error(source, start, &error.info().to_string()))
            }
        });
        let events = Box::new(events);
        Self {
            dialect,
            comments: Vec::new(),
            source,
            events,
            anchors: HashMap::new(),
            positions: Positions::new(),
            weight: 0,
            diagnostics,
        }
    }

    /// Appends every document that is not empty to `documents`. Those before an error are kept.
    pub(super) fn documents(&mut self, documents: &mut Vec<(Value, Positions)>) -> Read<()> {
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Ok(()),
                (Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd, _) => {}
                (event, span) => {
                    self.positions.insert(
                        String::new(),
                        Position {
                            key: span.clone(),
                            value: span.clone(),
                        },
                    );
                    let value = self.value(event, span, "", 0)?;
                    let positions = std::mem::take(&mut self.positions);
                    if !value.is_null() {
                        documents.push((value, positions));
                    }
                }
            }
        }
    }

    fn next(&mut self) -> Read<(Event<'a>, Range<usize>)> {
        loop {
            let (event, span) = self.events.next().unwrap_or(Ok((Event::StreamEnd, 0..0)))?;
            match event {
                Event::Comment(text, _) if self.dialect == Dialect::Go => {
                    self.comments.push((span.start, format!("#{text}")))
                }
                Event::Comment(..) | Event::Anchor(..) => {}
                _ => return Ok((event, span)),
            }
        }
    }

    /// Reads the value that starts with `event`. `path` is its path in the document.
    fn value(
        &mut self,
        event: Event<'a>,
        span: Range<usize>,
        path: &str,
        depth: usize,
    ) -> Read<Value> {
        let before = self.weight;
        self.weight += NODE_WEIGHT + path.len();
        let anchor = event.anchor_id();
        let too_deep = || {
            syntax(
                self.source,
                span.clone(),
                format!("nested more than {MAX_DEPTH} levels deep"),
            )
        };
        let value = match event {
            _ if depth > MAX_DEPTH => return Err(too_deep()),
            Event::Scalar(text, style, _, tag) if self.dialect == Dialect::Go => {
                self.weight += text.len();
                go::scalar(&text, style, tag.as_deref())
                    .map_err(|cause| syntax(self.source, span.clone(), cause))?
            }
            Event::Scalar(text, style, _, tag) => {
                self.weight += text.len();
                let is_text = style != ScalarStyle::Plain
                    || tag.is_some_and(|tag| tag.core_suffix() == Some("str"));
                if is_text {
                    text.into()
                } else {
                    plain_scalar(&text)
                }
            }
            Event::SequenceStart(..) => self.sequence(path, depth)?,
            Event::MappingStart(..) => self.mapping(path, depth)?,
            Event::Alias(id) => match self.anchors.get(&id) {
                Some((value, _)) if depth + height(value) > MAX_DEPTH => return Err(too_deep()),
                Some((value, weight)) => {
                    self.weight += weight;
                    value.clone()
                }
                None => {
                    return Err(syntax(
                        self.source,
                        span,
                        "this alias refers to a value that contains it",
                    ));
                }
            },
            _ => return Err(syntax(self.source, span, "invalid YAML: expected a value")),
        };
        if self.weight > MAX_WEIGHT {
            let what = if self.dialect == Dialect::Manifest {
                "manifest"
            } else {
                "document"
            };
            return Err(syntax(
                self.source,
                span,
                format!("the {what} takes over 64 MiB once its aliases are expanded"),
            ));
        }
        if let Some(anchor) = anchor {
            // The copy counts too, or anchors inside each other would multiply the memory.
            let weight = self.weight - before;
            self.anchors.insert(anchor, (value.clone(), weight));
            self.weight += weight;
        }
        Ok(value)
    }

    fn sequence(&mut self, path: &str, depth: usize) -> Read<Value> {
        let mut items = Vec::new();
        loop {
            let (event, span) = self.next()?;
            if event == Event::SequenceEnd {
                return Ok(items.into());
            }
            let path = format!("{path}[{}]", items.len());
            self.positions.insert(
                path.clone(),
                Position {
                    key: span.clone(),
                    value: span.clone(),
                },
            );
            items.push(self.value(event, span, &path, depth + 1)?);
        }
    }

    fn mapping(&mut self, path: &str, depth: usize) -> Read<Value> {
        let mut written = Map::new();
        let mut merged = Map::new();
        loop {
            let (key, key_span) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(key, ..), span) => (key.into_owned(), span),
                (_, span) if self.source.text[self.source.line_at(span.start).1].contains("{{") => {
                    return Err(parser_error(self.source, span.start, ""));
                }
                (_, span) => return Err(syntax(self.source, span, "a key must be plain text")),
            };
            let (event, span) = self.next()?;
            let section = path;
            let path = join(path, &key);
            if written.contains_key(&key) && self.dialect == Dialect::Manifest {
                let first = self
                    .positions
                    .get(&path)
                    .map_or(0, |position| self.source.line_at(position.key.start).0);
                let message = format!("duplicate key {key:?}: it is already set on line {first}");
                let mut diagnostic = Diagnostic {
                    path: path.clone(),
                    ..*syntax(self.source, key_span.clone(), message)
                };
                let is_header = section.is_empty() && key == "apiVersion";
                diagnostic.hint(if is_header {
                    "put a line of --- between documents"
                } else {
                    "remove one, or merge the two"
                });
                self.diagnostics.add(diagnostic);
            }
            let is_written =
                matches!(&event, Event::Scalar(text, ..) if !text.is_empty()) && !span.is_empty();
            let shown = if is_written {
                span.clone()
            } else {
                key_span.clone()
            };
            self.positions.insert(
                path.clone(),
                Position {
                    key: key_span.clone(),
                    value: shown,
                },
            );
            let value = self.value(event, span, &path, depth + 1)?;
            if key == "<<" {
                for part in if let Value::Array(parts) = value {
                    parts
                } else {
                    vec![value]
                } {
                    let Value::Object(fields) = part else {
                        return Err(syntax(
                            self.source,
                            key_span,
                            "only mappings can be merged with <<",
                        ));
                    };
                    for (name, value) in fields {
                        let position = Position {
                            key: key_span.clone(),
                            value: key_span.clone(),
                        };
                        if !written.contains_key(&name) {
                            self.positions.insert(join(section, &name), position);
                        }
                        merged.entry(name).or_insert(value);
                    }
                }
                if self.dialect == Dialect::Go {
                    // In Go's dialect, a merge also overrides the keys above it.
                    written.append(&mut merged);
                }
            } else if let Some(hidden) = written.insert(key.clone(), value)
                && self.dialect == Dialect::Go
                && hidden != written[&key]
            {
                // Two kubeconfigs that were joined with `cat` have each key twice. The first file's
                // credentials must outlast a rewrite, although kubectl does not see them.
                let text = to_string(&Map::from_iter([(key, hidden)]))
                    .map_err(|error| syntax(self.source, key_span.clone(), error.to_string()))?;
                self.comments.extend(
                    text.lines()
                        .map(|line| (key_span.start, format!("# {line}"))),
                );
            }
        }
        merged.extend(written);
        Ok(merged.into())
    }
}

/// Types an unquoted scalar. A number with a fraction stays a string, so that `1.30` keeps its
/// zero.
fn plain_scalar(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => text
            .parse::<i64>()
            .ok()
            .filter(|number| number.to_string() == text)
            .map_or(text.into(), Value::from),
    }
}

/// How many levels of lists and mappings a value has.
fn height(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(height).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(height).max().unwrap_or(0),
        _ => 0,
    }
}

fn byte_range(span: Span) -> Range<usize> {
    span.start.byte_offset().unwrap_or(0)..span.end.byte_offset().unwrap_or(0)
}
