//! Node taints and labels, checked as the API server will check them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::names::{InvalidValue, check_dns_name};

const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// A taint, written `key[=value]:Effect`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    pub effect: String,
}

impl Taint {
    /// Whether a pod needs a toleration to be scheduled on a node with this taint.
    pub fn repels(&self) -> bool {
        self.effect != "PreferNoSchedule"
    }
}

impl FromStr for Taint {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (pair, effect) = text
            .rsplit_once(':')
            .filter(|(_, effect)| EFFECTS.contains(effect))
            .ok_or_else(|| {
                InvalidValue(format!(
                    "{text:?} is not key[=value]:Effect, with one of {}",
                    EFFECTS.join(", ")
                ))
            })?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        check_label(key, value)?;
        Ok(Self {
            key: key.into(),
            value: value.into(),
            effect: effect.into(),
        })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}:{}", self.key, self.value, self.effect)
    }
}

pub(crate) fn check_label(key: &str, value: &str) -> Result<(), InvalidValue> {
    let is_word = |text: &str| {
        text.len() <= 63
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.ends_with(|c: char| c.is_ascii_alphanumeric())
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let name = match key.split_once('/') {
        Some((prefix, name)) => check_dns_name(prefix, 253).map(|()| name)?,
        None => key,
    };
    let rule = "at most 63 characters: letters and digits, with '-', '_' or '.' only between them";
    if !is_word(name) {
        Err(InvalidValue(format!(
            "{key:?} is not a valid key: after an optional DNS name and '/', use {rule}"
        )))
    } else if !value.is_empty() && !is_word(value) {
        Err(InvalidValue(format!(
            "{value:?} is not a valid value: use {rule}"
        )))
    } else {
        Ok(())
    }
}
