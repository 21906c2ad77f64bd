//! The boot of a control plane.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tokio::net::TcpListener;
use tokio::sync::watch;
use windlass_spec::{Revision, Role, SecretName};
use windlass_state::Prefix;
use windlass_state::documents::{self, Admission, Standing, discovery};

use super::{Agent, on_change, start, until_due, update};
use crate::cloud::Cloud;
use crate::control_plane::backups::Keeper;
use crate::control_plane::checkpoint::CheckpointKeeper;
use crate::control_plane::copies::Copier;
use crate::control_plane::deleted_nodes::DeletedNodes;
use crate::control_plane::etcd::Starter;
use crate::control_plane::handed::Handed;
use crate::control_plane::in_cloud::{Duties, open_ports};
use crate::control_plane::orders::Obeyer;
use crate::control_plane::registration::Registrar;
use crate::control_plane::{addons, certificates, disks, load_balancer_label, view};
use crate::host::Host;
use crate::join::{self, Client, Gate, Server, View};
use crate::published::PublishedConfig;
use crate::report::Stage;
use crate::services::{LOCAL_API, Member, Node, Service, etcd};
use crate::{api, credentials, health, machine, metrics, paths};

pub(super) async fn run(
    agent: &Agent,
    host: Host,
    [state, backups]: [&Prefix; 2],
    handed: &Handed,
    member: &Member,
) -> Result<()> {
    let status = &agent.status;
    let (views, view) = watch::channel(View::default());
    let checkpoints = CheckpointKeeper {
        cluster_id: &agent.boot.cluster_id,
        state,
        handed: &handed.prefix,
        file: paths::data("checkpoint.json").into(),
    };
    match agent.cloud.as_deref() {
        Some(cloud) => {
            let attempt = async || {
                checkpoints.require_current_state().await?;
                take_place(agent, cloud, &host, state, member).await
            };
            status.stage(Stage::Disk, attempt).await
        }
        None => status
            .disks
            .borrow_mut()
            .push(member.disk.display().to_string()),
    }
    let prepare = async || {
        let (node, published) = read_config(agent, &host, state, member).await?;
        let keys = certificates::keys_in_use(handed).await?;
        let encryption = match node.config.secrets.get(&SecretName::EncryptionConfig) {
            Some(version) => Some(handed.secret(version).await?),
            None => None,
        };
        if agent.assignment().is_none() {
            machine::keep_logins(
                handed
                    .registry_logins(&published.summary()?)
                    .await?
                    .as_ref(),
            )?;
        }
        certificates::ensure(
            &node,
            member,
            &keys,
            encryption.as_ref(),
            &documents::require_published(state).await?.upkeep,
        )?;
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, join::PORT))
            .await
            .context("can't start the join service")?;
        publish_address(&agent.discovery, member, host.address).await?;
        view::read_store(state, &agent.discovery, &views).await?;
        let epoch = state
            .require(&documents::etcd(etcd::MAIN.name))
            .await?
            .epoch;
        views.send_modify(|view| view.epoch = Some(epoch));
        anyhow::Ok((node, published, keys, listener))
    };
    let (node, published, keys, listener) = status.stage(Stage::Certificates, prepare).await;
    let client = api::client(
        LOCAL_API,
        &keys.bundle(),
        &credentials::read(certificates::AGENT)?,
    )?;
    let (http, join_credential) = (health::client()?, credentials::read(certificates::JOIN)?);
    let gate = Gate {
        cluster_id: agent.boot.cluster_id.clone(),
        state: state.clone(),
        handed: handed.clone(),
        authority: keys.cluster.clone(),
        nodes: node.config.network.nodes,
        cloud: agent.cloud.clone(),
    };
    let shared = agent.boot.in_place.as_ref().map(|_| backups.clone());
    let registrar = Registrar {
        api: client.clone(),
        deleted: DeletedNodes::default(),
    };
    let server = Server {
        gate,
        backups: shared,
        trusted: keys.bundle(),
        view: view.clone(),
        registrar: registrar.clone(),
        running_agent: agent.running_build.subscribe(),
    };

    let cluster_id = &agent.boot.cluster_id;
    let obeyer = Obeyer::new(
        status,
        Keeper {
            state,
            handed,
            backups,
            cluster_id,
            node: &node,
            turn: Default::default(),
        },
        member,
    )?;

    let boot = async {
        agent
            .install(&node, published.revision(), Some(Revision::of(&keys)))
            .await;
        let start_api = async || {
            let starter = |&cluster| Starter {
                state,
                backups,
                cluster_id,
                node: &node,
                member,
                cluster,
            };
            try_join_all(
                etcd::clusters(&node)
                    .iter()
                    .map(starter)
                    .map(|starter| starter.run(status)),
            )
            .await?;
            obeyer.audit_log.restore().await;
            start(status, &[Service::ApiServer]).await
        };
        status.stage(Stage::Etcd, start_api).await;
        // The API server's start is what all else waits for, so it has the machine to itself.
        status.enter(Stage::ApiServer);
        status
            .until(async || {
                view.borrow()
                    .routes
                    .as_ref()
                    .map(drop)
                    .context("the API server does not answer")
            })
            .await;
        status.enter(Stage::Register);
        // In a cloud a new machine gets a new Node, which must not happen under a running kubelet.
        let has_kubelet = node.config.is_in_cloud
            && crate::systemd::systemctl("is-active", &["kubelet"])
                .await
                .is_ok();
        let is_new = !status.report().was_healthy && !has_kubelet;
        status
            .until(async || registrar.register(&node.name, &published, is_new).await)
            .await;
        load_balancer_label::set_at_boot(&client, &node).await;
        // Started before their roles exist, these would spend longer backing off than the API server takes.
        let start_controllers = async || {
            status
                .until(async || health::probe(&http, Service::ApiServer).await)
                .await;
            start(status, &[Service::ControllerManager, Service::Scheduler]).await
        };
        let (started, ()) = tokio::join!(start_controllers(), agent.start_runtime(&node));
        if started.is_err() {
            status.stage(Stage::ApiServer, start_controllers).await;
        }
        agent
            .run_node(&node, &view, async || {
                registrar.register(&node.name, &published, false).await
            })
            .await
    };
    let in_cloud = async {
        let Some(cloud) = agent.cloud.as_deref() else {
            return std::future::pending().await;
        };
        Duties {
            status,
            cloud,
            access: &agent.access,
            state,
            reports: &agent.reports,
            api: &client,
        }
        .run(view.clone())
        .await
    };
    let follow_commands = async {
        if agent.cloud.is_none() {
            return std::future::pending().await;
        }
        tokio::select! {
            never = checkpoints.run(status) => never,
            never = update::take_turns(agent, &checkpoints, &member.name, &view) => never,
        }
    };
    let keep_address = on_change(view.clone(), async |view| {
        // A state that was put back from a copy may have the address of this member's earlier machine.
        let is_misplaced = view
            .control_planes
            .get(&member.name)
            .is_some_and(|listed| *listed != host.address);
        if is_misplaced && agent.boot.in_place.is_none() {
            status.duty(
                "address",
                publish_address(&agent.discovery, member, host.address).await,
            );
        }
    });
    let copy_backups = async {
        let Some(own) = &agent.boot.in_place else {
            return std::future::pending().await;
        };
        let bucket = own
            .bucket
            .as_ref()
            .filter(|_| Path::new(paths::VARIABLES).exists());
        let bucket = bucket
            .map(|place| super::open(place, &agent.access))
            .transpose()?;
        let client = Client::new(
            &agent.discovery,
            &keys.bundle(),
            Some(credentials::read(certificates::AGENT)?),
            join::PORT,
        );
        Copier {
            state,
            shelf: backups,
            bucket,
            cluster_id,
            address: host.address,
            client,
        }
        .run(view.clone())
        .await
    };
    let account = agent.cloud.as_ref().map_or("", |cloud| cloud.account());
    tokio::select! {
        never = boot => never,
        never = in_cloud => never,
        never = follow_commands => never,
        never = keep_address => never,
        never = metrics::relay::serve(&node, view.clone()) => never,
        never = metrics::discovery::keep_current(&client, &node, view.clone()) => never,
        never = load_balancer_label::keep_current(&client, &node, view.clone()) => never,
        result = copy_backups => result,
        result = until_due(&view, Some(&member.name)) => result,
        never = obeyer.run(&client) => never,
        result = server.serve(listener, &join_credential) => result.map(drop),
        never = view::follow_store(status, state, &agent.discovery, &views) => never,
        never = view::follow_nodes(&client, &views, &registrar.deleted) => never,
        never = addons::keep_applied(status, state, account, &client, view.clone()) => never,
    }
}

/// The config is read only with the first disk in hand. By then the earlier machine has ended, and a roll has moved the pin.
async fn take_place(
    agent: &Agent,
    cloud: &dyn Cloud,
    host: &Host,
    state: &Prefix,
    member: &Member,
) -> Result<()> {
    disks::mount(&agent.status, cloud, member, etcd::MAIN.name).await?;
    let (node, published) = read_config(agent, host, state, member).await?;
    for cluster in &etcd::clusters(&node)[1..] {
        disks::mount(&agent.status, cloud, member, cluster.name).await?;
    }
    let admission = Admission::new(&node.config.group, Role::ControlPlane, Standing::Closed);
    state
        .create_once(
            &documents::admission(&node.name),
            &Admission {
                member: Some(member.name.clone()),
                ..admission
            },
        )
        .await?;
    cloud
        .note_revision(&node.name, &published.revision())
        .await?;
    open_ports(true).await
}

/// The member's pinned config: a control plane that crashed comes back as it was, whatever was published since.
async fn read_config(
    agent: &Agent,
    host: &Host,
    state: &Prefix,
    member: &Member,
) -> Result<(Node, PublishedConfig)> {
    ensure!(
        state.require(&documents::lock()).await?.id == agent.boot.cluster_id,
        "the state is another cluster's"
    );
    let published = match agent.assignment() {
        Some(assignment) => PublishedConfig::from(&assignment.config),
        None => {
            let pins = documents::require_published(state).await?.pins;
            let pin = pins
                .get(&member.name)
                .with_context(|| format!("the cluster has no member {}", member.name))?;
            PublishedConfig::read(state, pin).await?
        }
    };
    let config = published.parse()?;
    Ok((
        Node {
            name: agent.boot.name.clone(),
            host: host.clone(),
            config,
            member: Some(member.clone()),
        },
        published,
    ))
}

async fn publish_address(discovery: &Prefix, member: &Member, address: Ipv4Addr) -> Result<()> {
    let publish = |members: Option<std::collections::BTreeMap<String, Ipv4Addr>>| {
        let mut members = members.unwrap_or_default();
        (members.insert(member.name.clone(), address) != Some(address)).then_some(members)
    };
    Ok(discovery
        .update(&discovery::control_planes(), publish)
        .await?)
}
