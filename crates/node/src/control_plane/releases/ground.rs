//! What must be there before Helm runs, and stays after it: a release's namespace, and the definitions in its `crds/`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use windlass_addons::Release;
use windlass_spec::yaml;

use crate::api::{call, call_if_found};
use crate::helm::Helm;
use crate::postrender::documents;

const MANAGER: &str = "windlass";

pub(super) async fn prepare(
    client: &kube::Client,
    helm: &Helm,
    release: &Release,
    chart: &Path,
) -> Result<()> {
    let version = call(client.apiserver_version()).await?.git_version;
    // Only a rendering leaves out the subcharts that are switched off. A chart that needs the cluster for it has none.
    let (definitions, templates) = match helm.template(release, chart, &version).await {
        Ok(text) => split(&text),
        Err(_) => (
            helm.run(&["show", "crds", &chart.display().to_string()], "")
                .await?,
            String::new(),
        ),
    };
    make_namespace(client, release, &templates)
        .await
        .context("can't make its namespace")?;
    for document in documents(&definitions) {
        for definition in yaml::documents(document)?
            .iter()
            .filter(|own| own["kind"] == "CustomResourceDefinition")
        {
            let name = definition["metadata"]["name"].as_str().unwrap_or_default();
            define(client, name, definition)
                .await
                .with_context(|| format!("can't apply the definition {name}"))?;
        }
    }
    Ok(())
}

/// A rendering's files from `crds/`, and its templates.
fn split(rendered: &str) -> (String, String) {
    let is_definition = |file: &&str| {
        file.lines()
            .next()
            .is_some_and(|path| path.contains("/crds/") && !path.contains("/templates/"))
    };
    let (definitions, templates): (Vec<_>, Vec<_>) = rendered
        .split("---\n# Source: ")
        .skip(1)
        .partition(is_definition);
    let join = |files: Vec<&str>| {
        files
            .iter()
            .map(|file| format!("\n---\n# {file}"))
            .collect()
    };
    (join(definitions), join(templates))
}

/// Helm's own way would write over a namespace that is there, and with that over the mark that keeps it.
async fn make_namespace(client: &kube::Client, release: &Release, templates: &str) -> Result<()> {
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
    if objects
        .into_iter()
        .any(|own| own["kind"] == "Namespace" && own["metadata"]["name"] == *release.namespace)
    {
        metadata["labels"] = json!({ "app.kubernetes.io/managed-by": "Helm" });
        metadata["annotations"] = json!({ "meta.helm.sh/release-name": release.name, "meta.helm.sh/release-namespace": release.namespace });
    }
    let namespace =
        Patch::Apply(json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata }));
    call(namespaces.patch(&release.namespace, &PatchParams::apply(MANAGER), &namespace))
        .await
        .map(drop)
}

/// Helm would install it once, and never upgrade it. One that somebody else has made stays theirs.
async fn define(client: &kube::Client, name: &str, definition: &Value) -> Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    let found = call_if_found(api.get_metadata(name)).await?;
    if found.is_some_and(|found| {
        !found
            .managed_fields()
            .iter()
            .any(|own| own.manager.as_deref() == Some(MANAGER))
    }) {
        return Ok(());
    }
    let mut stored = call(api.patch(
        name,
        &PatchParams::apply(MANAGER).force(),
        &Patch::Apply(definition),
    ))
    .await?;
    let is_served = |own: &CustomResourceDefinition| {
        let mut conditions = own
            .status
            .iter()
            .flat_map(|status| status.conditions.iter().flatten());
        conditions.any(|condition| condition.type_ == "Established" && condition.status == "True")
    };
    let served = async {
        while !is_served(&stored) {
            sleep(Duration::from_millis(200)).await;
            stored = call(api.get(name)).await?;
        }
        anyhow::Ok(())
    };
    ensure!(
        timeout(Duration::from_secs(30), served)
            .await
            .ok()
            .transpose()?
            .is_some(),
        "the API does not serve it"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_files_of_a_crds_folder_are_definitions() {
        let file = |path: &str, text: &str| format!("---\n# Source: {path}\n{text}\n");
        let files = [
            file("a/crds/x.yaml", "n: 1\n---\nn: 2"),
            file("a/templates/crds/y.yaml", "n: 3"),
            file("a/charts/b/crds/z", "---\nn: 4"),
        ];
        let numbers = |text: &str| {
            Vec::from_iter(
                documents(text)
                    .flat_map(|own| yaml::documents(own).unwrap())
                    .filter_map(|own| own["n"].as_u64()),
            )
        };
        let (definitions, templates) = split(&files.concat());
        assert_eq!(
            (numbers(&definitions), numbers(&templates)),
            (vec![1, 2, 4], vec![3])
        );
    }
}
