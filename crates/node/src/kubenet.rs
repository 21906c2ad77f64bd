//! The routed pod network: a range for each node and, where nodes share a link, a route to every other one.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

use crate::files::File;
use crate::join::Route;
use crate::machine::sysctls;
use crate::process::{run, run_with_input};
use crate::services::Node;

/// Marks our routes, so that no other route is ever removed. The number is unassigned.
pub(crate) const PROTOCOL: &str = "119";

/// Turns on forwarding, and gives pods the node's address toward all that is outside the cluster.
pub(crate) async fn prepare(node: &Node) -> Result<()> {
    sysctls::enable_forwarding()?;
    if !node.config.network.provider.is_built_in() {
        return Ok(());
    }
    crate::nat::masquerade(node.config.network.pods, node.config.network.non_masquerade).await
}

pub(crate) async fn apply(node: &Node, routes: &BTreeMap<String, Route>) -> Result<()> {
    // `sysctl --system` reads /etc/sysctl.conf after every drop-in, so that file can still turn forwarding off.
    sysctls::enable_forwarding()?;
    if !node.config.network.provider.is_built_in() {
        return Ok(());
    }
    if let Some(own) = routes.get(&node.name) {
        let config = cni_config(own.pods, node.host.mtu);
        let has_moved = crate::files::read(&config.path)
            .is_ok_and(|found| !found.contains(&format!("\"{}\"", own.pods)));
        config.write()?;
        // After a restore the node can have another range, and kubelet makes a pod anew only once it has ended.
        if has_moved {
            crate::images::end_containers(node).await;
        }
    }
    if node.config.is_in_cloud {
        return Ok(());
    }
    let present = run(
        "ip",
        &["-json", "-4", "route", "show", "protocol", PROTOCOL],
    )
    .await?;
    let present: Vec<Value> = serde_json::from_str(&present)?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let present = present
        .iter()
        .map(|route| (text(&route["dst"]), text(&route["gateway"])))
        .collect();
    let commands = commands(&node.name, routes, present);
    if !commands.is_empty() {
        run_with_input("ip", &["-force", "-batch", "-"], &commands).await?;
    }
    Ok(())
}

/// What takes the `present` routes, gateway by range, to the wanted ones.
fn commands(
    own: &str,
    routes: &BTreeMap<String, Route>,
    mut present: BTreeMap<String, String>,
) -> String {
    let mut commands = String::new();
    let others = routes.iter().filter(|(name, _)| *name != own);
    for (range, gateway) in
        others.filter_map(|(_, route)| Some((route.pods.to_string(), route.address?.to_string())))
    {
        if present.remove(&range).as_ref() != Some(&gateway) {
            let _ = writeln!(
                commands,
                "route replace {range} via {gateway} protocol {PROTOCOL}"
            );
        }
    }
    present
        .keys()
        .for_each(|range| commands += &format!("route delete {range} protocol {PROTOCOL}\n"));
    commands
}

/// Pods are routed, not bridged, so Services work without `br_netfilter`, which changes every bridge of a kernel.
fn cni_config(pods: Ipv4Net, mtu: u64) -> File {
    let ipam = json!({
        "type": "host-local",
        "dataDir": "/run/cni-ipam",
        "ranges": [[{ "subnet": pods }]],
        "routes": [{ "dst": "0.0.0.0/0" }],
    });
    let plugins = [
        json!({ "type": "ptp", "mtu": mtu, "ipMasq": false, "ipam": ipam }),
        json!({ "type": "portmap", "capabilities": { "portMappings": true } }),
    ];
    let config = json!({ "cniVersion": "1.0.0", "name": "kubenet", "plugins": plugins });
    File::new(
        "/etc/cni/net.d/10-kubenet.conflist",
        format!("{config:#}\n"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_routes_that_differ_are_touched() {
        let route = |number: u8, last: Option<u8>| Route {
            pods: format!("10.1.{number}.0/24").parse().unwrap(),
            address: last.map(|last| [10, 0, 0, last].into()),
            is_made_by_kubelet: false,
            lacks_capacity: false,
        };
        let routes = [
            ("own", route(0, Some(9))),
            ("same", route(1, Some(1))),
            ("moved", route(2, Some(7))),
            ("new", route(3, None)),
        ];
        let present = [
            ("10.1.1.0/24", "10.0.0.1"),
            ("10.1.2.0/24", "10.0.0.2"),
            ("10.1.4.0/24", "10.0.0.4"),
        ];
        let routes = routes.map(|(name, route)| (name.to_owned(), route)).into();
        assert_eq!(
            commands(
                "own",
                &routes,
                present
                    .map(|(range, gateway)| (range.into(), gateway.into()))
                    .into()
            ),
            "route replace 10.1.2.0/24 via 10.0.0.7 protocol 119\nroute delete 10.1.4.0/24 protocol 119\n"
        );
    }
}
