//! Go's literals for numbers, strings and characters.

use std::str::Chars;

use anyhow::{Context, Result, bail};
use windlass_hint::{ContextWithHint, Hinted, hinted};
use windlass_spec::yaml::go::{parse_float, parse_integer};

use crate::value::Value;

/// Parses an integer in any of Go's bases, which may have `_` between its digits.
pub fn integer(text: &str) -> Option<i64> {
    let has_stray_underscore = text
        .trim_start_matches(['+', '-'])
        .split('_')
        .any(str::is_empty);
    parse_integer(&text.replace('_', "")).filter(|_| !has_stray_underscore)
}

pub fn number(text: &str) -> Option<Value> {
    if let Some(integer) = integer(text) {
        return Some(Value::Int(integer));
    }
    let float = parse_float(text);
    float
        .filter(|float| float.is_finite() && text.contains(['.', 'e', 'E']))
        .map(Value::Float)
}

/// Reads a string or a character up to its closing `quote`. Returns its value, and the text after
/// that quote.
pub fn quoted(text: &str, quote: char) -> Result<(String, &str)> {
    let mut characters = text.chars();
    let mut bytes = Vec::new();
    loop {
        let character = match characters.next() {
            None | Some('\n') => bail!("a {quote} is not closed on its line"),
            Some(character) if character == quote => break,
            Some('\\') => match escape(&mut characters, quote).context_with_hint(unknown_escape)? {
                Escaped::Character(character) => character,
                Escaped::Byte(byte) => {
                    bytes.push(byte);
                    continue;
                }
            },
            Some(character) => character,
        };
        bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
    }
    let value = String::from_utf8(bytes)
        .ok()
        .context("a string that is not UTF-8 is not supported")?;
    Ok((value, characters.as_str()))
}

fn unknown_escape() -> Hinted {
    hinted(
        "a string has an unknown escape",
        "write a backslash as \\\\, or put the string in backquotes",
    )
}

enum Escaped {
    Character(char),
    Byte(u8),
}

/// Reads what follows a backslash.
fn escape(characters: &mut Chars, quote: char) -> Option<Escaped> {
    let first = characters.next()?;
    let mut digits = |count: usize, radix: u32| {
        (0..count).try_fold(0, |number, _| {
            Some(number * radix + characters.next()?.to_digit(radix)?)
        })
    };
    Some(Escaped::Character(match first {
        'a' => '\x07',
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'v' => '\x0b',
        'u' => char::from_u32(digits(4, 16)?)?,
        'U' => char::from_u32(digits(8, 16)?)?,
        'x' => return u8::try_from(digits(2, 16)?).ok().map(Escaped::Byte),
        '0'..='7' => {
            return u8::try_from(first.to_digit(8)? * 64 + digits(2, 8)?)
                .ok()
                .map(Escaped::Byte);
        }
        _ if first == '\\' || first == quote => first,
        _ => return None,
    }))
}
