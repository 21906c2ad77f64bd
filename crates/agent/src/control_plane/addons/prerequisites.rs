//! Creates what a Helm release needs before it is installed, and what stays after it is
//! uninstalled: its namespace, and the CRDs in its chart's `crds/`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use windlass_addons::Release;
use windlass_helm::{Helm, documents};
use windlass_k8s::{call, call_if_found, wait_for_object};
use windlass_spec::yaml;

/// Our field manager in server-side applies. It also shows which CRDs Windlass has created.
const MANAGER: &str = "windlass";
const ESTABLISH_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn prepare(
    client: &kube::Client,
    helm: &Helm,
    release: &Release,
    chart: &Path,
) -> Result<()> {
    let version = call(client.apiserver_version()).await?.git_version;
    // Only a rendering leaves out the subcharts that are switched off. A chart that can't be
    // rendered without a cluster falls back to `helm show crds`.
    let (crds, templates) = match helm.template(release, chart, &version).await {
        Ok(text) => split(&text),
        Err(_) => (
            helm.run(&["show", "crds", &chart.display().to_string()], "")
                .await?,
            String::new(),
        ),
    };
    create_namespace(client, release, &templates)
        .await
        .with_context(|| format!("can't create namespace {}", release.namespace))?;
    for document in documents(&crds) {
        for crd in yaml::documents(document)?
            .iter()
            .filter(|object| object["kind"] == "CustomResourceDefinition")
        {
            let name = crd["metadata"]["name"].as_str().unwrap_or_default();
            apply_crd(client, name, crd)
                .await
                .with_context(|| format!("can't apply CRD {name}"))?;
        }
    }
    Ok(())
}

/// Splits a rendered chart into its files from `crds/` and its templates.
fn split(rendered: &str) -> (String, String) {
    let is_crd = |file: &&str| {
        file.lines()
            .next()
            .is_some_and(|path| path.contains("/crds/") && !path.contains("/templates/"))
    };
    let (crds, templates): (Vec<_>, Vec<_>) =
        rendered.split("---\n# Source: ").skip(1).partition(is_crd);
    let join = |files: Vec<&str>| {
        files
            .iter()
            .map(|file| format!("\n---\n# {file}"))
            .collect()
    };
    (join(crds), join(templates))
}

/// Creates the release's namespace if it is missing. If the chart has that Namespace among its
/// templates, it gets the labels with which Helm adopts it. Helm's `--create-namespace` would
/// overwrite an existing namespace, and with it the annotation that protects it from deletion.
async fn create_namespace(client: &kube::Client, release: &Release, templates: &str) -> Result<()> {
    let namespaces = Api::<Namespace>::all(client.clone());
    if call_if_found(namespaces.get_metadata(&release.namespace))
        .await?
        .is_some()
    {
        return Ok(());
    }
    let mut metadata = json!({ "name": release.namespace });
    let objects = documents(templates)
        .filter(|text| text.contains("Namespace"))
        .flat_map(yaml::documents)
        .flatten();
    if objects.into_iter().any(|object| {
        object["kind"] == "Namespace" && object["metadata"]["name"] == *release.namespace
    }) {
        metadata["labels"] = json!({ "app.kubernetes.io/managed-by": "Helm" });
        metadata["annotations"] = json!({ "meta.helm.sh/release-name": release.name, "meta.helm.sh/release-namespace": release.namespace });
    }
    let namespace =
        Patch::Apply(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }));
    call(namespaces.patch(&release.namespace, &PatchParams::apply(MANAGER), &namespace)).await?;
    Ok(())
}

/// Creates or upgrades a CRD, and waits until it is established. Helm would install it once, and
/// never upgrade it. A CRD that somebody else has created is left alone.
async fn apply_crd(client: &kube::Client, name: &str, crd: &Value) -> Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    let found = call_if_found(api.get_metadata(name)).await?;
    if found.is_some_and(|found| {
        !found
            .managed_fields()
            .iter()
            .any(|fields| fields.manager.as_deref() == Some(MANAGER))
    }) {
        return Ok(());
    }
    let stored = call(api.patch(
        name,
        &PatchParams::apply(MANAGER).force(),
        &Patch::Apply(crd),
    ))
    .await?;
    if is_established(&stored) {
        return Ok(());
    }
    let check = |crd: Option<&CustomResourceDefinition>| {
        if crd.is_some_and(is_established) {
            Ok(())
        } else {
            Err("the CRD is not established yet")
        }
    };
    wait_for_object(api, name, ESTABLISH_TIMEOUT, |_| {}, check).await
}

fn is_established(crd: &CustomResourceDefinition) -> bool {
    let mut conditions = crd
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Established" && condition.status == "True")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_of_a_crds_folder_are_crds() {
        let file = |path: &str, text: &str| format!("---\n# Source: {path}\n{text}\n");
        let files = [
            file("a/crds/x.yaml", "n: 1\n---\nn: 2"),
            file("a/templates/crds/y.yaml", "n: 3"),
            file("a/charts/b/crds/z", "---\nn: 4"),
        ];
        let numbers = |text: &str| {
            Vec::from_iter(
                documents(text)
                    .flat_map(|text| yaml::documents(text).unwrap())
                    .filter_map(|object| object["n"].as_u64()),
            )
        };
        let (crds, templates) = split(&files.concat());
        assert_eq!(
            (numbers(&crds), numbers(&templates)),
            (vec![1, 2, 4], vec![3])
        );
    }
}
