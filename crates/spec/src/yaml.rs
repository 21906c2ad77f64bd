//! YAML in and out. No other module knows the parser.

pub mod go;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span};

use crate::diagnostic::{Code, Diagnostic, Diagnostics, Source};
use crate::names::InvalidValue;

const MAX_DEPTH: usize = 64;
/// Counted after aliases are expanded, so that a small file can't fill the memory.
const MAX_WEIGHT: usize = 64 << 20;
/// Roughly the bytes that a value takes besides its text.
const NODE_WEIGHT: usize = 64;

const TEMPLATE: (&str, &str) = (
    "this is a template, not yet YAML",
    "render it with `windlass toolbox template`",
);

/// Reads a YAML document that needs no source positions.
pub fn from_str<T: DeserializeOwned>(text: &str) -> Result<T, InvalidValue> {
    let (first, later_documents) = split_first_document(text);
    let ends_in_empty_documents =
        documents(later_documents).is_ok_and(|documents| documents.is_empty());
    // Without the snippet, because a line may hold a key.
    serde_saphyr::from_str(if ends_in_empty_documents { first } else { text })
        .map_err(|error| InvalidValue(error.without_snippet().to_string()))
}

/// Splits a text at the `---` or `...` that ends its first document, without parsing what follows.
fn split_first_document(text: &str) -> (&str, &str) {
    let mut offset = 0;
    let mut has_started = false;
    for line in text.split_inclusive(['\r', '\n']) {
        let after_marker = line.strip_prefix("---").or(line.strip_prefix("..."));
        let is_marker = after_marker
            .is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\r', '\n']));
        if is_marker && has_started {
            break;
        }
        let is_preamble =
            line.trim().is_empty() || line.trim_start().starts_with('#') || line.starts_with('%');
        has_started |= !is_preamble;
        offset += line.len();
    }
    text.split_at(offset)
}

/// Reads every document of a text that is not empty.
pub fn documents(text: &str) -> Result<Vec<Value>, InvalidValue> {
    let documents: Vec<Value> = serde_saphyr::from_multiple(text)
        .map_err(|error| InvalidValue(error.without_snippet().to_string()))?;
    Ok(documents
        .into_iter()
        .filter(|document| !document.is_null())
        .collect())
}

pub fn to_string(value: &impl Serialize) -> Result<String, InvalidValue> {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, options)
        .map_err(|error| InvalidValue(error.to_string()))
}

/// Where a field's name and value stand in the source.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    pub key: Range<usize>,
    pub value: Range<usize>,
}

pub(crate) type Places = HashMap<String, Place>;

pub(crate) fn join(path: &str, key: &str) -> String {
    if path.is_empty() {
        key.to_owned()
    } else {
        format!("{path}.{key}")
    }
}

/// Reads every document that is not empty, with the place of each field by its path. A fault that the parser can't get
/// past ends the reading.
pub(crate) fn read(source: &Arc<Source>, found: &mut Diagnostics) -> Vec<(Value, Places)> {
    let mut reader = Reader::new(source, Dialect::Manifest, found);
    let mut documents = Vec::new();
    if let Err(fault) = reader.documents(&mut documents) {
        reader.found.add(*fault);
    }
    documents
}

/// The parser says what it expected, and people need to know what they did.
fn parser_error(source: &Arc<Source>, start: usize, cause: &str) -> Box<Diagnostic> {
    // The parser points at the value before a tab, and not at the tab's own line.
    let rest = source.text[start..].split_inclusive('\n');
    let before_tab: usize = rest
        .take_while(|line| !line.trim_start_matches(' ').starts_with('\t'))
        .map(str::len)
        .sum();
    let start = Some(start + before_tab)
        .filter(|at| cause.contains("tab") && *at < source.text.len())
        .unwrap_or(start);
    let line = source.line_at(start).1;
    let text = &source.text[line.clone()];
    let indent = &text[..text.len() - text.trim_start().len()];
    let (start, message, hint) = match indent
        .char_indices()
        .find(|(_, character)| *character != ' ')
    {
        Some((at, '\t')) => (
            line.start + at,
            "a tab indents this line".into(),
            "indent with spaces only",
        ),
        Some((at, _)) => (
            line.start + at,
            "an unusual kind of space indents this line".into(),
            "indent with plain spaces only",
        ),
        None if text.starts_with("```") => (
            start,
            "this is Markdown's fence around the YAML".into(),
            "remove the lines of ```",
        ),
        None if cause.contains("recursion") => (
            start,
            format!("nested more than {MAX_DEPTH} levels deep"),
            "",
        ),
        None if text.contains("{{") => (start, TEMPLATE.0.into(), TEMPLATE.1),
        None => match source.text[..line.end].rfind(":\u{a0}") {
            Some(at) => (
                at + 1,
                "a no-break space follows this colon".into(),
                "type a plain space in its place",
            ),
            None => (start, format!("invalid YAML: {cause}"), ""),
        },
    };
    let mut diagnostic = syntax(source, start..start + 1, message);
    if !hint.is_empty() {
        diagnostic.hint(hint);
    }
    diagnostic
}

type Read<T> = Result<T, Box<Diagnostic>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Dialect {
    Manifest,
    /// See [`go`].
    Go,
}

struct Reader<'a> {
    dialect: Dialect,
    /// Kept only in Go's dialect.
    comments: go::Comments,
    source: &'a Arc<Source>,
    events: Box<dyn Iterator<Item = Read<(Event<'a>, Range<usize>)>> + 'a>,
    /// Each anchored value, with its weight.
    anchors: HashMap<usize, (Value, usize)>,
    places: Places,
    weight: usize,
    found: &'a mut Diagnostics,
}

impl<'a> Reader<'a> {
    fn new(source: &'a Arc<Source>, dialect: Dialect, found: &'a mut Diagnostics) -> Self {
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
            places: Places::new(),
            weight: 0,
            found,
        }
    }

    fn documents(&mut self, documents: &mut Vec<(Value, Places)>) -> Read<()> {
        loop {
            match self.next()? {
                (Event::StreamEnd, _) => return Ok(()),
                (Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd, _) => {}
                (event, span) => {
                    self.places.insert(
                        String::new(),
                        Place {
                            key: span.clone(),
                            value: span.clone(),
                        },
                    );
                    let value = self.value(event, span, "", 0)?;
                    let places = std::mem::take(&mut self.places);
                    documents.extend((!value.is_null()).then_some((value, places)));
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
            self.places.insert(
                path.clone(),
                Place {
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
                    .places
                    .get(&path)
                    .map_or(0, |place| self.source.line_at(place.key.start).0);
                let message = format!("duplicate key {key:?}: line {first} has it already");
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
                self.found.add(diagnostic);
            }
            let is_written =
                matches!(&event, Event::Scalar(text, ..) if !text.is_empty()) && !span.is_empty();
            let shown = if is_written {
                span.clone()
            } else {
                key_span.clone()
            };
            self.places.insert(
                path.clone(),
                Place {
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
                        let place = Place {
                            key: key_span.clone(),
                            value: key_span.clone(),
                        };
                        if !written.contains_key(&name) {
                            self.places.insert(join(section, &name), place);
                        }
                        merged.entry(name).or_insert(value);
                    }
                }
                if self.dialect == Dialect::Go {
                    // There a merge also overrides the keys that stand above it.
                    written.append(&mut merged);
                }
            } else if let Some(hidden) = written.insert(key.clone(), value)
                && self.dialect == Dialect::Go
                && hidden != written[&key]
            {
                // Two kubeconfigs that were joined with `cat` have each key twice. The first one's credentials must
                // outlast a rewrite, although kubectl does not see them.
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

/// A fraction stays text, so that `1.30` keeps its zero.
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

fn syntax(source: &Arc<Source>, span: Range<usize>, message: impl Into<String>) -> Box<Diagnostic> {
    Box::new(Diagnostic::new(Code::Syntax, message).at(source, span))
}

/// A scalar as text: a label's `true` or a name's `1` is text to its reader.
pub(crate) fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

