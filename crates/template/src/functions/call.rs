//! The arguments of one call of a template function, in the types that the function needs.

use std::rc::Rc;

use anyhow::{Result, anyhow};

use crate::limits::WorkLimit;
use crate::value::{Map, Value};
use crate::{Options, print};

/// One call of a function. The number of arguments has already been checked, so the function may
/// index them.
pub struct Call<'a> {
    pub arguments: &'a [Value],
    /// The rendering's budget of steps. Reading a string or a list counts against it.
    pub work_limit: &'a WorkLimit,
    pub options: &'a Options,
}

impl Call<'_> {
    pub fn text(&self, index: usize) -> Result<&str> {
        let Value::Text(text) = &self.arguments[index] else {
            return Err(self.wrong_type(index, "a string"));
        };
        self.work_limit.count_text(text.len())?;
        Ok(text)
    }

    pub fn integer(&self, index: usize) -> Result<i64> {
        self.arguments[index]
            .as_integer()
            .ok_or_else(|| self.wrong_type(index, "a whole number"))
    }

    /// Returns an argument that must be a whole number and not negative.
    pub fn count(&self, index: usize) -> Result<usize> {
        usize::try_from(self.integer(index)?)
            .map_err(|_| anyhow!("argument {} must not be negative", index + 1))
    }

    pub fn list(&self, index: usize) -> Result<Vec<Value>> {
        let Value::List(list) = &self.arguments[index] else {
            return Err(self.wrong_type(index, "a list"));
        };
        self.work_limit.count(list.items().len())?;
        Ok(list.items().clone())
    }

    /// Returns a mapping argument. A missing value counts as an empty mapping, as it does in Go.
    pub fn map(&self, index: usize) -> Result<Rc<Map>> {
        match &self.arguments[index] {
            Value::Map(map) => Ok(map.clone()),
            Value::Nil => Ok(Map::nil()),
            _ => Err(self.wrong_type(index, "a mapping")),
        }
    }

    /// Returns an argument that the function will recurse into, after checking that it is finite
    /// and counting the work.
    pub fn walked(&self, index: usize) -> Result<&Value> {
        self.arguments[index].count_traversal(self.work_limit)?;
        Ok(&self.arguments[index])
    }

    /// Formats any value as Go prints it.
    pub fn print(&self, value: &Value) -> Result<String> {
        print::to_text(value, self.work_limit)
    }

    /// Reads every argument from `first` on with one of the methods above.
    pub fn each_from<'s, T>(
        &'s self,
        first: usize,
        read: fn(&'s Self, usize) -> Result<T>,
    ) -> Result<Vec<T>> {
        (first..self.arguments.len())
            .map(|index| read(self, index))
            .collect()
    }

    pub fn wrong_type(&self, index: usize, expected: &str) -> anyhow::Error {
        anyhow!(
            "argument {} must be {expected}, not {}",
            index + 1,
            self.arguments[index].description()
        )
    }
}
