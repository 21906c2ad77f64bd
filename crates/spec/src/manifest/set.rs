//! Applies `--set` and `--unset` to a manifest. They take the same paths as in kOps.

use serde_json::{Value, json};

use super::Manifest;
use super::check::nearest_name;
use crate::diagnostic::{Code, Diagnostic, Diagnostics};
use crate::fields::{self, Entry, Type};
use crate::kind::Kind;

/// kOps' `--set` takes the paths of its internal API. Each pair has such a path and the manifest's
/// path for the same field.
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
const PATH_PREFIXES: [&str; 4] = ["spec.", "metadata.", "cluster.", "instancegroup."];

/// The values of `--set` and `--unset`. The latter are applied first.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Settings {
    /// Each item has the form `path=value`.
    pub set: Vec<String>,
    pub unset: Vec<String>,
}

impl Settings {
    pub fn is_empty(&self) -> bool {
        self.set.is_empty() && self.unset.is_empty()
    }

    /// Returns `manifest` with these changes applied to each document of this kind.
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
            let refuse = |(cause, hint): CauseAndHint| {
                Diagnostic::new(Code::Invalid, format!("{flag} {item}: {cause}"))
                    .hint(hint)
                    .clone()
            };
            let (path, text) = match item.split_once('=') {
                _ if flag == "--unset" => (item.as_str(), None),
                Some((path, text)) => (path, Some(text)),
                None => {
                    return Err(refuse((
                        "the value is missing".into(),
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

/// Splits the value of one `--set` or `--unset` into its items. A comma ends an item only if
/// another path follows, since values hold commas too.
fn split(items: &str) -> Vec<String> {
    let mut parts: Vec<String> = Vec::new();
    for piece in items.split(',') {
        match parts.last_mut().filter(|_| {
            !PATH_PREFIXES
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

/// Why a path or a value was refused, and what to do about it.
type CauseAndHint = (String, String);

/// Sets the field at `path` below `target` to `text`. Without `text`, it removes the field. `kind`
/// is the type of `target`, and `entry` is its row in the field tables, if it has one.
fn change(
    target: &mut Value,
    entry: Option<&Entry>,
    kind: Type,
    path: &str,
    text: Option<&str>,
) -> Result<(), CauseAndHint> {
    let mismatch = || {
        (
            format!(
                "{} is {}",
                entry.map_or("the value", |entry| entry.name),
                kind.describe()
            ),
            "correct the path; `windlass schema` lists every field".into(),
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
                    format!(
                        "indices start at 0, and the list's length is {}",
                        items.len()
                    ),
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

/// Returns the new value of a field. As in kOps, setting a list appends to it, and a mapping takes
/// `key=value`.
fn assigned(mut old: Value, kind: Type, text: &str) -> Result<Value, CauseAndHint> {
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
            format!("the field is {}", kind.describe()),
            "set its fields one by one".into(),
        )),
        // A value of the wrong type is kept, so that the manifest's checks report it.
        _ => Ok(kind.read(&text.into()).unwrap_or(text.into())),
    }
}
