//! From a node's config to its units and files. Nothing here touches the machine.

mod containerd;
mod control_plane;
pub(crate) mod etcd;
mod kubelet;

use std::path::PathBuf;

use serde_json::json;
use windlass_spec::{Flags, NodeConfig};

use crate::files::File;
use crate::host::Host;
use crate::{paths, systemd};

/// On a control plane its own API server listens here, and on a worker the forwarder.
pub(crate) const API_PORT: u16 = 6443;
pub(crate) const LOCAL_API: &str = "https://127.0.0.1:6443";

/// For those that hold a connection for each node or each client.
const OPEN_FILES: &str = "LimitNOFILE=65536";

/// All that units and files are made from.
#[derive(Debug, Clone)]
pub(crate) struct Node {
    pub name: String,
    pub host: Host,
    pub config: NodeConfig,
    /// Only on a control plane.
    pub member: Option<Member>,
}

#[derive(Debug, Clone)]
pub(crate) struct Member {
    pub name: String,
    pub disk: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Service {
    Containerd,
    Kubelet,
    KubeProxy,
    Forwarder,
    Etcd,
    ApiServer,
    ControllerManager,
    Scheduler,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Containerd => "containerd",
            Self::Kubelet => "kubelet",
            Self::KubeProxy => "kube-proxy",
            Self::Forwarder => "windlass-forwarder",
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
        }
    }

    pub fn health_url(self) -> Option<&'static str> {
        match self {
            Self::Containerd | Self::Forwarder => None,
            Self::Kubelet => Some("http://127.0.0.1:10248/healthz"),
            Self::KubeProxy => Some("http://127.0.0.1:10256/livez"),
            Self::Etcd => Some("http://127.0.0.1:2381/health"),
            Self::ApiServer => Some("https://127.0.0.1:6443/readyz"),
            Self::ControllerManager => Some("https://127.0.0.1:10257/healthz"),
            Self::Scheduler => Some("https://127.0.0.1:10259/healthz"),
        }
    }
}

/// The unit of the agent itself, which the provider installs and enables.
pub fn agent_unit() -> String {
    let command = [paths::AGENT, "node", "agent"].map(String::from);
    systemd::unit("Windlass node agent", &command, &[OPEN_FILES, "", "[Install]", "WantedBy=multi-user.target"])
}

impl Node {
    pub fn files(&self) -> Vec<File> {
        let mut files = [containerd::files(self), kubelet::files(self), kube_proxy(self)].concat();
        match &self.member {
            Some(member) => files.extend([etcd::files(self, member), control_plane::files(self)].concat()),
            None => {
                let command = [paths::AGENT, "node", "forwarder"].map(String::from);
                files.push(unit_file(Service::Forwarder, &command, &[OPEN_FILES]));
            }
        }
        files
    }

    /// A service's unit, with the config's flags over `defaults`.
    fn unit(&self, service: Service, defaults: &[(&str, &str)], settings: &[&str]) -> File {
        let mut flags: Flags = defaults.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        flags.extend(self.config.flags.get(service.name()).cloned().unwrap_or_default());
        let mut command = vec![paths::program(service.name())];
        command.extend(flags.iter().map(|(name, value)| format!("--{name}={value}")));
        unit_file(service, &command, settings)
    }
}

fn unit_file(service: Service, command: &[String], settings: &[&str]) -> File {
    File::new(format!("{}/{}.service", paths::UNITS, service.name()), systemd::unit(service.name(), command, settings))
}

/// The kubeconfig of a component, whose credential has the same name.
fn kubeconfig(component: &str) -> File {
    let user = json!({ "client-certificate": paths::certificate(component), "client-key": paths::key(component) });
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{ "name": "own", "cluster": { "server": LOCAL_API, "certificate-authority": paths::certificate("ca") } }],
        "users": [{ "name": component, "user": user }],
        "contexts": [{ "name": "own", "context": { "cluster": "own", "user": component } }],
        "current-context": "own",
    });
    File::new(paths::config(&format!("{component}.kubeconfig")), format!("{config:#}\n"))
}

fn kube_proxy(node: &Node) -> Vec<File> {
    let kubeconfig = kubeconfig("kube-proxy");
    let flags = [
        ("kubeconfig", kubeconfig.path.as_str()),
        ("hostname-override", &node.name),
        ("cluster-cidr", &node.config.network.pods.to_string()),
        ("proxy-mode", "nftables"),
        ("nodeport-addresses", "primary"),
    ];
    vec![node.unit(Service::KubeProxy, &flags, &[]), kubeconfig]
}

#[cfg(test)]
mod tests;
