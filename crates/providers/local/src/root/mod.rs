//! The privileged half: one short process for each request.

mod cgroups;
mod container;
mod folder;
mod image;
mod machine;
mod network;
mod oci;
mod remount;
mod scratch;
mod system;
mod toolbox;

use std::fs::{self, File};
use std::io::{IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::CapabilitySet;
use windlass_ops::Ui;
use windlass_spec::ClusterId;
use windlass_state::{Access, Prefix, Store};

use crate::layout::{Layout, RUNTIME, machine_container};
use crate::request::{Operation, Request};

/// Carries out the request on standard input.
pub fn serve_request() -> Result<()> {
    // The first line tells the caller that sudo let us run.
    tell("started");
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let request: Request = serde_json::from_str(&line)
        .ok()
        .context("this command is for Windlass's own use")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::NET_ADMIN;
    ensure!(
        rustix::thread::capabilities(None)?
            .effective
            .contains(needed),
        "local nodes need the capabilities CAP_SYS_ADMIN and CAP_NET_ADMIN, and root lacks them here\n\
         hint: in a container, make it a privileged one"
    );
    match request {
        Request::Check {
            starts_nodes,
            builds_image,
            starts_egress,
        } => check(starts_nodes, builds_image, starts_egress),
        Request::BuildImage {
            archive,
            owner,
            proxies,
        } => image::build(&archive, owner, &proxies),
        Request::Cluster(id, operation) => operate(&Layout::new(&id), operation),
    }
}

fn tell(line: &str) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Whether the command that asked has ended, within `timeout`. It holds our standard input open while it lives.
fn caller_is_gone(timeout: Option<&Timespec>) -> bool {
    poll(
        &mut [PollFd::new(&std::io::stdin(), PollFlags::IN)],
        timeout,
    )
    .is_ok_and(|ready| ready > 0)
}

fn check(starts_nodes: bool, builds_image: bool, starts_egress: bool) -> Result<()> {
    if starts_nodes {
        cgroups::version()?;
    }
    ensure!(
        !builds_image
            || system::command("debootstrap")
                .arg("--version")
                .output()
                .is_ok(),
        "the node image is made with debootstrap, which is not installed\n\
         hint: install the packages debootstrap and debian-archive-keyring"
    );
    ensure!(
        !starts_egress || Path::new("/dev/net/tun").exists(),
        "the way out for pods needs /dev/net/tun, which this host lacks\nhint: load the module tun, or use --isolated"
    );
    Ok(())
}

fn operate(layout: &Layout, operation: Operation) -> Result<()> {
    // One at a time, because the step of a command that was killed may still be running. The folder is the lock, so
    // that no lock file outlives a cluster.
    fs::create_dir_all(RUNTIME)?;
    let everything = File::open(RUNTIME)?;
    if matches!(
        operation,
        Operation::MakeFolder(_) | Operation::RemoveFolder
    ) {
        everything.lock()?
    } else {
        everything.lock_shared()?
    }
    ensure!(
        !caller_is_gone(Some(&Timespec::default())),
        "the command that asked for this step has ended"
    );

    match operation {
        Operation::MakeFolder(stock) => folder::make(layout, &stock),
        Operation::RemoveFolder => folder::remove(layout),
        Operation::StartNetwork(network) => network::start(layout, &network),
        Operation::StartBalancer { port, source } => network::start_balancer(layout, port, &source),
        Operation::StartEgress => network::start_egress(layout),
        Operation::Stop { container } => container::Container::lock(layout, &container)?.stop(),
        Operation::MakeDisk { member } => Ok(fs::create_dir_all(layout.disks().join(member))?),
        Operation::RemoveDisk { member } => system::remove_all(&layout.disks().join(member)),
        Operation::StartMachine {
            instance,
            network,
            source,
            anew,
            backups,
            token,
        } => machine::start(
            layout,
            &instance,
            &network,
            &source,
            anew,
            &backups,
            token.as_ref(),
        ),
        Operation::Examine {
            snapshot,
            etcd,
            is_in_image,
        } => scratch::examine(layout, &snapshot, &etcd, is_in_image).map(|line| tell(&line)),
        Operation::RemoveMachine { name, seen_at } => machine::remove(layout, &name, seen_at),
    }
}

/// Deletes the machines and data of a cluster whose state is lost. Without `yes`, only says what that is.
pub async fn discard(id: &ClusterId, yes: bool, access: Access, ui: &dyn Ui) -> Result<()> {
    let layout = Layout::new(id);
    ensure!(
        layout.home.exists(),
        "there is no {}",
        layout.home.display()
    );
    if let Some(record) =
        crate::layout::read_record::<crate::layout::FolderRecord>(&layout.folder_record())?
    {
        let state = Store::open(&record.origin.store, access)?.cluster(&record.origin.name);
        let lock = windlass_state::documents::stored_lock(&state).await?;
        ensure!(
            lock.is_none_or(|lock| lock.id != *id),
            "this cluster still has its state, at {state}\nhint: use `windlass delete cluster`"
        );
    }
    if !yes {
        ui.warn(&format!(
            "Would stop its machines and delete {}, etcd's data included, also if its state was only moved. \
             Add --yes to do so.",
            layout.home.display()
        ));
        return Ok(());
    }
    crate::sudo::send(
        &Request::Cluster(id.clone(), Operation::RemoveFolder),
        |_| (),
    )
    .await
}

/// Becomes a command inside a machine. It returns only if that fails.
pub fn exec(id: &ClusterId, instance: &str, command: &[String]) -> Result<()> {
    let layout = Layout::new(id);
    toolbox::enter(&layout)?;
    let mut runc = container::runc(&layout);
    runc.arg("exec");
    if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
        runc.args([
            "--tty",
            "--env",
            &format!("TERM={}", std::env::var("TERM").unwrap_or("xterm".into())),
        ]);
    }
    Err(runc.arg(machine_container(instance)).args(command).exec()).context("can't run runc")
}

/// The process of the balancer's container. Its standard input is a socket that listens on the host's loopback.
pub async fn run_balancer() -> Result<()> {
    let listener = std::net::TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    listener
        .set_nonblocking(true)
        .context("this command is for Windlass's own use")?;
    windlass_node::forward(
        tokio::net::TcpListener::from_std(listener)?,
        &Prefix::in_folder(network::BALANCER_DISCOVERY),
    )
    .await
}
