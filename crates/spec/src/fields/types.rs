//! The types of fields, and the ways in which people write their values.

use std::time::Duration;

use serde_json::Value;

use crate::yaml::scalar_text;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Type {
    Text,
    Boolean,
    /// A whole number that is not negative.
    Count,
    Integer,
    Number,
    /// A Kubernetes quantity, or a percentage.
    Amount,
    Duration,
    /// A list of strings.
    Texts,
    /// A mapping to strings.
    Map,
    /// A mapping to booleans, such as feature gates.
    Gates,
    /// A mapping to lists of strings.
    Lists,
    /// A mapping from command-line flags to a string or a list of strings.
    Arguments,
    /// A mapping whose keys are fields in the field tables.
    Section,
    /// A list of sections.
    Sections,
    Anything,
}

/// Each type, with its name in the field tables and its description for messages.
const NAMES: [(Type, &str, &str); 15] = [
    (Type::Text, "text", "a string"),
    (Type::Boolean, "flag", "true or false"),
    (Type::Count, "count", "a whole number, 0 or more"),
    (Type::Integer, "integer", "a whole number"),
    (Type::Number, "number", "a number"),
    (Type::Amount, "amount", "an amount such as 100m or 2Gi"),
    (
        Type::Duration,
        "duration",
        "a duration such as 90s or 1h30m",
    ),
    (Type::Texts, "texts", "a list of strings"),
    (Type::Map, "map", "a mapping of strings"),
    (Type::Gates, "gates", "a mapping to true or false"),
    (Type::Lists, "lists", "a mapping to lists of strings"),
    (
        Type::Arguments,
        "arguments",
        "a mapping from flags to their values",
    ),
    (Type::Section, "section", "a mapping"),
    (Type::Sections, "sections", "a list of mappings"),
    (Type::Anything, "anything", "anything"),
];

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        NAMES
            .iter()
            .find(|(_, known, _)| *known == name)
            .map(|(kind, ..)| *kind)
    }

    /// The type's name in the field tables, which the JSON Schema publishes too.
    pub fn name(self) -> &'static str {
        NAMES
            .iter()
            .find(|(kind, ..)| *kind == self)
            .map_or("", |(_, name, _)| name)
    }

    pub fn describe(self) -> &'static str {
        NAMES
            .iter()
            .find(|(kind, ..)| *kind == self)
            .map_or("", |(.., description)| description)
    }

    /// The type of a mapping's values, if the operator chooses its keys.
    pub fn entry(self) -> Option<Self> {
        match self {
            Self::Map | Self::Arguments => Some(Self::Text),
            Self::Gates => Some(Self::Boolean),
            Self::Lists => Some(Self::Texts),
            _ => None,
        }
    }

    /// The type of a list's items.
    pub fn item(self) -> Option<Self> {
        match self {
            Self::Texts => Some(Self::Text),
            Self::Sections => Some(Self::Section),
            _ => None,
        }
    }

    /// Converts a scalar to this type. Returns `None` if it is not a valid value of the type.
    pub fn read(self, value: &Value) -> Option<Value> {
        let text = scalar_text(value)?;
        match self {
            Self::Text => Some(text.into()),
            Self::Boolean => as_boolean(value).map(Value::from),
            Self::Count => as_integer(value)
                .filter(|number| u32::try_from(*number).is_ok())
                .map(Value::from),
            Self::Integer => as_integer(value).map(Value::from),
            Self::Number => parse_amount(&text).map(|number| number.to_string().into()),
            Self::Amount => {
                parse_amount(text.strip_suffix('%').unwrap_or(&text)).map(|_| text.into())
            }
            Self::Duration => parse_duration(&text).map(|_| text.into()),
            _ => None,
        }
    }
}

/// Reads a boolean. kOps reads YAML 1.1, in which `yes` and `off` are booleans too.
pub(crate) fn as_boolean(value: &Value) -> Option<bool> {
    match scalar_text(value)?.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// Reads a whole number. A leading zero as in `010` is refused, because YAML 1.1 reads that as 8
/// and YAML 1.2 as 10.
pub(crate) fn as_integer(value: &Value) -> Option<i64> {
    let text = scalar_text(value)?;
    text.parse()
        .ok()
        .filter(|number: &i64| number.to_string() == text)
}

/// Reads a Kubernetes quantity that is not negative, such as `250m`, `2Gi` or `1e3`.
///
/// The crate kube_quantity is not used here, because it reads a bare `Mi` as 0 and rounds
/// differently (`9m` is 0.009000000000000001). The result ends up in flags, so different rounding
/// would mark running nodes as needing an update.
pub fn parse_amount(text: &str) -> Option<f64> {
    const FRACTIONS: [&str; 4] = ["", "m", "u", "n"];
    const DECIMAL: [&str; 7] = ["", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let number = number.parse::<f64>().ok()?;
    let factor = |base: f64, suffixes: &[&str]| {
        let power = suffixes.iter().position(|known| *known == suffix)?;
        Some(base.powi(power as i32))
    };
    let amount = match factor(1000.0, &FRACTIONS) {
        Some(divisor) => number / divisor,
        None => number * factor(1000.0, &DECIMAL).or(factor(1024.0, &BINARY))?,
    };
    (amount.is_finite() && amount >= 0.0).then_some(amount)
}

/// Parses a duration in Go's syntax, such as `1h30m`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let units = [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("µs", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("m", 60.0),
        ("h", 3600.0),
    ];
    let mut rest = if text == "0" { "0s" } else { text };
    let mut seconds = 0.0;
    loop {
        let (number, after) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '.')?);
        let (unit, factor) = units.iter().find(|(unit, _)| after.starts_with(unit))?;
        seconds += number.parse::<f64>().ok()? * factor;
        rest = &after[unit.len()..];
        if rest.is_empty() {
            return Duration::try_from_secs_f64(seconds).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_and_durations_read_as_in_kubernetes() {
        for (text, amount) in [
            ("2500m", Some(2.5)),
            ("2Ki", Some(2048.0)),
            ("1e3", Some(1e3)),
            ("1E3", Some(1e3)),
            ("12e-1", Some(1.2)),
            ("9m", Some(0.009)),
            ("5u", Some(5e-6)),
            ("250n", Some(250e-9)),
            ("1P", Some(1e15)),
            ("2E", Some(2e18)),
            ("1Pi", Some((1u64 << 50) as f64)),
            ("1Ei", Some((1u64 << 60) as f64)),
            ("Mi", None),
            ("-1", None),
            ("1e308E", None),
            ("2GB", None),
            ("inf", None),
        ] {
            assert_eq!(parse_amount(text), amount, "{text}");
        }
        for (text, seconds) in [
            ("1h30m", Some(5400)),
            ("0", Some(0)),
            ("1.5m", Some(90)),
            ("5", None),
            ("2d", None),
            ("", None),
        ] {
            assert_eq!(
                parse_duration(text).map(|duration| duration.as_secs()),
                seconds,
                "{text}"
            );
        }
    }
}
