//! sprig's random values. They come from the operating system, because templates use them as
//! passwords.

use anyhow::{Result, ensure};

use super::{Call, Function};
use crate::limits;
use crate::value::Value;

pub const FUNCTIONS: &[Function] = &[
    Function::new("randAlphaNum", 1, |call| {
        random_text(call, char::is_ascii_alphanumeric)
    }),
    Function::new("randAlpha", 1, |call| {
        random_text(call, char::is_ascii_alphabetic)
    }),
    Function::new("randNumeric", 1, |call| {
        random_text(call, char::is_ascii_digit)
    }),
    Function::new("randAscii", 1, |call| random_text(call, |_| true)),
    Function::new("randBytes", 1, |call| {
        limits::check_text(call.count(0)?)?;
        let mut bytes = vec![0; call.count(0)?];
        getrandom::fill(&mut bytes)?;
        Ok(data_encoding::BASE64.encode(&bytes).into())
    }),
    Function::new("randInt", 2, |call| {
        let min = call.integer(0)?;
        let max = call.integer(1)?;
        ensure!(min < max, "the first number must be less than the second");
        Ok(Value::Int(
            min.wrapping_add_unsigned(below(max.abs_diff(min))?),
        ))
    }),
    Function::new("shuffle", 1, |call| {
        call.work_limit.count(call.text(0)?.len())?;
        let mut characters: Vec<char> = call.text(0)?.chars().collect();
        for last in 1..characters.len() {
            characters.swap(last, below(last as u64 + 1)? as usize);
        }
        Ok(String::from_iter(characters).into())
    }),
    Function::new("uuidv4", 0, |_| Ok(uuid::Uuid::new_v4().to_string().into())),
];

/// Returns a random number that is less than `limit`.
fn below(limit: u64) -> Result<u64> {
    Ok(((u128::from(getrandom::u64()?) * u128::from(limit)) >> 64) as u64)
}

fn random_text(call: &Call, is_allowed: fn(&char) -> bool) -> Result<Value> {
    let length = call.count(0)?;
    call.work_limit.count(length)?;
    let alphabet: Vec<char> = (' '..='~').filter(is_allowed).collect();
    let characters = (0..length).map(|_| Ok(alphabet[below(alphabet.len() as u64)? as usize]));
    Ok(characters.collect::<Result<String>>()?.into())
}
