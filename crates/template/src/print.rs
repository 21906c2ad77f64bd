//! How Go prints values, floats and quoted strings.

use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;

use crate::limits::WorkLimit;
use crate::printf;
use crate::value::Value;

/// Formats a value as Go's `%v` does.
pub fn to_text(value: &Value, work_limit: &WorkLimit) -> Result<String> {
    value.count_traversal(work_limit)?;
    printf::format_plainly(value)
}

/// Formats a number as Go's `%e` does. Without a precision it uses the fewest digits that identify
/// the number.
pub fn scientific(number: f64, precision: Option<usize>) -> String {
    let (digits, exponent) = digits_and_exponent(number, precision);
    format!("{digits}e{exponent:+03}")
}

/// Formats a number as Go's `%g` does, which is also how a `float64` prints by default: 999999, but
/// 1e+06.
pub fn general(number: f64, precision: Option<usize>) -> String {
    let precision = precision.map(|significant_digits| significant_digits.max(1));
    let (digits, exponent) = digits_and_exponent(
        number,
        precision.map(|significant_digits| significant_digits - 1),
    );
    let digits = without_trailing_zeros(&digits);
    if exponent < -4 || exponent >= precision.unwrap_or(6) as i64 {
        return format!("{digits}e{exponent:+03}");
    }
    match precision {
        None => number.to_string(),
        Some(precision) => {
            let decimals = (precision as i64 - 1 - exponent) as usize;
            without_trailing_zeros(&format!("{number:.decimals$}")).to_owned()
        }
    }
}

fn without_trailing_zeros(digits: &str) -> &str {
    if digits.contains('.') {
        digits.trim_end_matches('0').trim_end_matches('.')
    } else {
        digits
    }
}

/// Splits a number's scientific notation into its two parts: 1250 gives `1.25` and 3.
pub fn digits_and_exponent(number: f64, precision: Option<usize>) -> (String, i64) {
    let text = precision.map_or_else(
        || format!("{number:e}"),
        |precision| format!("{number:.precision$e}"),
    );
    let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
    (digits.to_owned(), exponent.parse().unwrap_or(0))
}

/// Quotes a string as Go's `strconv.Quote` does.
pub fn quote(text: &str) -> String {
    static NEEDS_ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"["\\]|[^ \pL\pM\pN\pP\pS]"#).expect("the pattern is valid"));
    let escaped = NEEDS_ESCAPE.replace_all(text, |found: &regex::Captures| {
        let character = found[0].chars().next().unwrap_or_default();
        match character {
            '"' | '\\' => format!("\\{character}"),
            '\x07' => r"\a".into(),
            '\x08' => r"\b".into(),
            '\x0c' => r"\f".into(),
            '\n' => r"\n".into(),
            '\r' => r"\r".into(),
            '\t' => r"\t".into(),
            '\x0b' => r"\v".into(),
            '\0'..='\x7f' => format!("\\x{:02x}", u32::from(character)),
            '\u{80}'..='\u{ffff}' => format!("\\u{:04x}", u32::from(character)),
            _ => format!("\\U{:08x}", u32::from(character)),
        }
    });
    format!("\"{escaped}\"")
}
