//! The agent: boots the node stage by stage, and then stays to look after it.

mod control_plane;
mod requests;
mod update;
mod worker;

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::watch::{self, Receiver};
use tokio::time::{sleep, timeout};
use windlass_assets::{Cache, Silent};
use windlass_spec::{Network, NodeConfig, Revision};
use windlass_state::documents::discovery;
use windlass_state::documents::requests::Requests;
use windlass_state::{Access, Prefix, Store};

use crate::boot::{Boot, Identity};
use crate::cloud::Cloud;
use crate::control_plane::handed::Handed;
use crate::host::Host;
use crate::in_place::{self, Assignment, Trial};
use crate::join::View;
use crate::report::Stage;
use crate::services::{Member, Node, Service, resources, shutdown};
use crate::status::Status;
use crate::{credentials, files, health, images, kubenet, machine, paths, restarts, systemd};

const NETWORKD: &str = "systemd-networkd.service";
const REPAIR_EVERY: Duration = Duration::from_secs(30);
const REGISTER_DELAY: Duration = Duration::from_secs(1);
/// By the wall clock, which a suspended machine jumps.
const EXPIRY_CHECK_EVERY: Duration = Duration::from_secs(2);

/// Ample for an API server to start again.
const TURN: Duration = Duration::from_secs(60);

struct Agent {
    boot: Boot,
    discovery: Prefix,
    reports: Prefix,
    access: Access,
    cloud: Option<Arc<dyn Cloud>>,
    status: Status,
    trial: Option<Trial>,
    /// Known once the node has its config.
    network: OnceCell<Network>,
    config: OnceCell<NodeConfig>,
    /// What the join service has said last. Absent while the store must be read instead.
    heard: watch::Sender<Option<Requests>>,
    /// The checksum of this agent's binary, once it is known.
    running_build: watch::Sender<Option<String>>,
    wanted_agents: watch::Sender<update::Builds>,
}

/// Runs until its certificates are due, or services must restart. systemd then starts it again, and its boot sees to that.
pub async fn run_agent(
    mut boot: Boot,
    cloud: Option<Arc<dyn Cloud>>,
    access: Access,
) -> Result<()> {
    cloud
        .iter()
        .for_each(|cloud| boot.name = cloud.machine().into());
    let status = Status::default();
    let agent = Agent {
        trial: boot
            .in_place
            .as_ref()
            .map(|_| Trial::read(&status))
            .transpose()?,
        discovery: open(&boot.discovery, &access)?,
        reports: open(&boot.reports, &access)?,
        access,
        cloud,
        boot,
        status,
        network: OnceCell::new(),
        config: OnceCell::new(),
        heard: watch::Sender::default(),
        running_build: watch::Sender::default(),
        wanted_agents: watch::Sender::default(),
    };
    agent
        .status
        .edit(|report| report.agent = Some(update::first_report()));
    agent.status.edit(|report| {
        (report.restarted, report.certificates) =
            (restarts::last_request(), credentials::validities())
    });
    let work = async {
        let detect = async || {
            let Some(own) = &agent.boot.in_place else {
                return Host::detect(None).await;
            };
            in_place::note_host().await?;
            Host::detect(Some(own.address)).await
        };
        let host = agent.status.stage(Stage::Network, detect).await;
        match &agent.boot.identity {
            Identity::ControlPlane {
                state,
                keys,
                member,
                disk,
                backups,
            } => {
                let member = Member {
                    name: member.clone(),
                    disk: disk.clone(),
                };
                let [state, keys, backups] =
                    [state, keys, backups].map(|place| open(place, &agent.access));
                let handed = Handed {
                    prefix: keys?,
                    kms: agent.access.kms.clone(),
                };
                control_plane::run(&agent, host, [&state?, &backups?], &handed, &member).await
            }
            Identity::Token { file } => worker::run(&agent, host, Some(file)).await,
            Identity::Cloud | Identity::Admitted => worker::run(&agent, host, None).await,
        }
    };
    let trial = async {
        let Some(trial) = &agent.trial else {
            return std::future::pending().await;
        };
        trial.watch(&agent.status, &agent.boot.name).await
    };
    tokio::select! {
        result = work => result,
        result = trial => result,
        result = requests::serve(&agent) => result,
        result = update::follow(&agent) => result,
        never = health::keep_reporting(&agent.status, &agent.reports, agent.cloud.as_deref(), &agent.network) => never,
    }
}

/// An agent may be older than the command that wrote last.
fn open(place: &str, access: &Access) -> Result<Prefix> {
    Ok(Store::open(
        place,
        Access {
            allow_newer: true,
            ..access.clone()
        },
    )?
    .root())
}

/// Starts services and has them watched. A service that fails is restarted by systemd and shows in the report.
pub(crate) async fn start(status: &Status, services: &[Service]) -> Result<()> {
    services
        .iter()
        .for_each(|service| status.add_started(*service));
    systemd::systemctl(
        "start",
        &services
            .iter()
            .map(|service| service.name())
            .collect::<Vec<_>>(),
    )
    .await
}

impl Agent {
    fn assignment(&self) -> Option<&Assignment> {
        self.trial.as_ref().map(|trial| &trial.assignment)
    }

    /// Installs the programs, writes the units, and restarts the running services that must.
    async fn install(&self, node: &Node, revision: Revision, keys: Option<Revision>) {
        let _ = (
            self.network.set(node.config.network.clone()),
            self.config.set(node.config.clone()),
        );
        self.status.edit(|report| {
            (report.keys, report.certificates) = (keys, credentials::validities());
            report.revision = Some(revision);
            report.cgroups = Some(node.host.cgroups);
            report.kubernetes_version = Some(node.config.kubernetes_version.clone());
        });
        let link = async || {
            if let Some(assignment) = self.assignment() {
                assignment.begin(node).await?;
            }
            link_programs(node).await
        };
        self.status.stage(Stage::Assets, link).await;
        self.status
            .stage(Stage::Machine, async || machine::prepare(node).await)
            .await;
        let write = async || {
            // Units that systemd has not seen yet are loaded when they are started.
            let is_first_boot = !Path::new(paths::UNITS).join("kubelet.service").exists();
            if is_first_boot && may_restart_networkd(node).await {
                restarts::note([NETWORKD])?;
            }
            let mut changed = BTreeSet::new();
            for file in node.files() {
                if file.write()? {
                    changed.insert(file.path);
                }
            }
            if changed.contains(shutdown::LOGIND_DROP_IN) {
                machine::reload_logind().await;
            }
            let has_own_units = !node.config.settings.hooks.is_empty()
                || !node.config.settings.file_assets.is_empty();
            let had_namesakes = self.trial.is_some() || node.config.settings.containerd.is_of_image;
            let has_stale_units = (!is_first_boot || had_namesakes) && !changed.is_empty();
            if has_own_units || has_stale_units || changed.contains(resources::SLICE_DROP_IN) {
                systemd::systemctl("daemon-reload", &[]).await?;
            }
            if let Some(assignment) = self.assignment() {
                assignment.finish(node).await?;
            }
            restarts::carry_out().await?;
            machine::start_hooks(&self.status, &node.config, false).await
        };
        self.status.stage(Stage::Services, write).await;
    }

    /// Starts containerd with all images, before a kubelet could miss one.
    async fn start_runtime(&self, node: &Node) {
        let attempt = async || {
            tokio::try_join!(
                kubenet::prepare(node),
                start(&self.status, &[Service::Containerd])
            )?;
            if self.trial.is_some() {
                in_place::note_images(node).await?;
            }
            images::load_built_in(node).await?;
            let listed = self
                .discovery
                .read(&discovery::images())
                .await?
                .unwrap_or_default();
            images::load_listed(node, &self.status, &self.discovery, &listed).await;
            machine::start_hooks(&self.status, &node.config, true).await
        };
        self.status.stage(Stage::Images, attempt).await;
    }

    /// The last stage, and the duties that follow it. `register` has a control plane make the Node again.
    async fn run_node(
        &self,
        node: &Node,
        view: &Receiver<View>,
        register: impl AsyncFn() -> Result<()>,
    ) -> ! {
        let attempt = async || {
            start(&self.status, &[Service::Kubelet]).await?;
            // kube-proxy takes the node's address from the API, once.
            let has_reported = async || {
                let own = view
                    .borrow()
                    .routes
                    .as_ref()
                    .and_then(|routes| routes.get(&node.name)?.address);
                ensure!(
                    own == Some(node.host.address),
                    "the node has no pod range yet, or kubelet has not reported its address"
                );
                Ok(())
            };
            self.status.until(has_reported).await;
            if node.component(Service::KubeProxy).disabled {
                Ok(())
            } else {
                start(&self.status, &[Service::KubeProxy]).await
            }
        };
        let boot = async {
            self.status.stage(Stage::Kubelet, attempt).await;
            self.status.enter(Stage::Running);
            self.status.changed.notify_one();
            tokio::select! {
                never = self.wake_proxy_after_outages(view.clone()) => never,
                never = self.keep_registered(node, view.clone(), &register) => never,
            }
        };
        let routes = on_change(view.clone(), async |view| {
            if let Some(routes) = &view.routes {
                self.status
                    .duty("pod network", kubenet::apply(node, routes).await);
            }
        });
        let images = on_change(view.clone(), async |view| {
            images::load_listed(node, &self.status, &self.discovery, &view.images).await
        });
        let traffic = crate::traffic::keep_probing(&self.status, view.clone());
        tokio::select! { never = boot => never, never = routes => never, never = images => never, never = traffic => never }
    }

    /// Brings the Node back after `kubectl delete node`, which kubelet does only when it starts, and without the labels
    /// that it may not set. Windlass deletes a Node only after its machine has ended, so this never undoes a removal.
    async fn keep_registered(
        &self,
        node: &Node,
        mut view: Receiver<View>,
        register: &impl AsyncFn() -> Result<()>,
    ) -> ! {
        let lacks_node = |view: &View| {
            view.routes.as_ref().is_some_and(|routes| {
                routes
                    .get(&node.name)
                    .is_none_or(|route| route.is_made_by_kubelet)
            })
        };
        let has_capacity = |view: &View| {
            let route = view
                .routes
                .as_ref()
                .and_then(|routes| routes.get(&node.name));
            route.is_some_and(|route| !route.lacks_capacity && !route.is_made_by_kubelet)
        };
        while view.wait_for(lacks_node).await.is_ok() {
            // Another control plane's view may only be behind.
            sleep(REGISTER_DELAY).await;
            if !lacks_node(&view.borrow()) {
                continue;
            }
            let registered = async {
                register().await?;
                // A kubelet that starts admits its running pods again, and ends them all if the Node has no room for
                // them. A running kubelet reports the capacity within ten seconds.
                let _ = timeout(REPAIR_EVERY, view.wait_for(has_capacity)).await;
                // kubelet makes its CSINode, and adds its own annotations, only when it starts.
                systemd::systemctl(
                    "try-restart",
                    &[Service::Kubelet.name(), Service::KubeProxy.name()],
                )
                .await
            };
            self.status.duty("registration", registered.await);
            if timeout(REPAIR_EVERY, view.wait_for(|view| !lacks_node(view)))
                .await
                .is_ok()
            {
                self.status.duty("registration", Ok(()));
            }
        }
        std::future::pending().await
    }

    /// While the only API server is away, kube-proxy backs off for up to a minute. It would miss that the pods of the next
    /// drain are leaving, and go on sending requests to them. Its rules stay in force while it restarts.
    async fn wake_proxy_after_outages(&self, mut view: Receiver<View>) -> ! {
        while view
            .wait_for(|view| view.routes.is_none() && view.control_planes.len() == 1)
            .await
            .is_ok()
            && view.wait_for(|view| view.routes.is_some()).await.is_ok()
        {
            if let Err(error) =
                systemd::systemctl("try-restart", &[Service::KubeProxy.name()]).await
            {
                eprintln!("{error:#}");
            }
        }
        std::future::pending().await
    }
}

/// networkd reads its drop-in only when it starts. A restart drops the addresses that it did not add, such as a
/// virtual IP, so only a new cloud machine gets one. Elsewhere the drop-in is in force from the next restart on, which
/// is the event that it guards against. Container-Optimized OS has a network setup of its own.
async fn may_restart_networkd(node: &Node) -> bool {
    node.config.is_in_cloud
        && !node.config.settings.containerd.is_of_image
        && systemd::systemctl("is-active", &[NETWORKD]).await.is_ok()
}

/// Returns once the node's certificates must be renewed. A shorter lifetime makes all due at once, so each `member` waits its turn.
async fn until_due(view: &Receiver<View>, member: Option<&str>) -> Result<()> {
    let facts = credentials::facts(credentials::KUBELET_SERVER)?;
    loop {
        sleep(EXPIRY_CHECK_EVERY).await;
        if credentials::needs_renewal(&facts, view.borrow().certificate_lifetime) {
            let turn = view
                .borrow()
                .control_planes
                .keys()
                .position(|name| Some(name.as_str()) == member)
                .unwrap_or(0);
            sleep(TURN.min(facts.validity.lifetime().unsigned_abs() / 50) * turn as u32).await;
            return Ok(());
        }
    }
}

/// Runs `act` on each new view, and now and then on the same one, to repair what failed or was undone.
async fn on_change(mut views: Receiver<View>, act: impl AsyncFn(&View)) -> ! {
    loop {
        let view = views.borrow_and_update().clone();
        act(&view).await;
        let _ = timeout(REPAIR_EVERY, views.changed()).await;
    }
}

async fn link_programs(node: &Node) -> Result<()> {
    let cache = Cache::new(paths::CACHE.into(), false);
    for asset in node.config.assets.values() {
        let folder = cache.fetch(asset, &Silent).await?;
        let links = if asset.name == "cni-plugins" {
            paths::CNI_BIN
        } else {
            paths::BIN
        };
        for program in &asset.programs {
            let target = folder.join(program);
            if images::is_optional(&asset.name, crate::architecture()) && !target.exists() {
                continue;
            }
            target
                .metadata()
                .with_context(|| format!("the machine lacks {}", target.display()))?;
            files::link(&target, &Path::new(links).join(program))?;
        }
    }
    Ok(())
}
