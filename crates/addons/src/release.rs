//! A Helm release, as the command stores it and a control plane installs it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windlass_spec::Revision;

const API_VERSION: &str = "windlass/v1";
pub(crate) const NODE_LOCAL_DNS: &str = "node-local-dns";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    pub name: String,
    pub namespace: String,
    pub chart: Chart,
    pub values: Value,
    /// Deployments whose chart has no value for that.
    pub on_host_network: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<ServiceRole>,
    /// The releases that must be deployed first.
    pub after: Vec<String>,
    /// No pod runs without it, so it is put in place before anything is waited for.
    pub is_early: bool,
    pub timeout_seconds: u32,
}

/// The cloud's role that the pods of one of a release's service accounts take.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceRole {
    pub account: String,
    pub arn: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Chart {
    Published {
        /// `https://`, `http://` or `oci://`.
        repository: String,
        name: String,
        version: String,
        /// The URL of a copy, which is used instead.
        mirror: Option<String>,
    },
    /// By path, without `Chart.yaml`.
    Own { files: BTreeMap<String, String> },
}

impl Chart {
    pub fn version(&self) -> Option<&str> {
        if let Self::Published { version, .. } = self {
            Some(version)
        } else {
            None
        }
    }

    /// Where a mirror of files has it.
    pub fn mirror_path(&self) -> Option<String> {
        let Self::Published {
            repository,
            name,
            version,
            ..
        } = self
        else {
            return None;
        };
        let folder = repository
            .split_once("://")?
            .1
            .trim_end_matches('/')
            .replace(':', "-");
        Some(format!("charts/{folder}/{name}-{version}.tgz"))
    }

    /// A chart that installs these objects as they are.
    pub(crate) fn of_objects(objects: &[Value]) -> Self {
        let text = |are_crds: bool| {
            let chosen = objects
                .iter()
                .filter(|object| (object["kind"] == "CustomResourceDefinition") == are_crds);
            chosen
                .map(|object| format!("---\n{object}\n"))
                .collect::<String>()
        };
        let files = [
            ("crds/all.yaml", text(true)),
            ("objects.yaml", text(false)),
            (
                "templates/all.yaml",
                r#"{{ .Files.Get "objects.yaml" }}"#.into(),
            ),
        ];
        Self::Own {
            files: files
                .into_iter()
                .filter(|(_, text)| !text.is_empty())
                .map(|(path, text)| (path.into(), text))
                .collect(),
        }
    }
}

impl std::fmt::Display for Chart {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Published {
                repository, name, ..
            } => write!(f, "{}/{name}", repository.trim_end_matches('/')),
            Self::Own { .. } => write!(f, "stored ({:.8})", Revision::of(self)),
        }
    }
}

impl Release {
    /// Of all that Helm is given. Where the chart is copied from makes no difference.
    pub fn revision(&self) -> Revision {
        Revision::of(&(
            &self.namespace,
            self.chart.to_string(),
            self.chart.version(),
            &self.values,
            &self.on_host_network,
        ))
    }

    /// Whether a node's own config may count on it.
    pub fn serves_nodes(&self) -> bool {
        self.is_early || self.name == NODE_LOCAL_DNS
    }

    /// As an item of the stored list.
    pub fn to_item(&self) -> Value {
        json!({ "apiVersion": API_VERSION, "kind": "Release", "metadata": { "name": self.name }, "spec": self })
    }

    /// The Kubernetes objects and the releases of a stored list.
    pub fn split(list: Vec<Value>) -> Result<(Vec<Value>, Vec<Self>), serde_json::Error> {
        let (releases, objects): (Vec<Value>, Vec<Value>) = list
            .into_iter()
            .partition(|item| item["apiVersion"] == API_VERSION);
        Ok((
            objects,
            releases
                .into_iter()
                .map(|mut item| serde_json::from_value(item["spec"].take()))
                .collect::<Result<_, _>>()?,
        ))
    }
}
