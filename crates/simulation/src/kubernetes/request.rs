//! A request to the API, taken apart.

use std::collections::BTreeMap;

use http::Method;
use serde_json::Value;

pub struct Request {
    pub method: Method,
    pub path: String,
    pub namespace: Option<String>,
    /// What follows the API's version and the namespace, such as `pods`, a name and `eviction`.
    pub target: Vec<String>,
    query: BTreeMap<String, String>,
    pub body: Value,
}

impl Request {
    pub fn new(method: Method, uri: &http::Uri, body: &[u8]) -> Self {
        let segments: Vec<&str> = uri.path().split('/').skip(1).collect();
        let (namespace, target) = match segments.as_slice() {
            ["api", _, "namespaces", namespace, target @ ..]
            | ["apis", _, _, "namespaces", namespace, target @ ..] => (Some(*namespace), target),
            ["api", _, target @ ..] | ["apis", _, _, target @ ..] => (None, target),
            target => (None, target),
        };
        let query = uri.query().unwrap_or_default().as_bytes();
        Self {
            method,
            path: uri.path().into(),
            namespace: namespace.map(str::to_owned),
            target: target.iter().map(|segment| (*segment).into()).collect(),
            query: url::form_urlencoded::parse(query).into_owned().collect(),
            body: serde_json::from_slice(body).unwrap_or_default(),
        }
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    pub fn is_watch(&self) -> bool {
        self.parameter("watch").is_some()
    }

    pub fn is_write(&self) -> bool {
        self.method != Method::GET && self.parameter("dryRun").is_none()
    }

    /// Whether an object is in the request's namespace, and matches its selectors.
    pub fn selects(&self, object: &Value) -> bool {
        let metadata = &object["metadata"];
        let label = |key: &str| metadata["labels"][key].as_str();
        let field = |path: &str| {
            path.split('.')
                .fold(object, |value, key| &value[key])
                .as_str()
        };
        let namespace = self.namespace.as_deref();
        namespace.is_none_or(|namespace| metadata["namespace"] == namespace)
            && matches(self.parameter("labelSelector"), label)
            && matches(self.parameter("fieldSelector"), field)
    }
}

fn matches<'a>(selector: Option<&str>, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
    let terms = selector.unwrap_or_default().split(',');
    terms.filter(|term| !term.is_empty()).all(|term| {
        if let Some((key, value)) = term.split_once("!=") {
            return value_of(key) != Some(value);
        }
        match term.split_once('=') {
            Some((key, value)) => value_of(key) == Some(value.trim_start_matches('=')),
            None => value_of(term).is_some(),
        }
    })
}
