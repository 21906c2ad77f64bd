//! Keeps the [`View`] current, from the store and from this control plane's API server.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use tokio::sync::watch::Sender;
use tokio::time::sleep;
use windlass_state::Prefix;
use windlass_state::documents::{self, discovery, requests};

use super::deleted_nodes::DeletedNodes;
use super::registration::is_made_by_kubelet;
use crate::api::call;
use crate::files::{self, File};
use crate::join::{Route, View};
use crate::services::etcd;
use crate::status::{Status, pause_since};

const STORE_EVERY: Duration = Duration::from_millis(500);
pub(crate) const HOSTS_MARK: &str = "# windlass";
/// Nodes are listed in pages, because whole Node objects are large and the agent is small.
const PAGE: u32 = 100;

fn change(view: &Sender<View>, change: impl FnOnce(&mut View)) {
    view.send_if_modified(|view| {
        let before = view.clone();
        change(view);
        *view != before
    });
}

/// Reads the control planes and the images, and maps the etcd members' names to their addresses.
pub(crate) async fn read_store(
    state: &Prefix,
    discovery: &Prefix,
    view: &Sender<View>,
) -> Result<()> {
    // If the state is gone, etcd's members must still find each other.
    let Some(control_planes) = discovery.read(&discovery::control_planes()).await? else {
        return Ok(());
    };
    let images = discovery
        .read(&discovery::images())
        .await?
        .unwrap_or_default();
    let probes = discovery
        .read(&discovery::probes())
        .await?
        .unwrap_or_default();
    let requests = discovery.read(&requests::key()).await?.unwrap_or_default();
    let publication = documents::published(state).await?;
    let lifetime = publication
        .as_ref()
        .and_then(|publication| publication.upkeep.certificate_lifetime_seconds);
    let agents = publication
        .map(|publication| publication.agents)
        .unwrap_or_default();
    File::new(
        "/etc/hosts",
        with_members(&files::read("/etc/hosts")?, &control_planes),
    )
    .write()?;
    change(view, |view| {
        (view.control_planes, view.images, view.probes) = (control_planes, images, probes);
        (view.requests, view.certificate_lifetime) = (requests, lifetime);
        view.agents = agents;
    });
    Ok(())
}

pub(crate) async fn follow_store(
    status: &Status,
    state: &Prefix,
    discovery: &Prefix,
    view: &Sender<View>,
) -> ! {
    loop {
        sleep(state.pace(STORE_EVERY)).await;
        status.duty("state store", read_store(state, discovery, view).await);
    }
}

fn with_members(hosts: &str, members: &BTreeMap<String, Ipv4Addr>) -> String {
    let others = hosts
        .lines()
        .filter(|line| !line.ends_with(HOSTS_MARK))
        .map(|line| format!("{line}\n"));
    let ours = members
        .iter()
        .map(|(member, address)| format!("{address} {} {HOSTS_MARK}\n", etcd::host_name(member)));
    others.chain(ours).collect()
}

/// While the API server is down the routes are unknown. Its own health check says why.
pub(crate) async fn follow_nodes(
    client: &kube::Client,
    view: &Sender<View>,
    deleted: &DeletedNodes,
) -> ! {
    let mut down_since = Instant::now();
    loop {
        if watch_nodes(client, view, deleted).await.is_ok() {
            down_since = Instant::now();
        } else {
            change(view, |view| view.routes = None);
        }
        sleep(pause_since(down_since)).await;
    }
}

/// Returns when the API server ends the watch.
async fn watch_nodes(
    client: &kube::Client,
    view: &Sender<View>,
    deleted: &DeletedNodes,
) -> Result<()> {
    // A watch that starts over may have missed that a range was taken.
    deleted.forget_ranges(|_| true);
    let nodes = Api::<Node>::all(client.clone());
    let mut routes = BTreeMap::new();
    let mut page = ListParams::default().limit(PAGE);
    let version = loop {
        let list = call(nodes.list(&page)).await?;
        routes.extend(
            list.items
                .iter()
                .filter_map(|node| Some((node.name_any(), route(node)?))),
        );
        match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => break list.metadata.resource_version.unwrap_or_default(),
        }
    };
    let mut events = std::pin::pin!(call(nodes.watch(&WatchParams::default(), &version)).await?);
    loop {
        change(view, |view| view.routes = Some(routes.clone()));
        match events.try_next().await? {
            Some(WatchEvent::Added(node) | WatchEvent::Modified(node)) => {
                if let Some(route) = route(&node) {
                    deleted.forget_ranges(|range| range == route.pods);
                    routes.insert(node.name_any(), route);
                }
            }
            Some(WatchEvent::Deleted(node)) => {
                let pod_range = routes.remove(&node.name_any()).map(|route| route.pods);
                deleted.remember(node.name_any(), pod_range, node.labels().clone());
            }
            Some(WatchEvent::Bookmark(_)) => {}
            Some(WatchEvent::Error(error)) => bail!("{error}"),
            None => return Ok(()),
        }
    }
}

fn route(node: &Node) -> Option<Route> {
    Some(Route {
        pods: node.spec.as_ref()?.pod_cidr.as_ref()?.parse().ok()?,
        address: crate::api::node_address(node),
        is_made_by_kubelet: is_made_by_kubelet(node),
        lacks_capacity: node
            .status
            .as_ref()
            .is_none_or(|status| status.allocatable.is_none()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_members_old_address_leaves_the_hosts_file_and_other_lines_stay() {
        let at = |last: u8| [("a".to_owned(), Ipv4Addr::new(10, 0, 0, last))].into();
        let hosts = with_members(&with_members("127.0.0.1 localhost", &at(1)), &at(2));
        assert_eq!(
            hosts,
            "127.0.0.1 localhost\n10.0.0.2 a.etcd.windlass.internal # windlass\n"
        );
    }
}
