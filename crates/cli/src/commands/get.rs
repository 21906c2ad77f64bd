//! `windlass get`, which lists clusters and their parts.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use windlass_hint::hinted;
use windlass_ops::addons;
use windlass_ops::assets;
use windlass_ops::diagnose;
use windlass_ops::keys;
use windlass_ops::manifest::{self, Versions};
use windlass_ops::session::Session;
use windlass_spec::{ClusterName, Kind, Manifest, SecretName, SshKey};

use crate::args::{Get, Listed, Listing, Named, Output};
use crate::environment::Environment;
use crate::output::{self, or_dash};

pub async fn run(environment: &Environment, get: Get) -> Result<()> {
    let what = get.what.unwrap_or(Listed::All(Named { cluster: None }));
    let output = match (get.output, &what) {
        (Listing::Plaintext, Listed::Secrets { secrets }) => {
            return plain_secrets(&environment.session(None)?, secrets).await;
        }
        (Listing::Plaintext, _) => {
            bail!(hinted(
                "only secrets can be printed as plaintext",
                "use -o yaml"
            ))
        }
        (
            _,
            Listed::Instances(_)
            | Listed::Secrets { .. }
            | Listed::Sshpublickeys(_)
            | Listed::Versions { .. }
            | Listed::Certificates(_)
            | Listed::Addons(_)
            | Listed::Assets { .. },
        ) if get.full => {
            bail!("--full works only for clusters and instance groups")
        }
        (Listing::Json, _) => Output::Json,
        (Listing::Table, _) if !get.full => Output::Table,
        _ => Output::Yaml,
    };
    let manifest = async |session: &Session| {
        let manifest = manifest::manifest(session).await?;
        anyhow::Ok(if get.full {
            manifest.with_defaults(session.stored_lockfile().await?.as_ref())?
        } else {
            manifest
        })
    };
    match what {
        Listed::All(named) => {
            let session = environment.session(named.cluster)?;
            let manifest = manifest(&session).await?;
            if output != Output::Table {
                return output::print_documents(output, &manifest);
            }
            let cluster = output::table(CLUSTER_COLUMNS, [cluster_row(&session, &manifest).await?]);
            output::print(&format!(
                "Cluster\n{cluster}\nInstance Groups\n{}",
                groups(&manifest)
            ))
        }
        Listed::Clusters { clusters } => {
            let mut documents = Manifest::default();
            let mut rows = Vec::new();
            // One cluster that can't be read does not hide the others.
            let mut outcome = Ok(());
            for name in cluster_names(environment, clusters).await? {
                let session = environment.session(Some(name))?;
                let listed = async {
                    let manifest = manifest(&session).await?;
                    rows.push(cluster_row(&session, &manifest).await?);
                    documents.append(manifest.filter(|document| document.kind() == Kind::Cluster));
                    anyhow::Ok(())
                };
                outcome = outcome.and(listed.await);
            }
            match output {
                _ if rows.is_empty() && outcome.is_err() => {}
                Output::Table => output::print(&output::table(CLUSTER_COLUMNS, rows))?,
                _ => output::print_documents(output, &documents)?,
            }
            outcome
        }
        Listed::Instancegroups { groups: names } => {
            let session = environment.session(None)?;
            let manifest = manifest(&session).await?;
            for name in &names {
                ensure!(
                    manifest.find(Kind::InstanceGroup, name).is_some(),
                    "cluster {} has no group {name}",
                    session.name
                );
            }
            let listed = manifest.filter(|document| {
                document.kind() == Kind::InstanceGroup
                    && (names.is_empty() || names.contains(&document.name()))
            });
            if output == Output::Table {
                output::print(&groups(&listed))
            } else {
                output::print_documents(output, &listed)
            }
        }
        Listed::Versions { channel } => {
            let versions = match channel {
                None if environment.name.is_some() => {
                    manifest::versions(&environment.session(None)?).await?
                }
                channel => Versions::for_new_clusters(&channel.unwrap_or_default())?,
            };
            output::print_as(output, &versions, || output::versions(&versions))
        }
        Listed::Addons(named) => {
            let listed = addons::addons(&environment.session(named.cluster)?).await?;
            output::print_as(output, &listed, || output::addons(&listed))
        }
        Listed::Assets {
            named,
            copy,
            from,
            files_to,
        } => {
            let session = environment.session(named.cluster)?;
            let listed = assets::assets(&session, copy, from, files_to).await?;
            environment.terminal.clear_activity();
            output::print_as(output, &listed, || output::assets(&listed))?;
            let errors: Vec<String> = listed
                .iter()
                .filter_map(|asset| Some(format!("{}: {}", asset.source, asset.error.as_ref()?)))
                .collect();
            ensure!(
                errors.is_empty(),
                "{} of {} assets could not be {}\n{}",
                errors.len(),
                listed.len(),
                if copy { "copied" } else { "read" },
                errors.join("\n")
            );
            Ok(())
        }
        Listed::Certificates(named) => {
            let listed = diagnose::certificates(&environment.session(named.cluster)?).await?;
            output::print_as(output, &listed, || output::certificates(&listed))
        }
        Listed::Instances(named) => {
            let instances = diagnose::instances(&environment.session(named.cluster)?).await?;
            output::print_as(output, &instances, || output::instances(&instances))
        }
        Listed::Secrets { secrets } => {
            let names = secret_names(&environment.session(None)?, &secrets).await?;
            let listed: Vec<Value> = names.iter().map(|name| json!({ "name": name })).collect();
            output::print_as(output, &listed, || {
                output::table(["NAME"], names.iter().map(|name| [name.to_string()]))
            })
        }
        Listed::Sshpublickeys(named) => {
            let manifest = manifest(&environment.session(named.cluster)?).await?;
            let keys = manifest
                .of_kind(Kind::SshCredential)
                .filter_map(|key| key.value()["spec"]["publicKey"].as_str()?.parse().ok());
            let keys: Vec<SshKey> = keys.collect();
            let listed: Vec<Value> = keys
                .iter()
                .map(|key| json!({ "id": key.fingerprint(), "publicKey": key.to_string() }))
                .collect();
            output::print_as(output, &listed, || {
                output::table(["ID"], keys.iter().map(|key| [key.fingerprint()]))
            })
        }
    }
}

async fn cluster_names(
    environment: &Environment,
    given: Vec<ClusterName>,
) -> Result<Vec<ClusterName>> {
    match &environment.name {
        _ if !given.is_empty() => Ok(given),
        Some(name) => Ok(vec![name.clone()]),
        None => Ok(environment.store()?.cluster_names().await?),
    }
}

const CLUSTER_COLUMNS: [&str; 4] = ["NAME", "CLOUD", "VERSION", "API"];

async fn cluster_row(session: &Session, manifest: &Manifest) -> Result<[String; 4]> {
    let lockfile = session.stored_lockfile().await?;
    let cloud = manifest
        .of_kind(Kind::Cluster)
        .find_map(|cluster| cluster.value()["spec"]["cloudProvider"].as_str());
    let version = lockfile
        .as_ref()
        .map(|lockfile| &lockfile.kubernetes_version);
    Ok([
        session.name.to_string(),
        or_dash(cloud),
        or_dash(version),
        or_dash(
            lockfile
                .as_ref()
                .filter(|lockfile| !lockfile.api_host.is_empty())
                .map(|lockfile| lockfile.api_url()),
        ),
    ])
}

fn groups(manifest: &Manifest) -> String {
    let rows = manifest.groups().into_iter().map(|group| {
        [
            group.name,
            group.role.to_string(),
            group.size.to_string(),
            group.max_size.to_string(),
        ]
    });
    output::table(["NAME", "ROLE", "MIN", "MAX"], rows)
}

async fn secret_names(session: &Session, given: &[SecretName]) -> Result<Vec<SecretName>> {
    let stored = keys::secret_names(session).await?;
    match given.iter().find(|name| !stored.contains(name)) {
        Some(name) => bail!("cluster {} has no secret {name}", session.name),
        None => Ok(if given.is_empty() {
            stored
        } else {
            given.to_vec()
        }),
    }
}

async fn plain_secrets(session: &Session, given: &[SecretName]) -> Result<()> {
    for name in secret_names(session, given).await? {
        output::print(keys::secret(session, name).await?.expose())?;
    }
    Ok(())
}
