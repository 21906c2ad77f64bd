//! sprig's functions for mappings. `set`, `unset` and the merges change their first argument in
//! place.

use std::collections::HashSet;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};

use super::{Call, Function};
use crate::limits;
use crate::value::{ItemType, Map, Value};

pub const FUNCTIONS: &[Function] = &[
    Function::at_least("dict", 0, |call| {
        let entry = |pair: &[Value]| {
            Ok((
                call.print(&pair[0])?.into(),
                pair.get(1).cloned().unwrap_or("".into()),
            ))
        };
        Ok(Value::map(
            call.arguments
                .chunks(2)
                .map(entry)
                .collect::<Result<Vec<_>>>()?,
        ))
    }),
    Function::new("get", 2, |call| {
        Ok(call.map(0)?.get(call.text(1)?).unwrap_or("".into()))
    }),
    Function::new("hasKey", 2, |call| {
        Ok(call.map(0)?.get(call.text(1)?).is_some().into())
    }),
    Function::new("set", 3, |call| {
        let map = call.map(0)?;
        ensure!(!map.is_nil, "the mapping is missing");
        map.insert(call.text(1)?.into(), call.arguments[2].clone());
        Ok(call.arguments[0].clone())
    }),
    Function::new("unset", 2, |call| {
        let map = call.map(0)?;
        map.entries.borrow_mut().remove(call.text(1)?);
        Ok(Value::Map(map))
    }),
    Function::at_least("pluck", 1, |call| {
        let key = call.text(0)?;
        Ok(Value::list(
            call.each_from(1, Call::map)?
                .iter()
                .filter_map(|map| map.get(key)),
        ))
    }),
    // Go gives keys and values in a random order, of which the sorted one is as good as any.
    Function::at_least("keys", 0, |call| {
        Value::texts(
            call.each_from(0, entries)?
                .into_iter()
                .flatten()
                .map(|(key, _)| Value::Text(key)),
        )
    }),
    Function::new("values", 1, |call| {
        Ok(Value::list(
            entries(call, 0)?.into_iter().map(|(_, value)| value),
        ))
    }),
    Function::at_least("pick", 1, |call| filter(call, true)),
    Function::at_least("omit", 1, |call| filter(call, false)),
    Function::at_least("dig", 3, dig),
    Function::at_least("merge mustMerge", 1, |call| merge_all(call, false)),
    Function::at_least("mergeOverwrite mustMergeOverwrite", 1, |call| {
        merge_all(call, true)
    }),
    Function::new("deepCopy mustDeepCopy", 1, |call| {
        Ok(deep_copy(call.walked(0)?))
    }),
];

fn entries(call: &Call, index: usize) -> Result<Vec<(Rc<str>, Value)>> {
    let entries = call.map(index)?.to_vec();
    call.work_limit.count(entries.len())?;
    Ok(entries)
}

/// Implements `pick`, which keeps the named keys, and `omit`, which keeps the others.
fn filter(call: &Call, keeps_named_keys: bool) -> Result<Value> {
    let named: HashSet<&str> = call.each_from(1, Call::text)?.into_iter().collect();
    Ok(Value::map(entries(call, 0)?.into_iter().filter(
        |(key, _)| named.contains(&**key) == keeps_named_keys,
    )))
}

/// Looks up a path of keys in nested mappings. The arguments are the keys, a default, and the
/// mapping. The default is only for a key that is missing, not an empty value.
fn dig(call: &Call) -> Result<Value> {
    let default_index = call.arguments.len() - 2;
    let mut value = call.arguments[default_index + 1].clone();
    for index in 0..default_index {
        let key = call.text(index)?;
        let Value::Map(map) = &value else {
            bail!("can't look up {key:?} in {}", value.description())
        };
        let Some(found) = map.get(key) else {
            return Ok(call.arguments[default_index].clone());
        };
        value = found;
    }
    Ok(value)
}

fn merge_all(call: &Call, overwrites: bool) -> Result<Value> {
    let mut target = call.map(0)?;
    for source in call.each_from(1, Call::map)? {
        if target.is_nil && !source.is_nil {
            target = Map::new(ItemType::Any, []);
        }
        merge(call, &target, &source, overwrites, 0)?;
    }
    Ok(Value::Map(target))
}

/// Merges `source` into `target`. Without `overwrites`, the target wins, unless its value is empty:
/// `false`, `0` and `""` are all replaced.
fn merge(call: &Call, target: &Map, source: &Map, overwrites: bool, depth: usize) -> Result<()> {
    limits::check_value_depth(depth)?;
    for (key, new) in source.to_vec() {
        call.work_limit.count(1)?;
        let old = target.get(&key).unwrap_or(Value::Nil);
        let is_replaced = match (&old, &new) {
            (Value::Map(old_map), Value::Map(new_map)) if !old_map.is_nil => {
                merge(call, old_map, new_map, overwrites, depth + 1)?;
                old.is_empty()
            }
            _ => overwrites || (old.is_empty() && !new.is_nil()),
        };
        if is_replaced {
            target.insert(key, new);
        }
    }
    Ok(())
}

fn deep_copy(value: &Value) -> Value {
    match value {
        Value::List(list) if !list.is_nil => {
            Value::list_of(list.item_type, list.items().iter().map(deep_copy))
        }
        Value::Map(map) if !map.is_nil => Value::Map(Map::new(
            map.item_type,
            map.to_vec()
                .into_iter()
                .map(|(key, value)| (key, deep_copy(&value))),
        )),
        _ => value.clone(),
    }
}
