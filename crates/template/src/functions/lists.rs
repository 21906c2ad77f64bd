//! sprig's functions for lists.

use anyhow::{Context, Result, ensure};

use super::numbers::to_integer;
use super::{Call, Function};
use crate::limits;
use crate::value::{ItemType, Value};

pub const FUNCTIONS: &[Function] = &[
    Function::at_least("list tuple", 0, |call| {
        Ok(Value::list(call.arguments.to_vec()))
    }),
    Function::new("first mustFirst", 1, |call| {
        Ok(call.list(0)?.into_iter().next().unwrap_or(Value::Nil))
    }),
    Function::new("last mustLast", 1, |call| {
        Ok(call.list(0)?.pop().unwrap_or(Value::Nil))
    }),
    Function::new("rest mustRest", 1, |call| {
        Ok(without_one(call.list(0)?.split_first()))
    }),
    Function::new("initial mustInitial", 1, |call| {
        Ok(without_one(call.list(0)?.split_last()))
    }),
    Function::new("append push mustAppend mustPush", 2, |call| {
        Ok(Value::list(
            call.list(0)?.into_iter().chain([call.arguments[1].clone()]),
        ))
    }),
    Function::new("prepend mustPrepend", 2, |call| {
        Ok(Value::list(
            [call.arguments[1].clone()].into_iter().chain(call.list(0)?),
        ))
    }),
    Function::at_least("concat", 0, |call| {
        let items = call.each_from(0, Call::list)?.concat();
        Ok(if items.is_empty() {
            Value::nil_list(ItemType::Any)
        } else {
            Value::list(items)
        })
    }),
    Function::new("reverse mustReverse", 1, |call| {
        Ok(Value::list(call.list(0)?.into_iter().rev()))
    }),
    Function::new("compact mustCompact", 1, |call| {
        Ok(Value::list(
            call.list(0)?.into_iter().filter(|item| !item.is_empty()),
        ))
    }),
    Function::new("uniq mustUniq", 1, unique),
    Function::at_least("without mustWithout", 1, without),
    Function::new("has mustHas", 2, |call| {
        Ok(
            (!call.arguments[1].is_nil() && contains(call, &call.list(1)?, &call.arguments[0])?)
                .into(),
        )
    }),
    Function::at_least("slice mustSlice", 1, slice),
    Function::new("chunk mustChunk", 2, |call| {
        let size = call.count(0)?;
        ensure!(size > 0, "the size must be at least 1");
        Ok(Value::list_of(
            ItemType::List,
            call.list(1)?
                .chunks(size)
                .map(|chunk| Value::list(chunk.to_vec())),
        ))
    }),
    Function::new("toStrings", 1, |call| {
        Value::texts(to_strings(call, &call.arguments[0])?)
    }),
    Function::new("join", 2, |call| {
        let separator = call.text(0)?;
        let texts = to_strings(call, &call.arguments[1])?;
        limits::check_text(separator.len().saturating_mul(texts.len()))?;
        Ok(texts.join(separator).into())
    }),
    Function::new("sortAlpha", 1, sort_alphabetically),
    Function::new("until", 1, |call| {
        let end = call.integer(0)?;
        Ok(Value::list_of(
            ItemType::Int,
            steps(0, end.into(), end.signum())?.map(Value::Int),
        ))
    }),
    Function::new("untilStep", 3, |call| {
        let numbers = steps(call.integer(0)?, call.integer(1)?.into(), call.integer(2)?)?;
        Ok(Value::list_of(ItemType::Int, numbers.map(Value::Int)))
    }),
    Function::at_least("seq", 0, sequence),
];

/// Returns the rest of a list whose first or last item has been split off. An empty list gives Go's
/// nil slice.
fn without_one(parts: Option<(&Value, &[Value])>) -> Value {
    parts.map_or(Value::nil_list(ItemType::Any), |(_, others)| {
        Value::list(others.to_vec())
    })
}

fn contains(call: &Call, items: &[Value], wanted: &Value) -> Result<bool> {
    for item in items {
        if wanted.is_deeply_equal(item, call.work_limit)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn unique(call: &Call) -> Result<Value> {
    let mut kept = Vec::new();
    for item in call.list(0)? {
        if !contains(call, &kept, &item)? {
            kept.push(item);
        }
    }
    Ok(Value::list(kept))
}

fn without(call: &Call) -> Result<Value> {
    let mut kept = Vec::new();
    for item in call.list(0)? {
        if !contains(call, &call.arguments[1..], &item)? {
            kept.push(item);
        }
    }
    Ok(Value::list(kept))
}

fn slice(call: &Call) -> Result<Value> {
    let Value::List(list) = &call.arguments[0] else {
        return Err(call.wrong_type(0, "a list"));
    };
    let items = list.items();
    if items.is_empty() {
        return Ok(Value::Nil);
    }
    let start = call
        .arguments
        .get(1)
        .map_or(Ok(0), |start| to_integer(call, start))?;
    let end = call
        .arguments
        .get(2)
        .map_or(Ok(items.len() as i64), |end| to_integer(call, end))?;
    let range = usize::try_from(start).ok().zip(usize::try_from(end).ok());
    let part = range.and_then(|(start, end)| items.get(start..end));
    let part =
        part.with_context(|| format!("a list of {} has no items {start} to {end}", items.len()))?;
    Ok(Value::list_of(list.item_type, part.to_vec()))
}

/// Formats each item of a list. Items without a value are left out, and anything but a list counts
/// as a list of one.
fn to_strings(call: &Call, value: &Value) -> Result<Vec<String>> {
    let items = if let Value::List(list) = value {
        list.items().clone()
    } else {
        vec![value.clone()]
    };
    call.work_limit.count(items.len())?;
    items
        .iter()
        .filter(|item| !item.is_nil())
        .map(|item| call.print(item))
        .collect()
}

fn sort_alphabetically(call: &Call) -> Result<Value> {
    let argument = &call.arguments[0];
    let Value::List(list) = argument else {
        return Value::texts([call.print(argument)?]);
    };
    let mut texts = to_strings(call, argument)?;
    texts.sort();
    if list.item_type != ItemType::Text {
        return Value::texts(texts);
    }
    // sprig sorts a list of strings in place, so a variable that holds it changes too.
    list.items
        .replace(texts.into_iter().map(Value::from).collect());
    Ok(argument.clone())
}

/// Returns the numbers from `start` up to or down to `end`, without `end`. There are none if `step`
/// leads away from it.
fn steps(start: i64, end: i128, step: i64) -> Result<impl Iterator<Item = i64>> {
    let distance = end - i128::from(start);
    let leads_to_end = step != 0 && distance.signum() == i128::from(step.signum());
    let count = if leads_to_end {
        distance.unsigned_abs().div_ceil(step.unsigned_abs().into())
    } else {
        0
    };
    let count = usize::try_from(count).unwrap_or(usize::MAX);
    limits::check_items(count)?;
    Ok(std::iter::successors(Some(start), move |number| number.checked_add(step)).take(count))
}

/// Like the shell's `seq`, this includes the last number. The result is one string.
fn sequence(call: &Call) -> Result<Value> {
    let (first, step, last) = match call.each_from(0, Call::integer)?[..] {
        [last] => (1, None, last),
        [first, last] => (first, None, last),
        [first, step, last] => (first, Some(step), last),
        _ => return Ok("".into()),
    };
    let direction = if last < first { -1 } else { 1 };
    let numbers = steps(
        first,
        i128::from(last) + i128::from(direction),
        step.unwrap_or(direction),
    )?;
    let texts: Vec<String> = numbers.map(|number| number.to_string()).collect();
    call.work_limit.count(texts.len())?;
    Ok(texts.join(" ").into())
}
