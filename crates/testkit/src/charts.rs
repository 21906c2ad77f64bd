//! Checks our Helm values against the charts: that the charts know the keys, that they render, and
//! that a real API server accepts the result.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use windlass_addons::{Chart, Release};
use windlass_helm::Helm;
use windlass_spec::{Addons, Cluster, yaml};

use crate::{Rig, block_on, eventually, run, samples, variants};

#[derive(Default)]
pub struct Findings {
    /// For each chart, how many of its renderings the API server was given.
    pub checked: BTreeMap<String, usize>,
    /// The charts and CRDs that could not be checked, because the folder lacks them.
    pub absent: BTreeSet<String>,
    /// The problems that were found.
    pub faults: BTreeSet<String>,
}

/// An unpacked chart.
struct Source {
    folder: PathBuf,
    defaults: Value,
    /// The text of the chart's values file, where a key without a default appears in a comment.
    values_text: String,
    /// The text of all the chart's templates.
    text: String,
}

impl Source {
    fn read(folder: &Path) -> Self {
        let document = |folder: &Path| {
            fs::read_to_string(folder.join("values.yaml"))
                .ok()
                .and_then(|text| yaml::from_str::<Value>(&text).ok())
        };
        let mut defaults = document(folder)
            .filter(Value::is_object)
            .unwrap_or(json!({}));
        for inner in fs::read_dir(folder.join("charts"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let mut subchart_defaults = document(&inner.path()).unwrap_or_default();
            let name = inner.file_name().to_string_lossy().into_owned();
            defaults
                .get(&name)
                .cloned()
                .into_iter()
                .for_each(|outer| windlass_addons::merge(&mut subchart_defaults, outer));
            defaults[name] = subchart_defaults;
        }
        let script = r#"find "$0" -type f -path '*/templates/*' -exec cat {} +"#;
        Self {
            folder: folder.into(),
            defaults,
            values_text: fs::read_to_string(folder.join("values.yaml")).unwrap_or_default(),
            text: run(
                std::process::Command::new("sh")
                    .args(["-c", script])
                    .arg(folder),
                "",
            )
            .ok(),
        }
    }

    /// Returns the values below `path` that neither the chart's defaults nor its templates know.
    fn unknown(&self, values: &Value, defaults: &Value, path: &str) -> Vec<String> {
        let ends_word =
            |at: usize| !self.text[at..].starts_with(|c: char| c.is_alphanumeric() || c == '_');
        let uses = |path: &str| {
            self.text
                .match_indices(path)
                .map(|(at, _)| at + path.len())
                .filter(|at| ends_word(*at))
                .collect::<Vec<_>>()
        };
        let of_key = |(key, value): (&String, &Value)| {
            let below = format!("{path}.{key}");
            let default = defaults.get(key);
            let use_offsets = uses(&format!(".Values{below}"));
            // A template that takes a mapping whole passes on any key.
            let is_passed_on = use_offsets
                .iter()
                .any(|at| !self.text[*at..].starts_with('.'))
                && !use_offsets
                    .iter()
                    .any(|at| self.text[*at..].starts_with('.'));
            match default {
                Some(default) if default.as_object().is_none_or(|keys| keys.is_empty()) => {
                    Vec::new()
                }
                _ if is_passed_on => Vec::new(),
                None if use_offsets.is_empty()
                    && !self.values_text.contains(&format!("# {key}:")) =>
                {
                    vec![below]
                }
                _ => self.unknown(value, default.unwrap_or(&Value::Null), &below),
            }
        };
        values
            .as_object()
            .filter(|_| !self.passes_on(path))
            .into_iter()
            .flatten()
            .flat_map(of_key)
            .collect()
    }

    /// Whether a template writes out all that is at this path, or goes through its keys.
    fn passes_on(&self, path: &str) -> bool {
        let name = format!(".Values{path}");
        let is_whole = |line: &&str| {
            line.match_indices(&name)
                .any(|(at, _)| line[at + name.len()..].starts_with([' ', ')']))
        };
        !path.is_empty()
            && self.text.lines().filter(is_whole).any(|line| {
                ["toYaml", "toJson", "range", "omit", "deepCopy"]
                    .iter()
                    .any(|word| line.contains(word))
            })
    }
}

/// Returns the directory of each chart in `folder`, by name and version.
fn find(folder: &Path) -> BTreeMap<(String, String), PathBuf> {
    let about = |folder: PathBuf| {
        let about: Value =
            yaml::from_str(&fs::read_to_string(folder.join("Chart.yaml")).ok()?).ok()?;
        Some((
            (
                about["name"].as_str()?.into(),
                about["version"].as_str()?.trim_start_matches('v').into(),
            ),
            folder,
        ))
    };
    fs::read_dir(folder)
        .expect("the folder of charts")
        .flatten()
        .filter_map(|entry| about(entry.path()))
        .collect()
}

/// Checks the values of every addon, in each of its modes. `folder` has a directory for each
/// published chart. The rig's cluster must be running, and gets the charts' CRDs.
pub fn check(rig: &Rig, folder: &Path) -> Findings {
    let helm = Helm {
        binary: crate::cache::binary("helm"),
        home: rig.path("helm"),
        logins: None,
    };
    let published = find(folder);
    let resolve = |documents: Vec<Value>| variants::resolve(&documents).expect("a valid cluster");
    // The clusters of the field samples only have their values checked. Those of the variants are
    // also rendered, which is what the boolean beside each cluster says.
    let of_fields = samples::samples().into_iter().filter(|sample| {
        sample.beside.is_some() && sample.cloud.is_none() && !sample.path.starts_with("addons")
    });
    let of_fields = of_fields.map(|sample| {
        (
            resolve(sample.applied_to(variants::documents(json!({})), true)),
            false,
        )
    });
    let clusters = variants::all()
        .into_iter()
        .map(|(spec, _)| (resolve(variants::documents(spec)), true))
        .chain(of_fields);

    let mut findings = Findings::default();
    let mut seen = HashSet::new();
    let mut sources = BTreeMap::new();
    for (cluster, is_rendered) in clusters {
        let releases = windlass_addons::addons(&cluster, cluster.kubernetes_version.minor())
            .into_iter()
            .map(|addon| addon.release);
        for release in releases.filter(|release| seen.insert(release.revision())) {
            let (name, path) = match &release.chart {
                Chart::Inline { .. } => (
                    format!("{} (ours)", release.name),
                    block_on(helm.fetch(&release.chart)).ok(),
                ),
                Chart::Published { name, version, .. } => (
                    format!("{name} {version}"),
                    published
                        .get(&(name.clone(), version.trim_start_matches('v').into()))
                        .cloned(),
                ),
            };
            let Some(path) = path else {
                findings.absent.extend(is_rendered.then_some(name));
                continue;
            };
            let source = sources
                .entry(name.clone())
                .or_insert_with(|| Source::read(&path));
            let unknown = source.unknown(&release.values, &source.defaults, "");
            findings.faults.extend(
                unknown
                    .iter()
                    .map(|path| format!("{name}: it does not know the value {}", &path[1..])),
            );
            if is_rendered {
                let fault = submit(rig, &helm, &cluster, &release, &source.folder).err();
                // Cilium creates its CRDs when it runs, and Calico's are in a chart that the folder
                // may lack.
                let lacks_crd = fault
                    .as_ref()
                    .is_some_and(|cause| cause.contains("no matches for kind"));
                if release.name == Addons::METADATA_POLICY && lacks_crd {
                    findings.absent.insert(format!(
                        "the CRD of {name} for {}",
                        release.values["network"]
                    ));
                    continue;
                }
                findings
                    .faults
                    .extend(fault.map(|cause| format!("{name}: {cause}")));
                *findings.checked.entry(name).or_default() += 1;
            }
        }
    }
    findings
}

/// Renders a release, and has the API server validate its objects.
fn submit(
    rig: &Rig,
    helm: &Helm,
    cluster: &Cluster,
    release: &Release,
    chart: &Path,
) -> Result<(), String> {
    let objects = block_on(helm.render(release, chart, &cluster.kubernetes_version))
        .map_err(|error| format!("{error:#}"))?;
    if let Some(role) = release
        .role
        .as_ref()
        .filter(|role| !json!(objects).to_string().contains(&role.arn))
    {
        return Err(format!(
            "no pod has the service account {}, which is to get a role",
            role.account
        ));
    }
    let objects = objects
        .into_iter()
        .flat_map(|object| object["items"].as_array().cloned().unwrap_or(vec![object]));
    let kubectl = |words: &str, objects: &[Value]| {
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string();
        let outcome = run(&mut rig.kubectl_command(&format!("{words} -f -")), &list);
        if objects.is_empty() || outcome.code == Some(0) {
            Ok(())
        } else {
            Err(outcome.stderr)
        }
    };
    // CRDs and Namespaces are really applied, because a dry run of the other objects needs them.
    let (mut real, rest): (Vec<Value>, Vec<Value>) = objects.partition(|object| {
        object["kind"] == "CustomResourceDefinition" || object["kind"] == "Namespace"
    });
    let crds: Vec<Value> = real
        .iter()
        .filter(|object| object["kind"] != "Namespace")
        .cloned()
        .collect();
    real.push(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": release.namespace } }));
    let apply = "apply --server-side --force-conflicts --validate=strict";
    kubectl(apply, &real)?;
    eventually(|| kubectl("wait --for=condition=Established", &crds));
    let (placed, unplaced): (Vec<Value>, Vec<Value>) = rest
        .into_iter()
        .partition(|object| object["metadata"]["namespace"].is_string());
    kubectl(&format!("{apply} --dry-run=server"), &placed)?;
    kubectl(
        &format!("{apply} --dry-run=server --namespace {}", release.namespace),
        &unplaced,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_known_by_a_default_by_a_template_or_below_a_mapping_that_is_passed_on() {
        let defaults =
            json!({ "image": { "tag": "" }, "labels": {}, "resources": { "limits": {} } });
        let text = "{{ .Values.image.tag }} {{ .Values.hidden.deep }} {{ toYaml .Values.resources | indent 2 }} {{ .Values.replicaCount }}".into();
        let values = json!({
            "image": { "tag": 1, "tags": 1, "digest": 1 }, "labels": { "a": 1 }, "resources": { "requests": 1 },
            "hidden": { "deep": 1, "deeper": 1 }, "replica": 1,
        });
        let source = Source {
            folder: PathBuf::new(),
            defaults: defaults.clone(),
            values_text: "# digest: a".into(),
            text,
        };
        assert_eq!(
            source.unknown(&values, &defaults, ""),
            [".image.tags", ".hidden.deeper", ".replica"]
        );
    }
}
