//! Helpers that read and check common kinds of field, such as ports, URLs and fixed choices.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Field;
use crate::asset::{Architecture, Download};
use crate::diagnostic::Diagnostics;
use crate::settings::Component;

/// Reports an error if a field that is fixed at creation differs from the running cluster's value.
/// `wanted` is the manifest's value.
pub(crate) fn refuse_change<T: PartialEq + std::fmt::Display>(
    field: &Field,
    wanted: &T,
    running: &T,
    diagnostics: &mut Diagnostics,
) {
    if wanted != running {
        let cause = format!(
            "the cluster was created with {running}, and Windlass can't change that to {wanted}"
        );
        field
            .invalid(diagnostics, cause)
            .hint("restore the previous value, or create a new cluster");
    }
}

/// Reports a value that is not one of `words`, which are separated by spaces.
pub(crate) fn check_choice(field: &Field, words: &str, diagnostics: &mut Diagnostics) {
    if let Some(text) = field
        .nonempty_text()
        .filter(|text| !words.split(' ').any(|word| word == text))
    {
        field.invalid_with(
            diagnostics,
            format!("{text:?} is not a valid value"),
            &format!("use one of {}", words.replace(' ', ", ")),
        );
    }
}

/// Reads a port number, if the field is set, and reports one that is out of range.
pub(crate) fn port(field: &Field, diagnostics: &mut Diagnostics) -> Option<u16> {
    let valid = u16::try_from(field.count()?)
        .ok()
        .filter(|number| *number > 0);
    if valid.is_none() {
        field.invalid(diagnostics, "a port must be between 1 and 65535");
    }
    valid
}

/// Sets a component's flag, and records which field set it. Mappings such as feature gates are
/// merged with the earlier value.
pub(crate) fn set_flag(component: &mut Component, flag: &str, value: Value, origin: &Field) {
    match (component.flags.get_mut(flag), value) {
        (Some(Value::Object(earlier)), Value::Object(later)) => earlier.extend(later),
        (_, value) => {
            component.flags.insert(flag.into(), value);
        }
    }
    component.origins.0.insert(flag.into(), origin.path.clone());
}

/// The agent binaries that `spec.assets.agents` names.
pub(crate) fn agents(
    spec: &Field,
    diagnostics: &mut Diagnostics,
) -> BTreeMap<Architecture, Download> {
    let agent = |(name, architecture)| {
        Some((
            architecture,
            download(&spec.get("assets.agents"), name, diagnostics)?,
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

/// Reads a pair of fields such as `urlAmd64` and `hashAmd64`. `architecture` is their suffix.
pub(crate) fn download(
    section: &Field,
    architecture: &str,
    diagnostics: &mut Diagnostics,
) -> Option<Download> {
    let [url, hash] = ["url", "hash"].map(|name| section.get(&format!("{name}{architecture}")));
    if !url.is_set() && !hash.is_set() {
        return None;
    }
    let checksum = |text: &str| {
        if text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            Ok(text.to_lowercase())
        } else {
            Err("a SHA-256 checksum must have 64 hexadecimal digits")
        }
    };
    let url = url.required(diagnostics).parse_with(diagnostics, parse_url);
    let sha256 = hash.required(diagnostics).parse_with(diagnostics, checksum);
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
        Err(
            "the URL contains credentials, which would be visible on every node and in every plan"
                .into(),
        )
    } else {
        Ok(text.to_owned())
    }
}
