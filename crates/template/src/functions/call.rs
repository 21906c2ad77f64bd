//! The arguments of one call, in the types that a function needs.

use std::rc::Rc;

use anyhow::{Result, anyhow};

use crate::limits::Budget;
use crate::value::{Map, Value};
use crate::{Options, print};

/// The number of arguments has been checked against the function's entry, so a function may index them.
pub struct Call<'a> {
    pub arguments: &'a [Value],
    pub budget: &'a Budget,
    pub options: &'a Options,
}

impl Call<'_> {
    pub fn text(&self, index: usize) -> Result<&str> {
        let Value::Text(text) = &self.arguments[index] else {
            return Err(self.wrong_type(index, "a string"));
        };
        self.budget.spend_on_text(text.len())?;
        Ok(text)
    }

    pub fn integer(&self, index: usize) -> Result<i64> {
        self.arguments[index]
            .as_integer()
            .ok_or_else(|| self.wrong_type(index, "a whole number"))
    }

    pub fn count(&self, index: usize) -> Result<usize> {
        usize::try_from(self.integer(index)?)
            .map_err(|_| anyhow!("argument {} must not be negative", index + 1))
    }

    pub fn list(&self, index: usize) -> Result<Vec<Value>> {
        let Value::List(list) = &self.arguments[index] else {
            return Err(self.wrong_type(index, "a list"));
        };
        self.budget.spend(list.items().len())?;
        Ok(list.items().clone())
    }

    /// No value counts as an empty mapping, as it does in Go.
    pub fn map(&self, index: usize) -> Result<Rc<Map>> {
        match &self.arguments[index] {
            Value::Map(map) => Ok(map.clone()),
            Value::Nil => Ok(Map::nil()),
            _ => Err(self.wrong_type(index, "a mapping")),
        }
    }

    /// An argument that the function will recurse into.
    pub fn walked(&self, index: usize) -> Result<&Value> {
        self.arguments[index].pay_for_walk(self.budget)?;
        Ok(&self.arguments[index])
    }

    /// Any value, as Go prints it.
    pub fn print(&self, value: &Value) -> Result<String> {
        print::to_text(value, self.budget)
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
