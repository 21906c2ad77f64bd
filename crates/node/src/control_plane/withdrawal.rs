//! Taking a control plane out of service, so that the end of its machine goes unnoticed.

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;

use super::etcd_client::EtcdClient;
use super::in_cloud::{BALANCER_NOTICES, open_ports};
use crate::api::call;
use crate::services::{Node, Service};
use crate::status::Status;
use crate::systemd::systemctl;

const CONTROLLERS: [Service; 2] = [Service::ControllerManager, Service::Scheduler];

/// Each part is a courtesy. One that fails, as on a broken control plane, costs an election and no data.
pub(super) async fn leave(
    node: &Node,
    members: impl Iterator<Item = &EtcdClient>,
    api: &kube::Client,
) {
    let note = |what: &str, outcome: Result<()>| {
        outcome.unwrap_or_else(|error| eprintln!("can't {what}: {error:#}"))
    };
    if node.config.is_in_cloud {
        note("leave the balancer", open_ports(false).await);
        tokio::time::sleep(BALANCER_NOTICES).await;
    }
    for member in members {
        note(
            "move etcd's leadership",
            member.hand_over_leadership().await,
        );
    }
    note(
        "stop the controllers",
        systemctl("stop", &CONTROLLERS.map(Service::name)).await,
    );
    for controller in CONTROLLERS {
        note(
            "give up a controller's lease",
            release(&windlass_state::host_name(), controller, api).await,
        );
    }
    // It fails its readiness check, leaves the Service `kubernetes`, and finishes what it has begun.
    note(
        "stop the API server",
        systemctl("stop", &[Service::ApiServer.name()]).await,
    );
}

/// Otherwise no controller would run until the lease expires, and Services would keep sending to pods that are gone.
async fn release(host: &str, controller: Service, api: &kube::Client) -> Result<()> {
    let leases = Api::<Lease>::namespaced(api.clone(), "kube-system");
    let mut lease = call(leases.get(controller.name())).await?;
    let holder = &mut lease.spec.get_or_insert_default().holder_identity;
    if holder
        .take_if(|holder| holder.starts_with(&format!("{host}_")))
        .is_some()
    {
        call(leases.replace(controller.name(), &Default::default(), &lease)).await?;
    }
    Ok(())
}

pub(super) async fn come_back(status: &Status, node: &Node) {
    if node.config.is_in_cloud {
        status.duty("balancer", open_ports(true).await);
    }
    let started = status.started();
    let services = [Service::ApiServer]
        .into_iter()
        .chain(CONTROLLERS)
        .filter(|service| started.contains(service));
    for service in services {
        status.duty("withdrawal", systemctl("start", &[service.name()]).await);
    }
}
