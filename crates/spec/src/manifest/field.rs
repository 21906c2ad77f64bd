//! Typed reading of a document's fields. A value of the wrong type reads as absent: the field check reports it.

use std::fmt::Display;
use std::str::FromStr;

use serde_json::Value;

use crate::diagnostic::{Code, Diagnostic, Diagnostics};
use crate::fields::{self, Type};
use crate::manifest::Document;
use crate::yaml::{join, scalar_text};

#[derive(Clone)]
pub(crate) struct Field<'a> {
    document: &'a Document,
    value: &'a Value,
    pub path: String,
}

impl<'a> Field<'a> {
    pub fn root(document: &'a Document) -> Self {
        Self {
            document,
            value: document.value(),
            path: String::new(),
        }
    }

    /// A section in which nothing is set.
    pub fn nothing(document: &'a Document) -> Self {
        Self {
            document,
            value: &Value::Null,
            path: String::new(),
        }
    }

    /// The field at a dotted path below this one.
    pub fn get(&self, path: &str) -> Self {
        let value = path.split('.').fold(self.value, |value, key| &value[key]);
        Self {
            document: self.document,
            value,
            path: join(&self.path, path),
        }
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub fn text(&self) -> Option<String> {
        scalar_text(self.value)
    }

    pub fn count(&self) -> Option<u32> {
        fields::as_integer(self.value)?.try_into().ok()
    }

    pub fn flag(&self) -> Option<bool> {
        fields::as_flag(self.value)
    }

    /// Text that is empty counts as absent, as it does in kOps.
    pub fn word(&self) -> Option<String> {
        self.text().filter(|text| !text.is_empty())
    }

    /// A number that was not written as text.
    pub fn number(&self) -> Option<Value> {
        self.value.is_number().then(|| self.value.clone())
    }

    pub fn texts(&self) -> Vec<String> {
        self.items().iter().filter_map(Self::text).collect()
    }

    pub fn read(&self, kind: Type) -> Option<Value> {
        kind.read(self.value)
    }

    /// This section of the named definition, with each value in its one proper form.
    pub fn normal(&self, definition: &str) -> Value {
        fields::normal(self.value, fields::shared(definition), Type::Section).unwrap_or_default()
    }

    pub fn value(&self) -> &'a Value {
        self.value
    }

    /// Whether this section has a key, even one without a value.
    pub fn has(&self, key: &str) -> bool {
        self.value.get(key).is_some()
    }

    pub fn items(&self) -> Vec<Self> {
        let item = |(index, value)| Self {
            document: self.document,
            value,
            path: format!("{}[{index}]", self.path),
        };
        self.value
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .map(item)
            .collect()
    }

    pub fn entries(&self) -> Vec<(&'a String, Self)> {
        let field = |key: &str, value| Self {
            document: self.document,
            value,
            path: join(&self.path, key),
        };
        self.value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key, field(key, value)))
            .collect()
    }

    pub fn parse<T: FromStr<Err: Display>>(&self, found: &mut Diagnostics) -> Option<T> {
        self.parse_with(found, str::parse)
    }

    pub fn parse_with<T, E: Display>(
        &self,
        found: &mut Diagnostics,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        parse(&self.text()?)
            .map_err(|error| self.invalid(found, error))
            .ok()
    }

    /// Reports the field if it is absent.
    pub fn required(&self, found: &mut Diagnostics) -> &Self {
        if !self.is_set() {
            self.report(found, Code::Missing, format!("{} is required", self.path));
        }
        self
    }

    pub fn require(&self, names: &[&str], found: &mut Diagnostics) {
        names
            .iter()
            .for_each(|name| _ = self.get(name).required(found));
    }

    pub fn invalid<'d>(
        &self,
        found: &'d mut Diagnostics,
        cause: impl Display,
    ) -> &'d mut Diagnostic {
        self.report(found, Code::Invalid, format!("{}: {cause}", self.path))
            .mention_placeholder(self.value)
    }

    /// As [`Field::invalid`], with a hint that gives way to the one about a placeholder.
    pub fn invalid_with(&self, found: &mut Diagnostics, cause: impl Display, hint: &str) {
        self.invalid(found, cause)
            .hint(hint)
            .mention_placeholder(self.value);
    }

    pub fn report<'d>(
        &self,
        found: &'d mut Diagnostics,
        code: Code,
        message: String,
    ) -> &'d mut Diagnostic {
        found.add(self.document.report(code, &self.path, message))
    }
}
