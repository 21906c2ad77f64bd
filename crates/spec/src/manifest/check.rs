//! Checks a document's field names and types against the tables.

use serde_json::{Map, Value};

use super::fields::{self, Type};
use super::{Document, scalar_text};
use crate::diagnostic::{Code, Diagnostics};
use crate::yaml::join;

pub(crate) fn check_fields(document: &Document, found: &mut Diagnostics) {
    Checker { document, found }.value(document.value(), Type::Section, "", "");
}

struct Checker<'a> {
    document: &'a Document,
    found: &'a mut Diagnostics,
}

impl Checker<'_> {
    /// `path` has list indexes, and `field` is the same path as the tables write it.
    fn value(&mut self, value: &Value, expected: Type, path: &str, field: &str) {
        match (expected, value) {
            (_, Value::Null) | (Type::Flag, Value::Bool(_)) => {}
            (Type::Text, _) if scalar_text(value).is_some() => {}
            (Type::Count, _) if value.as_u64().is_some_and(|count| u32::try_from(count).is_ok()) => {}
            (Type::Section, Value::Object(entries)) => self.section(entries, path, field),
            (Type::TextMap, Value::Object(entries)) => {
                entries.iter().for_each(|(key, value)| self.value(value, Type::Text, &join(path, key), field));
            }
            (Type::TextList | Type::Sections, Value::Array(items)) => {
                let item_type = if expected == Type::TextList { Type::Text } else { Type::Section };
                for (index, item) in items.iter().enumerate() {
                    self.value(item, item_type, &format!("{path}[{index}]"), field);
                }
            }
            _ => {
                let message = format!("{path} must be {}", expected.describe());
                self.found.add(self.document.report(Code::Invalid, path, message));
            }
        }
    }

    fn section(&mut self, entries: &Map<String, Value>, path: &str, section: &str) {
        for (key, value) in entries {
            let path = join(path, key);
            match fields::honoured(self.document.kind(), section).find(|(name, _)| name == key) {
                Some((_, expected)) => self.value(value, expected, &path, &join(section, key)),
                None => self.refuse(key, &path, section),
            }
        }
    }

    fn refuse(&mut self, key: &str, path: &str, section: &str) {
        let kind = self.document.kind();
        let honoured: Vec<&str> = fields::honoured(kind, section).map(|(name, _)| name).collect();
        let distance = |name: &str| strsim::damerau_levenshtein(&name.to_lowercase(), &key.to_lowercase());
        let nearest = (honoured.iter().copied().chain(fields::unsupported(kind, section)))
            .filter(|name| name.len().abs_diff(key.len()) <= 8)
            .min_by_key(|name| distance(name))
            .filter(|name| distance(name) <= name.len().div_ceil(3));
        let allowed = match honoured.as_slice() {
            [] => format!("{section} takes no fields"),
            names => format!("this section takes {}", names.join(", ")),
        };
        let (code, message, hint) = match nearest {
            Some(name) if name == key => (Code::Unsupported, format!("{path} is not supported"), "remove it".into()),
            Some(name) => (Code::UnknownField, format!("unknown field {path}"), format!("did you mean {name}?")),
            None if fields::PARTLY_LISTED.iter().any(|listed| section.starts_with(listed)) => {
                (Code::Unsupported, format!("{path} is unknown or not supported"), allowed)
            }
            None => (Code::UnknownField, format!("unknown field {path}"), allowed),
        };
        self.found.add(self.document.report(code, path, message)).hint(hint);
    }
}
