//! Resolves and checks the hosts that the groups of a `metal` cluster list.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use super::Metal;
use crate::asset::Architecture;
use crate::diagnostic::{Code, Diagnostics};
use crate::group::{Group, Role};
use crate::host::{Host, Login};
use crate::manifest::Field;
use crate::manifest::readers::{agents, port};
use crate::names::check_dns_name;
use crate::platform::{Inputs, PlatformSettings, Resolved};

/// Checks a host's name, which becomes the name of its Node. A node's certificate contains its
/// name, so the name must not be one that another server could have.
fn node_name(text: &str) -> Result<String, String> {
    check_dns_name(text, 63).map_err(|error| error.0)?;
    if text.contains('.') || ["kubernetes", "localhost"].contains(&text) {
        return Err(format!(
            "{text:?} can't be a node's name; choose a name without dots that is not `kubernetes` or `localhost`, and put the host name in `address`"
        ));
    }
    Ok(text.into())
}

fn host(item: &Field, diagnostics: &mut Diagnostics) -> Option<Host> {
    let name = item
        .get("name")
        .required(diagnostics)
        .parse_with(diagnostics, node_name);
    let [address, user] =
        ["address", "user"].map(|key| item.get(key).parse_with(diagnostics, Login::check_word));
    let private = |text: &str| {
        text.parse::<Ipv4Addr>()
            .map_err(|_| format!("{text:?} is not an IPv4 address"))
    };
    let port = port(&item.get("port"), diagnostics);
    let private_address = item.get("privateAddress").parse_with(diagnostics, private);
    let login = Login {
        address: address.or(name.clone())?,
        user,
        port,
    };
    Some(Host {
        name: name?,
        login,
        private_address,
    })
}

/// Reads a group's hosts, whose number is the group's size.
pub(crate) fn list_hosts(group: &mut Group, spec: &Field, diagnostics: &mut Diagnostics) {
    let hosts: Vec<Host> = spec
        .get("hosts")
        .items()
        .iter()
        .filter_map(|item| host(item, diagnostics))
        .collect();
    let count = spec.get("hosts").items().len() as u32;
    for field in ["minSize", "maxSize"].map(|name| spec.get(name)) {
        if field.count().is_some_and(|size| size != count) {
            field
                .invalid(
                    diagnostics,
                    format!(
                        "it must equal the number of hosts that the group lists, which is {count}"
                    ),
                )
                .hint("remove it");
        }
    }
    group.size = count;
    group.max_size = count;
    group.hosts = Some(hosts);
}

pub(super) fn resolve(
    inputs: &Inputs,
    groups: &mut [(Group, Field)],
    diagnostics: &mut Diagnostics,
) -> Option<Resolved> {
    let spec = inputs.root.get("spec");
    let section = spec.get("metal");
    let ssh_user = section
        .get("sshUser")
        .parse_with(diagnostics, Login::check_word);
    let ssh_port = port(&section.get("sshPort"), diagnostics);
    let mut seen = SeenHosts::default();
    for (group, group_spec) in groups {
        if group.hosts.is_none() {
            group_spec.get("hosts").required(diagnostics);
        }
        let architecture = |text: &str| {
            serde_json::from_value::<Architecture>(text.into())
                .map_err(|_| format!("{text:?} is not amd64 or arm64"))
        };
        group.architecture = group_spec
            .get("architecture")
            .parse_with(diagnostics, architecture);
        refuse_surge(group, [group_spec, &spec], diagnostics);
        let items = group_spec.get("hosts").items();
        for host in group.hosts.iter_mut().flatten() {
            let Some(item) = items
                .iter()
                .rfind(|item| item.get("name").text().as_ref() == Some(&host.name))
            else {
                continue;
            };
            host.login.user = host.login.user.take().or(ssh_user.clone());
            host.login.port = host.login.port.or(ssh_port);
            seen.add(host, &group.name, item, diagnostics);
            if let Some(address) = host.private_address
                && let Err(cause) = inputs.network.check_node_address(address)
            {
                item.get("privateAddress").invalid(diagnostics, cause);
            }
        }
    }
    let address = |text: &str| check_dns_name(text, 253).map(|()| text.to_owned());
    let api_address = section.get("apiAddress").parse_with(diagnostics, address);
    let api_port = port(&section.get("apiPort"), diagnostics);
    if api_port.is_some() && !section.get("apiAddress").is_set() {
        section
            .get("apiPort")
            .invalid(
                diagnostics,
                "this is the port of your load balancer, but apiAddress is not set",
            )
            .hint("add apiAddress");
    }
    Some(Resolved {
        api_name: api_address.clone(),
        settings: PlatformSettings::Metal(Metal {
            api_address,
            api_port,
            agents: agents(&spec, diagnostics),
        }),
    })
}

/// Detects a host that is listed twice. It maps a field and its value, such as an address, to a
/// description of the host that has that value.
#[derive(Default)]
struct SeenHosts(HashMap<(&'static str, String), String>);

impl SeenHosts {
    /// Reports the first field in which `host` has the same value as an earlier host.
    fn add(&mut self, host: &Host, group: &str, item: &Field, diagnostics: &mut Diagnostics) {
        let endpoint = Login {
            user: None,
            ..host.login.clone()
        };
        let identities = [
            ("name", Some(host.name.clone())),
            ("address", Some(endpoint.to_string())),
            (
                "privateAddress",
                host.private_address.map(|address| address.to_string()),
            ),
        ];
        for (key, value) in identities {
            let Some(value) = value else { continue };
            if let Some(other) = self
                .0
                .insert((key, value), format!("{} of group {group}", host.name))
            {
                item.get(key)
                    .invalid(diagnostics, format!("host {other} has the same {key}"))
                    .hint("list each host once");
                return;
            }
        }
    }
}

/// Reports a group whose rolling update would need surge nodes, because Windlass can't create more
/// hosts. `specs` has the `spec` of the group and that of the cluster.
fn refuse_surge(group: &Group, specs: [&Field; 2], diagnostics: &mut Diagnostics) {
    if group.role == Role::Node && group.rolling_update.max_surge > 0 {
        let fields = ["maxSurge", "maxUnavailable"]
            .map(|name| specs.map(|spec| spec.get("rollingUpdate").get(name)));
        if let Some(field) = fields.as_flattened().iter().find(|field| field.is_set()) {
            let message = format!(
                "{} needs surge nodes, but Windlass can't create hosts and updates them in place",
                field.path
            );
            field
                .report(diagnostics, Code::Invalid, message)
                .hint("remove maxSurge, and set maxUnavailable to 1 or more");
        }
    }
}
