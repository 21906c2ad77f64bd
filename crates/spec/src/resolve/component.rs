//! From a section of the manifest to a component's flags, by the table.

use serde_json::{Map, Value};

use super::values;
use crate::diagnostic::{Code, Diagnostics};
use crate::fields::{self, Class, Entry, Type, parse_amount};
use crate::manifest::Field;
use crate::manifest::readers::set_flag;
use crate::settings::Component;

/// Flags without a field that the cluster can't do without, or that have a field of another name.
const RESERVED_FLAGS: [(&str, &str); 7] = [
    ("kubelet", "config"),
    ("kubelet", "cgroup-driver"),
    ("kubelet", "node-labels"),
    ("kubelet", "register-with-taints"),
    ("kubeControllerManager", "node-cidr-mask-size"),
    ("kubeAPIServer", "etcd-prefix"),
    ("kubeAPIServer", "encryption-provider-config"),
];
/// The same, for every component.
const SHARED_RESERVED_FLAGS: &str = "kubeconfig hostname-override secure-port etcd-servers etcd-servers-overrides etcd-cafile \
    etcd-certfile etcd-keyfile tls-cert-file tls-private-key-file service-account-signing-key-file \
    service-account-private-key-file service-cluster-ip-range cluster-cidr";

/// Lays `section`, which has the fields of the table's `definition`, over `component`.
pub(super) fn overlay(
    component: &mut Component,
    section: &Field,
    definition: &str,
    found: &mut Diagnostics,
) {
    from_table(component, section, fields::shared(definition), found);
    resources(component, section, found);
    for (name, value) in environment(&section.get("env"), found) {
        component
            .environment
            .insert(name.text().unwrap_or_default(), value);
    }
    values::check(section, found);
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
                .invalid(found, "this is not a flag's name")
                .hint("write the name without dashes, as the key");
        } else if RESERVED_FLAGS.contains(&(definition, flag))
            || SHARED_RESERVED_FLAGS
                .split_whitespace()
                .any(|reserved| reserved == flag)
        {
            field
                .invalid(found, format!("Windlass sets --{flag} itself"))
                .hint("remove it; the reference lists the fields that change it");
        } else if let Some(other) = other {
            field
                .invalid(found, format!("{other} sets --{flag} too"))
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
                .invalid(found, "the flag has no value")
                .hint("write true for a flag that takes none");
        }
    }
}

fn from_table(component: &mut Component, section: &Field, table: &Entry, found: &mut Diagnostics) {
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
                            .report(found, Code::NoEffect, message)
                            .hint("remove one of the two");
                    }
                    values::refuse_placeholders(&field, found);
                    set_flag(component, name, value, &field);
                }
            }
            Class::Setting(key) => component
                .config
                .extend(field.read(entry.kind).map(|value| (key.to_owned(), value))),
            Class::Plain => from_table(component, &field, entry, found),
            _ => {}
        }
    }
}

/// Empty text, lists and mappings give no flag, as in kOps. Zero and false do.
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

pub(super) fn resources(component: &mut Component, section: &Field, found: &mut Diagnostics) {
    for name in ["cpuRequest", "cpuLimit", "memoryRequest", "memoryLimit"] {
        let field = section.get(name);
        let Some(text) = field.read(Type::Amount).and(field.text()) else {
            continue;
        };
        let (scale, least) = if name.starts_with("cpu") {
            (1e3, 1.0)
        } else {
            (1.0, 1e6)
        };
        match parse_amount(&text).map(|amount| (amount * scale).round()) {
            Some(amount) if amount >= least && amount < 1e15 => {
                _ = component.resources.insert(name.into(), amount as u64);
            }
            Some(0.0) => _ = component.resources.remove(name),
            _ => field.invalid_with(
                found,
                format!("no program runs with {text}"),
                "write it like 250m for a processor, or 512Mi for memory",
            ),
        }
    }
}

/// The field of each variable's name, and its value.
pub(super) fn environment<'a>(
    list: &Field<'a>,
    found: &mut Diagnostics,
) -> Vec<(Field<'a>, String)> {
    let variable = |item: &Field<'a>| {
        let name = item.get("name");
        name.required(found).parse_with(found, check_variable)?;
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
        Err(format!("{name:?} is not the name of a variable"))
    }
}
