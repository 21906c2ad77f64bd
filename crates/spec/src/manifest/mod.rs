//! Manifests as the user wrote them: no defaults, and the place of every field.

mod check;
mod fields;
mod shape;

use std::fmt;
use std::sync::Arc;

use serde_json::Value;

pub(crate) use check::check_fields;
pub use fields::field_reference;
pub use shape::Shape;

use crate::diagnostic::{Code, Diagnostic, Diagnostics, Source};
use crate::names::{ClusterName, InvalidValue};
use crate::yaml::{self, Places};

const API_VERSIONS: [&str; 3] = ["windlass/v1", "kops.k8s.io/v1alpha2", "kops/v1alpha2"];
pub(crate) const CLUSTER_LABEL: &str = "kops.k8s.io/cluster";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Cluster,
    InstanceGroup,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// One `Cluster` or `InstanceGroup`.
#[derive(Debug, Clone)]
pub struct Document {
    kind: Kind,
    value: Value,
    source: Arc<Source>,
    places: Arc<Places>,
}

impl Document {
    fn new(value: Value, source: Arc<Source>, places: Places, found: &mut Diagnostics) -> Option<Self> {
        let mut document = Self { kind: Kind::Cluster, value, source, places: Arc::new(places) };
        let before = found.0.len();
        match document.value["kind"].as_str() {
            Some("Cluster") => {}
            Some("InstanceGroup") => document.kind = Kind::InstanceGroup,
            kind => {
                let message = kind.map_or("this document has no kind".into(), |kind| format!("unknown kind {kind:?}"));
                let code = if kind.is_some() { Code::Unsupported } else { Code::Missing };
                found.add(document.report(code, "kind", message)).hint("use Cluster or InstanceGroup");
                return None;
            }
        }
        if !document.value["apiVersion"].as_str().is_some_and(|version| API_VERSIONS.contains(&version)) {
            let hint = format!("use one of {}", API_VERSIONS.join(", "));
            found.add(document.report(Code::Invalid, "apiVersion", "missing or unknown apiVersion")).hint(hint);
        }
        if document.name().is_empty() {
            found.add(document.report(Code::Missing, "metadata.name", "metadata.name is required"));
        }
        (found.0.len() == before).then_some(document)
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn name(&self) -> String {
        scalar_text(&self.value["metadata"]["name"]).unwrap_or_default()
    }

    pub fn value(&self) -> &Value {
        &self.value
    }

    /// The path under which this document names its cluster, and that name.
    pub(crate) fn owner(&self) -> Option<(String, String)> {
        match self.kind {
            Kind::Cluster => Some(("metadata.name".into(), self.name())),
            Kind::InstanceGroup => scalar_text(&self.value["metadata"]["labels"][CLUSTER_LABEL])
                .map(|name| (format!("metadata.labels.{CLUSTER_LABEL}"), name)),
        }
    }

    /// A diagnostic that points at a field's value, or at the nearest parent that was written.
    pub(crate) fn report(&self, code: Code, path: &str, message: impl Into<String>) -> Diagnostic {
        let mut diagnostic = Diagnostic::new(code, message);
        diagnostic.path = path.to_owned();
        let parents = path.rmatch_indices(['.', '[']).map(|(end, _)| &path[..end]);
        match std::iter::once(path).chain(parents).chain([""]).find_map(|path| self.places.get(path)) {
            Some(place) if code == Code::Invalid => diagnostic.at(&self.source, place.value.clone()),
            Some(place) => diagnostic.at(&self.source, place.key.clone()),
            None => diagnostic,
        }
    }
}

/// A scalar as text: a label's `true` or a name's `1` is text to its reader.
pub(crate) fn scalar_text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The documents of one cluster.
#[derive(Debug, Clone, Default)]
pub struct Manifest {
    documents: Vec<Document>,
}

impl Manifest {
    /// Reads the documents of one file. Their fields are checked by [`Manifest::resolve`].
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, Diagnostics> {
        let text = decode(bytes)
            .ok_or_else(|| Diagnostic::new(Code::Syntax, format!("{file} is not UTF-8 or UTF-16 text")))?;
        let source = Arc::new(Source { name: file.to_owned(), text });
        let values = yaml::read(&source).map_err(|diagnostic| *diagnostic)?;
        if values.is_empty() {
            return Err(Diagnostic::new(Code::Missing, format!("{file} holds no document")).into());
        }
        let mut found = Diagnostics::default();
        let documents = values
            .into_iter()
            .filter_map(|(value, places)| Document::new(value, source.clone(), places, &mut found))
            .collect();
        if found.has_errors() { Err(found) } else { Ok(Self { documents }) }
    }

    /// Reads documents that were stored or generated. Diagnostics quote them as `to_yaml` prints them.
    pub fn from_values(origin: &str, values: &[Value]) -> Result<Self, Diagnostics> {
        let text = to_yaml(values).map_err(|error| Diagnostic::new(Code::Syntax, format!("{origin}: {error}")))?;
        Self::parse(origin, text.as_bytes())
    }

    pub fn documents(&self) -> &[Document] {
        &self.documents
    }

    pub fn values(&self) -> Vec<Value> {
        self.documents.iter().map(|document| document.value.clone()).collect()
    }

    pub fn to_yaml(&self) -> Result<String, InvalidValue> {
        to_yaml(&self.values())
    }

    pub fn find(&self, kind: Kind, name: &str) -> Option<&Document> {
        self.of_kind(kind).find(|document| document.name() == name)
    }

    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Document> {
        self.documents.iter().filter(move |document| document.kind == kind)
    }

    /// Only the documents that `keep` accepts.
    pub fn filter(&self, keep: impl Fn(&Document) -> bool) -> Self {
        Self { documents: self.documents.iter().filter(|document| keep(document)).cloned().collect() }
    }

    /// Adds the documents of another file.
    pub fn append(&mut self, other: Self) {
        self.documents.extend(other.documents);
    }

    /// Takes `newer`'s documents in place of those with the same kind and name. The others stay.
    pub fn overlaid_with(&self, newer: &Self) -> Self {
        let mut merged = self.filter(|document| newer.find(document.kind, &document.name()).is_none());
        merged.append(newer.clone());
        merged.documents.sort_by_cached_key(|document| (document.kind, document.name()));
        merged
    }

    /// The cluster that these documents name, if any does.
    pub fn cluster_name(&self) -> Result<Option<ClusterName>, Diagnostics> {
        let Some((document, (path, name))) = (self.of_kind(Kind::Cluster).chain(&self.documents))
            .find_map(|document| Some((document, document.owner()?)))
        else {
            return Ok(None);
        };
        let invalid = |error: InvalidValue| document.report(Code::Invalid, &path, error.0).into();
        name.parse().map(Some).map_err(invalid)
    }
}

fn to_yaml(values: &[Value]) -> Result<String, InvalidValue> {
    Ok(values.iter().map(yaml::to_string).collect::<Result<Vec<_>, _>>()?.join("---\n"))
}

/// Decodes UTF-8, or the UTF-16 that PowerShell's `>` writes.
fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let units = pairs.iter().map(|pair| unit(*pair));
        char::decode_utf16(units).collect::<Result<String, _>>().ok().filter(|_| rest.is_empty())
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}
