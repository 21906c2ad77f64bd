//! The APIs, flags, admission plugins and feature gates that each Kubernetes minor has removed.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::Minor;
use crate::names::KubernetesVersion;
use crate::settings::{Component, NodeSettings};

/// What one minor has removed. Each string is a list of names separated by spaces.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub(super) struct Removed {
    apis: Vec<RemovedApi>,
    /// The removed flags, by the name of the binary.
    flags: BTreeMap<String, String>,
    admission_plugins: String,
    gates: String,
}

/// The feature gates that can no longer be changed, by the value that they are locked to. Each
/// string is a list of names separated by spaces.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Locked {
    enabled: String,
    disabled: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemovedApi {
    /// The API, as `group/version`.
    pub api: String,
    /// The names of the removed resources, separated by spaces.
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

/// A setting in the manifest that would keep a Kubernetes component from starting.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Removal {
    /// The path of the field that has the setting.
    pub field: String,
    pub message: String,
    pub fix: String,
}

/// Finds the settings that Kubernetes `version` has removed or locked.
pub fn removals(settings: &NodeSettings, version: &KubernetesVersion) -> Vec<Removal> {
    let minors = || {
        super::minors()
            .iter()
            .filter(|entry| entry.minor <= version.minor)
    };
    let first_minor_listing =
        |name: &str, list: &dyn Fn(&'static Minor) -> Option<&'static String>| {
            let lists_name = |entry: &&'static Minor| {
                list(entry).is_some_and(|list| list.split_whitespace().any(|word| word == name))
            };
            minors()
                .find(lists_name)
                .map(|entry| format!("Kubernetes 1.{}", entry.minor))
        };
    let mut removals = Vec::new();
    for (binary, component) in &settings.components {
        for (flag, value) in component.flag_values() {
            let mut add = |message, fix| {
                removals.push(Removal {
                    field: origin(component, binary, flag),
                    message,
                    fix,
                })
            };
            if let Some(since) = first_minor_listing(flag, &|entry| entry.removed.flags.get(binary))
            {
                add(
                    format!("the {binary} flag --{flag} was removed in {since}"),
                    "remove it".to_owned(),
                );
            }
            for plugin in value
                .split(',')
                .filter(|_| flag.ends_with("able-admission-plugins"))
            {
                if let Some(since) =
                    first_minor_listing(plugin, &|entry| Some(&entry.removed.admission_plugins))
                {
                    add(
                        format!("the admission plugin {plugin} was removed in {since}"),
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
                let locked_to_opposite = |entry: &'static Minor| {
                    Some(if is_on {
                        &entry.locked.disabled
                    } else {
                        &entry.locked.enabled
                    })
                };
                if let Some(since) = first_minor_listing(gate, &|entry| Some(&entry.removed.gates))
                {
                    add(
                        format!("the feature gate {gate} was removed in {since}"),
                        format!("remove {gate}"),
                    );
                } else if let Some(since) = first_minor_listing(gate, &locked_to_opposite) {
                    add(
                        format!(
                            "the feature gate {gate} has been locked to {} since {since}",
                            !is_on
                        ),
                        format!("remove {gate}"),
                    );
                }
            }
        }
    }
    removals
}

/// The path of the field that set a flag, or a description of the flag if no field did.
fn origin(component: &Component, binary: &str, flag: &str) -> String {
    component
        .origins
        .0
        .get(flag)
        .cloned()
        .unwrap_or(format!("--{flag} of {binary}"))
}
