//! sprig's functions for paths, URLs and environment variables.

use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::Regex;

use super::{Call, Function};
use crate::limits;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    Function::new("base osBase", 1, |call| Ok(base(call.text(0)?).into())),
    Function::new("dir osDir", 1, |call| {
        Ok(clean(call.text(0)?.trim_end_matches(|last| last != '/')).into())
    }),
    Function::new("clean osClean", 1, |call| Ok(clean(call.text(0)?).into())),
    Function::new("ext osExt", 1, |call| {
        let file = call.text(0)?.rsplit('/').next().unwrap_or_default();
        Ok(file.rfind('.').map_or("", |dot| &file[dot..]).into())
    }),
    Function::new("isAbs osIsAbs", 1, |call| {
        Ok(call.text(0)?.starts_with('/').into())
    }),
    Function::new("urlParse", 1, parse_url),
    Function::new("env", 1, |call| Ok(variable(call, call.text(0)?).into())),
    Function::new("expandenv", 1, expand_variables),
];

fn base(path: &str) -> &str {
    path.rsplit('/')
        .find(|part| !part.is_empty())
        .unwrap_or(if path.is_empty() { "." } else { "/" })
}

/// Returns the shortest equivalent path, judged by its text alone.
fn clean(path: &str) -> String {
    let root = if path.starts_with('/') { "/" } else { "" };
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." if parts.last().is_some_and(|last| *last != "..") => {
                parts.pop();
            }
            ".." if !root.is_empty() => {}
            _ => parts.push(part),
        }
    }
    if root.is_empty() && parts.is_empty() {
        ".".into()
    } else {
        format!("{root}{}", parts.join("/"))
    }
}

/// Splits a URL into a mapping of its parts. The `url` crate is of no use here, because it
/// normalises hosts, ports and paths, which Go leaves as they are.
fn parse_url(call: &Call) -> Result<Value> {
    static URL: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = concat!(
            r"^(?<scheme>[a-z][a-z0-9+.-]*)://(?:(?<userinfo>[[:word:].~-]+(?::[[:word:].~-]*)?)@)?",
            r"(?<host>(?<hostname>[[:word:].~-]*)(?::[0-9]*)?)",
            r"(?<path>/[^%?#[:cntrl:]]*)?(?:\?(?<query>[^#[:cntrl:]]*))?(?:#(?<fragment>[^%]*))?$"
        );
        Regex::new(pattern).expect("the pattern is valid")
    });
    let parts = URL
        .captures(call.text(0)?)
        .context("only URLs like scheme://host/path, without % escapes, are supported")?;
    let keys = [
        "scheme", "userinfo", "host", "hostname", "path", "query", "fragment", "opaque",
    ];
    Ok(Value::map(keys.map(|key| {
        (
            key.into(),
            parts.name(key).map_or("", |part| part.as_str()).into(),
        )
    })))
}

/// The value of an environment variable, or the empty string.
fn variable<'a>(call: &'a Call, name: &str) -> &'a str {
    call.options
        .environment
        .get(name)
        .map_or("", String::as_str)
}

/// Replaces `$NAME` and `${NAME}`. As in a shell, a digit or one of a few signs is a name by
/// itself.
fn expand_variables(call: &Call) -> Result<Value> {
    static REFERENCE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\$(?:\{([^}]*)\}|\{|([0-9*#$@!?-]|[[:word:]]+))")
            .expect("the pattern is valid")
    });
    let text = call.text(0)?;
    let mut output = String::new();
    let mut copied_to = 0;
    for reference in REFERENCE.captures_iter(text) {
        output += &text[copied_to..reference.get_match().start()];
        output += reference
            .get(1)
            .or(reference.get(2))
            .map_or("", |name| variable(call, name.as_str()));
        limits::check_text(output.len())?;
        copied_to = reference.get_match().end();
    }
    Ok((output + &text[copied_to..]).into())
}
