//! The local provider, as the operator's process sees it.

use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use futures::future::try_join_all;
use windlass_assets::Cache;
use windlass_node::Contents;
use windlass_ops::{INSTANCE, Launch, Observation, Provider, Shell, Site, Ui};
use windlass_plan::{Action, Condition, Desired, Plan, ResourceId, Step};
use windlass_spec::{Asset, Cluster, ClusterId, ClusterName, Lock, MachineTraits, Revision};
use windlass_state::{Prefix, Store, host_name};

use crate::layout::{BALANCER, EGRESS, Layout, NETWORK, Origin, machine_container};
use crate::model::{DISK, FOLDER};
use crate::request::{Operation, Owner, Request, Source, Stock};
use crate::{image, model, observe, sudo};

/// Below the ports that the kernel gives to outgoing connections, one of which could take it after a reboot.
const PORTS: std::ops::Range<u16> = 20000..30000;
/// systemd, journald, dbus, containerd and kubelet take these, and each pod two more.
const INOTIFY_PER_NODE: usize = 20;
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];

pub struct Local {
    origin: Origin,
    /// The cluster's state, if that is a folder, which machines can have mounted.
    folder: Option<PathBuf>,
    store: Store,
    cache: Cache,
}

impl Local {
    pub fn new(name: &ClusterName, store: &Store, cache: &Cache) -> Self {
        Self {
            origin: Origin {
                store: store.to_string(),
                name: name.clone(),
            },
            folder: store.cluster(name).folder(),
            store: store.clone(),
            cache: cache.clone(),
        }
    }

    fn has_image(&self) -> bool {
        let archive = image::archive(&self.cache);
        archive.exists() && archive.with_added_extension("sha256").exists()
    }

    async fn build_image(&self, ui: &dyn Ui) -> Result<()> {
        let archive = image::archive(&self.cache);
        let _turn = Cache::wait_for_turn(&archive)
            .await
            .with_context(|| format!("can't lock {}", archive.display()))?;
        if self.has_image() {
            return Ok(());
        }
        // sudo drops them.
        let proxy = |name: &str| {
            Some((
                name.to_owned(),
                std::env::var(name)
                    .or(std::env::var(name.to_uppercase()))
                    .ok()?,
            ))
        };
        let request = Request::BuildImage {
            archive,
            owner: Owner::current(),
            proxies: PROXY_VARIABLES.into_iter().filter_map(proxy).collect(),
        };
        let progress = |line: &str| {
            ui.doing(&format!(
                "making the node image, which is done once: {line}"
            ))
        };
        sudo::send(&request, progress)
            .await
            .context("can't make the node image")
    }

    /// The folders of the lock's downloaded programs, below a cache.
    fn programs(&self, lock: &Lock) -> Result<Vec<PathBuf>> {
        let below_cache = |asset| {
            Ok(self
                .cache
                .folder(asset)
                .strip_prefix(self.cache.root())?
                .to_owned())
        };
        lock.assets
            .iter()
            .filter(|asset| asset.is_downloaded())
            .map(below_cache)
            .collect()
    }

    fn stock(&self, lock: &Lock) -> Result<Stock> {
        Ok(Stock {
            owner: Owner::current(),
            origin: self.origin.clone(),
            image_archive: image::archive(&self.cache),
            cache: self.cache.root().to_owned(),
            programs: self.programs(lock)?,
        })
    }

    /// Keeps `bin/kubectl` in the cache pointing at a kubectl, for a host that has none.
    fn offer_kubectl(&self, lock: &Lock) {
        let link = self.cache.root().join("bin/kubectl");
        if let Some(asset) = lock
            .assets
            .iter()
            .find(|asset| asset.programs.iter().any(|program| program == "kubectl"))
        {
            let _ = (
                std::fs::create_dir_all(self.cache.root().join("bin")),
                std::fs::remove_file(&link),
            );
            let _ = std::os::unix::fs::symlink(self.cache.folder(asset).join("kubectl"), link);
        }
    }
}

fn starts(plan: &Plan, kind: &str) -> usize {
    plan.steps
        .iter()
        .filter(|step| step.resource.kind == kind && step.action != Action::Delete)
        .count()
}

#[async_trait(?Send)]
impl Provider for Local {
    fn traits(&self) -> MachineTraits {
        MachineTraits {
            shares_kernel: true,
            shares_disk: true,
            ..MachineTraits::default()
        }
    }

    fn api_endpoint(&self, cluster: &Cluster, lock: Option<&Lock>) -> Result<(String, u16)> {
        let free_port = || {
            let random =
                || PORTS.start + u16::from_le_bytes(windlass_pki::random()) % PORTS.len() as u16;
            std::iter::repeat_with(random)
                .take(100)
                .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        };
        let port = cluster
            .local
            .api_port
            .or(lock.map(|lock| lock.api_port))
            .or_else(free_port);
        Ok((
            Ipv4Addr::LOCALHOST.to_string(),
            port.context("can't listen on any port of 127.0.0.1\nhint: is the loopback link up?")?,
        ))
    }

    fn check_agent(&self, program: &Path) -> Result<()> {
        windlass_ops::check_libc(program, image::GLIBC_MINOR)
    }

    fn site(&self, lock: &Lock) -> Site {
        let layout = Layout::new(&lock.id);
        let store = lock
            .backup_store
            .as_ref()
            .map_or(Ok(self.store.clone()), |location| {
                self.store.open_other(location)
            });
        let backups = store
            .ok()
            .map(|store| store.backups_of(&self.origin.name))
            .filter(|prefix| prefix.folder().is_some());
        Site {
            backups: backups.unwrap_or(Prefix::in_folder(layout.backups())),
            outbox: Prefix::in_folder(layout.backups()),
            dumps: Prefix::in_folder(layout.dumps()),
            copy: self
                .folder
                .is_none()
                .then(|| Prefix::in_folder(layout.state())),
            keys: Prefix::in_folder(layout.keys()),
            resource: ResourceId::new(FOLDER, &self.origin.name),
        }
    }

    fn disk(&self, member: &str) -> ResourceId {
        ResourceId::new(DISK, member)
    }

    async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        _: &str,
    ) -> Result<(Vec<Desired>, Observation)> {
        Ok((model::model(cluster, lock), self.observe(lock).await?))
    }

    async fn observe(&self, lock: &Lock) -> Result<Observation> {
        let layout = Layout::new(&lock.id);
        if let Some(host) = lock
            .host
            .as_ref()
            .filter(|host| **host != host_name() && !layout.home.exists())
        {
            bail!(
                "the machines of this local cluster are on the host {host}\nhint: run the command there; if that host is gone, use `windlass delete cluster --unregister`"
            );
        }
        let mut observation = observe::observe(&layout, &self.origin, &self.programs(lock)?)?;
        let discovery = self
            .folder
            .clone()
            .unwrap_or(layout.state())
            .join("discovery");
        for resource in observation
            .resources
            .iter_mut()
            .filter(|resource| resource.condition == Condition::Sound)
        {
            let container = match resource.id.kind {
                INSTANCE => machine_container(&resource.id.name),
                BALANCER => BALANCER.into(),
                _ => continue,
            };
            if layout.has_former_state_folder(&container, &discovery)? {
                resource.condition =
                    Condition::NeedsRepair("the state's folder was replaced while it ran".into());
            }
        }
        Ok(observation)
    }

    async fn check(&self, plan: &Plan, ui: &dyn Ui) -> Result<()> {
        let ours = [FOLDER, NETWORK, BALANCER, EGRESS, DISK, INSTANCE];
        if !plan
            .steps
            .iter()
            .any(|step| ours.contains(&step.resource.kind))
        {
            return Ok(());
        }
        let builds_image = starts(plan, FOLDER) > 0 && !self.has_image();
        if builds_image {
            self.cache.require_online("the node image")?;
        }
        let (nodes, limit) = (
            starts(plan, INSTANCE),
            std::fs::read_to_string("/proc/sys/fs/inotify/max_user_instances"),
        );
        if let Some(limit) = limit
            .ok()
            .and_then(|text| text.trim().parse::<usize>().ok())
            .filter(|limit| *limit < nodes * INOTIFY_PER_NODE)
        {
            ui.warn(&format!(
                "warning: this host allows {limit} inotify instances, which may be too few for {nodes} nodes\n  \
                 hint: if services fail with \"too many open files\", raise the sysctl fs.inotify.max_user_instances"
            ));
        }
        sudo::send(
            &Request::Check {
                starts_nodes: nodes > 0,
                builds_image,
                starts_egress: starts(plan, EGRESS) > 0,
            },
            |_| (),
        )
        .await
    }

    async fn prepare(&self, plan: &Plan, lock: &Lock, ui: &dyn Ui) -> Result<()> {
        if starts(plan, FOLDER) > 0 {
            // The downloads first: a fault in them shows within seconds, and the image takes a minute.
            try_join_all(lock.assets.iter().map(|asset| self.cache.fetch(asset, ui))).await?;
            self.offer_kubectl(lock);
            if !self.has_image() {
                self.build_image(ui).await?;
            }
        }
        Ok(())
    }

    async fn execute(&self, step: &Step, lock: &Lock, launch: Option<&Launch>) -> Result<()> {
        let (name, network) = (step.resource.name.clone(), lock.network.clone());
        let source = || {
            launch
                .map(|launch| Source {
                    state: self.folder.clone().unwrap_or(Layout::new(&lock.id).state()),
                    agent: launch.agent.clone(),
                })
                .context("no agent was given")
        };
        let operation = match (step.resource.kind, step.action) {
            (FOLDER, Action::Delete) => Operation::RemoveFolder,
            (DISK, Action::Delete) => Operation::RemoveDisk { member: name },
            (INSTANCE, Action::Delete) => Operation::RemoveMachine {
                name,
                seen_at: serde_json::from_value(step.properties["seenAt"].clone())?,
            },
            (container @ (NETWORK | BALANCER | EGRESS), Action::Delete) => Operation::Stop {
                container: container.into(),
            },
            (FOLDER, _) => Operation::MakeFolder(self.stock(lock)?),
            (NETWORK, _) => Operation::StartNetwork(network),
            (BALANCER, _) => Operation::StartBalancer {
                port: lock.api_port,
                source: source()?,
            },
            (EGRESS, _) => Operation::StartEgress,
            (DISK, _) => Operation::MakeDisk { member: name },
            (INSTANCE, action) => Operation::StartMachine {
                instance: serde_json::from_value(step.properties.clone())?,
                network,
                source: source()?,
                anew: action != Action::Update,
                // Made by the operator, who must be able to read what the machines put there.
                backups: self
                    .site(lock)
                    .dumps
                    .make_folder()
                    .and(self.site(lock).backups.make_folder())?,
                token: launch.and_then(|launch| launch.token.clone()),
            },
            _ => bail!("a local cluster has no {}", step.resource),
        };
        sudo::send(&Request::Cluster(lock.id.clone(), operation), |_| ()).await
    }

    async fn examine_snapshot(
        &self,
        etcd: &Asset,
        snapshot: &Path,
        ui: &dyn Ui,
    ) -> Result<Contents> {
        let builds_image = !self.has_image();
        if builds_image {
            self.cache.require_online("the node image")?;
        }
        sudo::send(
            &Request::Check {
                starts_nodes: true,
                builds_image,
                starts_egress: false,
            },
            |_| (),
        )
        .await?;
        let (is_in_image, etcd) = (!etcd.is_downloaded(), self.cache.fetch(etcd, ui).await?);
        self.build_image(ui).await?;
        // The same id each time, so that the next run clears up after one that was killed.
        let id: ClusterId = Revision::of(&("scratch", &self.origin)).as_str().parse()?;
        let origin = Origin {
            store: "a backup that is being verified".into(),
            ..self.origin.clone()
        };
        let (image_archive, cache) = (image::archive(&self.cache), self.cache.root().to_owned());
        let stock = Stock {
            owner: Owner::current(),
            origin,
            image_archive,
            cache,
            programs: Vec::new(),
        };
        let said = std::cell::RefCell::new(String::new());
        let send = async |operation| {
            sudo::send(&Request::Cluster(id.clone(), operation), |line| {
                drop(said.replace(line.into()))
            })
            .await
        };
        send(Operation::MakeFolder(stock)).await?;
        let examined = send(Operation::Examine {
            snapshot: snapshot.into(),
            etcd,
            is_in_image,
        })
        .await;
        examined.and(send(Operation::RemoveFolder).await)?;
        let said = said.take();
        serde_json::from_str(&said)
            .ok()
            .with_context(|| said.trim_start_matches("error: ").to_owned())
    }

    fn shell(&self) -> Option<&dyn Shell> {
        Some(self)
    }
}

#[async_trait(?Send)]
impl Shell for Local {
    async fn exec(&self, lock: &Lock, instance: &str, command: &[String]) -> Result<u8> {
        let mut arguments = vec!["exec", lock.id.as_str(), instance, "--"];
        arguments.extend(command.iter().map(String::as_str));
        let status = sudo::spawn(&arguments, |_| ())?.wait().await?;
        Ok(status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .and_then(|code| code.try_into().ok())
            .unwrap_or(1))
    }
}
