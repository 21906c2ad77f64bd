//! The provider for hosts.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::future::{join_all, try_join_all};
use windlass_assets::{Cache, Silent};
use windlass_node::{API_PORT, Assignment, Contents, paths};
use windlass_ops::{
    Agents, Hosts, INSTANCE, Launch, Machine, Observation, Provider, Shell, Site, Ui,
};
use windlass_plan::{Action, Desired, Plan, ResourceId, Step};
use windlass_spec::{Asset, Cluster, ClusterName, Lock, MachineTraits, NodeConfig, Revision};
use windlass_state::{Store, documents};

use crate::fleet::{Enrolled, Fleet, Host};
use crate::programs;
use crate::script::{AGENTS, Script};
use crate::shell::locked;
use crate::shelves::Kind;
use crate::ssh::{OutOfReach, Settings};
use crate::survey::{DISK, HOST};

pub struct Metal {
    pub(crate) name: ClusterName,
    pub(crate) store: Store,
    pub(crate) cache: Cache,
    /// It examines a snapshot if no control plane can.
    local: Option<Box<dyn Provider>>,
}

impl Metal {
    pub fn new(
        name: &ClusterName,
        store: &Store,
        cache: &Cache,
        local: Option<Box<dyn Provider>>,
    ) -> Self {
        Self {
            name: name.clone(),
            store: store.clone(),
            cache: cache.clone(),
            local,
        }
    }

    pub(crate) fn fleet(&self, lock: &Lock) -> Fleet {
        Fleet {
            state: self.store.cluster(&self.name),
            id: lock.id.clone(),
        }
    }

    /// None, for a cluster that is not applied.
    async fn stored_hosts(&self) -> Result<Vec<Host>> {
        match self
            .store
            .cluster(&self.name)
            .read(&documents::lock())
            .await?
        {
            Some(lock) => self.fleet(&lock).hosts().await,
            None => Ok(Vec::new()),
        }
    }
}

#[async_trait(?Send)]
impl Hosts for Metal {
    async fn stage(
        &self,
        lock: &Lock,
        instance: &str,
        config: &NodeConfig,
        ui: &dyn Ui,
    ) -> Result<()> {
        programs::stage(
            &self.fleet(lock).host(instance).await?,
            &self.cache,
            config.assets.values(),
            Some(ui),
        )
        .await
    }

    async fn assign(&self, lock: &Lock, instance: &str, assignment: &Assignment) -> Result<()> {
        let fleet = self.fleet(lock);
        self.hand(&fleet, &fleet.host(instance).await?, lock, assignment)
            .await
    }

    async fn api_port(&self, lock: &Lock) -> Result<u16> {
        self.fleet(lock).api_port().await
    }
}

#[async_trait(?Send)]
impl Provider for Metal {
    fn traits(&self) -> MachineTraits {
        MachineTraits {
            is_in_place: true,
            ..MachineTraits::default()
        }
    }

    fn api_endpoint(&self, cluster: &Cluster, _: Option<&Lock>) -> Result<(String, u16)> {
        let metal = cluster.metal.clone().unwrap_or_default();
        Ok((
            metal.api_address.unwrap_or_default(),
            metal.api_port.unwrap_or(API_PORT),
        ))
    }

    fn site(&self, lock: &Lock) -> Site {
        let fleet = self.fleet(lock);
        let [keys, backups, outbox, dumps] =
            [Kind::Keys, Kind::Restore, Kind::Backups, Kind::Dumps].map(|kind| fleet.shelf(kind));
        Site {
            copy: Some(fleet.copy()),
            keys,
            backups,
            outbox,
            dumps,
            resource: ResourceId::new(HOST, ""),
        }
    }

    fn disk(&self, member: &str) -> ResourceId {
        ResourceId::new(DISK, member)
    }

    fn hosts(&self) -> Option<&dyn Hosts> {
        Some(self)
    }

    /// The first control plane that serves, under the name that `ssh` uses if that goes there directly.
    async fn find_api_host(&self, lock: &Lock) -> Result<String> {
        if !lock.api_host.is_empty() {
            return Ok(lock.api_host.clone());
        }
        let fleet = self.fleet(lock);
        fleet.machines().await?;
        let hosts = fleet.control_planes().await?;
        let host = hosts
            .iter()
            .min_by_key(|host| !locked(&host.shell.known).serves_api)
            .context("the cluster has no control plane yet")?;
        let (
            Enrolled {
                login,
                private_address,
                ..
            },
            is_ipv6,
        ) = (&host.record, |name: &&str| name.contains(':'));
        let settings = Settings::read(login).await?;
        Ok(settings
            .direct_name()
            .filter(|name| !is_ipv6(name))
            .map_or(private_address.to_string(), str::to_owned))
    }

    async fn survey(
        &self,
        cluster: &Cluster,
        lock: &Lock,
        _: &str,
    ) -> Result<(Vec<Desired>, Observation)> {
        let agents = Agents::read(cluster, lock, &self.cache, &Silent).await?;
        self.fleet(lock).survey(cluster, lock, &agents).await
    }

    async fn observe(&self, lock: &Lock) -> Result<Observation> {
        self.fleet(lock).observe(Default::default()).await
    }

    async fn machines(&self, lock: &Lock) -> Result<Vec<Machine>> {
        self.fleet(lock).machines().await
    }

    async fn check(&self, plan: &Plan, _: &dyn Ui) -> Result<()> {
        let leaves = |host: &Host| {
            let removals = plan
                .steps
                .iter()
                .filter(|step| step.action == Action::Delete);
            removals
                .map(|step| &step.resource)
                .any(|id| [HOST, INSTANCE].contains(&id.kind) && id.name == host.name())
        };
        let fault = async |host: Host| {
            let error = host
                .run(Script::default())
                .await
                .err()
                .filter(|error| error.is::<OutOfReach>())?;
            let cause = error.to_string().replace('\n', "\n    ");
            Some(format!(
                "\n  {0}: {cause}\n    hint: if it is gone for good, run `windlass metal give-up {0}`",
                host.name()
            ))
        };
        let faults: String = join_all(
            self.stored_hosts()
                .await?
                .into_iter()
                .filter(leaves)
                .map(fault),
        )
        .await
        .into_iter()
        .flatten()
        .collect();
        ensure!(
            faults.is_empty(),
            "hosts that are to be cleaned are out of reach, so nothing was changed:{faults}"
        );
        Ok(())
    }

    async fn prepare(&self, plan: &Plan, lock: &Lock, ui: &dyn Ui) -> Result<()> {
        // A new config is only of use with its programs.
        if plan.steps.iter().any(|step| {
            step.action != Action::Delete && [INSTANCE, "config"].contains(&step.resource.kind)
        }) {
            try_join_all(
                lock.assets
                    .iter()
                    .chain(&lock.other_assets)
                    .map(|asset| self.cache.fetch(asset, ui)),
            )
            .await?;
        }
        for step in plan
            .steps
            .iter()
            .filter(|step| step.action != Action::Delete && step.resource.kind == HOST)
        {
            programs::fetch_agent(
                &self.cache,
                serde_json::from_value::<Enrolled>(step.properties.clone())?
                    .agent
                    .as_ref(),
                ui,
            )
            .await?;
        }
        Ok(())
    }

    async fn execute(&self, step: &Step, lock: &Lock, launch: Option<&Launch>) -> Result<()> {
        self.carry_out(step, lock, launch).await
    }

    async fn examine_snapshot(
        &self,
        etcd: &Asset,
        snapshot: &Path,
        ui: &dyn Ui,
    ) -> Result<Contents> {
        for host in self
            .stored_hosts()
            .await?
            .iter()
            .filter(|host| host.is_control_plane())
        {
            if host.run(Script::default()).await.is_ok() {
                programs::stage(host, &self.cache, [etcd].into_iter(), Some(ui)).await?;
                let file = format!(
                    "{}/examined-{}.db",
                    paths::DATA,
                    Revision::from_random(windlass_pki::random())
                );
                let words = [
                    format!("{AGENTS}/{}", programs::agent_checksum(host, &self.cache)?),
                    format!("{}/etcd", programs::folder(etcd)),
                    file.clone(),
                ];
                let output = host
                    .run(
                        Script::default()
                            .copy(snapshot, &file)?
                            .then("examine", words),
                    )
                    .await?;
                return serde_json::from_slice(&output).context("the host's answer is garbled");
            }
        }
        self.local
            .as_ref()
            .context("without a control plane, that needs a Linux host")?
            .examine_snapshot(etcd, snapshot, ui)
            .await
    }

    fn shell(&self) -> Option<&dyn Shell> {
        Some(self)
    }
}

#[async_trait(?Send)]
impl Shell for Metal {
    async fn exec(&self, lock: &Lock, instance: &str, command: &[String]) -> Result<u8> {
        let login = self.fleet(lock).host(instance).await?.record.login;
        let start = format!(
            r#"export PATH={}:$PATH:/usr/sbin:/sbin; exec "$@""#,
            paths::BIN
        );
        let words: Vec<&str> = ["sh", "-c", &start, "sh"]
            .into_iter()
            .chain(command.iter().map(String::as_str))
            .collect();
        let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let flags = [if has_terminal { "-t" } else { "-T" }.to_owned()];
        let status = Settings::read(&login)
            .await?
            .command(&login, &flags, &words)
            .status()
            .await
            .context("can't run ssh")?;
        Ok(status
            .code()
            .and_then(|code| code.try_into().ok())
            .unwrap_or(1))
    }
}
