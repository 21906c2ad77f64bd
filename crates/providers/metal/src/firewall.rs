//! Checks whether a host's firewall lets the pods' packets through.
//!
//! Probing ports shows only what hosts send to each other. A pod's packets are forwarded, and come
//! from another range, so a host that drops them gives a node that is Ready while its pods reach
//! nothing.

use ipnet::Ipv4Net;

use crate::facts::Facts;
use crate::script::quoted;

/// The binaries whose `-save` output `inspect` in `host.sh` reports. Rules of both of iptables'
/// backends apply to each packet.
const IPTABLES: [&str; 2] = ["iptables", "iptables-legacy"];

/// The ranges from and to which rules accept packets with no further condition.
#[derive(Default)]
struct Accepted {
    sources: Vec<Ipv4Net>,
    destinations: Vec<Ipv4Net>,
}

impl Accepted {
    fn add_everything(&mut self) {
        self.sources.push(Ipv4Net::default());
        self.destinations.push(Ipv4Net::default());
    }

    fn has_source(&self, pods: Ipv4Net) -> bool {
        self.sources.iter().any(|range| range.contains(&pods))
    }

    fn has_both_ways(&self, pods: Ipv4Net) -> bool {
        self.has_source(pods) && self.destinations.iter().any(|range| range.contains(&pods))
    }
}

#[derive(Default)]
struct Chain {
    /// Whether it drops packets, by its policy or by a rule with no condition.
    drops: bool,
    accepted: Accepted,
}

impl Chain {
    fn blocks(&self, pods: Ipv4Net) -> bool {
        self.drops && !self.accepted.has_both_ways(pods)
    }
}

/// Reads the built-in chain `name` from `saved`, which is the table `filter` as `iptables-save`
/// prints it. The chains that it jumps to with no condition are read too.
fn iptables_chain(saved: &str, name: &str) -> Chain {
    let mut chain = Chain::default();
    let has_dropping_policy = saved
        .lines()
        .any(|line| line.starts_with(&format!(":{name} DROP")));
    chain.drops =
        follow_iptables(saved, name, &mut chain.accepted, &mut Vec::new()) || has_dropping_policy;
    chain
}

/// Walks the rules of chain `name`, and adds what they accept to `accepted`. It returns whether a
/// rule drops every packet that gets that far.
fn follow_iptables<'a>(
    saved: &'a str,
    name: &'a str,
    accepted: &mut Accepted,
    visited: &mut Vec<&'a str>,
) -> bool {
    if visited.contains(&name) {
        return false;
    }
    visited.push(name);
    let prefix = format!("-A {name} ");
    for rule in saved.lines().filter_map(|line| line.strip_prefix(&prefix)) {
        let Some((conditions, target)) = rule.rsplit_once("-j ") else {
            continue;
        };
        let conditions = conditions.split("-m comment ").next().unwrap_or_default();
        let conditions: Vec<&str> = conditions.split_whitespace().collect();
        match (
            &conditions[..],
            target.split(' ').next().unwrap_or_default(),
        ) {
            (["-s", range], "ACCEPT") => accepted.sources.extend(range.parse::<Ipv4Net>()),
            (["-d", range], "ACCEPT") => accepted.destinations.extend(range.parse::<Ipv4Net>()),
            ([], "ACCEPT") => accepted.add_everything(),
            ([], "DROP" | "REJECT") => return true,
            // Any later rule holds only for the packets that this one leaves.
            (_, "RETURN") => break,
            ([], other) if follow_iptables(saved, other, accepted, visited) => return true,
            _ => {}
        }
    }
    false
}

/// The chains of an nftables ruleset that see forwarded IPv4 packets, each as `FAMILY TABLE CHAIN`.
fn nft_forward_chains(ruleset: &str) -> Vec<([&str; 3], Chain)> {
    let mut chains: Vec<([&str; 3], Chain)> = Vec::new();
    let mut chain_path = [""; 3];
    // This says whether the line is in a forward chain, and before any rule that drops everything.
    let mut is_reachable = false;
    for line in ruleset.lines() {
        let rule = line.split(" comment ").next().unwrap_or_default();
        let words: Vec<&str> = rule
            .split_whitespace()
            .filter(|word| *word != "counter")
            .collect();
        match (&words[..], chains.last_mut().filter(|_| is_reachable)) {
            (["table", family, table, "{", ..], _) => chain_path = [*family, *table, ""],
            (["chain", name, "{", ..], _) => {
                chain_path[2] = *name;
                is_reachable = false;
            }
            (["type", "filter", "hook", "forward", ..], _)
                if ["ip", "inet"].contains(&chain_path[0]) =>
            {
                chains.push((
                    chain_path,
                    Chain {
                        drops: line.contains("policy drop;"),
                        ..Chain::default()
                    },
                ));
                is_reachable = true;
            }
            (["ip", "saddr", range, "accept"], Some((_, chain))) => {
                chain.accepted.sources.extend(range.parse::<Ipv4Net>())
            }
            (["ip", "daddr", range, "accept"], Some((_, chain))) => {
                chain.accepted.destinations.extend(range.parse::<Ipv4Net>());
            }
            (["accept"], Some((_, chain))) => chain.accepted.add_everything(),
            (["drop"] | ["reject", ..], Some((_, chain))) => {
                chain.drops = true;
                is_reachable = false;
            }
            _ => {}
        }
    }
    chains
}

fn firewalld_problem(facts: &Facts, pods: Ipv4Net) -> Option<String> {
    let mut trusted = facts
        .one("firewalld-trusted")
        .split_whitespace()
        .filter_map(|range| range.parse::<Ipv4Net>().ok());
    let trusts_pods =
        facts.one("firewalld") == "trusted" || trusted.any(|range| range.contains(&pods));
    (!trusts_pods).then(|| {
        format!(
            "firewalld rejects the pods' packets; run \
             `firewall-cmd --permanent --zone=trusted --add-source={pods} && firewall-cmd --reload`"
        )
    })
}

fn iptables_problem(binary: &str, saved: &str, pods: Ipv4Net) -> Option<String> {
    let forward = iptables_chain(saved, "FORWARD");
    if saved
        .lines()
        .any(|line| line.starts_with(":ufw-user-input "))
    {
        // Pods reach the API server and kubelet at their own node's address too.
        let input = iptables_chain(saved, "INPUT");
        let blocks = forward.blocks(pods) || (input.drops && !input.accepted.has_source(pods));
        return blocks.then(|| {
            format!(
                "ufw drops the pods' packets; run \
                 `ufw allow from {pods} && ufw route allow from {pods} && ufw route allow to {pods}`"
            )
        });
    }
    forward.blocks(pods).then(|| {
        format!(
            "the FORWARD chain of {binary} drops the pods' packets; run \
             `{binary} -I FORWARD -s {pods} -j ACCEPT && {binary} -I FORWARD -d {pods} -j ACCEPT`, \
             and add that to the rules that are loaded at boot"
        )
    })
}

/// Returns a message for each of the host's firewalls that would drop the packets of the range
/// `pods`. Each message has the command that fixes it, to be run as root on the host.
pub(crate) fn problems(facts: &Facts, pods: Ipv4Net) -> Vec<String> {
    let mut problems = Vec::new();
    if facts.has("firewalld") {
        problems.extend(firewalld_problem(facts, pods));
    }
    for binary in IPTABLES {
        let saved = facts.one(binary);
        // With its iptables backend, firewalld's rules show up here too. They are skipped, because
        // firewalld was checked above.
        let is_from_firewalld = facts.has("firewalld") && saved.contains(":FORWARD_direct ");
        let is_duplicate = binary != IPTABLES[0] && saved == facts.one(IPTABLES[0]);
        if !is_from_firewalld && !is_duplicate {
            problems.extend(iptables_problem(binary, saved, pods));
        }
    }
    for (chain_path, chain) in nft_forward_chains(facts.one("nftables")) {
        let is_from_iptables =
            chain_path == ["ip", "filter", "FORWARD"] && !facts.one(IPTABLES[0]).is_empty();
        if chain_path[1] != "firewalld" && !is_from_iptables && chain.blocks(pods) {
            let chain_path = chain_path.map(quoted).join(" ");
            problems.push(format!(
                "the nftables chain {chain_path} drops the pods' packets; run \
                 `nft insert rule {chain_path} ip saddr {pods} accept && nft insert rule {chain_path} ip daddr {pods} accept`, \
                 and add that to the rules that are loaded at boot"
            ));
        }
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM_PODS: &str = "-s 100.96.0.0/11 -j ACCEPT";
    const TO_PODS: &str = "-d 100.96.0.0/11 -j ACCEPT";
    const DOCKER: &str = ":INPUT ACCEPT\n:FORWARD DROP\n:DOCKER-USER -\n-A FORWARD -j DOCKER-USER\n-A FORWARD -i docker0 -j ACCEPT\n";
    const UFW: &str = ":INPUT DROP\n:FORWARD DROP\n:ufw-user-input -\n-A INPUT -j ufw-before-input\n\
        -A FORWARD -j ufw-before-forward\n-A ufw-before-forward -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n\
        -A ufw-before-input -j ufw-not-local\n-A ufw-not-local -m addrtype --dst-type LOCAL -j RETURN\n\
        -A ufw-not-local -j DROP\n-A ufw-before-forward -j ufw-user-forward\n-A ufw-before-input -j ufw-user-input\n\
        -A ufw-user-input -p tcp -m tcp --dport 22 -j ACCEPT\n";

    #[track_caller]
    fn assert_finds(reported: &[(&str, &str)], expected: &str) {
        let mut facts = Facts::default();
        for (key, value) in reported {
            facts.add(format!("{key}={value}\0").as_bytes());
        }
        let found = problems(&facts, "100.96.0.0/11".parse().unwrap());
        assert!(
            found.len() == usize::from(!expected.is_empty()) && found.concat().contains(expected),
            "{found:?}"
        );
    }

    fn ruleset(table: &str, policy: &str, rules: &str) -> String {
        format!(
            "table {table} {{\n\tchain forward {{\n\t\ttype filter hook forward priority filter; policy {policy};\n\
             {rules}\t}}\n\n\tchain other {{\n\t\tdrop\n\t}}\n}}"
        )
    }

    #[test]
    fn firewalld_must_trust_the_pods() {
        let its_table = ruleset(
            "inet firewalld",
            "accept",
            "reject with icmpx admin-prohibited\n",
        );
        let host = |zone, trusted| {
            [
                ("firewalld", zone),
                ("firewalld-trusted", trusted),
                ("nftables", its_table.as_str()),
            ]
        };
        assert_finds(&host("public", ""), "--add-source=100.96.0.0/11");
        assert_finds(&host("public", "100.96.0.0/24"), "firewalld rejects");
        assert_finds(&host("public", "ipset:office 100.64.0.0/10"), "");
        assert_finds(&host("trusted", ""), "");
    }

    #[test]
    fn ufw_must_let_the_pods_in_and_through() {
        let routed =
            format!("{UFW}-A ufw-user-forward {FROM_PODS}\n-A ufw-user-forward {TO_PODS}\n");
        assert_finds(&[("iptables", UFW)], "ufw route allow from 100.96.0.0/11");
        assert_finds(&[("iptables", &routed)], "ufw allow from 100.96.0.0/11");
        assert_finds(
            &[(
                "iptables",
                &format!("{routed}-A ufw-user-input {FROM_PODS}"),
            )],
            "",
        );
        // `ufw disable` leaves its chains behind.
        assert_finds(
            &[(
                "iptables",
                ":INPUT ACCEPT\n:FORWARD ACCEPT\n:ufw-user-input -",
            )],
            "",
        );
    }

    #[test]
    fn a_forward_chain_that_drops_must_accept_the_pods_both_ways() {
        assert_finds(&[], "");
        assert_finds(
            &[("iptables", DOCKER), ("iptables-legacy", DOCKER)],
            "`iptables -I FORWARD -s 100.96.0.0/11",
        );
        assert_finds(
            &[("iptables", ":FORWARD ACCEPT"), ("iptables-legacy", DOCKER)],
            "`iptables-legacy -I",
        );
        let one_way = format!("{DOCKER}-A DOCKER-USER {FROM_PODS}\n");
        assert_finds(&[("iptables", &one_way)], "FORWARD chain");
        let commented = r#"-A FORWARD -d 100.64.0.0/10 -m comment --comment "to pods" -j ACCEPT"#;
        assert_finds(&[("iptables", &format!("{one_way}{commented}"))], "");

        let reject = "-A FORWARD -j REJECT --reject-with icmp-host-prohibited\n";
        let accept = format!("-A FORWARD {FROM_PODS}\n-A FORWARD {TO_PODS}\n");
        assert_finds(
            &[("iptables", &format!(":FORWARD ACCEPT\n{reject}{accept}"))],
            "FORWARD chain",
        );
        assert_finds(
            &[("iptables", &format!(":FORWARD ACCEPT\n{accept}{reject}"))],
            "",
        );
    }

    #[test]
    fn an_nftables_chain_that_drops_must_accept_the_pods_both_ways() {
        let accept = "ip saddr 100.96.0.0/11 counter accept\nip daddr 100.96.0.0/11 accept comment \"pods\"\n";
        let fix = "`nft insert rule inet filter forward ip saddr 100.96.0.0/11 accept";
        assert_finds(&[("nftables", &ruleset("inet filter", "drop", ""))], fix);
        assert_finds(
            &[(
                "nftables",
                &ruleset("inet filter", "accept", &format!("drop\n{accept}")),
            )],
            fix,
        );
        assert_finds(&[("nftables", &ruleset("inet filter", "drop", accept))], "");
        assert_finds(&[("nftables", &ruleset("inet filter", "accept", ""))], "");
        assert_finds(&[("nftables", &ruleset("ip6 filter", "drop", ""))], "");
    }
}
