//! The command line. `docs/cli.md` is generated from it.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use jiff::{SignedDuration, Span, SpanRelativeTo};
use windlass_spec::{ClusterId, ClusterName, KubernetesVersion, Shape};

/// Creates, changes and deletes Kubernetes clusters from one manifest
#[derive(Debug, Parser)]
#[command(name = "windlass", version, max_term_width = 120)]
pub struct Cli {
    /// The cluster [default: the manifest's, or KOPS_CLUSTER_NAME, or "local"]
    #[arg(long, global = true, help_heading = "Cluster")]
    pub name: Option<ClusterName>,
    /// The state store, a folder [default: WINDLASS_STATE_STORE, or KOPS_STATE_STORE, or the user's data folder]
    #[arg(long, global = true, value_name = "STORE", help_heading = "Cluster")]
    pub state: Option<String>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Store a manifest, apply it, wait until the cluster validates, and export an admin kubeconfig
    ///
    /// Without -f or --name this is always the cluster "local", and the KOPS_* variables are ignored.
    Up(Up),
    /// Store a new cluster or new groups
    Create(Create),
    /// Store documents in place of those with the same names
    Replace(Replace),
    /// Change a stored document in $EDITOR
    #[command(subcommand)]
    Edit(Edit),
    /// Make the machines match the stored manifest
    #[command(subcommand)]
    Update(Update),
    /// Check a cluster's health
    #[command(subcommand)]
    Validate(Validate),
    /// List clusters, groups or instances
    #[command(subcommand)]
    Get(Get),
    /// Put things onto the nodes
    #[command(subcommand)]
    Load(Load),
    /// Run a command on a node, as root
    Exec(Exec),
    /// Write a cluster's entries into a kubeconfig
    #[command(subcommand)]
    Export(Export),
    /// Delete a cluster
    #[command(subcommand)]
    Delete(Delete),
    /// Look after local clusters on this host
    #[command(subcommand)]
    Local(Local),
    /// Print the version
    Version,
    #[command(subcommand, hide = true)]
    Node(Node),
}

#[derive(Debug, Args)]
pub struct Up {
    /// A manifest, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub shape: ShapeFlags,
    #[command(flatten)]
    pub apply: ApplyFlags,
    /// How long to wait for the cluster to validate
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = wait)]
    pub wait: Duration,
}

#[derive(Debug, Args)]
pub struct ShapeFlags {
    /// How many control planes: 1, 3, 5 or 7 [default for a new cluster: 1]
    #[arg(long, alias = "master-count", value_name = "COUNT")]
    control_plane_count: Option<u32>,
    /// How many workers [default for a new cluster: 2]
    #[arg(long, value_name = "COUNT")]
    node_count: Option<u32>,
    /// The Kubernetes version, such as 1.34.3
    #[arg(long, value_name = "VERSION")]
    kubernetes_version: Option<KubernetesVersion>,
    /// Give nodes and pods no way out of the cluster
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    isolated: Option<bool>,
}

impl ShapeFlags {
    pub fn shape(&self) -> Shape {
        let Self { control_plane_count, node_count, isolated, .. } = *self;
        Shape { control_plane_count, node_count, isolated, kubernetes_version: self.kubernetes_version.clone() }
    }
}

#[derive(Debug, Args)]
pub struct ApplyFlags {
    /// Carry out the plan; without this it is only printed
    #[arg(short, long)]
    pub yes: bool,
    /// How long to wait for a node that is being removed to drain
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = wait)]
    pub drain_timeout: Duration,
    #[command(flatten)]
    pub credentials: CredentialFlags,
}

#[derive(Debug, Args)]
pub struct CredentialFlags {
    /// Export an admin credential that lasts this long [default: a year for a local cluster]
    #[arg(long, num_args = 0..=1, require_equals = true, value_name = "DURATION", value_parser = lifetime)]
    pub admin: Option<Option<SignedDuration>>,
    /// Use this existing user of the kubeconfig for the cluster's context
    #[arg(long, value_name = "NAME", conflicts_with = "admin")]
    pub user: Option<String>,
}

/// A cluster's name as an argument, as kOps takes it.
#[derive(Debug, Args)]
pub struct Named {
    /// The cluster, instead of --name
    pub cluster: Option<ClusterName>,
}

#[derive(Debug, Args)]
#[command(arg_required_else_help = true, subcommand_negates_reqs = true)]
pub struct Create {
    /// A manifest, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    #[command(subcommand)]
    pub cluster: Option<CreateCluster>,
}

#[derive(Debug, Subcommand)]
pub enum CreateCluster {
    /// Store a cluster made from flags, and print its plan
    Cluster {
        #[command(flatten)]
        named: Named,
        /// Where the machines run
        #[arg(long, value_parser = ["local"])]
        cloud: String,
        #[command(flatten)]
        shape: ShapeFlags,
        #[command(flatten)]
        apply: ApplyFlags,
    },
}

#[derive(Debug, Args)]
pub struct Replace {
    /// A manifest, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// Also store documents that do not exist yet
    #[arg(long)]
    pub force: bool,
}

#[derive(Debug, Subcommand)]
pub enum Edit {
    /// Change the Cluster
    Cluster(Named),
    /// Change an InstanceGroup
    #[command(visible_aliases = ["ig", "instancegroups"])]
    Instancegroup {
        /// The group's name
        group: String,
    },
}

#[derive(Debug, Subcommand)]
pub enum Update {
    /// Apply the stored manifest, without waiting for the cluster to validate
    Cluster {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        apply: ApplyFlags,
    },
}

#[derive(Debug, Subcommand)]
pub enum Validate {
    /// Check instances, nodes, services, etcd, DNS and critical pods; exit 2 if any check fails
    Cluster {
        #[command(flatten)]
        named: Named,
        /// How long to wait for the cluster to become valid
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = wait)]
        wait: Duration,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Debug, Args)]
pub struct Format {
    /// The form of the output
    #[arg(short, long, value_enum, default_value = "table")]
    pub output: Output,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Output {
    Table,
    Json,
    Yaml,
}

#[derive(Debug, Subcommand)]
pub enum Get {
    /// List the store's clusters, or show one
    #[command(visible_alias = "cluster")]
    Clusters {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        format: Format,
    },
    /// List a cluster's groups
    #[command(visible_aliases = ["ig", "instancegroup"])]
    Instancegroups {
        /// Only these groups
        groups: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List a cluster's machines
    #[command(visible_alias = "instance")]
    Instances {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Debug, Subcommand)]
pub enum Load {
    /// Load Docker or OCI image archives onto present and future nodes
    Image {
        /// A tar file, gzipped or not
        #[arg(required = true, value_name = "ARCHIVE")]
        archives: Vec<PathBuf>,
        /// How long to wait for the running nodes to have each image
        #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = wait)]
        wait: Duration,
    },
}

#[derive(Debug, Args)]
pub struct Exec {
    /// The node's name, as `get instances` lists it
    pub node: String,
    /// The command and its arguments [default: a shell]
    #[arg(last = true)]
    pub command: Vec<String>,
}

#[derive(Debug, Subcommand)]
pub enum Export {
    /// Write the cluster's address and authority; credentials change only with --admin or --user
    #[command(visible_alias = "kubecfg")]
    Kubeconfig {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        credentials: CredentialFlags,
        /// The file to write [default: KUBECONFIG, or ~/.kube/config]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
}

#[derive(Debug, Subcommand)]
pub enum Delete {
    /// Delete a cluster's machines, data, state and kubeconfig entries; it must be named
    Cluster {
        #[command(flatten)]
        named: Named,
        /// Carry out the plan; without this it is only printed
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Debug, Subcommand)]
pub enum Local {
    /// Delete the machines and data of a local cluster whose state is lost
    Discard {
        /// The cluster's id, which names its folder in /var/lib/windlass/clusters
        id: ClusterId,
        /// Delete them; without this they are only named
        #[arg(short, long)]
        yes: bool,
    },
    #[command(hide = true)]
    Step,
    #[command(hide = true)]
    Balancer,
    #[command(hide = true)]
    Exec {
        id: ClusterId,
        instance: String,
        #[arg(last = true)]
        command: Vec<String>,
    },
}

#[derive(Debug, Subcommand)]
pub enum Node {
    Agent,
    Forwarder,
}

fn duration(text: &str) -> Result<SignedDuration, String> {
    let span: Span =
        if text == "0" { Ok(Span::new()) } else { text.parse() }.map_err(|_| "write it like 90s, 2m or 18h")?;
    let duration = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| "use units up to days")?;
    if duration.is_negative() { Err("it must not be negative".into()) } else { Ok(duration) }
}

fn wait(text: &str) -> Result<Duration, String> {
    duration(text).map(SignedDuration::unsigned_abs)
}

fn lifetime(text: &str) -> Result<SignedDuration, String> {
    duration(text)
        .and_then(|duration| if duration.is_zero() { Err("it must be longer than zero".into()) } else { Ok(duration) })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn describe(command: &mut clap::Command, page: &mut String) {
        if !command.has_subcommands() || command.get_name() == "create" {
            let name = command.get_bin_name().unwrap_or_default().to_owned();
            *page += &format!("\n## {name}\n\n```text\n{}```\n", command.render_help());
        }
        let shown =
            command.get_subcommands_mut().filter(|command| !command.is_hide_set() && command.get_name() != "help");
        shown.for_each(|command| describe(command, page));
    }

    #[test]
    fn the_references_are_current() {
        let mut cli =
            Cli::command().term_width(120).mut_arg("name", |arg| arg.hide(true)).mut_arg("state", |arg| arg.hide(true));
        cli.build();
        let mut commands = String::new();
        describe(&mut cli, &mut commands);
        for (file, generated) in [("cli.md", commands), ("manifest.md", windlass_spec::field_reference())] {
            let path = format!("{}/../../docs/{file}", env!("CARGO_MANIFEST_DIR"));
            let page = std::fs::read_to_string(&path).unwrap();
            let mark = "<!-- The rest of this page is generated. -->\n";
            let current = format!("{}{mark}{generated}", page.split(mark).next().unwrap());
            if std::env::var_os("UPDATE_DOCS").is_some() {
                std::fs::write(&path, &current).unwrap();
            } else {
                assert!(page == current, "docs/{file} is stale: run this test with UPDATE_DOCS=1");
            }
        }
    }
}
