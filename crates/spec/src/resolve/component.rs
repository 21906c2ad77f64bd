//! Turns a section of the manifest, such as `kubelet`, into that component's flags, environment and
//! resource limits.

use serde_json::{Map, Value};

use super::values;
use crate::diagnostic::{Code, Diagnostics};
use crate::fields::{self, Class, Entry, Type, parse_amount};
use crate::manifest::Field;
use crate::manifest::readers::set_flag;
use crate::settings::Component;

/// The flags that `extraArgs` may not set, by section. Either the cluster depends on Windlass's
/// value, or a field of another name sets the flag.
const RESERVED_FLAGS: [(&str, &str); 7] = [
    ("kubelet", "config"),
    ("kubelet", "cgroup-driver"),
    ("kubelet", "node-labels"),
    ("kubelet", "register-with-taints"),
    ("kubeControllerManager", "node-cidr-mask-size"),
    ("kubeAPIServer", "etcd-prefix"),
    ("kubeAPIServer", "encryption-provider-config"),
];
/// The flags that `extraArgs` may not set for any component.
const SHARED_RESERVED_FLAGS: &str = "kubeconfig hostname-override secure-port etcd-servers etcd-servers-overrides etcd-cafile \
    etcd-certfile etcd-keyfile tls-cert-file tls-private-key-file service-account-signing-key-file \
    service-account-private-key-file service-cluster-ip-range cluster-cidr";

/// Applies `section` on top of the settings that `component` already has. `definition` names the
/// section's field table.
pub(super) fn overlay(
    component: &mut Component,
    section: &Field,
    definition: &str,
    diagnostics: &mut Diagnostics,
) {
    from_table(component, section, fields::shared(definition), diagnostics);
    resources(component, section, diagnostics);
    for (name, value) in environment(&section.get("env"), diagnostics) {
        component
            .environment
            .insert(name.text().unwrap_or_default(), value);
    }
    values::check(section, diagnostics);
    for (flag, field) in section.get("extraArgs").entries() {
        // Kubernetes reads both spellings as one flag.
        let flag = flag.replace('_', "-");
        let flag = flag.as_str();
        let other = component.origins.0.get(flag).filter(|origin| {
            origin.starts_with(&format!("{}.", section.path)) && **origin != field.path
        });
        if flag.starts_with('-')
            || flag.is_empty()
            || !flag.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        {
            field
                .invalid(diagnostics, "this is not a valid flag name")
                .hint("write the flag's name as the key, without the leading dashes");
        } else if RESERVED_FLAGS.contains(&(definition, flag))
            || SHARED_RESERVED_FLAGS
                .split_whitespace()
                .any(|reserved| reserved == flag)
        {
            field
                .invalid(diagnostics, format!("Windlass sets --{flag} itself"))
                .hint("remove it; `windlass schema` lists the fields that you can set instead");
        } else if let Some(other) = other {
            field
                .invalid(diagnostics, format!("{other} sets --{flag} too"))
                .hint("remove one of the two");
        } else if field.is_set() {
            set_flag(
                component,
                flag,
                field
                    .text()
                    .map_or_else(|| field.texts().into(), Value::from),
                &field,
            );
        } else {
            field
                .invalid(diagnostics, "the flag has no value")
                .hint("write true for a flag that takes no value");
        }
    }
}

/// Sets the flags and config keys that the field table `table` assigns to the fields of `section`.
fn from_table(
    component: &mut Component,
    section: &Field,
    table: &Entry,
    diagnostics: &mut Diagnostics,
) {
    for (name, field) in section.entries() {
        let Some(entry) = table.field(name) else {
            continue;
        };
        match entry.class {
            Class::Flag { name, is_repeated } => {
                if let Some(value) = flag_value(&field, entry.kind, is_repeated) {
                    let is_sibling = |origin: &&String| {
                        origin
                            .rsplit_once('.')
                            .is_some_and(|(parent, _)| parent == section.path)
                    };
                    if let Some(other) = component
                        .origins
                        .0
                        .get(name)
                        .filter(is_sibling)
                        .filter(|other| **other != field.path)
                    {
                        let message = format!(
                            "{other} has no effect, because {} sets --{name} too",
                            field.path
                        );
                        field
                            .report(diagnostics, Code::NoEffect, message)
                            .hint("remove one of the two");
                    }
                    values::refuse_placeholders(&field, diagnostics);
                    set_flag(component, name, value, &field);
                }
            }
            Class::Setting(key) => component
                .config
                .extend(field.read(entry.kind).map(|value| (key.to_owned(), value))),
            Class::Plain => from_table(component, &field, entry, diagnostics),
            _ => {}
        }
    }
}

/// Returns the value that a field gives its flag. With `is_repeated`, a list repeats the flag
/// instead of being joined with commas. Empty text, lists and mappings give no flag, as in kOps.
/// Zero and false do give a flag.
fn flag_value(field: &Field, kind: Type, is_repeated: bool) -> Option<Value> {
    let text = |field: &Field, kind| crate::yaml::scalar_text(&field.read(kind)?).map(Value::from);
    let value = match (kind, kind.entry()) {
        (Type::Texts, _) if is_repeated => field.texts().into(),
        (Type::Texts, _) => field.texts().join(",").into(),
        (_, Some(part)) => {
            let entries = field
                .entries()
                .into_iter()
                .filter_map(|(key, field)| Some((key.clone(), text(&field, part)?)));
            entries.collect::<Map<_, _>>().into()
        }
        _ => text(field, kind)?,
    };
    [Value::from(""), Value::Array(Vec::new()), Map::new().into()]
        .iter()
        .all(|empty| *empty != value)
        .then_some(value)
}

/// Reads a section's CPU and memory requests and limits. Zero removes an inherited value.
pub(super) fn resources(component: &mut Component, section: &Field, diagnostics: &mut Diagnostics) {
    for name in ["cpuRequest", "cpuLimit", "memoryRequest", "memoryLimit"] {
        let field = section.get(name);
        let Some(text) = field.read(Type::Amount).and(field.text()) else {
            continue;
        };
        let (scale, minimum) = if name.starts_with("cpu") {
            (1e3, 1.0)
        } else {
            (1.0, 1e6)
        };
        match parse_amount(&text).map(|amount| (amount * scale).round()) {
            Some(amount) if amount >= minimum && amount < 1e15 => {
                component.resources.insert(name.into(), amount as u64);
            }
            Some(0.0) => {
                component.resources.remove(name);
            }
            _ => field.invalid_with(
                diagnostics,
                format!("{text} is not a usable amount"),
                "write it like 250m for CPU, or 512Mi for memory",
            ),
        }
    }
}

/// Reads a list of environment variables. Returns each one's `name` field, for diagnostics, and its
/// value.
pub(super) fn environment<'a>(
    list: &Field<'a>,
    diagnostics: &mut Diagnostics,
) -> Vec<(Field<'a>, String)> {
    let variable = |item: &Field<'a>| {
        let name = item.get("name");
        name.required(diagnostics)
            .parse_with(diagnostics, check_variable)?;
        Some((name, item.get("value").text().unwrap_or_default()))
    };
    list.items().iter().filter_map(variable).collect()
}

pub(super) fn check_variable(name: &str) -> Result<(), String> {
    let is_valid = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if is_valid {
        Ok(())
    } else {
        Err(format!("{name:?} is not a valid environment variable name"))
    }
}
