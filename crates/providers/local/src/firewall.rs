//! The firewall rules that keep nodes and pods away from the host's cloud credentials.
//!
//! slirp4netns gives a cluster its outbound access by turning each connection of a pod into a
//! connection of the host, so a cloud's metadata service would answer a pod as it answers the host.
//! The rules are loaded into the cluster's network namespace, which routes between the nodes and
//! slirp4netns. A node has a separate namespace, so nothing that it does to its firewall or routes
//! changes these rules.

use std::path::PathBuf;

use crate::layout::{Layout, Service};

/// The input for `nft`, which replaces the table in one transaction.
///
/// - DNS passes, because slirp4netns' resolver has a link-local address, as those of AWS and GCE
///   do.
/// - A source route changes a packet's destination after this hook, so packets with IP options are
///   dropped.
/// - Two clouds serve credentials outside the link-local range: Azure's WireServer and Alibaba
///   Cloud's metadata service.
/// - IPv6 needs no rule, since slirp4netns drops all of it unless it is started with
///   `--enable-ipv6`.
pub(crate) const RULES: &str = r#"add table ip metadata
delete table ip metadata
table ip metadata {
    chain forward {
        type filter hook forward priority filter
        oifname != "tap0" accept
        ip hdrlength > 5 drop
        meta l4proto { tcp, udp } th dport 53 accept
        ip daddr { 169.254.0.0/16, 168.63.129.16, 100.100.100.200 } reject with icmp type net-unreachable
    }
}
"#;

/// Returns the path of a copy of the rules that were loaded. The copy tells a plan, which runs
/// without root, what is in force.
pub(crate) fn loaded_rules(layout: &Layout) -> PathBuf {
    layout
        .bundle(Service::Egress.container())
        .join("firewall.nft")
}

/// Whether the rules that were last loaded are exactly [`RULES`].
pub(crate) fn is_loaded(layout: &Layout) -> bool {
    std::fs::read_to_string(loaded_rules(layout)).is_ok_and(|rules| rules == RULES)
}
