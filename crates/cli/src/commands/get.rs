//! The listings.

use anyhow::{Result, ensure};
use windlass_spec::{Kind, Manifest};

use crate::args::{Get, Output};
use crate::environment::Environment;
use crate::output::{self, or_dash};

pub async fn run(environment: &Environment, command: Get) -> Result<()> {
    match command {
        Get::Clusters { named, format } => {
            let names = match environment.explicit_name(named.cluster)? {
                Some(name) => vec![name],
                None => environment.store()?.cluster_names().await?,
            };
            let (mut clusters, mut rows) = (Manifest::default(), Vec::new());
            for name in names {
                let session = environment.session(Some(name))?;
                let (manifest, lock) = (session.manifest().await?, session.stored_lock().await?);
                let cluster = manifest.filter(|document| document.kind() == Kind::Cluster);
                let cloud =
                    cluster.documents().iter().find_map(|document| document.value()["spec"]["cloudProvider"].as_str());
                let version = lock.as_ref().map(|lock| &lock.kubernetes_version);
                rows.push([
                    session.name.to_string(),
                    or_dash(cloud),
                    or_dash(version),
                    or_dash(lock.as_ref().map(|lock| lock.api_url())),
                ]);
                clusters.append(cluster);
            }
            print_documents(format.output, &clusters, || Ok(output::table(["NAME", "CLOUD", "VERSION", "API"], rows)))
        }
        Get::Instancegroups { groups, format } => {
            let session = environment.session(None)?;
            let (manifest, lock) = (session.manifest().await?, session.stored_lock().await?);
            for name in &groups {
                ensure!(
                    manifest.find(Kind::InstanceGroup, name).is_some(),
                    "cluster {} has no group {name}",
                    session.name
                );
            }
            let is_listed = |name: &String| groups.is_empty() || groups.contains(name);
            let documents =
                manifest.filter(|document| document.kind() == Kind::InstanceGroup && is_listed(&document.name()));
            print_documents(format.output, &documents, || {
                let listed =
                    manifest.resolve(lock.as_ref())?.0.groups.into_iter().filter(|group| is_listed(&group.name));
                let rows = listed.map(|group| {
                    [group.name, group.role.to_string(), group.size.to_string(), group.max_size.to_string()]
                });
                Ok(output::table(["NAME", "ROLE", "MIN", "MAX"], rows))
            })
        }
        Get::Instances { named, format } => {
            let instances = environment.session(named.cluster)?.instances().await?;
            output::print_as(format.output, &instances, || output::instances(&instances))
        }
    }
}

/// YAML is a stream of documents that `replace -f` reads back, and JSON is always an array.
fn print_documents(output: Output, documents: &Manifest, table: impl FnOnce() -> Result<String>) -> Result<()> {
    output::print(&match output {
        Output::Table => table()?,
        Output::Yaml => documents.to_yaml()?,
        Output::Json => serde_json::to_string_pretty(&documents.values())?,
    })
}
