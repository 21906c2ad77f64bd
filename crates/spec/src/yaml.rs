//! YAML in and out. No other module knows the parser.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span};

use crate::diagnostic::{Code, Diagnostic, Source};
use crate::names::InvalidValue;

const MAX_DEPTH: usize = 64;
/// Counted after aliases are expanded, so that a small file can't fill the memory.
const MAX_WEIGHT: usize = 64 << 20;
/// Roughly the bytes that a value takes besides its text.
const NODE_WEIGHT: usize = 64;

/// Reads a YAML document that needs no source positions.
pub fn from_str<T: DeserializeOwned>(text: &str) -> Result<T, InvalidValue> {
    // Without the snippet, because a kubeconfig's lines hold keys.
    serde_saphyr::from_str(text).map_err(|error| InvalidValue(error.without_snippet().to_string()))
}

pub fn to_string(value: &impl Serialize) -> Result<String, InvalidValue> {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, options).map_err(|error| InvalidValue(error.to_string()))
}

/// Where a field's name and value stand in the source.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    pub key: Range<usize>,
    pub value: Range<usize>,
}

pub(crate) type Places = HashMap<String, Place>;

pub(crate) fn join(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

/// Reads every document that is not empty, with the place of each field by its path.
pub(crate) fn read(source: &Arc<Source>) -> Result<Vec<(Value, Places)>, Box<Diagnostic>> {
    let mut reader = Reader {
        source,
        events: Box::new(Parser::new_from_str(&source.text).map(|event| match event {
            Ok((event, span)) => Ok((event, byte_range(span))),
            Err(error) => {
                let start = source.text.char_indices().nth(error.marker().index()).map_or(usize::MAX, |(at, _)| at);
                Err(syntax(source, start..start.saturating_add(1), format!("invalid YAML: {}", error.info())))
            }
        })),
        anchors: HashMap::new(),
        places: Places::new(),
        weight: 0,
    };
    let mut documents = Vec::new();
    loop {
        match reader.next()? {
            (Event::StreamEnd, _) => return Ok(documents),
            (Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd, _) => {}
            (event, span) => {
                reader.places.insert(String::new(), Place { key: span.clone(), value: span.clone() });
                let value = reader.value(event, span, "", 0)?;
                let places = std::mem::take(&mut reader.places);
                if !value.is_null() {
                    documents.push((value, places));
                }
            }
        }
    }
}

type Read<T> = Result<T, Box<Diagnostic>>;

struct Reader<'a> {
    source: &'a Arc<Source>,
    events: Box<dyn Iterator<Item = Read<(Event<'a>, Range<usize>)>> + 'a>,
    /// Each anchored value, with its weight.
    anchors: HashMap<usize, (Value, usize)>,
    places: Places,
    weight: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Read<(Event<'a>, Range<usize>)> {
        loop {
            let (event, span) = self.events.next().unwrap_or(Ok((Event::StreamEnd, 0..0)))?;
            if !matches!(event, Event::Comment(..) | Event::Anchor(..)) {
                return Ok((event, span));
            }
        }
    }

    fn value(&mut self, event: Event<'a>, span: Range<usize>, path: &str, depth: usize) -> Read<Value> {
        let before = self.weight;
        self.weight += NODE_WEIGHT + path.len();
        let anchor = event.anchor_id();
        let too_deep = || syntax(self.source, span.clone(), format!("nested more than {MAX_DEPTH} levels deep"));
        let value = match event {
            _ if depth > MAX_DEPTH => return Err(too_deep()),
            Event::Scalar(text, style, _, tag) => {
                self.weight += text.len();
                let is_text = style != ScalarStyle::Plain || tag.is_some_and(|tag| tag.core_suffix() == Some("str"));
                if is_text { text.into() } else { plain_scalar(&text) }
            }
            Event::SequenceStart(..) => self.sequence(path, depth)?,
            Event::MappingStart(..) => self.mapping(path, depth)?,
            Event::Alias(id) => match self.anchors.get(&id) {
                Some((value, _)) if depth + height(value) > MAX_DEPTH => return Err(too_deep()),
                Some((value, weight)) => {
                    self.weight += weight;
                    value.clone()
                }
                None => return Err(syntax(self.source, span, "this alias refers to a value that contains it")),
            },
            _ => return Err(syntax(self.source, span, "invalid YAML: expected a value")),
        };
        if self.weight > MAX_WEIGHT {
            return Err(syntax(self.source, span, "the manifest takes over 64 MiB once its aliases are expanded"));
        }
        if let Some(anchor) = anchor {
            self.anchors.insert(anchor, (value.clone(), self.weight - before));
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
            self.places.insert(path.clone(), Place { key: span.clone(), value: span.clone() });
            items.push(self.value(event, span, &path, depth + 1)?);
        }
    }

    fn mapping(&mut self, path: &str, depth: usize) -> Read<Value> {
        let (mut own, mut merged) = (Map::new(), Map::new());
        loop {
            let (key, key_span) = match self.next()? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(key, ..), span) => (key.into_owned(), span),
                (_, span) => return Err(syntax(self.source, span, "a key must be plain text")),
            };
            let (event, span) = self.next()?;
            let path = join(path, &key);
            let is_written = matches!(&event, Event::Scalar(text, ..) if !text.is_empty()) && !span.is_empty();
            let shown = if is_written { span.clone() } else { key_span.clone() };
            self.places.insert(path.clone(), Place { key: key_span.clone(), value: shown });
            let value = self.value(event, span, &path, depth + 1)?;
            if key == "<<" {
                for part in if let Value::Array(parts) = value { parts } else { vec![value] } {
                    let Value::Object(fields) = part else {
                        return Err(syntax(self.source, key_span, "only mappings can be merged with <<"));
                    };
                    for (name, value) in fields {
                        merged.entry(name).or_insert(value);
                    }
                }
            } else if own.insert(key.clone(), value).is_some() {
                return Err(syntax(self.source, key_span, format!("duplicate key {key:?}")));
            }
        }
        merged.extend(own);
        Ok(merged.into())
    }
}

/// No field is a fraction, so `1.30` stays text and keeps its zero.
fn plain_scalar(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        _ => text.parse::<i64>().ok().filter(|number| number.to_string() == text).map_or(text.into(), Value::from),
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
