//! The hosts of a cluster's groups.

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

/// A node's certificate has its name, and must not pass for another server's.
fn node_name(text: &str) -> Result<String, String> {
    check_dns_name(text, 63).map_err(|error| error.0)?;
    if text.contains('.') || ["kubernetes", "localhost"].contains(&text) {
        return Err(format!(
            "{text:?} can't be a node's name; give a plain one, and put this into `address`"
        ));
    }
    Ok(text.into())
}

fn host(item: &Field, found: &mut Diagnostics) -> Option<Host> {
    let name = item
        .get("name")
        .required(found)
        .parse_with(found, node_name);
    let [address, user] =
        ["address", "user"].map(|key| item.get(key).parse_with(found, Login::check_word));
    let private = |text: &str| {
        text.parse::<Ipv4Addr>()
            .map_err(|_| format!("{text:?} is not an IPv4 address"))
    };
    let port = port(&item.get("port"), found);
    let private_address = item.get("privateAddress").parse_with(found, private);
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

/// A group that lists its hosts has as many instances.
pub(crate) fn list_hosts(group: &mut Group, spec: &Field, found: &mut Diagnostics) {
    let hosts: Vec<Host> = spec
        .get("hosts")
        .items()
        .iter()
        .filter_map(|item| host(item, found))
        .collect();
    let count = spec.get("hosts").items().len() as u32;
    for field in ["minSize", "maxSize"].map(|name| spec.get(name)) {
        if field.count().is_some_and(|size| size != count) {
            field
                .invalid(found, format!("the group lists {count} hosts"))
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
    found: &mut Diagnostics,
) -> Option<Resolved> {
    let spec = inputs.root.get("spec");
    let section = spec.get("metal");
    let ssh_user = section.get("sshUser").parse_with(found, Login::check_word);
    let ssh_port = port(&section.get("sshPort"), found);
    let mut seen = SeenHosts::default();
    for (group, group_spec) in groups {
        if group.hosts.is_none() {
            group_spec.get("hosts").required(found);
        }
        let architecture = |text: &str| {
            serde_json::from_value::<Architecture>(text.into())
                .map_err(|_| format!("{text:?} is not amd64 or arm64"))
        };
        group.architecture = group_spec
            .get("architecture")
            .parse_with(found, architecture);
        refuse_surge(group, [group_spec, &spec], found);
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
            seen.add(host, &group.name, item, found);
            if let Some(address) = host.private_address
                && let Err(cause) = inputs.network.admits(address)
            {
                item.get("privateAddress").invalid(found, cause);
            }
        }
    }
    let address = |text: &str| check_dns_name(text, 253).map(|()| text.to_owned());
    let api_address = section.get("apiAddress").parse_with(found, address);
    let api_port = port(&section.get("apiPort"), found);
    if api_port.is_some() && !section.get("apiAddress").is_set() {
        section
            .get("apiPort")
            .invalid(found, "it is a balancer's port, and apiAddress names none")
            .hint("add apiAddress");
    }
    Some(Resolved {
        api_name: api_address.clone(),
        settings: PlatformSettings::Metal(Metal {
            api_address,
            api_port,
            agents: agents(&spec, found),
        }),
    })
}

/// The host that has each value of a field that identifies one.
#[derive(Default)]
struct SeenHosts(HashMap<(&'static str, String), String>);

impl SeenHosts {
    /// Reports the first field in which `host` repeats an earlier one.
    fn add(&mut self, host: &Host, group: &str, item: &Field, found: &mut Diagnostics) {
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
                    .invalid(found, format!("host {other} has the same"))
                    .hint("list each host once");
                return;
            }
        }
    }
}

/// `specs` are the group's and the cluster's.
fn refuse_surge(group: &Group, specs: [&Field; 2], found: &mut Diagnostics) {
    if group.role == Role::Node && group.rolling_update.max_surge > 0 {
        let fields = ["maxSurge", "maxUnavailable"]
            .map(|name| specs.map(|spec| spec.get("rollingUpdate").get(name)));
        if let Some(field) = fields.as_flattened().iter().find(|field| field.is_set()) {
            let message = format!(
                "{} calls for spare machines, and hosts are changed in place",
                field.path
            );
            field
                .report(found, Code::Invalid, message)
                .hint("use only a maxUnavailable of 1 or more");
        }
    }
}
