//! sprig's defaults, conditions and questions about types.

use anyhow::bail;

use super::Function;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    Function::at_least("default", 1, |call| {
        Ok(call
            .arguments
            .get(1)
            .filter(|given| !given.is_empty())
            .unwrap_or(&call.arguments[0])
            .clone())
    }),
    Function::new("empty", 1, |call| Ok(call.arguments[0].is_empty().into())),
    Function::at_least("coalesce", 0, |call| {
        Ok(call
            .arguments
            .iter()
            .find(|argument| !argument.is_empty())
            .cloned()
            .unwrap_or(Value::Nil))
    }),
    Function::at_least("all", 0, |call| {
        Ok((!call.arguments.iter().any(Value::is_empty)).into())
    }),
    Function::at_least("any", 0, |call| {
        Ok((!call.arguments.iter().all(Value::is_empty)).into())
    }),
    Function::new("ternary", 3, |call| match call.arguments[2] {
        Value::Bool(condition) => Ok(call.arguments[if condition { 0 } else { 1 }].clone()),
        _ => Err(call.wrong_type(2, "a boolean")),
    }),
    Function::new("fail", 1, |call| bail!("{}", call.text(0)?)),
    Function::new("typeOf", 1, |call| Ok(call.arguments[0].type_name().into())),
    Function::new("typeIs", 2, |call| {
        Ok((call.text(0)? == call.arguments[1].type_name()).into())
    }),
    Function::new("typeIsLike", 2, |call| {
        let expected = call.text(0)?;
        let actual = call.arguments[1].type_name();
        Ok((actual == expected || actual.strip_prefix('*') == Some(expected)).into())
    }),
    Function::new("kindOf", 1, |call| Ok(call.arguments[0].kind_name().into())),
    Function::new("kindIs", 2, |call| {
        Ok((call.text(0)? == call.arguments[1].kind_name()).into())
    }),
    Function::new("deepEqual", 2, |call| {
        Ok(call.arguments[0]
            .is_deeply_equal(&call.arguments[1], call.work_limit)?
            .into())
    }),
];
