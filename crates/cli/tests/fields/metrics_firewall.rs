//! The clouds' firewalls open the control planes' metrics ports to the cluster, and to nobody else.

use serde_json::json;
use windlass_testkit::variants;

use crate::{modules, resolve};

/// The Terraform resources of one type, each with its whitespace reduced to single spaces.
fn resources(cloud: &str, network: &str, kind: &str) -> Vec<String> {
    let documents =
        variants::documents(json!({ "cloudProvider": cloud, "networking": { network: {} } }));
    let (cluster, lockfile, _) = resolve(&documents).unwrap();
    let module = modules::of(&cluster, &lockfile).unwrap().unwrap();
    let blocks = module
        .split("\nresource ")
        .filter(|block| block.starts_with(&format!("\"{kind}\"")));
    blocks
        .map(|block| block.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect()
}

#[cfg(feature = "aws")]
#[test]
fn aws_opens_metrics_ports_to_workers_and_keeps_etcd_closed() {
    for network in ["cilium", "amazonvpc", "kubenet"] {
        let rules = resources("aws", network, "aws_vpc_security_group_ingress_rule");
        let is_open = |source: &str, port: i32| {
            rules.iter().any(|rule| {
                let number = |key: &str| {
                    rule.split_once(key)?
                        .1
                        .split(' ')
                        .next()?
                        .parse::<i32>()
                        .ok()
                };
                let range = number(" from_port = ").zip(number(" to_port = "));
                rule.contains(source)
                    && rule.contains(" security_group_id = aws_security_group.masters")
                    && rule.contains(" ip_protocol = \"tcp\"")
                    && range.is_some_and(|(from, to)| (from..=to).contains(&port))
            })
        };
        let workers = " referenced_security_group_id = aws_security_group.nodes";
        for port in [2381, 2384, 9100, 10249, 10257, 10259] {
            assert!(
                is_open(workers, port) && !is_open("0.0.0.0/0", port),
                "{network} {port}: {rules:#?}"
            );
        }
        assert!(
            [2379, 2380, 2382, 2383]
                .iter()
                .all(|port| !is_open(workers, *port)),
            "{network}"
        );
    }
}

#[test]
fn gce_opens_metrics_ports_to_workers_and_pods() {
    let rules = resources("gce", "gce", "google_compute_firewall");
    for port in [2381, 2384, 9100, 10249, 10257, 10259] {
        let open: Vec<&String> = rules
            .iter()
            .filter(|rule| rule.contains(&format!("\"{port}\"")))
            .collect();
        assert_eq!(open.len(), 2, "{port}: {rules:#?}");
        for name in ["node-to-master", "pod-cidrs-to-master"] {
            assert!(
                open.iter().any(|rule| rule.contains(name)),
                "{port} {name}: {open:#?}"
            );
        }
    }
}
