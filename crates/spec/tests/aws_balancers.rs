//! Tests which subnets the load balancers of a cluster on AWS get.

use serde_json::{Value, json};
use windlass_spec::*;

/// Zones `a` and `b` have a private and a utility subnet each, and `c` has only a private one.
fn resolve(
    more: &str,
    bastion_subnets: &str,
    lockfile: Option<&Lockfile>,
) -> Result<(Cluster, Diagnostics), Diagnostics> {
    let cluster = format!(
        "cloudProvider: aws, networking: {{calico: {{}}}}, kubernetesApiAccess: [192.0.2.0/24], subnets: [\
         {{name: a, zone: us-east-1a, type: Private}}, {{name: utility-a, zone: us-east-1a, type: Utility}}, \
         {{name: b, zone: us-east-1b, type: Private}}, {{name: utility-b, zone: us-east-1b, type: Utility}}, \
         {{name: c, zone: us-east-1c, type: Private, egress: External}}], {more}"
    );
    let document = |kind: &str, name: &str, spec: &str| {
        let spec: Value = yaml::from_str(&format!("{{{spec}}}")).unwrap();
        json!({ "apiVersion": "windlass/v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
    };
    let documents = [
        document("Cluster", "dev", &cluster),
        document("InstanceGroup", "cp", "role: ControlPlane, subnets: [a]"),
        document("InstanceGroup", "nodes", "role: Node"),
        document(
            "InstanceGroup",
            "bastions",
            &format!("role: Bastion, subnets: [{bastion_subnets}]"),
        ),
    ];
    Manifest::from_values("sample", &documents)?.resolve(lockfile)
}

fn chosen(more: &str, bastion_subnets: &str) -> Vec<String> {
    resolve(more, bastion_subnets, None)
        .unwrap()
        .0
        .aws()
        .cloned()
        .unwrap()
        .bastion_subnets
}

#[test]
fn the_bastions_load_balancer_is_in_public_subnets_unless_it_is_internal() {
    assert_eq!(chosen("", "a, b"), ["utility-a", "utility-b"]);
    assert_eq!(chosen("", "utility-b"), ["utility-b"]);
    assert_eq!(
        chosen(
            "topology: {bastion: {loadBalancer: {type: Internal}}}",
            "a, c"
        ),
        ["a", "c"]
    );
}

#[test]
fn an_internet_facing_load_balancer_in_a_private_subnet_is_refused_unless_the_cluster_exists() {
    let cluster = resolve("", "a", None).unwrap().0;
    let lockfile = Lockfile::new(
        &cluster,
        ClusterId::from_random([1; 8]),
        Architecture::Amd64,
        Vec::new(),
        (String::new(), 443),
    );
    let cases = [
        ("", "a, c", "us-east-1c has only private subnets"),
        (
            "api: {loadBalancer: {type: Public, subnets: [{name: a}]}}",
            "a",
            "subnet a is private",
        ),
    ];
    for (more, bastion_subnets, words) in cases {
        let errors = resolve(more, bastion_subnets, None).map(drop).unwrap_err();
        assert!(errors.to_string().contains(words), "{errors}");
        let (cluster, warnings) = resolve(more, bastion_subnets, Some(&lockfile)).unwrap();
        assert!(warnings.to_string().contains(words), "{warnings}");
        assert_eq!(
            cluster.aws().cloned().unwrap().bastion_subnets,
            ["utility-a"]
        );
    }
}
