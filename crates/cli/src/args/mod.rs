//! The command line. `docs/cli.md` is generated from it.

mod cloud;
mod documents;
mod flags;
mod lacking;
mod rolling;
mod state;
mod upkeep;

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand};
pub use cloud::*;
pub use documents::*;
use flags::wait;
pub use flags::*;
pub use lacking::advice;
pub use rolling::*;
pub use state::*;
pub use upkeep::*;
use windlass_spec::catalog::ChannelName;
use windlass_spec::{ClusterId, ClusterName};

/// Creates, changes and deletes Kubernetes clusters from one manifest
#[derive(Debug, Parser)]
#[command(name = "windlass", version, max_term_width = 120)]
pub struct Cli {
    /// The cluster [default: the manifest's, or KOPS_CLUSTER_NAME, or "local"]
    #[arg(long, global = true, help_heading = "Cluster")]
    pub name: Option<ClusterName>,
    /// The state store: a folder, s3:// or gs:// [default: WINDLASS_STATE_STORE, or KOPS_STATE_STORE, or the user's data folder]
    #[arg(long, global = true, value_name = "STORE", help_heading = "Cluster")]
    pub state: Option<String>,
    /// Use state that a newer Windlass wrote, if its format is known
    #[arg(
        long,
        alias = "allow-kops-downgrade",
        global = true,
        help_heading = "Cluster"
    )]
    pub allow_windlass_downgrade: bool,
    /// Log to standard error: 1 for each phase and step, 4 also for each cloud call, store call and wait, 8 also for each Kubernetes request
    #[arg(
        short = 'v',
        long = "v",
        global = true,
        value_name = "LEVEL",
        default_value_t = 0,
        hide_default_value = true,
        help_heading = "Logging"
    )]
    pub verbosity: u8,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Store a manifest, apply it, roll the stale nodes, wait until the cluster validates, and export an admin kubeconfig
    ///
    /// Without -f or --name this is always the cluster "local", and the KOPS_* variables are ignored.
    Up(Up),
    /// Check manifests, with no state and no network; exit 1 on any error
    Lint(Lint),
    /// Check that a cloud account can hold a cluster, without changing anything; exit 2 if it can't
    Doctor(Doctor),
    /// Store a new cluster, group, secret or SSH key
    Create(Create),
    /// Store documents in place of those with the same names
    Replace(Replace),
    /// Change a stored document
    #[command(subcommand)]
    Edit(Edit),
    /// Make the machines match the stored manifest
    #[command(subcommand)]
    Update(Update),
    /// Replace stale nodes, one control plane at a time and then the workers
    #[command(subcommand)]
    RollingUpdate(RollingUpdate),
    /// Update, roll and validate in one go
    #[command(subcommand)]
    Reconcile(Reconcile),
    /// Move a cluster's manifest to a newer version, or its objects to their storage version
    #[command(subcommand)]
    Upgrade(Upgrade),
    /// Try a change on a small, isolated local twin, under traffic; exit 2 if something breaks
    Rehearse(Rehearse),
    /// Check a cluster's health
    #[command(subcommand)]
    Validate(Validate),
    /// Show a cluster on one screen, with the cause of each failure; it works with the API down, and exits 2 if unhealthy
    Status(Status),
    /// Take, list, verify and restore backups of etcd
    Backup(Backup),
    /// Maintain etcd's database
    #[command(subcommand)]
    Etcd(Etcd),
    /// Replace the authorities, the service-account key or the encryption key, with workloads serving throughout
    Rotate(Rotate),
    /// Restart a service node by node, under a roll's safety rules
    Restart(Restart),
    /// Show clusters, groups, instances, addons, assets, certificates, secrets, SSH keys or versions
    Get(Get),
    /// List the manifest's revisions, with who, when and what changed
    History(History),
    /// Repair a cluster's state
    #[command(subcommand)]
    State(State),
    /// Put things onto the nodes
    #[command(subcommand)]
    Load(Load),
    /// Run a command on a node, as root
    Exec(Exec),
    /// Write a cluster's entries into a kubeconfig
    #[command(subcommand)]
    Export(Export),
    /// Delete a cluster, groups, instances, secrets or SSH keys
    Delete(Delete),
    /// Say who holds a cluster's lease, and end it if they are gone
    Unlock {
        #[command(flatten)]
        named: Named,
        /// End it even so; its holder stops before its next destructive step
        #[arg(short, long, alias = "force")]
        yes: bool,
    },
    /// Look after local clusters on this host
    #[command(subcommand)]
    Local(Local),
    /// Look after hosts that their cluster can't reach, or no longer has
    #[command(subcommand)]
    Metal(Metal),
    /// Tools for manifests, and dumps
    #[command(subcommand)]
    Toolbox(Toolbox),
    /// Print the JSON Schema of a manifest's documents
    Schema,
    /// Print a shell's script for completing commands
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the version
    Version {
        /// Only the number
        #[arg(long)]
        short: bool,
    },
    #[command(subcommand, hide = true)]
    Helpers(Helpers),
    #[command(subcommand, hide = true)]
    Node(Node),
}

#[derive(Debug, Args)]
#[command(mut_arg("plan", |plan| plan.conflicts_with_all(["files", "ShapeFlags"])))]
pub struct Up {
    #[command(flatten)]
    pub files: Files,
    #[command(flatten)]
    pub shape: ShapeFlags,
    #[command(flatten)]
    pub apply: ApplyFlags,
    #[command(flatten)]
    pub review: ReviewFlags,
    /// How long to wait for the cluster to validate
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = wait)]
    pub wait: Duration,
    #[command(flatten)]
    pub roll: RollFlags,
}

#[derive(Debug, Args)]
#[command(mut_arg("files", |files| files.required(true).num_args(1..)))]
pub struct Lint {
    #[command(flatten)]
    pub files: Files,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Args)]
pub struct Doctor {
    /// The stored cluster, instead of --name or -f
    #[arg(conflicts_with = "files")]
    pub cluster: Option<ClusterName>,
    #[command(flatten)]
    pub files: Files,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Debug, Subcommand)]
pub enum Update {
    /// Apply the stored manifest, without rolling nodes or waiting for the cluster to validate
    Cluster {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        apply: ApplyFlags,
        #[command(flatten)]
        review: ReviewFlags,
        #[command(flatten)]
        target: TargetFlags,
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
        /// Also run a pod on each group, and check traffic between nodes, a Service and DNS
        #[arg(long)]
        smoke: bool,
        /// How many checks in a row must pass
        #[arg(long, default_value_t = 1)]
        count: u32,
        /// The time between those
        #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = wait)]
        interval: Duration,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Debug, Args)]
pub struct History {
    #[command(flatten)]
    pub named: Named,
    #[command(flatten)]
    pub format: Format,
    #[command(subcommand)]
    pub restore: Option<Restore>,
}

#[derive(Debug, Subcommand)]
pub enum Restore {
    /// Store an earlier revision as the newest; no machine is touched
    Restore {
        /// The revision's number
        revision: u32,
        /// Not needed, since nothing is deleted
        #[arg(short, long, hide = true)]
        yes: bool,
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
    /// Write the cluster's address and authority; credentials change only with --admin, --user or --auth-plugin
    #[command(visible_alias = "kubecfg")]
    Kubeconfig {
        #[command(flatten)]
        named: Named,
        #[command(flatten)]
        credentials: CredentialFlags,
        /// Store no credential: kubectl gets one that lasts an hour from windlass, whenever it needs one
        #[arg(long, conflicts_with_all = ["admin", "user"])]
        auth_plugin: bool,
        /// Every cluster of the store that is applied
        #[arg(long, conflicts_with_all = ["cluster", "name"])]
        all: bool,
        /// The file to write [default: KUBECONFIG, or ~/.kube/config]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
}

#[derive(Debug, Subcommand)]
pub enum Toolbox {
    /// Render Go templates of manifests
    Template(Template),
    /// Gather the nodes' journals, configs and reports, and the cluster's objects, with secrets redacted
    Dump(Dump),
}

#[derive(Debug, Args)]
pub struct Template {
    #[command(flatten)]
    pub named: Named,
    /// A template, or a folder of them; may be repeated
    #[arg(
        long,
        value_name = "FILE",
        value_delimiter = ',',
        required_unless_present = "config_value"
    )]
    pub template: Vec<PathBuf>,
    /// A YAML file of values, or a folder of them; later ones win
    #[arg(long, value_name = "FILE", value_delimiter = ',')]
    pub values: Vec<PathBuf>,
    /// A folder of templates for `include`
    #[arg(long, value_name = "FOLDER", value_delimiter = ',')]
    pub snippets: Vec<PathBuf>,
    /// Values, as Helm takes them: a.b=1,c={x,y}
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// The same, all as text
    #[arg(long, value_name = "KEY=VALUE")]
    pub set_string: Vec<String>,
    /// Fail on a key that the values lack
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true", value_name = "BOOL")]
    pub fail_on_missing: bool,
    /// Write each document anew, with sorted keys and no comments
    #[arg(long, action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true", value_name = "BOOL")]
    pub format_yaml: bool,
    /// Print this one value, and render nothing
    #[arg(long, value_name = "KEY")]
    pub config_value: Option<String>,
    /// The file to write [default: standard output]
    #[arg(long, alias = "output", value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// The channel that the Channel functions ask: stable, alpha, none or a file
    #[arg(long, default_value = "stable")]
    pub channel: ChannelName,
}

#[derive(Debug, Subcommand)]
pub enum Helpers {
    /// What kubectl runs for a context that was exported with --auth-plugin.
    KubectlAuth {
        #[arg(long)]
        id: ClusterId,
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
    Examine { etcd: PathBuf, snapshot: PathBuf },
    #[command(hide = true)]
    Exec {
        id: ClusterId,
        instance: String,
        #[arg(last = true)]
        command: Vec<String>,
    },
}

#[derive(Debug, Subcommand)]
pub enum Metal {
    /// Count a host that is out of reach as gone, so that it can leave its cluster uncleaned
    GiveUp {
        /// Its name in the manifest
        host: String,
        /// Give it up; without this the effects are only told
        #[arg(short, long)]
        yes: bool,
    },
    /// Clean a host that was given up, or whose cluster's state is lost
    Discard {
        #[arg(value_name = "[USER@]ADDRESS[:PORT]")]
        host: windlass_spec::Login,
        /// Clean it; without this its cluster is only named
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Debug, Subcommand)]
pub enum Node {
    Agent,
    BeforeProxy,
    Forwarder,
    Keys,
    Reset,
    Postrender { wishes: String },
    RegistryLogin,
    Smoke,
    Examine { etcd: PathBuf, snapshot: PathBuf },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn describe(command: &mut clap::Command, page: &mut String) {
        if !command.has_subcommands()
            || ["create", "delete", "history"].contains(&command.get_name())
        {
            let name = command.get_bin_name().unwrap_or_default().to_owned();
            *page += &format!("\n## {name}\n\n```text\n{}```\n", command.render_help());
        }
        let shown = command
            .get_subcommands_mut()
            .filter(|command| !command.is_hide_set() && command.get_name() != "help");
        shown.for_each(|command| describe(command, page));
    }

    #[test]
    fn the_references_are_current() {
        let mut cli = Cli::command()
            .term_width(120)
            .mut_arg("name", |arg| arg.hide(true))
            .mut_arg("state", |arg| arg.hide(true))
            .mut_arg("verbosity", |arg| arg.hide(true))
            .mut_arg("allow_windlass_downgrade", |arg| arg.hide(true));
        cli.build();
        let mut commands = String::new();
        describe(&mut cli, &mut commands);
        for (file, generated) in [
            ("cli.md", commands),
            ("fields.md", windlass_spec::field_reference()),
        ] {
            let path = format!("{}/../../docs/{file}", env!("CARGO_MANIFEST_DIR"));
            let page = std::fs::read_to_string(&path).unwrap();
            let mark = "<!-- The rest of this page is generated. -->\n";
            let current = format!("{}{mark}{generated}", page.split(mark).next().unwrap());
            if std::env::var_os("UPDATE_DOCS").is_some() {
                std::fs::write(&path, &current).unwrap();
            } else {
                assert!(
                    page == current,
                    "docs/{file} is stale: run this test with UPDATE_DOCS=1"
                );
            }
        }
    }
}
