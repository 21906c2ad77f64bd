//! From parsed arguments to operations.

mod apply;
mod get;
mod store;

use std::process::ExitCode;
use std::rc::Rc;

use anyhow::Result;
use windlass_ops::{Patience, Storing};
use windlass_pki::kubeconfig::Kubeconfigs;

use crate::args::{Cli, Command, Delete, Export, Load, Local, Node, Update, Validate};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

/// The cluster could be checked, and is not valid. kOps uses the same code.
const NOT_VALID: u8 = 2;

pub async fn run(cli: Cli, terminal: Rc<Terminal>) -> Result<ExitCode> {
    let environment = Environment { name: cli.name, state: cli.state, terminal: terminal.clone() };
    let session = |given| environment.session(given).map(|session| environment.announce(session));
    match cli.command {
        Command::Up(up) => apply::up(&environment, up).await?,
        Command::Create(create) => match create.cluster {
            Some(cluster) if create.files.is_empty() => apply::create_cluster(&environment, cluster).await?,
            Some(_) => anyhow::bail!("`create cluster` takes flags, and `create -f` a file: give one of them"),
            None => store::files(&environment, &create.files, Storing::New).await?,
        },
        Command::Replace(replace) => {
            let storing = if replace.force { Storing::Either } else { Storing::Existing };
            store::files(&environment, &replace.files, storing).await?;
        }
        Command::Edit(edit) => store::edit(&environment, edit).await?,
        Command::Update(Update::Cluster { named, apply }) => {
            apply::update(&terminal, &session(named.cluster)?, &apply).await?
        }
        Command::Validate(Validate::Cluster { named, wait, format }) => {
            let validation = session(named.cluster)?.validate(Patience { limit: wait, fail_fast: false }).await?;
            terminal.settle();
            output::print_as(format.output, &validation, || {
                let verdict = if validation.valid { "is ready." } else { "is not ready:" };
                let (nodes, failures) = (output::instances(&validation.nodes), output::failures(&validation.failures));
                format!("{nodes}\nCluster {} {verdict}\n{failures}", validation.cluster)
            })?;
            return Ok(ExitCode::from(if validation.valid { 0 } else { NOT_VALID }));
        }
        Command::Get(get) => get::run(&environment, get).await?,
        Command::Load(Load::Image { archives, wait }) => {
            let session = session(None)?;
            let lease = session.store.lease(&session.name).await?;
            for archive in archives {
                let names = session.load_image(&archive, wait, &lease).await?;
                terminal.settle();
                output::print(&names.join("\n"))?;
            }
        }
        Command::Exec(exec) => {
            let command = if exec.command.is_empty() { vec!["bash".to_owned()] } else { exec.command };
            return Ok(environment.session(None)?.exec(&exec.node, &command).await?.into());
        }
        Command::Export(Export::Kubeconfig { named, credentials, kubeconfig }) => {
            let mut session = session(named.cluster)?;
            if let Some(file) = kubeconfig {
                session.kubeconfigs = Kubeconfigs::new(file, Vec::new());
            }
            apply::export(&terminal, &session, &apply::credentials(&credentials, false)).await?;
        }
        Command::Delete(Delete::Cluster { named, yes }) => {
            apply::delete(&terminal, &environment.announce(environment.named_session(named.cluster)?), yes).await?;
        }
        Command::Version => output::print(concat!("windlass ", env!("CARGO_PKG_VERSION")))?,
        Command::Node(Node::Agent) => windlass_node::run_agent().await?,
        Command::Node(Node::Forwarder) => windlass_node::run_forwarder().await?,
        Command::Local(command) => local(command, &terminal).await?,
    }
    terminal.settle();
    Ok(ExitCode::SUCCESS)
}

#[cfg(target_os = "linux")]
async fn local(command: Local, terminal: &Terminal) -> Result<()> {
    match command {
        Local::Discard { id, yes } => windlass_local::discard(&id, yes, terminal).await,
        Local::Step => windlass_local::serve_request(),
        Local::Balancer => windlass_local::run_balancer().await,
        Local::Exec { id, instance, command } => windlass_local::exec(&id, &instance, &command),
    }
}

#[cfg(not(target_os = "linux"))]
async fn local(_: Local, _: &Terminal) -> Result<()> {
    anyhow::bail!("local clusters need a Linux host")
}
