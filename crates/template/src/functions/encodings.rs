//! JSON, YAML, base64, base32 and checksums. `toYaml` and `fromYaml` are Helm's; kOps lacks them.

use anyhow::{Context, Result, bail};
use data_encoding::{BASE32, BASE64, Encoding, HEXLOWER};
use serde_json::Value as Json;
use windlass_hint::hinted;

use super::{Call, Function};
use crate::value::{Value, make_numbers_floats};
use crate::{limits, print};

pub const FUNCTIONS: &[Function] = &[
    Function::new("toJson mustToJson", 1, |call| {
        Ok(escape_html(&to_json(call.walked(0)?, false)?).into())
    }),
    Function::new("toPrettyJson mustToPrettyJson", 1, |call| {
        Ok(escape_html(&to_json(call.walked(0)?, true)?).into())
    }),
    Function::new("toRawJson mustToRawJson", 1, |call| {
        Ok(to_json(call.walked(0)?, false)?.into())
    }),
    Function::new("fromJson", 1, |call| {
        match serde_json::from_str(call.text(0)?) {
            Ok(json) => decoded(call, json),
            Err(error) if error.to_string().starts_with("recursion limit") => {
                bail!("the JSON is nested too deeply")
            }
            Err(_) => Ok(Value::Nil),
        }
    }),
    Function::new("mustFromJson", 1, |call| {
        decoded(
            call,
            serde_json::from_str(call.text(0)?).context("the argument is not JSON")?,
        )
    }),
    Function::new("toYaml", 1, |call| {
        Ok(to_yaml(call.walked(0)?)?.trim_end().into())
    }),
    Function::new("fromYaml", 1, |call| {
        decoded(
            call,
            windlass_spec::yaml::go::first_document(call.text(0)?)?,
        )
    }),
    Function::new("b64enc", 1, |call| {
        Ok(BASE64.encode(call.text(0)?.as_bytes()).into())
    }),
    Function::new("b64dec", 1, |call| decode(call, &BASE64)),
    Function::new("b32enc", 1, |call| {
        Ok(BASE32.encode(call.text(0)?.as_bytes()).into())
    }),
    Function::new("b32dec", 1, |call| decode(call, &BASE32)),
    Function::new("sha1sum", 1, |call| {
        Ok(HEXLOWER
            .encode(&<sha1::Sha1 as sha1::Digest>::digest(call.text(0)?))
            .into())
    }),
    Function::new("sha256sum", 1, sha2_sum::<sha2::Sha256>),
    Function::new("sha512sum", 1, sha2_sum::<sha2::Sha512>),
    Function::new("adler32sum", 1, |call| {
        Ok(adler2::adler32_slice(call.text(0)?.as_bytes())
            .to_string()
            .into())
    }),
];

fn sha2_sum<Hash: sha2::Digest>(call: &Call) -> Result<Value> {
    Ok(HEXLOWER.encode(&Hash::digest(call.text(0)?)).into())
}

/// Decodes the first argument. Bad input is an error here, whereas sprig returns its error message
/// as the value.
fn decode(call: &Call, encoding: &Encoding) -> Result<Value> {
    let bytes = encoding
        .decode(call.text(0)?.replace(['\r', '\n'], "").as_bytes())
        .context("the argument can't be decoded")?;
    Ok(String::from_utf8(bytes)
        .ok()
        .context("decoded data that is not UTF-8 text is not supported")?
        .into())
}

/// Converts parsed JSON or YAML to a template's value. As in Go, every number becomes a `float64`.
fn decoded(call: &Call, mut json: Json) -> Result<Value> {
    make_numbers_floats(&mut json);
    let value = Value::from_json(&json);
    value.count_traversal(call.work_limit)?;
    Ok(value)
}

/// Formats a value as YAML. The keys are sorted, and a whole `float64` has no fraction.
pub fn to_yaml(value: &Value) -> Result<String> {
    let json = windlass_spec::yaml::go::first_document(&to_json(value, false)?)?;
    Ok(windlass_spec::yaml::to_string(&json)?)
}

fn to_json(value: &Value, is_pretty: bool) -> Result<String> {
    let mut output = String::new();
    write_json(value, is_pretty.then_some("\n"), &mut output)?;
    Ok(output
        .replace('\u{2028}', r"\u2028")
        .replace('\u{2029}', r"\u2029"))
}

fn escape_html(json: &str) -> String {
    json.replace('<', r"\u003c")
        .replace('>', r"\u003e")
        .replace('&', r"\u0026")
}

/// Appends a value to `output` as JSON. `line_start` is a line break with the indentation of this
/// value, or `None` for JSON on one line.
fn write_json(value: &Value, line_start: Option<&str>, output: &mut String) -> Result<()> {
    match value {
        Value::Nil => *output += "null",
        Value::Bool(flag) => *output += &flag.to_string(),
        Value::Int(number) | Value::Int64(number) => *output += &number.to_string(),
        Value::Float(number) if *number == 0.0 || (1e-6..1e21).contains(&number.abs()) => {
            *output += &number.to_string()
        }
        Value::Float(number) => *output += &print::scientific(*number, None).replace("e-0", "e-"),
        Value::Text(text) => *output += &serde_json::to_string(&**text)?,
        Value::Version(version) => *output += &format!("\"{version}\""),
        Value::Time(_) => {
            bail!(hinted(
                "a time in JSON or YAML is not supported",
                "format it with `date`"
            ))
        }
        Value::List(list) if list.is_nil => *output += "null",
        Value::Map(map) if map.is_nil => *output += "null",
        Value::List(list) => {
            output.push('[');
            write_members(
                list.items().iter().map(|item| (None, item)),
                line_start,
                output,
            )?;
            output.push(']');
        }
        Value::Map(map) => {
            output.push('{');
            write_members(
                map.entries
                    .borrow()
                    .iter()
                    .map(|(key, entry)| (Some(&**key), entry)),
                line_start,
                output,
            )?;
            output.push('}');
        }
    }
    limits::check_text(output.len())
}

fn write_members<'a>(
    members: impl Iterator<Item = (Option<&'a str>, &'a Value)>,
    line_start: Option<&str>,
    output: &mut String,
) -> Result<()> {
    let inner_line_start = line_start.map(|line_start| format!("{line_start}  "));
    let mut has_members = false;
    for (key, member) in members {
        *output += if has_members { "," } else { "" };
        *output += inner_line_start.as_deref().unwrap_or("");
        if let Some(key) = key {
            *output += &serde_json::to_string(key)?;
            *output += if line_start.is_some() { ": " } else { ":" };
        }
        write_json(member, inner_line_start.as_deref(), output)?;
        has_members = true;
    }
    *output += line_start.filter(|_| has_members).unwrap_or("");
    Ok(())
}
