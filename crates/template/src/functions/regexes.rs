//! sprig's regular expressions, which have the syntax of Go's `regexp`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use regex::{Captures, Regex};

use super::{Call, Function};
use crate::limits;
use crate::value::{ItemType, Value};

/// How many steps of the work limit it costs to compile a pattern, which takes far longer than any
/// other step.
const STEPS_TO_COMPILE: usize = 200;

pub const FUNCTIONS: &[Function] = &[
    Function::new("regexMatch mustRegexMatch", 2, |call| {
        Ok(compile(call)?.is_match(call.text(1)?).into())
    }),
    Function::new("regexFind mustRegexFind", 2, |call| {
        Ok(compile(call)?
            .find(call.text(1)?)
            .map_or("", |found| found.as_str())
            .into())
    }),
    Function::new("regexFindAll mustRegexFindAll", 3, |call| {
        let regex = compile(call)?;
        let found = Value::texts(
            regex
                .find_iter(call.text(1)?)
                .take(max_results(call)?)
                .map(|found| found.as_str()),
        )?;
        Ok(if found.is_empty() {
            Value::nil_list(ItemType::Text)
        } else {
            found
        })
    }),
    Function::new("regexReplaceAll mustRegexReplaceAll", 3, |call| {
        replace_all(call, true)
    }),
    Function::new(
        "regexReplaceAllLiteral mustRegexReplaceAllLiteral",
        3,
        |call| replace_all(call, false),
    ),
    Function::new("regexSplit mustRegexSplit", 3, split),
    Function::new("regexQuoteMeta", 1, |call| {
        let mut quoted = String::new();
        for character in call.text(0)?.chars() {
            if r"\.+*?()|[]{}^$".contains(character) {
                quoted.push('\\');
            }
            quoted.push(character);
        }
        Ok(quoted.into())
    }),
];

/// Reads the count in the third argument. A negative count means no limit.
fn max_results(call: &Call) -> Result<usize> {
    Ok(usize::try_from(call.integer(2)?).unwrap_or(usize::MAX))
}

/// Replaces each match in the second argument with the third. With `expands_groups`, `$1` and the
/// like in the replacement stand for groups.
fn replace_all(call: &Call, expands_groups: bool) -> Result<Value> {
    let text = call.text(1)?;
    let mut output = String::new();
    let mut copied_to = 0;
    for captures in compile(call)?.captures_iter(text) {
        call.work_limit.count(1)?;
        output += &text[copied_to..captures.get_match().start()];
        copied_to = captures.get_match().end();
        if expands_groups {
            expand(call.text(2)?, &captures, &mut output)?;
        } else {
            output += call.text(2)?;
        }
        limits::check_text(output.len())?;
    }
    Ok((output + &text[copied_to..]).into())
}

/// Replaces `$1`, `${1}`, `$name` and `$$`. A name is as long as possible, so `$1x` is the group
/// `1x`, which is empty.
fn expand(replacement: &str, captures: &Captures, output: &mut String) -> Result<()> {
    let mut rest = replacement;
    while let Some((text, reference)) = rest.split_once('$') {
        *output += text;
        let in_braces = reference.strip_prefix('{');
        let name_start = in_braces.unwrap_or(reference);
        let after_name =
            name_start.trim_start_matches(|next: char| next.is_alphanumeric() || next == '_');
        let name = &name_start[..name_start.len() - after_name.len()];
        let after_reference = if in_braces.is_some() {
            after_name.strip_prefix('}')
        } else {
            Some(after_name)
        };
        match after_reference.filter(|_| !name.is_empty()) {
            Some(after_reference) => {
                let number = name
                    .parse::<usize>()
                    .ok()
                    .filter(|number| number.to_string() == name);
                let group =
                    number.map_or_else(|| captures.name(name), |number| captures.get(number));
                *output += group.map_or("", |group| group.as_str());
                limits::check_text(output.len())?;
                rest = after_reference;
            }
            None => {
                output.push('$');
                rest = reference.strip_prefix('$').unwrap_or(reference);
            }
        }
    }
    *output += rest;
    Ok(())
}

/// Splits the second argument at each match. An empty match at the start or the end of the text
/// makes no empty part.
fn split(call: &Call) -> Result<Value> {
    let regex = compile(call)?;
    let text = call.text(1)?;
    let max_parts = max_results(call)?.min(limits::MAX_ITEMS + 1);
    if max_parts == 0 {
        return Ok(Value::nil_list(ItemType::Text));
    }
    if text.is_empty() && !call.text(0)?.is_empty() {
        return Value::texts([""]);
    }
    let mut parts = Vec::new();
    let mut last_match = 0..0;
    for found in regex.find_iter(text) {
        if parts.len() + 1 == max_parts {
            break;
        }
        if found.end() != 0 {
            parts.push(&text[last_match.end..found.start()]);
        }
        last_match = found.range();
    }
    if last_match.start != text.len() {
        parts.push(&text[last_match.end..]);
    }
    Value::texts(parts)
}

/// Compiles the first argument.
fn compile(call: &Call) -> Result<Regex> {
    let pattern = call.text(0)?;
    call.work_limit.count(STEPS_TO_COMPILE + pattern.len())?;
    Regex::new(&translate(pattern)?).map_err(|error| {
        // The lines before the last one show the translated pattern, which the user did not write.
        let cause = error.to_string();
        let cause = cause
            .lines()
            .last()
            .unwrap_or_default()
            .trim_start_matches("error: ");
        anyhow!("the regular expression is invalid or not supported: {cause}")
    })
}

/// Rewrites what the `regex` crate reads differently from Go. In Go, `\d`, `\s`, `\w` and `\b` know
/// only ASCII, a brace that starts no repetition is a plain character, and a class has no nested
/// classes and no set operations.
fn translate(pattern: &str) -> Result<String> {
    let mut output = String::new();
    let mut rest = pattern;
    while let Some(character) = take_character(&mut rest) {
        match character {
            '\\' => output += &translate_escape(&mut rest)?,
            '[' => translate_class(&mut rest, &mut output)?,
            '{' if !starts_repetition(rest) => output += r"\{",
            _ => output.push(character),
        }
    }
    Ok(output)
}

fn take_character(rest: &mut &str) -> Option<char> {
    let character = rest.chars().next()?;
    *rest = &rest[character.len_utf8()..];
    Some(character)
}

fn starts_repetition(after_brace: &str) -> bool {
    let after_counts =
        after_brace.trim_start_matches(|next: char| next.is_ascii_digit() || next == ',');
    let counts = &after_brace[..after_brace.len() - after_counts.len()];
    let is_count = |count: &str| {
        count
            .parse::<u32>()
            .is_ok_and(|number| number.to_string() == count)
    };
    let (min, max) = counts.split_once(',').unwrap_or((counts, ""));
    after_counts.starts_with('}') && is_count(min) && (max.is_empty() || is_count(max))
}

/// Translates what follows a backslash.
fn translate_escape(rest: &mut &str) -> Result<String> {
    let letter = take_character(rest).context("the regular expression ends in a backslash")?;
    Ok(match letter {
        'd' => "[0-9]".into(),
        'D' => "[^0-9]".into(),
        's' => r"[\t\n\f\r ]".into(),
        'S' => r"[^\t\n\f\r ]".into(),
        'w' => "[0-9A-Za-z_]".into(),
        'W' => "[^0-9A-Za-z_]".into(),
        'b' | 'B' => format!(r"(?-u:\{letter})"),
        'Q' => {
            let (literal, after_literal) = rest.split_once(r"\E").unwrap_or((rest, ""));
            *rest = after_literal;
            regex::escape(literal)
        }
        'p' | 'P' | 'x' if rest.starts_with('{') => {
            let (argument, after_argument) = rest
                .split_once('}')
                .context("a { in the regular expression is not closed")?;
            *rest = after_argument;
            format!(r"\{letter}{argument}}}")
        }
        _ if letter.is_ascii_alphanumeric() => format!(r"\{letter}"),
        _ => regex::escape(&letter.to_string()),
    })
}

/// Translates what follows a `[`, up to the end of that class.
fn translate_class(rest: &mut &str, output: &mut String) -> Result<()> {
    output.push('[');
    if rest.starts_with('^') {
        output.extend(take_character(rest));
    }
    let mut is_first = true;
    while std::mem::take(&mut is_first) || !rest.starts_with(']') {
        if let Some((name, after_name)) = rest
            .strip_prefix("[:")
            .and_then(|named| named.split_once(":]"))
        {
            ensure!(
                name.trim_start_matches('^').chars().all(char::is_lowercase),
                "[:{name}:] is not a class"
            );
            *output += &format!("[:{name}:]");
            *rest = after_name;
            continue;
        }
        let member = translate_class_member(rest)?;
        *output += &member;
        let is_class = member.starts_with('[') || member.to_lowercase().starts_with(r"\p");
        if !is_class && rest.starts_with('-') && !rest.starts_with("-]") {
            output.extend(take_character(rest));
            *output += &translate_class_member(rest)?;
        }
    }
    output.extend(take_character(rest));
    Ok(())
}

fn translate_class_member(rest: &mut &str) -> Result<String> {
    match take_character(rest) {
        None => bail!("a [ in the regular expression is not closed"),
        Some('\\') => translate_escape(rest),
        Some(character) => Ok(regex::escape(&character.to_string())),
    }
}
