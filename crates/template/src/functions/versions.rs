//! sprig's semantic versions, with the constraints of Masterminds/semver, which are not those of
//! Cargo.

use std::cmp::Ordering;
use std::fmt;
use std::rc::Rc;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::Function;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    Function::new("semver", 1, |call| {
        Ok(Value::Version(Rc::new(Version::parse(call.text(0)?)?)))
    }),
    Function::new("semverCompare", 2, |call| {
        Ok(satisfies(&Version::parse(call.text(1)?)?.parsed, call.text(0)?)?.into())
    }),
];

pub struct Version {
    parsed: semver::Version,
    original: String,
}

impl Version {
    /// Parses a version, which may start with `v` and lack the minor and patch numbers.
    fn parse(text: &str) -> Result<Self> {
        let (numbers, suffix) = split_suffix(text);
        let numbers = numbers
            .split('.')
            .map(|number| number.parse().ok())
            .collect::<Option<Vec<u64>>>();
        let parsed = numbers.and_then(|numbers| build(&numbers, suffix));
        Ok(Self {
            parsed: parsed.context("the version is not a semantic version")?,
            original: text.to_owned(),
        })
    }

    pub fn original(&self) -> &str {
        &self.original
    }

    pub fn field(&self, name: &str) -> Result<Value> {
        Ok(match name {
            "Major" => Value::Int64(self.parsed.major.try_into()?),
            "Minor" => Value::Int64(self.parsed.minor.try_into()?),
            "Patch" => Value::Int64(self.parsed.patch.try_into()?),
            "Prerelease" => self.parsed.pre.as_str().into(),
            "Metadata" => self.parsed.build.as_str().into(),
            "Original" => self.original().into(),
            "String" => self.to_string().into(),
            _ => bail!("the field {name} is not supported on a version"),
        })
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.parsed.fmt(formatter)
    }
}

/// Splits `v1.2-rc.1+abc` into `1.2` and `-rc.1+abc`.
fn split_suffix(version: &str) -> (&str, &str) {
    let version = version.strip_prefix('v').unwrap_or(version);
    version.split_at(version.find(['-', '+']).unwrap_or(version.len()))
}

fn build(numbers: &[u64], suffix: &str) -> Option<semver::Version> {
    let [major, minor, patch] = [0, 1, 2].map(|index| numbers.get(index).copied().unwrap_or(0));
    format!("{major}.{minor}.{patch}{suffix}")
        .parse()
        .ok()
        .filter(|_| numbers.len() <= 3)
}

/// Whether `version` meets the constraints. `constraints` has alternatives between `||`, each with
/// comparisons between commas or spaces.
fn satisfies(version: &semver::Version, constraints: &str) -> Result<bool> {
    let mut is_satisfied = false;
    for alternative in constraints.split("||") {
        let comparisons = parse_comparisons(alternative)?;
        // A prerelease matches only if a comparison names one, which is what the `-0` in `>=1.30-0`
        // is for.
        let allows_prereleases = comparisons
            .iter()
            .any(|comparison| !comparison.bound.pre.is_empty());
        is_satisfied |= (version.pre.is_empty() || allows_prereleases)
            && comparisons
                .iter()
                .all(|comparison| comparison.accepts(version));
    }
    Ok(is_satisfied)
}

fn parse_comparisons(alternative: &str) -> Result<Vec<Comparison<'_>>> {
    static NEXT_COMPARISON: LazyLock<Regex> = LazyLock::new(|| {
        let version = "[0-9A-Za-z*][0-9A-Za-z*.+-]*";
        let pattern = format!(
            r"^\s*(!=|>=|=>|<=|=<|~>|[=<>~^]|)\s*({version})(?:\s+-\s+({version}))?(?:\s*,|\s+|$)"
        );
        Regex::new(&pattern).expect("the pattern is valid")
    });
    let invalid = || format!("the constraint {alternative:?} is invalid");
    let mut comparisons = Vec::new();
    let mut rest = alternative;
    while comparisons.is_empty() || !rest.is_empty() {
        let found = NEXT_COMPARISON.captures(rest).with_context(invalid)?;
        let operator = found.get(1).map_or("", |operator| operator.as_str());
        if let Some(upper_bound) = found.get(3) {
            ensure!(operator.is_empty(), invalid());
            comparisons.push(Comparison::parse(">=", &found[2]).with_context(invalid)?);
            comparisons.push(Comparison::parse("<=", upper_bound.as_str()).with_context(invalid)?);
        } else {
            comparisons.push(Comparison::parse(operator, &found[2]).with_context(invalid)?);
        }
        rest = &rest[found.get_match().end()..];
    }
    Ok(comparisons)
}

struct Comparison<'a> {
    operator: &'a str,
    /// The version to compare with. Its missing numbers and wildcards are 0.
    bound: semver::Version,
    /// How many numbers come before the first that is missing or a wildcard.
    given_numbers: usize,
}

impl<'a> Comparison<'a> {
    fn parse(operator: &'a str, version: &str) -> Option<Self> {
        let (numbers, suffix) = split_suffix(version);
        let given = numbers
            .split('.')
            .take_while(|number| !["x", "X", "*"].contains(number));
        let given = given
            .map(|number| number.parse().ok())
            .collect::<Option<Vec<u64>>>()?;
        Some(Self {
            operator,
            bound: build(&given, suffix)?,
            given_numbers: given.len(),
        })
    }

    fn accepts(&self, version: &semver::Version) -> bool {
        let Self {
            operator,
            bound,
            given_numbers,
        } = self;
        let order = version.cmp_precedence(bound);
        let major_order = version.major.cmp(&bound.major);
        let minor_order = major_order.then(version.minor.cmp(&bound.minor));
        match (*operator, given_numbers) {
            ("<", _) => order.is_lt(),
            (">=" | "=>", _) => order.is_ge(),
            (">", 1) => major_order.is_gt(),
            (">", 2) => minor_order.is_gt(),
            (">", _) => order.is_gt(),
            ("<=" | "=<", 1) => major_order.is_le(),
            ("<=" | "=<", 3) => order.is_le(),
            ("<=" | "=<", _) => minor_order.is_le(),
            ("!=", 1) => major_order.is_ne(),
            ("!=", 2) => minor_order.is_ne() || version.pre != bound.pre,
            ("!=", _) => order.is_ne(),
            ("" | "=", 3) => order.is_eq(),
            // The rest are ranges that start at the bound.
            _ if order == Ordering::Less => false,
            (_, 1) => major_order.is_eq(),
            ("^", _) if bound.major > 0 => major_order.is_eq(),
            ("^", 0 | 3) if bound.minor == 0 => minor_order.is_eq() && version.patch == bound.patch,
            (_, 0 | 3) if (bound.major, bound.minor, bound.patch) == (0, 0, 0) => true,
            _ => minor_order.is_eq(),
        }
    }
}
