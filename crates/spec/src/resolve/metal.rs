//! The hosts of a cluster's groups.

use std::collections::HashMap;
use std::net::Ipv4Addr;

use super::field::Field;
use super::{assets, port};
use crate::asset::Architecture;
use crate::cluster::{Group, Network, Role};
use crate::diagnostic::{Code, Diagnostics};
use crate::metal::{Host, Login, Metal};
use crate::names::check_dns_name;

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
    let (port, private_address) = (
        port(&item.get("port"), found),
        item.get("privateAddress").parse_with(found, private),
    );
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
pub(super) fn list_hosts(group: &mut Group, spec: &Field, found: &mut Diagnostics) {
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
    (group.size, group.max_size, group.hosts) = (count, count, Some(hosts));
}

pub(super) fn resolve(
    spec: &Field,
    network: &Network,
    groups: &mut [(Group, Field)],
    found: &mut Diagnostics,
) -> Metal {
    let section = spec.get("metal");
    let (user, ssh_port) = (
        section.get("sshUser").parse_with(found, Login::check_word),
        port(&section.get("sshPort"), found),
    );
    let mut seen = HashMap::new();
    for (group, own) in groups {
        if group.hosts.is_none() {
            own.get("hosts").required(found);
        }
        let architecture = |text: &str| {
            serde_json::from_value::<Architecture>(text.into())
                .map_err(|_| format!("{text:?} is not amd64 or arm64"))
        };
        group.architecture = own.get("architecture").parse_with(found, architecture);
        refuse_surge(group, [own, spec], found);
        for host in group.hosts.iter_mut().flatten() {
            let items = own.get("hosts").items();
            let Some(item) = items
                .iter()
                .rfind(|item| item.get("name").text().as_ref() == Some(&host.name))
            else {
                continue;
            };
            (host.login.user, host.login.port) = (
                host.login.user.take().or(user.clone()),
                host.login.port.or(ssh_port),
            );
            let marks = [
                ("name", Some(host.name.clone())),
                (
                    "address",
                    Some(
                        Login {
                            user: None,
                            ..host.login.clone()
                        }
                        .to_string(),
                    ),
                ),
                (
                    "privateAddress",
                    host.private_address.map(|address| address.to_string()),
                ),
            ];
            let mut taken = marks.into_iter().filter_map(|(key, value)| {
                Some((
                    key,
                    seen.insert(
                        (key, value?),
                        format!("{} of group {}", host.name, group.name),
                    )?,
                ))
            });
            if let Some((key, other)) = taken.next() {
                item.get(key)
                    .invalid(found, format!("host {other} has the same"))
                    .hint("list each host once");
            }
            if let Some(Err(cause)) = host.private_address.map(|address| network.admits(address)) {
                item.get("privateAddress").invalid(found, cause);
            }
        }
    }
    let address = |text: &str| check_dns_name(text, 253).map(|()| text.to_owned());
    let (api_address, api_port) = (
        section.get("apiAddress").parse_with(found, address),
        port(&section.get("apiPort"), found),
    );
    if api_port.is_some() && !section.get("apiAddress").is_set() {
        section
            .get("apiPort")
            .invalid(found, "it is a balancer's port, and apiAddress names none")
            .hint("add apiAddress");
    }
    Metal {
        api_address,
        api_port,
        agents: assets::agents(spec, found),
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
