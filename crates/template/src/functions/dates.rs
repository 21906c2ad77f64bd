//! sprig's functions that format the current time, or a number of seconds.

use anyhow::{Context, Result, ensure};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};

use super::{Call, Function};
use crate::value::Value;

const ISO_DATE: &str = "2006-01-02";

/// The parts of Go's reference time, with `strftime`'s directive for each. A part comes before any
/// that it starts with.
const LAYOUT_PARTS: [(&str, &str); 28] = [
    ("January", "%B"),
    ("Jan", "%b"),
    ("Monday", "%A"),
    ("Mon", "%a"),
    ("MST", "%Z"),
    ("2006", "%Y"),
    ("_2006", "_%Y"),
    ("__2", "%_j"),
    ("_2", "%e"),
    ("002", "%j"),
    ("01", "%m"),
    ("02", "%d"),
    ("03", "%I"),
    ("04", "%M"),
    ("05", "%S"),
    ("06", "%y"),
    ("15", "%H"),
    ("1", "%-m"),
    ("2", "%-d"),
    ("3", "%-I"),
    ("4", "%-M"),
    ("5", "%-S"),
    ("PM", "%p"),
    ("pm", "%P"),
    ("-0700", "%z"),
    ("-07:00", "%:z"),
    ("Z0700", "%z"),
    ("Z07:00", "%:z"),
];

pub const FUNCTIONS: &[Function] = &[
    Function::new("now", 0, |call| {
        Ok(Value::Time(call.options.now.timestamp()))
    }),
    Function::new("date", 2, |call| {
        format(call.text(0)?, &time(call, 1, "Local")?)
    }),
    Function::new("dateInZone date_in_zone", 3, |call| {
        format(call.text(0)?, &time(call, 1, call.text(2)?)?)
    }),
    Function::new("htmlDate", 1, |call| {
        format(ISO_DATE, &time(call, 0, "Local")?)
    }),
    Function::new("htmlDateInZone", 2, |call| {
        format(ISO_DATE, &time(call, 0, call.text(1)?)?)
    }),
    Function::new("unixEpoch", 1, |call| match call.arguments[0] {
        Value::Time(time) => Ok(time.as_second().to_string().into()),
        _ => Err(call.wrong_type(0, "a time")),
    }),
    Function::new("duration", 1, duration),
];

/// Returns a time argument in `zone`. Any other type is an error here, because sprig would silently
/// use the current time.
fn time(call: &Call, index: usize, zone: &str) -> Result<Zoned> {
    let timestamp = match call.arguments[index] {
        Value::Time(time) => time,
        Value::Int(seconds) | Value::Int64(seconds) => Timestamp::from_second(seconds)?,
        _ => return Err(call.wrong_type(index, "a time, or seconds from `int64`")),
    };
    Ok(timestamp.to_zoned(match zone {
        "Local" => call.options.now.time_zone().clone(),
        "" | "UTC" => TimeZone::UTC,
        _ => TimeZone::get(zone)?,
    }))
}

/// Formats a time by a Go layout, such as `2006-01-02`.
fn format(layout: &str, time: &Zoned) -> Result<Value> {
    let mut output = String::new();
    let mut rest = layout;
    while let Some(character) = rest.chars().next() {
        ensure!(
            !starts_with_unsupported_part(rest),
            "the layout {layout:?} is not supported"
        );
        let is_next = |(part, _): &&(&str, &str)| {
            // `Jan` in `Janet` is plain text.
            let is_word = |after: &str| {
                ["Jan", "Mon"].contains(part) && after.starts_with(char::is_lowercase)
            };
            rest.strip_prefix(part).is_some_and(|after| !is_word(after))
        };
        let Some((part, directive)) = LAYOUT_PARTS.iter().find(is_next) else {
            output.push(character);
            rest = &rest[character.len_utf8()..];
            continue;
        };
        if part.starts_with('Z') && time.offset().is_zero() {
            output.push('Z');
        } else {
            output += &jiff::fmt::strtime::format(directive, time)?;
        }
        rest = &rest[part.len()..];
    }
    Ok(output.into())
}

/// Whether the layout starts with a fraction of a second, or with a zone offset that has seconds or
/// lacks minutes.
fn starts_with_unsupported_part(layout: &str) -> bool {
    let is_fraction = |digit: char| {
        let digits = layout
            .strip_prefix(['.', ','])
            .filter(|digits| digits.starts_with(digit));
        digits.is_some_and(|digits| {
            !digits
                .trim_start_matches(digit)
                .starts_with(|next: char| next.is_ascii_digit())
        })
    };
    let is_odd_offset = layout
        .strip_prefix(['-', 'Z'])
        .and_then(|rest| rest.strip_prefix("07"))
        .is_some_and(|rest| {
            let has_minutes = rest.starts_with("00") || rest.starts_with(":00");
            !has_minutes || rest.starts_with("0000") || rest.starts_with(":00:00")
        });
    is_fraction('0') || is_fraction('9') || is_odd_offset
}

/// Formats seconds as a Go duration, such as `1h0m5s`. For any type but a string or an `int64`,
/// sprig gives `0s`.
fn duration(call: &Call) -> Result<Value> {
    let seconds = match &call.arguments[0] {
        Value::Text(_) => call.text(0)?.parse().unwrap_or(0),
        Value::Int64(seconds) => *seconds,
        _ => 0,
    };
    seconds
        .checked_mul(1_000_000_000)
        .context("a duration is at most 292 years")?;
    let sign = if seconds < 0 { "-" } else { "" };
    let seconds = seconds.abs();
    Ok(match seconds {
        0..60 => format!("{sign}{seconds}s"),
        60..3600 => format!("{sign}{}m{}s", seconds / 60, seconds % 60),
        _ => format!(
            "{sign}{}h{}m{}s",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        ),
    }
    .into())
}
