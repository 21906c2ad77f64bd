//! sprig's arithmetic and conversions. What is not a number counts as 0, and integers wrap around
//! as in Go.

use anyhow::{Context, Result, ensure};

use super::{Call, Function};
use crate::value::Value;
use crate::{literals, print};

/// How many decimal places a quotient of `divf` has.
const DIVISION_PLACES: i64 = 16;

pub const FUNCTIONS: &[Function] = &[
    Function::new("int", 1, |call| Ok(Value::Int(integer(call, 0)?))),
    Function::new("int64", 1, |call| Ok(Value::Int64(integer(call, 0)?))),
    Function::new("float64", 1, |call| Ok(Value::Float(float(call, 0)?))),
    Function::new("atoi", 1, |call| {
        let saturated = |number: i128| number.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        Ok(Value::Int(call.text(0)?.parse().map_or(0, saturated)))
    }),
    Function::new("toDecimal", 1, |call| {
        Ok(Value::Int64(
            i64::from_str_radix(&call.print(&call.arguments[0])?, 8).unwrap_or(0),
        ))
    }),
    Function::new("add1", 1, |call| {
        Ok(Value::Int64(integer(call, 0)?.wrapping_add(1)))
    }),
    Function::at_least("add", 0, |call| fold_integers(call, i64::wrapping_add)),
    Function::new("sub", 2, |call| fold_integers(call, i64::wrapping_sub)),
    Function::at_least("mul", 1, |call| fold_integers(call, i64::wrapping_mul)),
    Function::new("div", 2, |call| divide_integers(call, i64::wrapping_div)),
    Function::new("mod", 2, |call| divide_integers(call, i64::wrapping_rem)),
    Function::at_least("max biggest", 1, |call| fold_integers(call, i64::max)),
    Function::at_least("min", 1, |call| fold_integers(call, i64::min)),
    Function::new("add1f", 1, |call| {
        fold_decimals(&[float(call, 0)?, 1.0], Decimal::plus)
    }),
    Function::at_least("addf", 0, |call| {
        fold_decimals(&call.each_from(0, float)?, Decimal::plus)
    }),
    Function::at_least("subf", 1, |call| {
        fold_decimals(&call.each_from(0, float)?, Decimal::minus)
    }),
    Function::at_least("mulf", 1, |call| {
        fold_decimals(&call.each_from(0, float)?, Decimal::times)
    }),
    Function::at_least("divf", 1, |call| {
        let numbers = call.each_from(0, float)?;
        ensure!(!numbers[1..].contains(&0.0), "division by zero");
        fold_decimals(&numbers, Decimal::divided_by)
    }),
    Function::at_least("maxf", 1, |call| {
        Ok(Value::Float(
            call.each_from(0, float)?
                .into_iter()
                .fold(f64::MIN, f64::max),
        ))
    }),
    Function::at_least("minf", 1, |call| {
        Ok(Value::Float(
            call.each_from(0, float)?
                .into_iter()
                .fold(f64::MAX, f64::min),
        ))
    }),
    Function::new("floor", 1, |call| Ok(Value::Float(float(call, 0)?.floor()))),
    Function::new("ceil", 1, |call| Ok(Value::Float(float(call, 0)?.ceil()))),
    Function::at_least("round", 2, round),
];

fn integer(call: &Call, index: usize) -> Result<i64> {
    to_integer(call, &call.arguments[index])
}

/// Converts any value to an integer, as sprig does. A fraction is cut off, and a string is read as
/// a Go literal, so `"010"` is 8 and `"08"` is 0.
pub fn to_integer(call: &Call, value: &Value) -> Result<i64> {
    Ok(match value {
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number) | Value::Int64(number) => *number,
        Value::Float(number) => Value::Float(number.trunc())
            .as_integer()
            .context("a number does not fit in 64 bits")?,
        Value::Text(text) => {
            call.work_limit.count_text(text.len())?;
            let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
            let whole_part = text.split_once('.').filter(|(whole, fraction)| {
                is_digits(whole.strip_prefix(['+', '-']).unwrap_or(whole)) && is_digits(fraction)
            });
            literals::integer(whole_part.map_or(text, |(whole, _)| whole)).unwrap_or(0)
        }
        _ => 0,
    })
}

fn float(call: &Call, index: usize) -> Result<f64> {
    match &call.arguments[index] {
        Value::Float(number) => Ok(*number),
        Value::Text(_) => {
            let text = call.text(index)?;
            let number = windlass_spec::yaml::go::parse_float(text).unwrap_or(0.0);
            let is_hexadecimal = text
                .to_ascii_lowercase()
                .trim_start_matches(['+', '-'])
                .starts_with("0x");
            ensure!(
                number.is_finite() && !is_hexadecimal,
                "infinity, NaN and hexadecimal floats are not supported"
            );
            Ok(number)
        }
        _ => Ok(integer(call, index)? as f64),
    }
}

fn fold_integers(call: &Call, operation: fn(i64, i64) -> i64) -> Result<Value> {
    Ok(Value::Int64(
        call.each_from(0, integer)?
            .into_iter()
            .reduce(operation)
            .unwrap_or(0),
    ))
}

fn divide_integers(call: &Call, operation: fn(i64, i64) -> i64) -> Result<Value> {
    ensure!(integer(call, 1)? != 0, "division by zero");
    fold_integers(call, operation)
}

/// Rounds a number to a count of decimal places. sprig rounds up if the remaining fraction reaches
/// a threshold (0.5, or the third argument), and otherwise down, so every negative number is
/// rounded down.
fn round(call: &Call) -> Result<Value> {
    let places = call.integer(1)?;
    ensure!(
        (-22..=22).contains(&places),
        "more than 22 decimal places are not supported"
    );
    let threshold = if call.arguments.len() > 2 {
        float(call, 2)?
    } else {
        0.5
    };
    let power = 10_i128.pow(places.unsigned_abs() as u32) as f64;
    let scale = if places < 0 { 1.0 / power } else { power };
    let scaled = float(call, 0)? * scale;
    Ok(Value::Float(
        if scaled.fract() >= threshold {
            scaled.ceil()
        } else {
            scaled.floor()
        } / scale,
    ))
}

/// Combines the numbers from left to right with `operation`. sprig computes `addf` and its
/// relatives in decimal, so that 0.1 + 0.2 is 0.3.
fn fold_decimals(
    numbers: &[f64],
    operation: fn(Decimal, Decimal) -> Option<Decimal>,
) -> Result<Value> {
    let mut decimals = numbers.iter().map(|number| Decimal::from_float(*number));
    let first = decimals.next().unwrap_or(Decimal {
        digits: 0,
        exponent: 0,
    });
    let result = decimals
        .try_fold(first, operation)
        .context("a calculation with over 38 digits is not supported")?;
    Ok(Value::Float(
        format!("{}e{}", result.digits, result.exponent).parse()?,
    ))
}

/// `digits` times ten to the power of `exponent`. An operation gives `None` if its digits do not
/// fit.
#[derive(Debug, Clone, Copy)]
struct Decimal {
    digits: i128,
    exponent: i64,
}

impl Decimal {
    fn from_float(number: f64) -> Self {
        let (digits, exponent) = print::digits_and_exponent(number, None);
        let places = digits
            .split_once('.')
            .map_or(0, |(_, fraction)| fraction.len());
        Self {
            digits: digits.replace('.', "").parse().unwrap_or(0),
            exponent: exponent - places as i64,
        }
    }

    /// Returns the digits of the same number for an exponent that is no larger.
    fn digits_for(self, exponent: i64) -> Option<i128> {
        self.digits
            .checked_mul(10_i128.checked_pow(u32::try_from(self.exponent - exponent).ok()?)?)
    }

    fn plus(self, other: Self) -> Option<Self> {
        let exponent = self.exponent.min(other.exponent);
        Some(Self {
            digits: self
                .digits_for(exponent)?
                .checked_add(other.digits_for(exponent)?)?,
            exponent,
        })
    }

    fn minus(self, other: Self) -> Option<Self> {
        self.plus(Self {
            digits: -other.digits,
            ..other
        })
    }

    fn times(self, other: Self) -> Option<Self> {
        Some(Self {
            digits: self.digits.checked_mul(other.digits)?,
            exponent: self.exponent + other.exponent,
        })
    }

    /// Divides to `DIVISION_PLACES` decimal places. A half in the last place is rounded away from
    /// zero.
    fn divided_by(self, other: Self) -> Option<Self> {
        let scaled = Self {
            exponent: self.exponent + DIVISION_PLACES,
            ..self
        };
        let exponent = scaled.exponent.min(other.exponent);
        let dividend = scaled.digits_for(exponent)?;
        let divisor = other.digits_for(exponent)?;
        let half = divisor.checked_abs()? / 2 * dividend.signum();
        Some(Self {
            digits: dividend.checked_add(half)?.checked_div(divisor)?,
            exponent: -DIVISION_PLACES,
        })
    }
}
