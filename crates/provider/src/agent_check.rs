//! Whether machines can run the agent that they would get. One that they can't run would fail where
//! nobody sees it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use windlass_assets::{Cache, Error, Progress};
use windlass_plan::cluster::unpinned_architectures;
use windlass_spec::{Architecture, Cluster, Group, Lockfile};

use crate::agent_binary::AgentBinary;

/// An agent that needs no newer glibc than containerd does is no risk of its own on an unknown
/// image.
const COMMON_GLIBC: u32 = 34;

/// For a cloud whose manifests may give an image by its id, which tells nothing about its glibc.
#[async_trait(?Send)]
pub trait ImageLookup {
    /// Returns the name of the image, if the cloud knows one.
    async fn image_name(&self, lock: &Lockfile, image: &str) -> Result<Option<String>>;
}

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

fn hint_for_variable(architecture: Architecture) -> String {
    format!(
        "hint: in the source folder of this Windlass, run `{} && export WINDLASS_AGENT=\"$PWD/dist/windlass-linux-{architecture}\"`",
        build_command(architecture)
    )
}

fn hint_for_manifest(architecture: Architecture) -> String {
    format!(
        "hint: in the source folder of this Windlass, run `{}`, upload dist/windlass-linux-{architecture}, \
         and set spec.assets.agents.url{key} to its URL and hash{key} to the printed checksum",
        build_command(architecture),
        key = architecture.field_suffix()
    )
}

/// Fails unless the binary runs on a machine with this host's architecture and glibc 2.`glibc`.
pub(crate) fn check_libc(path: &Path, glibc: u32) -> Result<()> {
    let architecture = windlass_protocol::architecture();
    match AgentBinary::read(path)?.fault_on(architecture, Some(glibc)) {
        Some(fault) => bail!(
            "the agent {} {fault}\n{}",
            path.display(),
            hint_for_variable(architecture)
        ),
        None => Ok(()),
    }
}

struct Agent {
    /// How messages name it.
    name: String,
    binary: AgentBinary,
    hint: String,
}

/// The agent for each architecture of a cluster.
#[derive(Default)]
pub struct AgentBinaries {
    readable: BTreeMap<Architecture, Agent>,
    /// Why the others could not be read. The machines may reach a URL that this command can't.
    warnings: Vec<String>,
}

impl AgentBinaries {
    pub async fn read(
        cluster: &Cluster,
        lock: &Lockfile,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut agents = Self::default();
        let unpinned = unpinned_architectures(cluster, lock);
        for &architecture in &unpinned {
            let name = match cache.chosen_agent() {
                Some(file) => format!("the agent {} in WINDLASS_AGENT", file.display()),
                None => "this Windlass, which nodes run as their agent,".into(),
            };
            let binary = AgentBinary::read(&cache.agent_file()?)?;
            // The variable names one file, so the second architecture needs the manifest.
            let is_for_another = unpinned.iter().any(|other| {
                *other != architecture
                    && (*other == lock.architecture || binary.fault_on(*other, None).is_none())
                    && binary.fault_on(architecture, None).is_some()
            });
            let hint = if is_for_another {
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
                .any(|group| lock.architecture_of(group) == architecture);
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
                    let cause = error.to_string();
                    agents
                        .warnings
                        .push(format!("{name} was not checked: {cause}"));
                }
                Err(error) => return Err(error).with_context(|| format!("{name} is unusable")),
            }
        }
        Ok(agents)
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Returns the cause and the hint, if a machine of this group can't run its agent or its
    /// containerd.
    pub fn fault(&self, lock: &Lockfile, group: &Group, glibc: Option<u32>) -> Option<String> {
        let architecture = lock.architecture_of(group);
        let of_agent = self.readable.get(&architecture).and_then(|agent| {
            Some(format!(
                "{} {}\n{}",
                agent.name,
                agent.binary.fault_on(architecture, glibc)?,
                agent.hint
            ))
        });
        let of_containerd = glibc.and_then(|glibc| lock.containerd_glibc_fault(group, glibc));
        of_agent
            .into_iter()
            .chain(of_containerd)
            .reduce(|first, second| format!("{first}\n{second}"))
    }

    /// Returns a warning if the agent needs a newer glibc than an unknown image is likely to have.
    pub fn risk(&self, architecture: Architecture, image: &str) -> Option<String> {
        let agent = self.readable.get(&architecture)?;
        let needed = agent
            .binary
            .needed_glibc()
            .filter(|needed| *needed > COMMON_GLIBC)?;
        Some(format!(
            "{} needs glibc 2.{needed}, and the glibc of the image {image} is unknown\n{}",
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

    /// The fault of the workers of a cluster on GCE, whose control plane is amd64. The cache has
    /// `pinned`.
    async fn fault(workers: &str, chosen: Option<&[u8]>, pinned: Option<&[u8]>) -> String {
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
                    "cloudProvider: gce, project: p, subnets: [{{name: a, region: us-east1}}], {assets}"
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
        let lock = Lockfile::new(
            &cluster,
            ClusterId::from_random([1; 8]),
            Architecture::Amd64,
            files,
            Default::default(),
        );
        let cache = Cache::new(folder.path().into(), true).with_agent(chosen);
        let agents = AgentBinaries::read(&cluster, &lock, &cache, &Silent)
            .await
            .unwrap();
        let glibc = windlass_spec::catalog::glibc_of_image(cluster.image_of("nodes").unwrap());
        let group = cluster
            .groups
            .iter()
            .find(|group| group.name == "nodes")
            .unwrap();
        agents.fault(&lock, group, glibc).unwrap_or_default()
    }

    #[track_caller]
    fn assert_has(fault: &str, parts: &[&str]) {
        assert!(parts.iter().all(|part| fault.contains(part)), "{fault}");
    }

    #[tokio::test]
    async fn a_macos_binary_is_refused_with_the_command_that_gives_the_right_one() {
        let command =
            "`cargo xtask dist && export WINDLASS_AGENT=\"$PWD/dist/windlass-linux-amd64\"`";
        assert_has(
            &fault("", Some(MACH_O), None).await,
            &["is a macOS binary", command],
        );
    }

    #[tokio::test]
    async fn the_groups_image_decides_the_glibc_for_the_agent_and_for_containerd() {
        assert_eq!(
            fault("", Some(&std::fs::read("/usr/bin/true").unwrap()), None).await,
            ""
        );
        let on_rocky_8 = fault("image: rocky-linux-cloud/family/rocky-linux-8", None, None).await;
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
            &fault(arm64, None, None).await,
            &["not for arm64", "--platform linux/arm64", "agents.urlArm64"],
        );
        assert_has(
            &fault(arm64, None, Some(MACH_O)).await,
            &["agents.urlArm64 is a macOS binary"],
        );
        assert_eq!(
            fault(arm64, None, Some(&windlass_assets::arm64_pause_program())).await,
            ""
        );
    }
}
