//! The etcd member's unit.

use std::path::PathBuf;

use super::{Member, Node, Service};
use crate::files::File;
use crate::paths;

/// How the member bootstraps. The agent writes it before each start.
pub(crate) const ENVIRONMENT: &str = "/run/windlass/etcd.env";
pub(super) const LOCAL_CLIENT_URL: &str = "https://127.0.0.1:2379";
const DOMAIN: &str = ".etcd.windlass.internal";

/// Peer URLs hold names, not addresses: changing a URL needs quorum, and all addresses may change at once.
pub(crate) fn host_name(member: &str) -> String {
    format!("{member}{DOMAIN}")
}

pub(crate) fn peer_url(member: &str) -> String {
    format!("https://{}:2380", host_name(member))
}

pub(crate) fn member_of(peer_url: &str) -> Option<&str> {
    peer_url.strip_prefix("https://")?.strip_suffix(":2380")?.strip_suffix(DOMAIN)
}

pub(crate) fn data_folder(member: &Member) -> PathBuf {
    member.disk.join("data")
}

pub(super) fn files(node: &Node, member: &Member) -> Vec<File> {
    let address = node.host.address;
    let (certificate, key, authority) = (paths::certificate("etcd"), paths::key("etcd"), paths::certificate("etcd-ca"));
    let flags = [
        ("name", member.name.as_str()),
        ("data-dir", &data_folder(member).display().to_string()),
        ("listen-client-urls", &format!("{LOCAL_CLIENT_URL},https://{address}:2379")),
        ("advertise-client-urls", &format!("https://{}:2379", host_name(&member.name))),
        ("listen-peer-urls", &format!("https://{address}:2380")),
        ("initial-advertise-peer-urls", &peer_url(&member.name)),
        ("listen-metrics-urls", "http://127.0.0.1:2381"),
        ("client-cert-auth", "true"),
        ("cert-file", &certificate),
        ("key-file", &key),
        ("trusted-ca-file", &authority),
        ("peer-client-cert-auth", "true"),
        ("peer-cert-file", &certificate),
        ("peer-key-file", &key),
        ("peer-trusted-ca-file", &authority),
        ("snapshot-count", "10000"),
    ];
    vec![node.unit(Service::Etcd, &flags, &[&format!("EnvironmentFile={ENVIRONMENT}")])]
}
