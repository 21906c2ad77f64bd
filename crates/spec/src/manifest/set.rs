//! `--set` and `--unset`, with kOps' paths.

use serde_json::{Value, json};

use super::Manifest;
use super::check::nearest_name;
use crate::diagnostic::{Code, Diagnostic, Diagnostics};
use crate::fields::{self, Entry, Type};
use crate::kind::Kind;

/// kOps takes the names of its internal format here, and those differ from a manifest's in these places.
const INTERNAL_NAMES: [(&str, &str); 9] = [
    ("spec.controlPlaneKubelet", "spec.masterKubelet"),
    ("spec.networking.networkCIDR", "spec.networkCIDR"),
    ("spec.networking.podCIDR", "spec.podCIDR"),
    (
        "spec.networking.nonMasqueradeCIDR",
        "spec.nonMasqueradeCIDR",
    ),
    (
        "spec.networking.serviceClusterIPRange",
        "spec.serviceClusterIPRange",
    ),
    ("spec.api.additionalSANs", "spec.additionalSans"),
    (
        "spec.authentication.oidc.issuerURL",
        "spec.kubeAPIServer.oidcIssuerURL",
    ),
    (
        "spec.authentication.oidc.clientID",
        "spec.kubeAPIServer.oidcClientID",
    ),
    (
        "spec.authentication.oidc.usernameClaim",
        "spec.kubeAPIServer.oidcUsernameClaim",
    ),
];
const STARTS: [&str; 4] = ["spec.", "metadata.", "cluster.", "instancegroup."];

/// Changes to one document. Removals come first.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// Each `path=value`.
    pub set: Vec<String>,
    pub unset: Vec<String>,
}

impl Settings {
    pub fn is_empty(&self) -> bool {
        self.set.is_empty() && self.unset.is_empty()
    }

    /// `manifest`, with these changes to each document of this kind.
    pub fn apply(&self, manifest: &Manifest, kind: Kind) -> Result<Manifest, Diagnostics> {
        let mut values = manifest.values();
        let unset = self
            .unset
            .iter()
            .flat_map(|paths| split(paths))
            .map(|path| ("--unset", path));
        for (flag, item) in unset.chain(
            self.set
                .iter()
                .flat_map(|items| split(items))
                .map(|item| ("--set", item)),
        ) {
            let refuse = |(cause, hint): Fault| {
                Diagnostic::new(Code::Invalid, format!("{flag} {item}: {cause}"))
                    .hint(hint)
                    .clone()
            };
            let (path, text) = match item.split_once('=') {
                _ if flag == "--unset" => (item.as_str(), None),
                Some((path, text)) => (path, Some(text)),
                None => {
                    return Err(refuse((
                        "it has no value".into(),
                        "write it like spec.minSize=3".into(),
                    ))
                    .into());
                }
            };
            let path = path
                .trim_start_matches("cluster.")
                .trim_start_matches("instancegroup.");
            let renamed = INTERNAL_NAMES.iter().find_map(|(internal, ours)| {
                Some(format!("{ours}{}", path.strip_prefix(internal)?))
            });
            for document in values
                .iter_mut()
                .filter(|value| value["kind"] == kind.as_str())
            {
                let path = format!(".{}", renamed.as_deref().unwrap_or(path));
                change(
                    document,
                    Some(fields::document(kind)),
                    Type::Section,
                    &path,
                    text,
                )
                .map_err(refuse)?;
            }
        }
        Manifest::from_values("the manifest, with the flags applied", &values)
    }
}

/// A comma ends an item only if another path follows, since values hold commas too.
fn split(items: &str) -> Vec<String> {
    let mut parts: Vec<String> = Vec::new();
    for piece in items.split(',') {
        match parts.last_mut().filter(|_| {
            !STARTS
                .iter()
                .any(|start| piece.trim_start_matches('"').starts_with(start))
        }) {
            Some(last) => *last += &format!(",{piece}"),
            None => parts.push(piece.into()),
        }
    }
    let unquoted = |part: &String| {
        part.strip_prefix('"')
            .and_then(|part| part.strip_suffix('"'))
            .unwrap_or(part)
            .to_owned()
    };
    parts.iter().map(unquoted).collect()
}

/// The cause, and the hint.
type Fault = (String, String);

/// Sets what is at `path` below `target` to `text`, or makes it null.
fn change(
    target: &mut Value,
    entry: Option<&Entry>,
    kind: Type,
    path: &str,
    text: Option<&str>,
) -> Result<(), Fault> {
    let mismatch = || {
        (
            format!(
                "{} is {}",
                entry.map_or("it", |entry| entry.name),
                kind.describe()
            ),
            "correct the path".into(),
        )
    };
    if path.is_empty() {
        return text
            .map_or(Ok(Value::Null), |text| assigned(target.take(), kind, text))
            .map(|value| *target = value);
    }
    if let Some((index, rest)) = path.strip_prefix('[').and_then(|path| path.split_once(']')) {
        let part = kind.item().ok_or_else(mismatch)?;
        let mut items = target.as_array().cloned().unwrap_or_default();
        let chosen = match index.parse::<usize>() {
            Ok(index) if index < items.len() + usize::from(text.is_some()) => index..index + 1,
            _ if index == "*" => 0..items.len(),
            _ => {
                return Err((
                    format!("there is no item {index}"),
                    format!("the list has {}, counted from 0", items.len()),
                ));
            }
        };
        items.resize(items.len().max(chosen.end), Value::Null);
        items[chosen]
            .iter_mut()
            .try_for_each(|item| change(item, entry, part, rest, text))?;
        items.retain(|item| !item.is_null());
        *target = items.into();
        return Ok(());
    }
    let path = path.strip_prefix('.').ok_or_else(mismatch)?;
    let (name, rest, field, part) = match (kind.entry(), entry.filter(|_| kind == Type::Section)) {
        (Some(part), _) => (path, "", None, part),
        (None, Some(section)) => {
            let (name, rest) = path.split_at(path.find(['.', '[']).unwrap_or(path.len()));
            let field = section.field(name).ok_or_else(|| {
                let hint = nearest_name(name, section).map(|name| format!("did you mean {name}?"));
                (
                    format!("unknown field {name}"),
                    hint.unwrap_or("`windlass schema` lists every field".into()),
                )
            })?;
            (name, rest, Some(field), field.kind)
        }
        (None, None) => return Err(mismatch()),
    };
    let mut fields = target.as_object().cloned().unwrap_or_default();
    change(
        fields.entry(name).or_insert(Value::Null),
        field,
        part,
        rest,
        text,
    )?;
    if fields[name].is_null() {
        fields.shift_remove(name);
    }
    if !fields.is_empty() || target.is_object() {
        *target = fields.into();
    }
    Ok(())
}

/// As in kOps, a list is added to, and a mapping takes `key=value`.
fn assigned(mut old: Value, kind: Type, text: &str) -> Result<Value, Fault> {
    match (kind, kind.entry(), text.split_once('=')) {
        (Type::Texts, ..) => {
            let old = old.as_array().cloned().unwrap_or_default();
            Ok(old
                .into_iter()
                .chain(
                    text.split(',')
                        .filter(|item| !item.is_empty())
                        .map(Value::from),
                )
                .collect())
        }
        (Type::Map | Type::Gates, ..)
            if text.contains(',') && text.split(',').all(|pair| pair.contains('=')) =>
        {
            text.split(',')
                .try_fold(old, |old, pair| assigned(old, kind, pair))
        }
        (_, Some(_), Some((key, value))) => {
            change(&mut old, None, kind, &format!(".{key}"), Some(value)).map(|()| old)
        }
        (_, Some(_), None) => Err((
            "a mapping takes a key and a value".into(),
            "write it like spec.nodeLabels=team=data".into(),
        )),
        (Type::Section, ..) if ["", "{}"].contains(&text) => {
            Ok(if old.is_object() { old } else { json!({}) })
        }
        (Type::Section | Type::Sections, ..) => Err((
            format!("it is {}", kind.describe()),
            "set its fields one by one".into(),
        )),
        // A value of the wrong type is left to the checks.
        _ => Ok(kind.read(&text.into()).unwrap_or(text.into())),
    }
}
