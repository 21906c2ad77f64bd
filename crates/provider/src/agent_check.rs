//! Checks that machines can run the agent, the copy of the `windlass` binary that each node gets.
//! The agent is what reports a node's problems, so an agent that can't start would fail without
//! anybody seeing why.
//!
//! A glibc version is given by its minor number here, so 34 is glibc 2.34.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use windlass_assets::{Cache, Error, Progress};
use windlass_hint::{Hinted, hinted};
use windlass_plan::cluster::unpinned_architectures;
use windlass_spec::{Architecture, Cluster, Group, Lockfile};

use crate::agent_binary::AgentBinary;

/// containerd needs glibc 2.34. An agent that needs nothing newer adds no risk on an unknown image.
const COMMON_GLIBC: u32 = 34;

/// Finds the name of an image that a manifest gives by its id. Only the name tells which glibc the
/// image has.
#[async_trait(?Send)]
pub trait ImageLookup {
    /// Returns the name of the image, if the cloud knows one.
    async fn image_name(&self, lockfile: &Lockfile, image: &str) -> Result<Option<String>>;
}

/// Returns the shell command that builds a static agent for this architecture.
fn build_command(architecture: Architecture) -> String {
    if cfg!(target_os = "linux") && architecture == windlass_protocol::architecture() {
        return "cargo xtask dist".into();
    }
    format!(
        "docker run --rm --platform linux/{architecture} -v \"$PWD:/src\" -w /src -e CARGO_TARGET_DIR=/tmp/target rust:{} \
         sh -c 'apt-get update && apt-get install -y musl-tools && rustup target add $(uname -m)-unknown-linux-musl && cargo xtask dist'",
        env!("CARGO_PKG_RUST_VERSION")
    )
}

/// Returns the advice to build an agent, and to name it in `WINDLASS_AGENT`.
fn hint_for_variable(architecture: Architecture) -> String {
    format!(
        "in the source directory of this Windlass version, run `{} && export \
         WINDLASS_AGENT=\"$PWD/dist/windlass-linux-{architecture}\"`",
        build_command(architecture)
    )
}

/// Returns the advice to build an agent, and to name it in `spec.assets.agents`.
fn hint_for_manifest(architecture: Architecture) -> String {
    format!(
        "in the source directory of this Windlass version, run `{}`, upload dist/windlass-linux-{architecture}, \
         and set spec.assets.agents.url{key} to its URL and hash{key} to the printed checksum",
        build_command(architecture),
        key = architecture.field_suffix()
    )
}

/// Fails unless the binary runs on a machine with this host's architecture and glibc 2.`glibc`.
pub(crate) fn check_libc(path: &Path, glibc: u32) -> Result<()> {
    let architecture = windlass_protocol::architecture();
    match AgentBinary::read(path)?.problem_on(architecture, Some(glibc)) {
        Some(problem) => bail!(hinted(
            format!("the agent {} {problem}", path.display()),
            hint_for_variable(architecture)
        )),
        None => Ok(()),
    }
}

struct Agent {
    /// The words by which messages refer to this agent.
    name: String,
    binary: AgentBinary,
    /// What the operator should do if the machines can't run this agent.
    hint: String,
}

/// The agent binary for each architecture of a cluster.
#[derive(Default)]
pub struct AgentBinaries {
    readable: BTreeMap<Architecture, Agent>,
    /// Why the other agents could not be downloaded. These are not errors, because the machines may
    /// reach a URL that this command can't.
    warnings: Vec<String>,
}

impl AgentBinaries {
    /// Inspects the agent for each architecture that the cluster uses. An agent that the manifest
    /// names ("pins") is downloaded first. The other architectures get the file in
    /// `WINDLASS_AGENT`, or else this binary.
    pub async fn read(
        cluster: &Cluster,
        lockfile: &Lockfile,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut agents = Self::default();
        let unpinned = unpinned_architectures(cluster, lockfile);
        for &architecture in &unpinned {
            let name = match cache.chosen_agent() {
                Some(file) => format!("the agent {} in WINDLASS_AGENT", file.display()),
                None => "this Windlass binary, which nodes run as their agent,".into(),
            };
            let binary = AgentBinary::read(&cache.agent_file()?)?;
            // WINDLASS_AGENT names one file, so the agent for a second architecture must be in the
            // manifest.
            let needs_second_binary = unpinned.iter().any(|other| {
                *other != architecture
                    && (*other == lockfile.architecture
                        || binary.problem_on(*other, None).is_none())
                    && binary.problem_on(architecture, None).is_some()
            });
            let hint = if needs_second_binary {
                hint_for_manifest(architecture)
            } else {
                hint_for_variable(architecture)
            };
            agents
                .readable
                .insert(architecture, Agent { name, binary, hint });
        }
        for architecture in [Architecture::Amd64, Architecture::Arm64] {
            let is_used = cluster
                .groups
                .iter()
                .any(|group| lockfile.architecture_of(group) == architecture);
            let Some(pinned) = cluster.pinned_agent(architecture).filter(|_| is_used) else {
                continue;
            };
            let name = format!(
                "the agent in spec.assets.agents.url{}",
                architecture.field_suffix()
            );
            match cache.fetch_agent(pinned, progress).await {
                Ok(file) => {
                    let binary = AgentBinary::read(&file)?;
                    agents.readable.insert(
                        architecture,
                        Agent {
                            name,
                            binary,
                            hint: hint_for_manifest(architecture),
                        },
                    );
                }
                Err(error @ (Error::Download { .. } | Error::Offline { .. })) => {
                    agents
                        .warnings
                        .push(format!("{name} was not checked: {error}"));
                }
                Err(error) => return Err(error).with_context(|| format!("{name} is unusable")),
            }
        }
        Ok(agents)
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Returns why a machine of this group can't run its agent or its containerd, if it can't.
    pub fn fault(&self, lockfile: &Lockfile, group: &Group, glibc: Option<u32>) -> Option<Hinted> {
        let architecture = lockfile.architecture_of(group);
        let agent_problem = self.readable.get(&architecture).and_then(|agent| {
            let problem = agent.binary.problem_on(architecture, glibc)?;
            Some(hinted(format!("{} {problem}", agent.name), &agent.hint))
        });
        let containerd_problem =
            glibc.and_then(|glibc| lockfile.containerd_glibc_error(group, glibc));
        match (agent_problem, containerd_problem) {
            (Some(agent), Some(containerd)) => Some(Hinted::new(
                format!("{agent}; {containerd}"),
                [agent.hints(), containerd.hints()].concat(),
            )),
            (agent, containerd) => agent.or(containerd),
        }
    }

    /// Returns a warning if the agent needs a newer glibc than an unknown image is likely to have.
    pub fn risk(&self, architecture: Architecture, image: &str) -> Option<String> {
        let agent = self.readable.get(&architecture)?;
        let needed = agent
            .binary
            .needed_glibc()
            .filter(|needed| *needed > COMMON_GLIBC)?;
        Some(format!(
            "{} needs glibc 2.{needed}, and the glibc of the image {image} is unknown\nhint: {}",
            agent.name, agent.hint
        ))
    }
}

#[cfg(all(test, target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
mod tests {
    use windlass_assets::Silent;
    use windlass_spec::{ClusterId, Manifest};

    use super::*;

    const MACH_O: &[u8] = b"\xcf\xfa\xed\xfe\x07\0\0\x01";

    /// Returns the printed problem of the workers of a cluster on GCE, whose control plane is
    /// amd64. `chosen` is the content of WINDLASS_AGENT, and `pinned` that of the manifest's arm64
    /// agent.
    async fn problem(workers: &str, chosen: Option<&[u8]>, pinned: Option<&[u8]>) -> String {
        let folder = tempfile::tempdir().unwrap();
        let mut assets = String::new();
        if let Some(bytes) = pinned {
            let sum = windlass_assets::sha256(bytes);
            std::fs::create_dir(folder.path().join("agents")).unwrap();
            std::fs::write(folder.path().join("agents").join(&sum), bytes).unwrap();
            assets = format!(
                "assets: {{agents: {{urlArm64: 'https://agents.test/a', hashArm64: '{sum}'}}}}"
            );
        }
        let chosen = chosen.map(|bytes| {
            std::fs::write(folder.path().join("chosen"), bytes).unwrap();
            folder.path().join("chosen")
        });
        let document = |kind: &str, name: &str, spec: &str| {
            format!(
                "apiVersion: windlass/v1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {{{spec}}}\n"
            )
        };
        let text = [
            document(
                "Cluster",
                "dev",
                &format!(
                    "cloudProvider: gce, project: p, subnets: [{{name: a, region: us-east1}}], \
                     {assets}"
                ),
            ),
            document("InstanceGroup", "control-plane", "role: ControlPlane"),
            document("InstanceGroup", "nodes", &format!("role: Node, {workers}")),
        ];
        let (cluster, _) = Manifest::parse("a", text.join("---\n").as_bytes())
            .unwrap()
            .resolve(None)
            .unwrap();
        let files = windlass_spec::catalog::assets(
            &cluster.kubernetes_version,
            &cluster.assets,
            Architecture::Amd64,
        )
        .unwrap();
        let lockfile = Lockfile::new(
            &cluster,
            ClusterId::from_random([1; 8]),
            Architecture::Amd64,
            files,
            Default::default(),
        );
        let cache = Cache::new(folder.path().into(), true).with_agent(chosen);
        let agents = AgentBinaries::read(&cluster, &lockfile, &cache, &Silent)
            .await
            .unwrap();
        let glibc = windlass_spec::catalog::glibc_of_image(cluster.image_of("nodes").unwrap());
        let group = cluster
            .groups
            .iter()
            .find(|group| group.name == "nodes")
            .unwrap();
        agents
            .fault(&lockfile, group, glibc)
            .map(|problem| format!("{problem}\n{}", problem.hints().join("\n")))
            .unwrap_or_default()
    }

    #[track_caller]
    fn assert_has(problem: &str, parts: &[&str]) {
        assert!(parts.iter().all(|part| problem.contains(part)), "{problem}");
    }

    #[tokio::test]
    async fn a_macos_binary_is_refused_with_the_command_that_gives_the_right_one() {
        let command =
            "`cargo xtask dist && export WINDLASS_AGENT=\"$PWD/dist/windlass-linux-amd64\"`";
        assert_has(
            &problem("", Some(MACH_O), None).await,
            &["is a macOS binary", command],
        );
    }

    #[tokio::test]
    async fn the_groups_image_decides_the_glibc_for_the_agent_and_for_containerd() {
        assert_eq!(
            problem("", Some(&std::fs::read("/usr/bin/true").unwrap()), None).await,
            ""
        );
        let on_rocky_8 = problem("image: rocky-linux-cloud/family/rocky-linux-8", None, None).await;
        assert_has(
            &on_rocky_8,
            &[
                "this Windlass",
                "the system has 2.28",
                "/containerd-static-",
                "packages.urlAmd64",
            ],
        );
    }

    #[tokio::test]
    async fn a_second_architecture_needs_a_pinned_agent_which_is_checked_too() {
        let arm64 = "machineType: t2a-standard-2";
        assert_has(
            &problem(arm64, None, None).await,
            &["not for arm64", "--platform linux/arm64", "agents.urlArm64"],
        );
        assert_has(
            &problem(arm64, None, Some(MACH_O)).await,
            &["agents.urlArm64 is a macOS binary"],
        );
        assert_eq!(
            problem(arm64, None, Some(&windlass_assets::arm64_pause_binary())).await,
            ""
        );
    }
}
