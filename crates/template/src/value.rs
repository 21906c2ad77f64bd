//! The values of a template, with the distinctions between Go's types that a template can see.

use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use serde_json::Value as Json;

use crate::functions::Version;
use crate::limits::{self, WorkLimit};

#[derive(Clone)]
pub enum Value {
    /// YAML's null, and also a key that is missing.
    Nil,
    Bool(bool),
    /// A number that is written in the template, or a count.
    Int(i64),
    /// A result of arithmetic, or a number from `--set`.
    Int64(i64),
    /// Every number from a values file. It is always finite.
    Float(f64),
    Text(Rc<str>),
    List(Rc<List>),
    Map(Rc<Map>),
    Version(Rc<Version>),
    Time(jiff::Timestamp),
}

/// The Go type of a list's items, or of a mapping's values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ItemType {
    Any,
    Text,
    Int,
    List,
}

impl ItemType {
    fn name(self) -> &'static str {
        match self {
            Self::Any => "interface {}",
            Self::Text => "string",
            Self::Int => "int",
            Self::List => "[]interface {}",
        }
    }
}

pub struct List {
    /// Only `sortAlpha` changes a list in place.
    pub items: RefCell<Vec<Value>>,
    pub item_type: ItemType,
    /// Go's nil slice, which is an empty list everywhere except in JSON.
    pub is_nil: bool,
}

pub struct Map {
    pub entries: RefCell<BTreeMap<Rc<str>, Value>>,
    pub item_type: ItemType,
    /// Go's nil map, which is an empty mapping everywhere except in JSON, and can't be changed.
    pub is_nil: bool,
}

impl List {
    pub fn items(&self) -> Ref<'_, Vec<Value>> {
        self.items.borrow()
    }
}

impl Map {
    pub fn new(
        item_type: ItemType,
        entries: impl IntoIterator<Item = (Rc<str>, Value)>,
    ) -> Rc<Self> {
        Rc::new(Self {
            entries: RefCell::new(entries.into_iter().collect()),
            item_type,
            is_nil: false,
        })
    }

    pub fn nil() -> Rc<Self> {
        Rc::new(Self {
            entries: RefCell::default(),
            item_type: ItemType::Any,
            is_nil: true,
        })
    }

    pub fn get(&self, key: &str) -> Option<Value> {
        self.entries.borrow().get(key).cloned()
    }

    pub fn insert(&self, key: Rc<str>, value: Value) {
        self.entries.borrow_mut().insert(key, value);
    }

    /// Returns the entries in the order of their keys. They are a copy, so the mapping may change
    /// while they are visited.
    pub fn to_vec(&self) -> Vec<(Rc<str>, Value)> {
        self.entries
            .borrow()
            .iter()
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }
}

impl Value {
    pub fn list(items: impl IntoIterator<Item = Value>) -> Self {
        Self::list_of(ItemType::Any, items)
    }

    pub fn list_of(item_type: ItemType, items: impl IntoIterator<Item = Value>) -> Self {
        Self::List(Rc::new(List {
            items: RefCell::new(items.into_iter().collect()),
            item_type,
            is_nil: false,
        }))
    }

    pub fn nil_list(item_type: ItemType) -> Self {
        Self::List(Rc::new(List {
            items: RefCell::default(),
            item_type,
            is_nil: true,
        }))
    }

    /// Builds a list of strings. It stops at the limit, because a large text can be split into
    /// millions of parts.
    pub fn texts<T: Into<Value>>(texts: impl IntoIterator<Item = T>) -> Result<Self> {
        let items: Vec<Value> = texts
            .into_iter()
            .take(limits::MAX_ITEMS + 1)
            .map(Into::into)
            .collect();
        limits::check_items(items.len())?;
        Ok(Self::list_of(ItemType::Text, items))
    }

    pub fn map(entries: impl IntoIterator<Item = (Rc<str>, Value)>) -> Self {
        Self::Map(Map::new(ItemType::Any, entries))
    }

    pub fn from_json(json: &Json) -> Self {
        match json {
            Json::Null => Self::Nil,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => number
                .as_i64()
                .map_or(Self::Float(number.as_f64().unwrap_or(0.0)), Self::Int64),
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => Self::list(items.iter().map(Self::from_json)),
            Json::Object(entries) => Self::map(
                entries
                    .iter()
                    .map(|(key, value)| (key.as_str().into(), Self::from_json(value))),
            ),
        }
    }

    pub fn is_nil(&self) -> bool {
        matches!(self, Self::Nil)
    }

    /// Whether `if` takes the value as false, and `default` as absent.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Nil => true,
            Self::Bool(flag) => !flag,
            Self::Int(number) | Self::Int64(number) => *number == 0,
            Self::Float(number) => *number == 0.0,
            Self::Text(_) | Self::List(_) | Self::Map(_) => self.length() == Some(0),
            Self::Version(_) | Self::Time(_) => false,
        }
    }

    /// The length of a text in bytes, or the number of items of a list or a mapping.
    pub fn length(&self) -> Option<usize> {
        match self {
            Self::Text(text) => Some(text.len()),
            Self::List(list) => Some(list.items().len()),
            Self::Map(map) => Some(map.entries.borrow().len()),
            _ => None,
        }
    }

    /// Returns the value, if it is a whole number. Go refuses a `float64` where an integer is
    /// needed. A whole one has only one meaning, so it is accepted here.
    pub fn as_integer(&self) -> Option<i64> {
        match self {
            Self::Int(number) | Self::Int64(number) => Some(*number),
            Self::Float(number) if number.fract() == 0.0 && number.abs() < i64::MAX as f64 => {
                Some(*number as i64)
            }
            _ => None,
        }
    }

    /// The name that Go prints for `%T`.
    pub fn type_name(&self) -> String {
        match self {
            Self::Nil => "<nil>".into(),
            Self::List(list) => format!("[]{}", list.item_type.name()),
            Self::Map(map) => format!("map[string]{}", map.item_type.name()),
            Self::Version(_) => "*semver.Version".into(),
            Self::Time(_) => "time.Time".into(),
            _ => self.kind_name().into(),
        }
    }

    /// The name of Go's `reflect.Kind`.
    pub fn kind_name(&self) -> &'static str {
        match self {
            Self::Nil => "invalid",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Int64(_) => "int64",
            Self::Float(_) => "float64",
            Self::Text(_) => "string",
            Self::List(_) => "slice",
            Self::Map(_) => "map",
            Self::Version(_) => "ptr",
            Self::Time(_) => "struct",
        }
    }

    /// Names the value's type for an error message. Errors never show the value itself, because it
    /// may be a secret.
    pub fn description(&self) -> &'static str {
        match self {
            Self::Nil => "no value",
            Self::Bool(_) => "a boolean",
            Self::Float(number) if number.fract() != 0.0 => "a fraction",
            Self::Int(_) | Self::Int64(_) | Self::Float(_) => "a number",
            Self::Text(_) => "a string",
            Self::List(_) => "a list",
            Self::Map(_) => "a mapping",
            Self::Version(_) => "a version",
            Self::Time(_) => "a time",
        }
    }

    /// Counts one traversal of the whole value against the limit. This must come before any
    /// recursion into a value, because a template can build one that contains itself, or that holds
    /// the same list billions of times.
    pub fn count_traversal(&self, work_limit: &WorkLimit) -> Result<()> {
        self.count_at_depth(0, work_limit)
    }

    fn count_at_depth(&self, depth: usize, work_limit: &WorkLimit) -> Result<()> {
        limits::check_value_depth(depth)?;
        work_limit.count(1)?;
        match self {
            Self::Text(text) => work_limit.count_text(text.len()),
            Self::Version(version) => work_limit.count_text(version.original().len()),
            Self::List(list) => list
                .items()
                .iter()
                .try_for_each(|item| item.count_at_depth(depth + 1, work_limit)),
            Self::Map(map) => map.entries.borrow().iter().try_for_each(|(key, value)| {
                work_limit.count_text(key.len())?;
                value.count_at_depth(depth + 1, work_limit)
            }),
            _ => Ok(()),
        }
    }

    /// Compares as Go's `reflect.DeepEqual` does, for which numbers of different types are never
    /// equal.
    pub fn is_deeply_equal(&self, other: &Self, work_limit: &WorkLimit) -> Result<bool> {
        self.count_traversal(work_limit)?;
        Ok(self.equals(other))
    }

    fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Nil, Self::Nil) => true,
            (Self::Bool(left), Self::Bool(right)) => left == right,
            (Self::Int(left), Self::Int(right)) | (Self::Int64(left), Self::Int64(right)) => {
                left == right
            }
            (Self::Float(left), Self::Float(right)) => left == right,
            (Self::Text(left), Self::Text(right)) => left == right,
            (Self::Version(left), Self::Version(right)) => left.original() == right.original(),
            (Self::Time(left), Self::Time(right)) => left == right,
            (Self::List(left), Self::List(right)) => {
                left.item_type == right.item_type
                    && left.is_nil == right.is_nil
                    && self.length() == other.length()
                    && left
                        .items()
                        .iter()
                        .zip(right.items().iter())
                        .all(|(left, right)| left.equals(right))
            }
            (Self::Map(left), Self::Map(right)) => {
                let is_in_right = |(key, value): (&Rc<str>, &Value)| {
                    right.get(key).is_some_and(|found| value.equals(&found))
                };
                left.item_type == right.item_type
                    && left.is_nil == right.is_nil
                    && self.length() == other.length()
                    && left.entries.borrow().iter().all(is_in_right)
            }
            _ => false,
        }
    }
}

/// Turns every number in `json` into a float. Go decodes every number of a JSON or YAML text as a
/// `float64`.
pub fn make_numbers_floats(json: &mut Json) {
    match json {
        Json::Number(number) => *json = number.as_f64().into(),
        Json::Array(items) => items.iter_mut().for_each(make_numbers_floats),
        Json::Object(entries) => entries.values_mut().for_each(make_numbers_floats),
        _ => {}
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        Self::Bool(flag)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl Drop for List {
    fn drop(&mut self) {
        drop_without_recursion(self.items.take());
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        drop_without_recursion(self.entries.take().into_values().collect());
    }
}

/// Drops nested values one after another. A loop can wrap a list in a million others, and dropping
/// those one inside the other would overflow the stack.
fn drop_without_recursion(mut pending: Vec<Value>) {
    while let Some(value) = pending.pop() {
        match value {
            Value::List(list) if Rc::strong_count(&list) == 1 => pending.extend(list.items.take()),
            Value::Map(map) if Rc::strong_count(&map) == 1 => {
                pending.extend(map.entries.take().into_values())
            }
            _ => {}
        }
    }
}
