//! Go's `fmt.Sprintf`. Where Go writes a complaint such as `%!d(string=a)` into the output, this
//! fails instead.

use anyhow::{Context, Result, bail, ensure};
use data_encoding::{HEXLOWER, HEXUPPER};
use windlass_hint::hinted;

use crate::limits::{self, WorkLimit};
use crate::print;
use crate::value::Value;

/// The limit for a width or a precision. Rust's formatting accepts none above 65535.
const MAX_WIDTH: usize = 60_000;

/// One directive, such as `%-8.3f`.
#[derive(Default)]
struct Directive {
    flags: String,
    width: usize,
    precision: Option<usize>,
    verb: char,
}

pub fn printf(format: &str, arguments: &[Value], work_limit: &WorkLimit) -> Result<String> {
    let mut reader = FormatReader {
        rest: format,
        arguments,
        next_argument: 0,
        is_reordered: false,
    };
    let mut output = String::new();
    while let Some((text, rest)) = reader.rest.split_once('%') {
        output += text;
        reader.rest = rest;
        let directive = reader.directive()?;
        if directive.verb == '%' {
            output.push('%');
            continue;
        }
        let argument = reader.argument()?;
        argument.count_traversal(work_limit)?;
        directive.write(argument, &mut output)?;
    }
    ensure!(
        reader.is_reordered || reader.next_argument == arguments.len(),
        "the format uses {} of its {} arguments",
        reader.next_argument,
        arguments.len()
    );
    Ok(output + reader.rest)
}

/// Formats a value with `%v`. The caller must have called [`Value::count_traversal`] on it.
pub fn format_plainly(value: &Value) -> Result<String> {
    let mut output = String::new();
    Directive {
        verb: 'v',
        ..Directive::default()
    }
    .write(value, &mut output)?;
    Ok(output)
}

struct FormatReader<'a> {
    rest: &'a str,
    arguments: &'a [Value],
    next_argument: usize,
    /// Whether the format names an argument by its number, and so need not use every argument.
    is_reordered: bool,
}

impl<'a> FormatReader<'a> {
    /// Reads what follows a `%`.
    fn directive(&mut self) -> Result<Directive> {
        let mut flags = self.take_while(|next| "+-# 0".contains(next)).to_owned();
        let width = self.number()?.unwrap_or(0);
        if width < 0 {
            flags.push('-');
        }
        let mut precision = None;
        if let Some(rest) = self.rest.strip_prefix('.') {
            self.rest = rest;
            precision = Some(
                usize::try_from(self.number()?.unwrap_or(0))
                    .ok()
                    .context("a precision is negative")?,
            );
        }
        self.argument_number()?;
        let verb = self
            .rest
            .chars()
            .next()
            .context("the format ends in the middle of a % directive")?;
        self.rest = &self.rest[verb.len_utf8()..];
        let width = width.unsigned_abs() as usize;
        ensure!(
            width.max(precision.unwrap_or(0)) <= MAX_WIDTH,
            "a width or precision is over the limit of {MAX_WIDTH}"
        );
        Ok(Directive {
            flags,
            width,
            precision,
            verb,
        })
    }

    /// Reads a width or a precision, which is digits, or `*` for the next argument.
    fn number(&mut self) -> Result<Option<i64>> {
        self.argument_number()?;
        if let Some(rest) = self.rest.strip_prefix('*') {
            self.rest = rest;
            return self
                .argument()?
                .as_integer()
                .context("the argument for * must be a whole number")
                .map(Some);
        }
        let digits = self.take_while(|next| next.is_ascii_digit());
        Ok((!digits.is_empty()).then(|| digits.parse().unwrap_or(i64::MAX)))
    }

    /// Reads `[2]`, if that comes next.
    fn argument_number(&mut self) -> Result<()> {
        if let Some((number, rest)) = self
            .rest
            .strip_prefix('[')
            .and_then(|rest| rest.split_once(']'))
        {
            let index = number
                .parse::<usize>()
                .ok()
                .and_then(|number| number.checked_sub(1));
            self.next_argument = index.context("arguments are numbered from [1]")?;
            self.is_reordered = true;
            self.rest = rest;
        }
        Ok(())
    }

    fn argument(&mut self) -> Result<&'a Value> {
        let argument = self
            .arguments
            .get(self.next_argument)
            .context("the format needs more arguments")?;
        self.next_argument += 1;
        Ok(argument)
    }

    fn take_while(&mut self, is_wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(
            self.rest
                .find(|next| !is_wanted(next))
                .unwrap_or(self.rest.len()),
        );
        self.rest = rest;
        taken
    }
}

impl Directive {
    fn has(&self, flag: char) -> bool {
        self.flags.contains(flag)
    }

    /// Appends a formatted value to `output`. A list or a mapping applies the directive to each of
    /// its parts.
    fn write(&self, value: &Value, output: &mut String) -> Result<()> {
        ensure!(!self.has('#'), "the flag # is not supported");
        match value {
            _ if self.verb == 'T' && !value.is_nil() => {
                *output += &self.padded("", self.truncated(&value.type_name()))
            }
            Value::List(list) => {
                output.push('[');
                for (index, item) in list.items().iter().enumerate() {
                    *output += if index == 0 { "" } else { " " };
                    self.write_part(item, output)?;
                }
                output.push(']');
            }
            Value::Map(map) => {
                *output += "map[";
                for (index, (key, entry)) in map.to_vec().into_iter().enumerate() {
                    *output += if index == 0 { "" } else { " " };
                    self.write(&Value::Text(key), output)?;
                    output.push(':');
                    self.write_part(&entry, output)?;
                }
                output.push(']');
            }
            _ => *output += &self.scalar(value)?,
        }
        limits::check_text(output.len())
    }

    fn write_part(&self, part: &Value, output: &mut String) -> Result<()> {
        if part.is_nil() {
            *output += "<nil>";
            return Ok(());
        }
        self.write(part, output)
    }

    fn scalar(&self, value: &Value) -> Result<String> {
        Ok(match (value, self.verb) {
            (Value::Nil, 'v' | 'T') => self.padded("", "<nil>"),
            (Value::Bool(flag), 'v' | 't') => self.padded("", &flag.to_string()),
            (Value::Text(text), 'v' | 's') => self.padded("", self.truncated(text)),
            (Value::Text(text), 'q') if !self.has('+') => {
                self.padded("", &print::quote(self.truncated(text)))
            }
            (Value::Text(text), 'x' | 'X') if !self.has(' ') => {
                let bytes = &text.as_bytes()[..self
                    .precision
                    .map_or(text.len(), |limit| limit.min(text.len()))];
                self.padded(
                    "",
                    &if self.verb == 'x' {
                        HEXLOWER.encode(bytes)
                    } else {
                        HEXUPPER.encode(bytes)
                    },
                )
            }
            (Value::Version(version), 'v' | 's' | 'q') => {
                self.scalar(&version.to_string().into())?
            }
            (Value::Time(_), _) => {
                bail!(hinted(
                    "printing a time is not supported",
                    "format it with `date`"
                ))
            }
            (
                Value::Int(number) | Value::Int64(number),
                'v' | 'd' | 'b' | 'o' | 'x' | 'X' | 'c',
            ) => self.integer(*number),
            (Value::Float(number), 'v' | 'e' | 'E' | 'f' | 'F' | 'g' | 'G') => self.float(*number),
            (Value::Float(_), 'd' | 'o' | 'c') if let Some(number) = value.as_integer() => {
                self.integer(number)
            }
            (_, verb) => bail!(
                "%{}{verb} is not supported for a value of type {}",
                self.flags,
                value.type_name()
            ),
        })
    }

    fn integer(&self, number: i64) -> String {
        let magnitude = number.unsigned_abs();
        let digits = match self.verb {
            'c' => {
                let character = u32::try_from(number).ok().and_then(char::from_u32);
                return self.padded(
                    "",
                    &character.unwrap_or(char::REPLACEMENT_CHARACTER).to_string(),
                );
            }
            _ if number == 0 && self.precision == Some(0) => return " ".repeat(self.width),
            'b' => format!("{magnitude:b}"),
            'o' => format!("{magnitude:o}"),
            'x' => format!("{magnitude:x}"),
            'X' => format!("{magnitude:X}"),
            _ => magnitude.to_string(),
        };
        let sign = self.sign(number < 0);
        match self.precision {
            Some(precision) => self.padded_with_spaces(&format!("{sign}{digits:0>precision$}")),
            None => self.padded(sign, &digits),
        }
    }

    fn float(&self, number: f64) -> String {
        let magnitude = number.abs();
        let decimals = self.precision.unwrap_or(6);
        let digits = match self.verb {
            'f' | 'F' => format!("{magnitude:.decimals$}"),
            'e' | 'E' => print::scientific(magnitude, Some(decimals)),
            _ => print::general(magnitude, self.precision),
        };
        let digits = if self.verb.is_uppercase() {
            digits.to_uppercase()
        } else {
            digits
        };
        self.padded(self.sign(number.is_sign_negative()), &digits)
    }

    fn sign(&self, is_negative: bool) -> &'static str {
        if is_negative {
            "-"
        } else if self.has('+') && self.verb != 'v' {
            "+"
        } else if self.has(' ') {
            " "
        } else {
            ""
        }
    }

    fn truncated<'a>(&self, text: &'a str) -> &'a str {
        self.precision
            .and_then(|limit| text.char_indices().nth(limit))
            .map_or(text, |(end, _)| &text[..end])
    }

    /// Pads to the directive's width. Zeros are put between the sign and the digits.
    fn padded(&self, sign: &str, text: &str) -> String {
        if self.has('0') && !self.has('-') {
            format!(
                "{sign}{text:0>width$}",
                width = self.width.saturating_sub(sign.len())
            )
        } else {
            self.padded_with_spaces(&format!("{sign}{text}"))
        }
    }

    fn padded_with_spaces(&self, text: &str) -> String {
        let width = self.width;
        if self.has('-') {
            format!("{text:<width$}")
        } else {
            format!("{text:>width$}")
        }
    }
}
