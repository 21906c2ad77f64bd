//! sprig's functions for strings. As in Go, lengths and positions count bytes.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::{Call, Function};
use crate::value::{ItemType, Map, Value};
use crate::{limits, print};

const ELLIPSIS: &str = "...";

pub const FUNCTIONS: &[Function] = &[
    Function::new("toString", 1, |call| {
        Ok(call.print(&call.arguments[0])?.into())
    }),
    Function::new("trim", 1, |call| Ok(call.text(0)?.trim().into())),
    Function::new("trimAll trimall", 2, |call| {
        let unwanted: HashSet<char> = call.text(0)?.chars().collect();
        Ok(call
            .text(1)?
            .trim_matches(|character| unwanted.contains(&character))
            .into())
    }),
    Function::new("trimPrefix", 2, |call| {
        Ok(call
            .text(1)?
            .strip_prefix(call.text(0)?)
            .unwrap_or(call.text(1)?)
            .into())
    }),
    Function::new("trimSuffix", 2, |call| {
        Ok(call
            .text(1)?
            .strip_suffix(call.text(0)?)
            .unwrap_or(call.text(1)?)
            .into())
    }),
    Function::new("contains", 2, |call| {
        Ok(call.text(1)?.contains(call.text(0)?).into())
    }),
    Function::new("hasPrefix", 2, |call| {
        Ok(call.text(1)?.starts_with(call.text(0)?).into())
    }),
    Function::new("hasSuffix", 2, |call| {
        Ok(call.text(1)?.ends_with(call.text(0)?).into())
    }),
    Function::new("nospace", 1, |call| {
        Ok(ascii(call, 0)?.replace(char::is_whitespace, "").into())
    }),
    Function::new("initials", 1, |call| {
        Ok(ascii(call, 0)?
            .split_whitespace()
            .map(|word| &word[..1])
            .collect::<String>()
            .into())
    }),
    Function::new("repeat", 2, |call| {
        limits::check_text(call.count(0)?.saturating_mul(call.text(1)?.len()))?;
        Ok(call.text(1)?.repeat(call.count(0)?).into())
    }),
    Function::new("replace", 3, |call| {
        Ok(replace(call.text(2)?, call.text(0)?, call.text(1)?)?.into())
    }),
    Function::new("plural", 3, |call| {
        Ok(call.text(if call.integer(2)? == 1 { 0 } else { 1 })?.into())
    }),
    Function::at_least("quote", 0, |call| {
        join_arguments(call, |text| print::quote(&text))
    }),
    Function::at_least("squote", 0, |call| {
        join_arguments(call, |text| format!("'{text}'"))
    }),
    Function::at_least("cat", 0, |call| join_arguments(call, |text| text)),
    Function::new("nindent", 2, |call| {
        limits::check_text(call.count(0)?)?;
        let line_start = format!("\n{}", " ".repeat(call.count(0)?));
        Ok(replace(&format!("\n{}", call.text(1)?), "\n", &line_start)?.into())
    }),
    Function::new("substr", 3, substring),
    Function::new("trunc", 2, truncate),
    Function::new("abbrev", 2, |call| {
        Ok(abbreviate(call.text(1)?, 0, call.integer(0)?)?.into())
    }),
    Function::new("abbrevboth", 3, |call| {
        Ok(abbreviate(call.text(2)?, call.integer(0)?, call.integer(1)?)?.into())
    }),
    Function::new("wrap", 2, |call| {
        Ok(wrap(call.text(1)?, call.integer(0)?, "\n", false)?.into())
    }),
    Function::new("wrapWith", 3, |call| {
        let line_end = Some(call.text(1)?)
            .filter(|line_end| !line_end.is_empty())
            .unwrap_or("\n");
        Ok(wrap(call.text(2)?, call.integer(0)?, line_end, true)?.into())
    }),
    Function::new("splitList", 2, |call| {
        Value::texts(split(call.text(1)?, call.text(0)?, usize::MAX)?)
    }),
    Function::new("split", 2, |call| {
        numbered(split(call.text(1)?, call.text(0)?, usize::MAX)?, call)
    }),
    Function::new("splitn", 3, |call| {
        let max_parts = usize::try_from(call.integer(1)?).unwrap_or(usize::MAX);
        numbered(split(call.text(2)?, call.text(0)?, max_parts)?, call)
    }),
];

/// Returns an ASCII argument, for the functions that sprig applies byte by byte and that would
/// garble any other character.
pub fn ascii<'a>(call: &'a Call, index: usize) -> Result<&'a str> {
    Some(call.text(index)?)
        .filter(|text| text.is_ascii())
        .context("this function is not supported for text that is not ASCII")
}

fn replace(text: &str, old: &str, new: &str) -> Result<String> {
    let growth = text
        .matches(old)
        .count()
        .saturating_mul(new.len().saturating_sub(old.len()));
    limits::check_text(text.len().saturating_add(growth))?;
    Ok(text.replace(old, new))
}

/// Formats the arguments and joins them with spaces. Those without a value are left out.
fn join_arguments(call: &Call, decorate: fn(String) -> String) -> Result<Value> {
    let present = call.arguments.iter().filter(|argument| !argument.is_nil());
    Ok(present
        .map(|argument| call.print(argument).map(decorate))
        .collect::<Result<Vec<_>>>()?
        .join(" ")
        .into())
}

/// The part of `text` between two byte offsets.
fn bytes(text: &str, start: i64, end: i64) -> Result<&str> {
    let range = usize::try_from(start).ok().zip(usize::try_from(end).ok());
    range.and_then(|(start, end)| text.get(start..end)).with_context(|| {
        format!("bytes {start} to {end} are outside a string of {} bytes, or cut a character in two", text.len())
    })
}

fn substring(call: &Call) -> Result<Value> {
    let start = call.integer(0)?;
    let end = call.integer(1)?;
    let text = call.text(2)?;
    let length = text.len() as i64;
    let end = if start >= 0 && !(0..=length).contains(&end) {
        length
    } else {
        end
    };
    Ok(bytes(text, start.max(0), end)?.into())
}

/// Keeps as many bytes of the text as the count says. A negative count keeps the end of the text.
fn truncate(call: &Call) -> Result<Value> {
    let count = call.integer(0)?;
    let text = call.text(1)?;
    let length = text.len() as i64;
    Ok(if count < 0 {
        bytes(text, (length + count).max(0), length)?
    } else {
        bytes(text, 0, count.min(length))?
    }
    .into())
}

/// Shortens the text to `width` bytes, so that the byte at `offset` is still in it.
fn abbreviate(text: &str, offset: i64, width: i64) -> Result<String> {
    let length = text.len() as i64;
    if width < 4 || (offset > 0 && width < 7) || length <= width {
        return Ok(text.to_owned());
    }
    let kept = width - ELLIPSIS.len() as i64;
    let offset = offset.min(length - kept);
    if offset <= 4 {
        Ok(format!("{}{ELLIPSIS}", bytes(text, 0, kept)?))
    } else {
        Ok(format!(
            "{ELLIPSIS}{}",
            abbreviate(bytes(text, offset, length)?, 0, kept)?
        ))
    }
}

/// Wraps the text at `width` bytes. A longer word is split only with `breaks_words`.
fn wrap(text: &str, width: i64, line_end: &str, breaks_words: bool) -> Result<String> {
    let width = usize::try_from(width).unwrap_or(0).max(1);
    let mut wrapped = String::new();
    let mut rest = text;
    while rest.len() > width {
        if let Some(after_space) = rest.strip_prefix(' ') {
            rest = after_space;
            continue;
        }
        let last_space = rest.as_bytes()[..=width]
            .iter()
            .rposition(|byte| *byte == b' ');
        let (line, after_line) = match last_space {
            Some(space) => (&rest[..space], &rest[space + 1..]),
            None if breaks_words => rest
                .split_at_checked(width)
                .context("a line would end within a character")?,
            None if let Some(parts) = rest.split_once(' ') => parts,
            None => break,
        };
        wrapped += line;
        wrapped += line_end;
        limits::check_text(wrapped.len())?;
        rest = after_line;
    }
    Ok(wrapped + rest)
}

/// Splits as Go's `strings.SplitN` does, in which an empty separator splits between characters.
fn split<'a>(text: &'a str, separator: &str, max_parts: usize) -> Result<Vec<&'a str>> {
    let max_parts = max_parts.min(limits::MAX_ITEMS + 1);
    let parts: Vec<&str> = if separator.is_empty() {
        let starts: Vec<usize> = text
            .char_indices()
            .map(|(start, _)| start)
            .take(max_parts)
            .collect();
        let ends = starts.iter().copied().skip(1).chain([text.len()]);
        starts
            .iter()
            .zip(ends)
            .map(|(start, end)| &text[*start..end])
            .collect()
    } else {
        text.splitn(max_parts, separator).collect()
    };
    limits::check_items(parts.len())?;
    Ok(parts)
}

/// Builds a mapping with the keys `_0`, `_1` and so on.
fn numbered(parts: Vec<&str>, call: &Call) -> Result<Value> {
    call.work_limit.count(parts.len())?;
    let entries = parts
        .into_iter()
        .enumerate()
        .map(|(index, part)| (format!("_{index}").into(), part.into()));
    Ok(Value::Map(Map::new(ItemType::Text, entries)))
}
