//! Files, hooks, packages and kernel settings.

use std::collections::{BTreeMap, HashSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::component::check_variable;
use crate::diagnostic::{Code, Diagnostics};
use crate::group::Role;
use crate::manifest::Field;
use crate::settings::{FileAsset, Hook, HookAction, NodeSettings};

/// What the agent keeps there, and the etcd disk, must not be overwritten.
const AGENT_FOLDERS: [&str; 5] = [
    "/etc/kubernetes/pki/",
    "/etc/windlass/",
    "/mnt/windlass/",
    "/opt/windlass/",
    "/var/lib/windlass/",
];
const AGENT_FILES: [&str; 3] = [
    "/etc/kubernetes/audit-policy.json",
    "/etc/kubernetes/kubelet.json",
    "/etc/cni/net.d/10-kubenet.conflist",
];
const CONTAINERD_FILES: [&str; 2] = [
    "/etc/containerd/config.toml",
    "/etc/systemd/system/containerd.service",
];
const AGENT_SERVICES: &str = "etcd etcd-events kubelet kube-proxy kube-apiserver kube-controller-manager kube-scheduler windlass-agent windlass-forwarder";
const UNIT_TYPES: [&str; 11] = [
    "automount",
    "device",
    "mount",
    "path",
    "scope",
    "service",
    "slice",
    "socket",
    "swap",
    "target",
    "timer",
];
/// kOps' other roles, which no group here has.
const OTHER_ROLES: [&str; 5] = [
    "Bastion",
    "APIServer",
    "Etcd",
    "Scheduler",
    "KubeControllerManager",
];
/// Under `net`, but one for the whole kernel.
const GLOBAL_NETWORK_SYSCTLS: &str = "net.core.rmem_ net.core.wmem_ net.core.netdev_ net.core.default_qdisc net.core.bpf_ \
    net.netfilter.nf_conntrack_max net.netfilter.nf_conntrack_buckets net.nf_conntrack_max net.ipv4.neigh.default. \
    net.ipv6.neigh.default. net.ipv4.tcp_mem net.ipv4.udp_mem net.ipv4.tcp_max_orphans";

/// Lays what `spec` says for this role over `settings`. `suffix` ends the names of hooks that have none.
pub(super) fn resolve(
    settings: &mut NodeSettings,
    spec: &Field,
    role: Role,
    suffix: &str,
    found: &mut Diagnostics,
) {
    let mut paths = HashSet::new();
    for item in spec.get("fileAssets").items() {
        if let (Some((path, file)), true) = (file_asset(&item, found), is_for(role, &item, found)) {
            if is_agent_file(&path)
                || (CONTAINERD_FILES.contains(&path.as_str()) && !settings.containerd.skip_install)
            {
                item.get("path")
                    .invalid(found, "the agent writes this file")
                    .hint("put yours under /srv/kubernetes");
            } else if !paths.insert(path.clone()) {
                item.get("path")
                    .invalid(found, format!("another file has the path {path}"))
                    .hint("remove one of the two");
            }
            settings.file_assets.insert(path, file);
        }
    }
    let mut names = HashSet::new();
    for (index, item) in spec.get("hooks").items().iter().enumerate() {
        let name = item
            .get("name")
            .parse_with(found, hook_name)
            .unwrap_or(format!("kops-hook-{index}{suffix}.service"));
        if name == "containerd.service" && !settings.containerd.skip_install {
            item.get("name")
                .invalid(found, "the agent writes this unit")
                .hint("set containerd.skipInstall to bring your own");
        }
        if let (Some(hook), true) = (hook(item, found), is_for(role, item, found)) {
            if !names.insert(name.clone()) {
                item.get("name")
                    .invalid(found, format!("another hook is named {name}"))
                    .hint("rename one of the two");
            }
            settings.hooks.insert(name, hook);
        }
    }
    settings.packages.extend(
        spec.get("packages")
            .items()
            .iter()
            .filter_map(|item| item.parse_with(found, package)),
    );
    settings.packages.sort();
    settings.packages.dedup();
    settings.update_policy = spec
        .get("updatePolicy")
        .parse(found)
        .or(settings.update_policy);
}

fn is_for(role: Role, item: &Field, found: &mut Diagnostics) -> bool {
    let roles = item.get("roles").items();
    let parse = |text: &str| {
        if OTHER_ROLES.contains(&text) {
            Ok(None)
        } else {
            text.parse::<Role>().map(Some)
        }
    };
    let named: Vec<Role> = roles
        .iter()
        .filter_map(|item| item.parse_with(found, parse))
        .flatten()
        .collect();
    if !roles.is_empty()
        && roles.iter().all(|role| {
            role.text()
                .is_some_and(|text| OTHER_ROLES.contains(&text.as_str()))
        })
    {
        let message = format!(
            "{} has no effect, because no group can have these roles",
            item.path
        );
        item.get("roles")
            .report(found, Code::NoEffect, message)
            .hint("use ControlPlane or Node");
    }
    roles.is_empty() || named.contains(&role)
}

fn file_asset(item: &Field, found: &mut Diagnostics) -> Option<(String, FileAsset)> {
    let name = item.get("name");
    let content = item.get("content");
    let path = item.get("path");
    let name_text = name.required(found).text();
    let mut text = content.required(found).text()?;
    let is_base64 = item.get("isBase64").flag() == Some(true);
    if is_base64 {
        text.retain(|character| !character.is_whitespace() && character != '=');
        if STANDARD_NO_PAD.decode(&text).is_err() {
            content
                .invalid(found, "this is not Base64")
                .hint("encode it, or remove isBase64");
        }
    }
    let octal = |text: &str| {
        let mode = u32::from_str_radix(text.trim_start_matches("0o"), 8)
            .ok()
            .filter(|mode| *mode <= 0o7777);
        mode.map(|mode| format!("{mode:04o}"))
            .ok_or(format!("{text:?} is not a mode such as \"0644\""))
    };
    let mode = item
        .get("mode")
        .parse_with(found, octal)
        .unwrap_or("0440".into());
    let (blamed, path) = match path.word() {
        Some(text) => (path, text),
        None => (name, format!("/srv/kubernetes/assets/{}", name_text?)),
    };
    if !path.starts_with('/')
        || path[1..]
            .split('/')
            .any(|part| ["", ".", ".."].contains(&part) || part.contains('\0'))
    {
        blamed.invalid(
            found,
            format!("{path:?} is not the plain, absolute path of a file"),
        );
    } else if let Some(folder) = AGENT_FOLDERS
        .iter()
        .find(|folder| path.starts_with(**folder))
    {
        blamed
            .invalid(found, format!("{folder} belongs to the agent"))
            .hint("put the file under /srv/kubernetes");
    }
    Some((
        path,
        FileAsset {
            content: text.into(),
            is_base64,
            mode,
        },
    ))
}

fn unit_name(text: &str) -> Result<String, String> {
    let is_valid =
        |character: char| character.is_ascii_alphanumeric() || ":-_.\\@".contains(character);
    if !(1..=200).contains(&text.len())
        || text.starts_with(['-', '.'])
        || !text.chars().all(is_valid)
    {
        return Err(format!("{text:?} is not the name of a systemd unit"));
    }
    let has_type = text
        .rsplit_once('.')
        .is_some_and(|(_, kind)| UNIT_TYPES.contains(&kind));
    Ok(if has_type {
        text.into()
    } else {
        format!("{text}.service")
    })
}

fn hook_name(text: &str) -> Result<String, String> {
    let name = unit_name(text)?;
    if is_agent_service(name.strip_suffix(".service")) {
        Err(format!("the agent writes {name}"))
    } else {
        Ok(name)
    }
}

fn is_agent_service(service: Option<&str>) -> bool {
    AGENT_SERVICES.split(' ').any(|name| Some(name) == service)
}

fn is_agent_file(path: &str) -> bool {
    let between = |start, end| path.strip_prefix(start)?.strip_suffix(end);
    AGENT_FILES.contains(&path)
        || is_agent_service(between("/etc/systemd/system/", ".service"))
        || is_agent_service(between("/etc/kubernetes/", ".kubeconfig"))
}

fn hook(item: &Field, found: &mut Diagnostics) -> Option<Hook> {
    let [before, requires] = ["before", "requires"].map(|list| {
        item.get(list)
            .items()
            .iter()
            .filter_map(|unit| unit.parse_with(found, unit_name))
            .collect::<Vec<_>>()
    });
    let manifest = item.get("manifest");
    let container = item.get("execContainer");
    let raw = item.get("useRawManifest");
    let action = match (manifest.word(), container.is_set()) {
        _ if item.get("disabled").flag() == Some(true) => HookAction::Disabled {},
        (Some(text), false) if raw.flag() != Some(true) => HookAction::Manifest(text.into()),
        (Some(text), false) if before.is_empty() && requires.is_empty() => {
            HookAction::RawManifest(text.into())
        }
        (None, true) if raw.flag() != Some(true) => {
            let mut environment = BTreeMap::new();
            for (name, field) in container.get("environment").entries() {
                let _ = check_variable(name).map_err(|error| field.invalid(found, error));
                environment.insert(name.clone(), field.text().unwrap_or_default());
            }
            let image = container.get("image").required(found).text()?;
            HookAction::ExecContainer {
                image,
                command: container.get("command").texts(),
                environment,
            }
        }
        (None, false) | (Some(_), true) => {
            item.invalid(found, "a hook needs either manifest or execContainer")
                .hint("give exactly one of the two");
            return None;
        }
        _ => {
            raw.invalid(found, "a raw manifest is the whole unit")
                .hint("remove execContainer, before and requires");
            return None;
        }
    };
    Some(Hook {
        before,
        requires,
        action,
    })
}

fn package(text: &str) -> Result<String, String> {
    let is_valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "+-._:=~".contains(c));
    if is_valid {
        Ok(text.into())
    } else {
        Err(format!("{text:?} is not the name of a package"))
    }
}

/// With `shares_kernel`, those that would change the host are left out.
pub(super) fn sysctls(
    spec: &Field,
    shares_kernel: bool,
    found: &mut Diagnostics,
) -> BTreeMap<String, String> {
    let parse = |text: &str| {
        let pair = text
            .split_once('=')
            .map(|(key, value)| (key.trim().to_owned(), value.trim().to_owned()));
        let is_key = |key: &str| {
            key.split(['.', '/']).all(|part| {
                !part.is_empty()
                    && part
                        .chars()
                        .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
            })
        };
        pair.filter(|(key, _)| is_key(key)).ok_or(format!(
            "{text:?} is not key=value, as net.core.somaxconn=4096 is"
        ))
    };
    let mut sysctls = BTreeMap::new();
    for item in spec.get("sysctlParameters").items() {
        let Some((key, value)) = item.parse_with(found, parse) else {
            continue;
        };
        let dotted = key.replace('/', ".");
        let is_global = !dotted.starts_with("net.")
            || GLOBAL_NETWORK_SYSCTLS
                .split_whitespace()
                .any(|start| dotted.starts_with(start));
        if shares_kernel && is_global {
            item.report(
                found,
                Code::NoEffect,
                format!("{key} is not set, because local nodes share it with the host"),
            )
            .hint("set it on the host yourself, if you need it");
        } else {
            sysctls.insert(key, value);
        }
    }
    sysctls
}
