//! From parsed arguments to operations.

mod apply;
mod backup;
mod create;
mod delete;
mod diagnose;
mod doctor;
mod etcd;
mod export;
mod get;
mod rehearse;
mod roll;
mod state;
mod store;
mod terraform;
mod tools;
mod upgrade;

use std::process::ExitCode;
use std::rc::Rc;

use anyhow::Result;
use windlass_ops::{Credentials, Session, Storing};
use windlass_state::{Lease, Term};

use crate::args::{
    Cli, Command, Export, Helpers, Load, Local, Metal, Node, Reconcile, Toolbox, Update,
};
use crate::environment::Environment;
use crate::output;
use crate::terminal::Terminal;

/// The command worked, and found a cluster that is not valid, or a plan with changes. kOps and Terraform use the same.
const FINDING: u8 = 2;

/// `words` are those of the command, without its arguments.
pub async fn run(cli: Cli, words: String, terminal: Rc<Terminal>) -> Result<ExitCode> {
    let Cli {
        name,
        state,
        allow_windlass_downgrade: allow_newer,
        command,
    } = cli;
    let environment = &Environment {
        name,
        state,
        allow_newer,
        words,
        terminal: terminal.clone(),
    };
    let session = |given| {
        environment
            .session(given)
            .map(|session| environment.announce(session))
    };
    match command {
        Command::Up(up) => return apply::up(environment, up).await,
        Command::Update(Update::Cluster {
            named,
            apply,
            review,
            target,
        }) if target.is_terraform()? => {
            terraform::write(
                environment,
                &session(named.cluster)?,
                &target,
                &apply,
                &review,
            )
            .await?
        }
        Command::Update(Update::Cluster {
            named,
            apply,
            review,
            ..
        }) => {
            return apply::update(environment, named, &apply, &review, None).await;
        }
        Command::Reconcile(Reconcile::Cluster {
            named,
            apply,
            review,
            roll,
        }) => {
            return apply::update(environment, named, &apply, &review, Some(&roll)).await;
        }
        Command::Rehearse(flags) => return rehearse::run(environment, flags).await,
        Command::RollingUpdate(command) => roll::rolling_update(environment, command).await?,
        Command::Doctor(flags) => return doctor::run(environment, flags).await,
        Command::Status(flags) => return diagnose::status(environment, flags).await,
        Command::Toolbox(Toolbox::Dump(flags)) => diagnose::dump(environment, flags).await?,
        Command::Backup(command) => backup::run(environment, command).await?,
        Command::Etcd(command) => etcd::run(environment, command).await?,
        Command::Rotate(flags) => roll::rotate(environment, flags).await?,
        Command::Restart(flags) => roll::restart(environment, flags).await?,
        Command::Upgrade(command) => upgrade::run(environment, command).await?,
        Command::Lint(lint) => return tools::lint(environment, &lint),
        Command::Validate(command) => return diagnose::validate(environment, command).await,
        Command::Create(create) => create::run(environment, create).await?,
        Command::Replace(replace) => {
            let storing = if replace.force {
                Storing::Either
            } else {
                Storing::Existing
            };
            store::files(environment, &replace.files.files, storing).await?;
        }
        Command::Edit(edit) => store::edit(environment, edit).await?,
        Command::Get(get) => get::run(environment, get).await?,
        Command::Delete(delete) => delete::run(environment, delete).await?,
        Command::History(history) => state::history(environment, history).await?,
        Command::State(command) => state::recover(environment, command).await?,
        Command::Unlock { named, yes } => {
            state::unlock(&terminal, &session(named.cluster)?, yes).await?
        }
        Command::Load(load) => load_images(&terminal, &session(None)?, load).await?,
        Command::Exec(exec) => {
            return Ok(environment
                .session(None)?
                .exec(&exec.node, &exec.command)
                .await?
                .into());
        }
        Command::Export(Export::Kubeconfig {
            named,
            credentials,
            auth_plugin,
            all,
            kubeconfig,
        }) => {
            let credentials = if auth_plugin {
                Credentials::Plugin
            } else {
                export::credentials(&credentials, false)
            };
            export::run(environment, named.cluster, all, &credentials, kubeconfig).await?;
        }
        Command::Helpers(Helpers::KubectlAuth { id }) => {
            export::kubectl_auth(&environment.session(None)?, &id).await?
        }
        Command::Toolbox(Toolbox::Template(flags)) => tools::template(environment, flags)?,
        Command::Schema => output::print(&format!("{:#}", windlass_spec::schema()))?,
        Command::Completion { shell } => tools::completion(shell)?,
        Command::Version { short } => output::print(&format!(
            "{}{}",
            if short { "" } else { "windlass " },
            env!("CARGO_PKG_VERSION")
        ))?,
        Command::Node(Node::Agent) => {
            let boot = windlass_node::Boot::read()?;
            let access = crate::environment::access_of_machine(&boot, environment.access());
            let cloud = crate::environment::cloud_of(&boot, &access).await?;
            windlass_node::run_agent(boot, cloud, access).await?
        }
        Command::Node(Node::Forwarder) => windlass_node::run_forwarder().await?,
        Command::Node(Node::Postrender { wishes }) => output::print_exactly(
            &windlass_node::postrender(&std::io::read_to_string(std::io::stdin())?, &wishes)?,
        )?,
        Command::Node(Node::RegistryLogin) => {
            let cloud =
                crate::environment::cloud_of(&windlass_node::Boot::read()?, &environment.access())
                    .await?;
            let cloud = anyhow::Context::context(cloud, "this machine is in no cloud")?;
            output::print(
                &windlass_node::registry_login(
                    &std::io::read_to_string(std::io::stdin())?,
                    &*cloud,
                )
                .await?,
            )?
        }
        Command::Node(Node::Keys) => output::print(&serde_json::to_string(
            &windlass_node::public_keys().await?,
        )?)?,
        Command::Node(Node::Reset) => windlass_node::reset().await?,
        Command::Node(Node::Smoke) => windlass_node::run_smoke_server().await?,
        Command::Node(Node::BeforeProxy) => windlass_node::delete_emptied_chains().await?,
        Command::Node(Node::Examine { etcd, snapshot }) => output::print(&serde_json::to_string(
            &windlass_node::examine_snapshot(etcd, snapshot).await?,
        )?)?,
        Command::Metal(Metal::GiveUp { host, yes }) => {
            windlass_metal::give_up(&session(None)?, &host, yes).await?
        }
        Command::Metal(Metal::Discard { host, yes }) => {
            windlass_metal::discard(&host, yes, environment.access(), &*terminal).await?
        }
        Command::Local(command) => local(command, environment).await?,
    }
    terminal.settle();
    Ok(ExitCode::SUCCESS)
}

async fn load_images(
    terminal: &Terminal,
    session: &Session,
    Load::Image { archives, wait }: Load,
) -> Result<()> {
    let load = async |lease: &Lease| {
        for archive in archives {
            let names = session.load_image(&archive, wait, lease).await?;
            terminal.settle();
            output::print(&names.join("\n"))?;
        }
        Ok(())
    };
    session.leased(Term::LONG, load).await
}

#[cfg(target_os = "linux")]
async fn local(command: Local, environment: &Environment) -> Result<()> {
    match command {
        Local::Discard { id, yes } => {
            windlass_local::discard(&id, yes, environment.access(), &*environment.terminal).await
        }
        Local::Step => windlass_local::serve_request(),
        Local::Balancer => windlass_local::run_balancer().await,
        Local::Exec {
            id,
            instance,
            command,
        } => windlass_local::exec(&id, &instance, &command),
    }
}

#[cfg(not(target_os = "linux"))]
async fn local(_: Local, _: &Environment) -> Result<()> {
    anyhow::bail!("local clusters need a Linux host")
}
