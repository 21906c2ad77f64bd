//! Lists a cluster's resources for the planner, and carries out the steps that enroll a host or
//! remove one. An enrolled host has a record in the state, and a marker file that names the
//! cluster.

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use futures::future::{join_all, try_join_all};
use windlass_assets::Silent;
use windlass_hint::Hinted;
use windlass_plan::{Action, Plan, ResourceKind, Step};
use windlass_protocol::paths;
use windlass_provider::{
    AgentBinaries, Downloads, Infrastructure, InventoryRequest, Observation, PlanCheck,
    ResourceInventory,
};
use windlass_spec::Lockfile;

use crate::binaries;
use crate::driver::Metal;
use crate::facts::Marker;
use crate::fleet::{Fleet, Host, HostRecord, MetalKind};
use crate::script::{MARKER, Script};
use crate::ssh::{describe_with_fix, give_up_hint};

/// The record that a step which creates or updates a host is to store.
fn record_of(step: &Step) -> Result<HostRecord> {
    Ok(serde_json::from_value(step.properties.clone())?)
}

impl Metal {
    /// Makes a host the cluster's, and brings its copy of the state up to date. The record is
    /// stored before the host gets its marker, so that no host is ever the cluster's without the
    /// state knowing it.
    async fn enroll(&self, fleet: &Fleet, record: HostRecord) -> Result<()> {
        fleet
            .change(|records| {
                records.insert(record.node.name.clone(), record.clone());
            })
            .await?;
        let host = fleet.host_of(record);
        let marker = Marker {
            owner: &host.owner,
            cluster: self.context.name.as_str(),
            store: &self.context.store.to_string(),
        };
        let script = Script::new("claim", [&host.owner])
            .put(MARKER, marker.text().into_bytes())
            .then("install -d -m 700", [paths::DATA]);
        // `Host::run` would refuse, because the host has no marker yet.
        host.connection.run(script).await?;
        fleet.bring_up_to_date(&host).await
    }
}

/// Deletes all that Windlass has put on a host, and then the host's record. The record is removed
/// last, so that a cleaning that was interrupted is done again.
async fn remove_host(fleet: &Fleet, name: &str) -> Result<()> {
    if let Some(host) = fleet.find_host(name).await? {
        host.clean_up(Script::plain("clean")).await?;
    }
    fleet
        .change(|records| {
            records.remove(name);
        })
        .await
}

#[async_trait(?Send)]
impl Infrastructure for Metal {
    async fn inventory(&self, request: InventoryRequest<'_>) -> Result<ResourceInventory> {
        let InventoryRequest {
            cluster, lockfile, ..
        } = request;
        let agents = AgentBinaries::read(cluster, lockfile, &self.context.cache, &Silent).await?;
        self.fleet(lockfile)
            .inventory(cluster, lockfile, &agents)
            .await
    }

    async fn observe(&self, lockfile: &Lockfile) -> Result<Observation> {
        self.fleet(lockfile).observe(Default::default()).await
    }

    async fn execute(&self, lockfile: &Lockfile, step: &Step, _: Option<&str>) -> Result<()> {
        let kind = MetalKind::of(step.resource.kind)
            .with_context(|| format!("a cluster on SSH hosts has no {}", step.resource))?;
        let fleet = self.fleet(lockfile);
        match (kind, step.action) {
            (MetalKind::Host, Action::Delete) => remove_host(&fleet, &step.resource.name).await,
            (MetalKind::Host, Action::Create | Action::Update | Action::Replace) => {
                self.enroll(&fleet, record_of(step)?).await
            }
        }
    }
}

/// Whether the plan removes the host, or the node on it.
fn is_cleaned_by(plan: &Plan, host: &Host) -> bool {
    plan.steps.iter().any(|step| {
        step.action == Action::Delete
            && [MetalKind::Host.kind(), ResourceKind::Instance].contains(&step.resource.kind)
            && step.resource.name == host.name()
    })
}

#[async_trait(?Send)]
impl PlanCheck for Metal {
    /// Fails if a host that the plan must clean is unreachable.
    async fn check_plan(&self, plan: &Plan) -> Result<()> {
        let mut hosts = self.stored_hosts().await?;
        hosts.retain(|host| is_cleaned_by(plan, host));
        let answers = join_all(hosts.iter().map(Host::why_unreachable)).await;
        let mut causes = String::new();
        let mut hints = Vec::new();
        for (host, error) in hosts.iter().zip(answers) {
            let Some(error) = error else { continue };
            causes += &format!("\n  {}: {}", host.name(), describe_with_fix(&error));
            hints.push(give_up_hint(host.name()));
        }
        ensure!(
            causes.is_empty(),
            Hinted::new(
                format!(
                    "hosts that must be cleaned are unreachable, so nothing was changed:{causes}"
                ),
                hints
            )
        );
        Ok(())
    }
}

#[async_trait(?Send)]
impl Downloads for Metal {
    async fn download_for(&self, lockfile: &Lockfile, plan: &Plan) -> Result<()> {
        let cache = &self.context.cache;
        let ui = &*self.context.ui;
        let steps = || {
            plan.steps
                .iter()
                .filter(|step| step.action != Action::Delete)
        };
        // A new config is of no use without its binaries.
        if steps().any(|step| {
            matches!(
                step.resource.kind,
                ResourceKind::Instance | ResourceKind::Config
            )
        }) {
            let assets = lockfile.assets.iter().chain(&lockfile.other_assets);
            try_join_all(assets.map(|asset| cache.fetch(asset, ui))).await?;
        }
        for step in steps().filter(|step| step.resource.kind == MetalKind::Host.kind()) {
            binaries::fetch_agent(cache, record_of(step)?.agent.as_ref(), ui).await?;
        }
        Ok(())
    }
}
