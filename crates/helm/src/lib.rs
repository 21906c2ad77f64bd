//! Runs Helm, isolated from any Helm settings of the machine or its user.

mod postrender;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use windlass_addons::{Chart, Release};
use windlass_protocol::{paths, redact};
use windlass_spec::{KubernetesVersion, Revision, yaml};

pub use crate::postrender::{documents, postrender, postrender_options};

/// Helm's error messages are cut to this many bytes.
const MESSAGE_LENGTH: usize = 1500;

pub struct Helm {
    pub binary: PathBuf,
    /// The directory for Helm's own files, and for the charts that it has fetched.
    pub home: PathBuf,
    /// A Docker config file with the logins for charts in a registry.
    pub logins: Option<PathBuf>,
}

impl Helm {
    /// Runs Helm with `input` on its standard input, and returns its standard output. An error
    /// holds Helm's message, with secrets redacted.
    pub async fn run(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut command = tokio::process::Command::new(&self.binary);
        command
            .args(arguments)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        for name in ["CACHE_HOME", "CONFIG_HOME", "DATA_HOME", "PLUGINS"] {
            command.env(format!("HELM_{name}"), self.home.join(name.to_lowercase()));
        }
        if let Some(file) = &self.logins {
            command.env("HELM_REGISTRY_CONFIG", file);
        }
        command.env("KUBECONFIG", "/dev/null");
        let mut child = command
            .stdin(Stdio::piped())
            .spawn()
            .with_context(|| format!("can't run {}", self.binary.display()))?;
        let mut stdin = child.stdin.take().context("helm has no standard input")?;
        let (_, output) = tokio::join!(
            async move { stdin.write_all(input.as_bytes()).await },
            child.wait_with_output()
        );
        let output = output?;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            let message = message
                .rsplit_once("Error: ")
                .map_or(&*message, |(_, error)| error)
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            bail!(
                "{}",
                redact::text(&message[..message.floor_char_boundary(MESSAGE_LENGTH)])
            );
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Where the chart is stored, once it has been fetched.
    pub fn path_of(&self, chart: &Chart) -> PathBuf {
        let name = Revision::of(&(chart.to_string(), chart.version()));
        self.home.join("charts").join(if chart.version().is_some() {
            format!("{name}.tgz")
        } else {
            name.to_string()
        })
    }

    /// Downloads a chart, or writes out an inline one, unless it is stored already. Returns its
    /// path.
    pub async fn fetch(&self, chart: &Chart) -> Result<PathBuf> {
        let path = self.path_of(chart);
        if path.exists() {
            return Ok(path);
        }
        fs::create_dir_all(self.home.join("charts"))
            .with_context(|| format!("can't create {}", self.home.display()))?;
        let staging = tempfile::tempdir_in(self.home.join("charts"))?;
        match chart {
            Chart::Inline { files } => {
                let chart_yaml =
                    json!({ "apiVersion": "v2", "name": "windlass", "version": "1.0.0" })
                        .to_string();
                for (name, text) in files
                    .iter()
                    .map(|(name, text)| (name.as_str(), text))
                    .chain([("Chart.yaml", &chart_yaml)])
                {
                    write(staging.path().join("chart").join(name), text.as_bytes())?;
                }
            }
            Chart::Published {
                repository,
                name,
                version,
                mirror,
            } => {
                let reference = chart.to_string();
                let folder = staging.path().display().to_string();
                let source = match mirror {
                    Some(url) => vec![url.as_str()],
                    None if repository.starts_with("oci://") => {
                        vec![&reference, "--version", version]
                    }
                    None => vec![name.as_str(), "--repo", repository, "--version", version],
                };
                let pull = self
                    .run(
                        &[&["pull", "--destination", &folder], &source[..]].concat(),
                        "",
                    )
                    .await;
                pull.with_context(|| {
                    format!(
                        "can't download the chart {} {version}",
                        mirror.as_ref().unwrap_or(&reference)
                    )
                })?;
            }
        }
        let fetched = fs::read_dir(staging.path())?
            .next()
            .context("`helm pull` succeeded, but wrote no file")??
            .path();
        fs::File::open(&fetched)?.sync_all()?;
        // Another process may have fetched it meanwhile.
        fs::rename(fetched, &path)
            .or_else(|error| if path.exists() { Ok(()) } else { Err(error) })?;
        Ok(path)
    }

    /// Returns the output of `helm template` for the Kubernetes `version`. Unlike [`Self::render`],
    /// this does not apply the post-renderer.
    pub async fn template(&self, release: &Release, chart: &Path, version: &str) -> Result<String> {
        let chart = chart.display().to_string();
        let arguments = [
            "template",
            &release.name,
            &chart,
            "--namespace",
            &release.namespace,
            "--kube-version",
            version,
        ];
        self.run(
            &[
                &arguments[..],
                &["--include-crds", "--skip-tests", "--values=-"],
            ]
            .concat(),
            &release.values.to_string(),
        )
        .await
    }

    /// Returns the objects that the release would install, without using a cluster.
    pub async fn render(
        &self,
        release: &Release,
        chart: &Path,
        version: &KubernetesVersion,
    ) -> Result<Vec<Value>> {
        let text = postrender(
            &self.template(release, chart, &version.to_string()).await?,
            &postrender_options(release),
        )?;
        Ok(documents(&text)
            .map(yaml::documents)
            .collect::<Result<Vec<_>, _>>()?
            .concat())
    }

    /// Installs the plugin that pipes each release through `windlass node postrender`.
    pub fn install_plugin(&self) -> Result<()> {
        let command = json!([{ "command": paths::AGENT, "args": ["node", "postrender"] }]);
        let plugin = json!({
            "apiVersion": "v1", "type": "postrenderer/v1", "name": "windlass", "version": "1.0.0",
            "runtime": "subprocess", "runtimeConfig": { "platformCommand": command },
        });
        write(
            self.home.join("plugins/windlass/plugin.yaml"),
            plugin.to_string().as_bytes(),
        )
    }
}

fn write(path: PathBuf, bytes: &[u8]) -> Result<()> {
    windlass_state::write_atomically(&path, bytes)
        .with_context(|| format!("can't write {}", path.display()))
}
