//! What newer minors no longer have.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Minor;
use crate::names::KubernetesVersion;
use crate::settings::{Component, NodeSettings};

/// Each text is a list of words.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub(super) struct Removed {
    apis: Vec<RemovedApi>,
    /// By program.
    flags: BTreeMap<String, String>,
    admission_plugins: String,
    gates: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Locked {
    enabled: String,
    disabled: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemovedApi {
    /// `group/version`.
    pub api: String,
    resources: String,
    /// The version to use instead.
    pub successor: Option<String>,
}

impl RemovedApi {
    pub fn resources(&self) -> impl Iterator<Item = &str> {
        self.resources.split_whitespace()
    }
}

/// The APIs that `from` serves and `to` does not.
pub fn removed_apis(from: &KubernetesVersion, to: &KubernetesVersion) -> Vec<&'static RemovedApi> {
    let minors = super::minors()
        .iter()
        .filter(|entry| (from.minor + 1..=to.minor).contains(&entry.minor));
    minors.flat_map(|entry| &entry.removed.apis).collect()
}

/// A setting with which a program would not start.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Removal {
    /// The manifest's field.
    pub field: String,
    pub message: String,
    pub fix: String,
}

pub fn removals(settings: &NodeSettings, version: &KubernetesVersion) -> Vec<Removal> {
    let minors = || {
        super::minors()
            .iter()
            .filter(|entry| entry.minor <= version.minor)
    };
    let first = |name: &str, list: &dyn Fn(&'static Minor) -> Option<&'static String>| {
        let has_it = |entry: &&'static Minor| {
            list(entry).is_some_and(|list| list.split_whitespace().any(|word| word == name))
        };
        minors()
            .find(has_it)
            .map(|entry| format!("Kubernetes 1.{}", entry.minor))
    };
    let mut found = Vec::new();
    for (program, component) in &settings.components {
        for (flag, value) in component.flag_values() {
            let mut add = |message, fix| {
                found.push(Removal {
                    field: origin(component, program, flag),
                    message,
                    fix,
                })
            };
            if let Some(since) = first(flag, &|entry| entry.removed.flags.get(program)) {
                add(
                    format!("{program} has no flag --{flag} since {since}"),
                    "remove it".to_owned(),
                );
            }
            for plugin in value
                .split(',')
                .filter(|_| flag.ends_with("able-admission-plugins"))
            {
                if let Some(since) = first(plugin, &|entry| Some(&entry.removed.admission_plugins))
                {
                    add(
                        format!("there is no admission plugin {plugin} since {since}"),
                        format!("remove {plugin}"),
                    );
                }
            }
            for (gate, is_on) in value
                .split(',')
                .filter(|_| flag == "feature-gates")
                .filter_map(|pair| pair.split_once('='))
            {
                let is_on = is_on.eq_ignore_ascii_case("true");
                let refusing = |entry: &'static Minor| {
                    Some(if is_on {
                        &entry.locked.disabled
                    } else {
                        &entry.locked.enabled
                    })
                };
                if let Some(since) = first(gate, &|entry| Some(&entry.removed.gates)) {
                    add(
                        format!("there is no feature gate {gate} since {since}"),
                        format!("remove {gate}"),
                    );
                } else if let Some(since) = first(gate, &refusing) {
                    add(
                        format!(
                            "the feature gate {gate} is locked to {} since {since}",
                            !is_on
                        ),
                        format!("remove {gate}"),
                    );
                }
            }
        }
    }
    found
}

fn origin(component: &Component, program: &str, flag: &str) -> String {
    component
        .origins
        .0
        .get(flag)
        .cloned()
        .unwrap_or(format!("--{flag} of {program}"))
}
