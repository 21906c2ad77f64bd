//! Checks the GCE mock's requests and replies against Google's discovery documents, which are the
//! published schemas of its APIs.

use std::collections::HashMap;

use serde_json::Value;

use super::{items, word};

const SERVICES: [&str; 6] = [
    "compute.v1",
    "dns.v1",
    "iam.v1",
    "cloudresourcemanager.v1",
    "cloudkms.v1",
    "storage.v1",
];

pub(super) struct Discovery(Vec<Value>);

/// The documented method that a request is for.
pub(super) struct Call<'a> {
    service: &'a Value,
    method: &'a Value,
    /// The call's path below the service's own.
    pub path: String,
}

fn methods(owner: &Value) -> Vec<&Value> {
    let of = |key: &str| {
        owner[key]
            .as_object()
            .into_iter()
            .flat_map(|all| all.values())
    };
    of("methods")
        .chain(of("resources").flat_map(methods))
        .collect()
}

/// Whether `path` matches a method's path template, such as `projects/{project}/zones/{zone}`.
fn fits(template: &str, path: &str) -> bool {
    let part = |(wanted, given): (&str, &str)| match wanted.split_once('}') {
        Some((_, verb)) => given
            .strip_suffix(verb)
            .is_some_and(|name| !name.contains(':')),
        None => wanted == given,
    };
    template.split('/').count() == path.split('/').count()
        && template.split('/').zip(path.split('/')).all(part)
}

impl Discovery {
    pub fn load() -> Self {
        let python = std::fs::read_dir(crate::cache().root().join("moto/lib"))
            .ok()
            .and_then(|mut all| all.next()?.ok());
        let folder = python
            .expect("Python's tools, which scripts/test installs")
            .path()
            .join("site-packages/googleapiclient/discovery_cache/documents");
        let read = |name| {
            serde_json::from_slice(
                &std::fs::read(folder.join(format!("{name}.json"))).expect("the document"),
            )
            .expect("JSON")
        };
        let with_methods = |mut service: Value| {
            service["all"] = methods(&service).into_iter().cloned().collect();
            service
        };
        Self(SERVICES.map(read).map(with_methods).into())
    }

    /// Finds the documented method of a request. `verb` is the HTTP method. The mock serves each
    /// service under a path with its name.
    pub fn find(&self, verb: &str, path: &str) -> Option<Call<'_>> {
        self.0.iter().find_map(|service| {
            let start = Some(word(&service["servicePath"]).to_owned())
                .filter(|prefix| !prefix.is_empty())
                .unwrap_or(format!("{}/", word(&service["name"])));
            let path = path.strip_prefix('/')?.strip_prefix(&start)?;
            let template = |method: &'_ Value| {
                // Cloud DNS has the service's name in each method's path.
                let whole = method["flatPath"].as_str().unwrap_or(word(&method["path"]));
                whole.strip_prefix(&start).unwrap_or(whole).to_owned()
            };
            let fitting = items(&service["all"])
                .filter(|method| method["httpMethod"] == verb && fits(&template(method), path));
            Some(Call {
                service,
                method: fitting.min_by_key(|method| template(method).matches('{').count())?,
                path: path.into(),
            })
        })
    }
}

impl Call<'_> {
    /// Returns the method's id, such as `compute.disks.get`.
    pub fn id(&self) -> &str {
        word(&self.method["id"])
    }

    pub fn request_problems(&self, query: &HashMap<String, String>, body: &Value) -> Vec<String> {
        let is_known = |name: &&String| {
            [self.method, self.service]
                .iter()
                .any(|owner| owner["parameters"][name].is_object())
        };
        let required = self.method["parameters"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, parameter)| {
                parameter["required"] == true && parameter["location"] == "query"
            });
        let mut problems: Vec<String> = query
            .keys()
            .filter(|name| !is_known(name))
            .map(|name| format!("it takes no parameter {name}"))
            .collect();
        problems.extend(
            required
                .filter(|(name, _)| !query.contains_key(*name))
                .map(|(name, _)| format!("it needs the parameter {name}")),
        );
        if self.method["request"].is_object()
            || body.as_object().is_some_and(|fields| !fields.is_empty())
        {
            self.check(&self.method["request"], body, "request", &mut problems);
        }
        problems
    }

    pub fn reply_problems(&self, body: &Value) -> Vec<String> {
        let mut problems = Vec::new();
        self.check(&self.method["response"], body, "reply", &mut problems);
        problems
    }

    fn check(&self, schema: &Value, value: &Value, at: &str, problems: &mut Vec<String>) {
        let schema = schema["$ref"]
            .as_str()
            .map_or(schema, |name| &self.service["schemas"][name]);
        match (word(&schema["type"]), value) {
            (_, Value::Null)
            | ("any", _)
            | ("boolean", Value::Bool(_))
            | ("integer" | "number", Value::Number(_)) => {}
            // Google's OpenTofu provider sends these for what is not set.
            _ if *value == "" || value.as_array().is_some_and(Vec::is_empty) => {}
            // A number of 64 bits is written as text, and is read either way.
            ("string", Value::Number(_))
                if word(&schema["format"]).ends_with("int64") && at.starts_with("request") => {}
            ("string", Value::String(_))
                if schema["enum"].is_null()
                    || items(&schema["enum"]).any(|variant| variant == value) => {}
            ("array", Value::Array(all)) => all
                .iter()
                .for_each(|item| self.check(&schema["items"], item, at, problems)),
            ("object", Value::Object(all)) => {
                for (key, field) in all {
                    let inner = schema["properties"]
                        .get(key)
                        .unwrap_or(&schema["additionalProperties"]);
                    self.check(inner, field, &format!("{at}.{key}"), problems);
                }
            }
            _ => problems.push(format!("{at} can't be {value}")),
        }
    }
}
