//! Taking a control plane out of service, so that the termination of its machine goes unnoticed.

use anyhow::Result;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use tokio::time::sleep;
use windlass_k8s::call;

use super::context::ControlPlane;
use super::etcd::LocalMember;
use super::in_cloud::{LOAD_BALANCER_DELAY, enter_load_balancer, leave_load_balancer};
use crate::core::BackgroundTask;
use crate::host::UnitAction;
use crate::services::Service;

const CONTROLLERS: [Service; 2] = [Service::ControllerManager, Service::Scheduler];

/// Leaves the load balancer, passes on the leaderships, and stops the controllers and the API
/// server. A failure of any part is only logged. It happens on a broken control plane, and costs an
/// election and no data.
pub(super) async fn leave_service(
    plane: ControlPlane<'_>,
    members: &[LocalMember<'_>],
    api: &kube::Client,
) {
    let host = plane.host();
    let log_failure = |action: &str, outcome: Result<()>| {
        if let Err(error) = outcome {
            tracing::warn!("can't {action}: {error:#}");
        }
    };
    if plane.node.config.is_in_cloud {
        log_failure("leave the load balancer", leave_load_balancer(host).await);
        sleep(LOAD_BALANCER_DELAY).await;
    }
    for member in members {
        log_failure(
            "transfer etcd's leadership",
            member.client.transfer_leadership().await,
        );
    }
    log_failure(
        "stop kube-controller-manager and kube-scheduler",
        host.services()
            .control(UnitAction::Stop, &CONTROLLERS)
            .await,
    );
    for controller in CONTROLLERS {
        log_failure(
            "release a controller's leader Lease",
            release_lease(&host.system().host_name(), controller, api).await,
        );
    }
    // The API server fails its readiness check, leaves the Service `kubernetes`, and finishes what
    // it has begun.
    log_failure(
        "stop the API server",
        host.services()
            .control(UnitAction::Stop, &[Service::ApiServer])
            .await,
    );
}

/// Releases the leader Lease if this machine holds it. Otherwise no controller would run until the
/// Lease expires, and Services would keep sending to pods that are gone.
async fn release_lease(host_name: &str, controller: Service, api: &kube::Client) -> Result<()> {
    let leases = Api::<Lease>::namespaced(api.clone(), "kube-system");
    let mut lease = call(leases.get(controller.name())).await?;
    let holder = &mut lease.spec.get_or_insert_default().holder_identity;
    if holder
        .take_if(|holder| holder.starts_with(&format!("{host_name}_")))
        .is_some()
    {
        call(leases.replace(controller.name(), &Default::default(), &lease)).await?;
    }
    Ok(())
}

/// Undoes [`leave_service`], once the request to step down is withdrawn or has lapsed.
pub(super) async fn return_to_service(plane: ControlPlane<'_>) {
    let host = plane.host();
    let status = &plane.agent.status;
    if plane.node.config.is_in_cloud {
        status.record(
            BackgroundTask::LoadBalancer,
            enter_load_balancer(host).await,
        );
    }
    let started = status.started();
    for service in [Service::ApiServer].into_iter().chain(CONTROLLERS) {
        if started.contains(&service) {
            let outcome = host.services().control(UnitAction::Start, &[service]).await;
            status.record(BackgroundTask::ReturnToService, outcome);
        }
    }
}
