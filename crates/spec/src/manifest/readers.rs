//! Ways to read and check a field that the platforms share with the rest of the resolver.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Field;
use crate::asset::{Architecture, Download};
use crate::diagnostic::Diagnostics;
use crate::settings::Component;

/// Reports a change to a value that a running cluster can't change.
pub(crate) fn keep<T: PartialEq + std::fmt::Display>(
    field: &Field,
    wanted: &T,
    running: &T,
    found: &mut Diagnostics,
) {
    if wanted != running {
        let cause = format!(
            "the cluster was made with {running}, and Windlass can't change that to {wanted}"
        );
        field
            .invalid(found, cause)
            .hint("set it back, or make another cluster");
    }
}

/// Reports a value that is not one of `words`, which are separated by spaces.
pub(crate) fn check_word(field: &Field, words: &str, found: &mut Diagnostics) {
    if let Some(text) = field
        .word()
        .filter(|text| !words.split(' ').any(|word| word == text))
    {
        field.invalid_with(
            found,
            format!("{text:?} is not known"),
            &format!("use one of {}", words.replace(' ', ", ")),
        );
    }
}

pub(crate) fn port(field: &Field, found: &mut Diagnostics) -> Option<u16> {
    let valid = u16::try_from(field.count()?)
        .ok()
        .filter(|number| *number > 0);
    if valid.is_none() {
        field.invalid(found, "a port is between 1 and 65535");
    }
    valid
}

pub(crate) fn set_flag(component: &mut Component, flag: &str, value: Value, origin: &Field) {
    match (component.flags.get_mut(flag), value) {
        (Some(Value::Object(earlier)), Value::Object(later)) => earlier.extend(later),
        (_, value) => drop(component.flags.insert(flag.into(), value)),
    }
    component.origins.0.insert(flag.into(), origin.path.clone());
}

/// The agents that `spec.assets.agents` pins.
pub(crate) fn agents(spec: &Field, found: &mut Diagnostics) -> BTreeMap<Architecture, Download> {
    let agent = |(name, architecture)| {
        Some((
            architecture,
            download(&spec.get("assets.agents"), name, found)?,
        ))
    };
    [
        ("Amd64", Architecture::Amd64),
        ("Arm64", Architecture::Arm64),
    ]
    .into_iter()
    .filter_map(agent)
    .collect()
}

pub(crate) fn download(
    section: &Field,
    architecture: &str,
    found: &mut Diagnostics,
) -> Option<Download> {
    let [url, hash] = ["url", "hash"].map(|name| section.get(&format!("{name}{architecture}")));
    if !url.is_set() && !hash.is_set() {
        return None;
    }
    let checksum =
        |text: &str| match text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            true => Ok(text.to_lowercase()),
            false => Err("a SHA-256 checksum has 64 hexadecimal digits"),
        };
    let url = url.required(found).parse_with(found, parse_url);
    let sha256 = hash.required(found).parse_with(found, checksum);
    Some(Download {
        url: url?,
        sha256: sha256?,
    })
}

pub(crate) fn parse_url(text: &str) -> Result<String, String> {
    let rest = text
        .strip_prefix("https://")
        .or(text.strip_prefix("http://"))
        .unwrap_or_default();
    if rest.is_empty() || rest.starts_with('/') || rest.contains([' ', '?', '#']) {
        Err(format!(
            "{text:?} is not an http or https URL without a query"
        ))
    } else if rest
        .split('/')
        .next()
        .is_some_and(|host| host.contains('@'))
    {
        Err("the URL holds a login, which every node and every plan would show".into())
    } else {
        Ok(text.to_owned())
    }
}
