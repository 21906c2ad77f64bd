//! The functions of Go's `text/template` itself. sprig replaces its `slice`.

use std::cmp::Ordering;

use anyhow::{Context, Result, bail};

use super::{Call, Function};
use crate::printf::printf;
use crate::value::{ItemType, Value};

pub const FUNCTIONS: &[Function] = &[
    Function::new("not", 1, |call| Ok(call.arguments[0].is_empty().into())),
    Function::at_least("eq", 2, |call| Ok(equals_any(call)?.into())),
    Function::new("ne", 2, |call| Ok((!equals_any(call)?).into())),
    Function::new("lt", 2, |call| Ok(order(call, 1)?.is_lt().into())),
    Function::new("le", 2, |call| Ok(order(call, 1)?.is_le().into())),
    Function::new("gt", 2, |call| Ok(order(call, 1)?.is_gt().into())),
    Function::new("ge", 2, |call| Ok(order(call, 1)?.is_ge().into())),
    Function::new("len", 1, |call| {
        let length = call.arguments[0]
            .length()
            .ok_or_else(|| call.wrong_type(0, "a string, a list or a mapping"))?;
        Ok(Value::Int(length as i64))
    }),
    Function::at_least("index", 1, index),
    Function::at_least("print", 0, |call| Ok(print(call, call.arguments)?.into())),
    Function::at_least("println", 0, |call| {
        let texts = call
            .arguments
            .iter()
            .map(|argument| call.print(argument))
            .collect::<Result<Vec<_>>>()?;
        Ok((texts.join(" ") + "\n").into())
    }),
    Function::at_least("printf", 1, |call| {
        Ok(printf(call.text(0)?, &call.arguments[1..], call.work_limit)?.into())
    }),
    Function::at_least("urlquery", 0, |call| {
        Ok(escape_query(&text_to_escape(call)?).into())
    }),
    Function::at_least("html", 0, |call| {
        Ok(escape_html(text_to_escape(call)?).into())
    }),
];

/// Whether the first argument equals any of the others.
fn equals_any(call: &Call) -> Result<bool> {
    for other in 1..call.arguments.len() {
        let is_equal = match (&call.arguments[0], &call.arguments[other]) {
            (Value::Nil, Value::List(list)) | (Value::List(list), Value::Nil) => list.is_nil,
            (Value::Nil, Value::Map(map)) | (Value::Map(map), Value::Nil) => map.is_nil,
            (Value::Nil, value) | (value, Value::Nil) => value.is_nil(),
            (Value::Bool(left), Value::Bool(right)) => left == right,
            _ => order(call, other)?.is_eq(),
        };
        if is_equal {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Compares the first argument with the one at index `other`. Go refuses to compare an integer with
/// a `float64`, which is allowed here.
fn order(call: &Call, other: usize) -> Result<Ordering> {
    let floats = |left: f64, right: f64| left.partial_cmp(&right).unwrap_or(Ordering::Equal);
    Ok(match (&call.arguments[0], &call.arguments[other]) {
        (Value::Text(_), Value::Text(_)) => call.text(0)?.cmp(call.text(other)?),
        (Value::Int(left) | Value::Int64(left), Value::Int(right) | Value::Int64(right)) => {
            left.cmp(right)
        }
        (Value::Float(left), Value::Float(right)) => floats(*left, *right),
        (Value::Float(left), Value::Int(right) | Value::Int64(right)) => {
            floats(*left, *right as f64)
        }
        (Value::Int(left) | Value::Int64(left), Value::Float(right)) => {
            floats(*left as f64, *right)
        }
        (left, right) => bail!(
            "can't compare {} with {}",
            left.description(),
            right.description()
        ),
    })
}

/// Looks up each further argument in turn, starting in the first. Unlike a field, `index` gives no
/// value for a key that is missing, even with `--fail-on-missing`.
fn index(call: &Call) -> Result<Value> {
    let mut value = call.arguments[0].clone();
    for position in 1..call.arguments.len() {
        value = match &value {
            Value::Map(map) => {
                let missing = if map.item_type == ItemType::Text {
                    "".into()
                } else {
                    Value::Nil
                };
                map.get(call.text(position)?).unwrap_or(missing)
            }
            Value::List(list) => {
                let index = call.count(position)?;
                let items = list.items();
                items
                    .get(index)
                    .with_context(|| format!("a list of {} has no item {index}", items.len()))?
                    .clone()
            }
            _ => bail!(
                "only a list or a mapping can be indexed, not {}",
                value.description()
            ),
        };
    }
    Ok(value)
}

/// Joins the arguments as Go's `fmt.Sprint` does, which puts a space between two arguments unless
/// one of them is a string.
fn print(call: &Call, arguments: &[Value]) -> Result<String> {
    let mut output = String::new();
    let mut follows_text = true;
    for argument in arguments {
        let is_text = matches!(argument, Value::Text(_));
        if !is_text && !follows_text {
            output.push(' ');
        }
        output += &call.print(argument)?;
        follows_text = is_text;
    }
    Ok(output)
}

fn text_to_escape(call: &Call) -> Result<String> {
    let printable = |argument: &Value| {
        if argument.is_nil() {
            "<no value>".into()
        } else {
            argument.clone()
        }
    };
    print(
        call,
        &call.arguments.iter().map(printable).collect::<Vec<_>>(),
    )
}

fn escape_query(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' ' => "+".to_owned(),
        _ if byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte) => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

fn escape_html(text: String) -> String {
    let escapes = [
        ('&', "&amp;"),
        ('"', "&#34;"),
        ('\'', "&#39;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('\0', "\u{fffd}"),
    ];
    escapes.into_iter().fold(text, |text, (character, escape)| {
        text.replace(character, escape)
    })
}
