//! The three models, from a manifest and from what exists.

use serde_json::{Value, json};
use windlass_plan::{Condition, Desired, Observed, ResourceId};
use windlass_spec::{Architecture, Cluster, ClusterId, Lockfile, Manifest, Platform, yaml};
use windlass_terraform::{Block, Module};
use windlass_tofu::Attributes;

use crate::inputs::Inputs;
use crate::service::Service;
use crate::{aks, eks, gke};

const EKS: &str =
    "cloudProvider: eks, subnets: [{name: a, zone: us-east-1a}, {name: b, zone: us-east-1b}]";
const GKE: &str = "cloudProvider: gke, project: p, subnets: [{name: a, region: us-east1}]";
const AKS: &str = "cloudProvider: aks, subnets: [{name: a, region: westeurope, type: Private}], \
    cloudConfig: {azure: {subscriptionId: 00000000-0000-4000-8000-000000000001}}";
const RESTRICTED: &str = "kubernetesApiAccess: [203.0.113.0/24]";

struct Case {
    cluster: Cluster,
    lockfile: Lockfile,
    known: Attributes,
}

impl Case {
    /// The `spec` of the cluster and that of its group `nodes`, without their braces.
    fn new(cluster: &str, group: &str) -> Self {
        let document = |kind: &str, name: &str, spec: &str| {
            let spec: Value = yaml::from_str(&format!("{{{spec}}}")).unwrap();
            json!({ "apiVersion": "windlass/v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
        };
        let documents = [
            document("Cluster", "dev", cluster),
            document("InstanceGroup", "nodes", &format!("role: Node, {group}")),
        ];
        let cluster = Manifest::from_values("sample", &documents)
            .unwrap()
            .resolve(None)
            .unwrap()
            .0;
        let lockfile = Lockfile::new(
            &cluster,
            ClusterId::from_random([1; 8]),
            Architecture::Amd64,
            Vec::new(),
            (String::new(), 443),
        );
        Self {
            cluster,
            lockfile,
            known: Attributes::new(),
        }
    }

    fn with(mut self, kind: &str, label: &str, attributes: Value) -> Self {
        self.known.insert(format!("{kind}.{label}"), attributes);
        self
    }

    fn service(&self) -> Service {
        match self.cluster.platform {
            Platform::Eks => Service::Eks { account: None },
            Platform::Gke => Service::Gke,
            Platform::Aks => Service::Aks,
            other => panic!("{other} is not a managed platform"),
        }
    }

    fn inputs(&self) -> Inputs<'_> {
        self.service()
            .inputs(&self.cluster, &self.lockfile, Some(&self.known))
            .unwrap()
    }

    fn module(&self) -> Module {
        self.service().model(&self.inputs())
    }

    fn block(&self, identity: &str) -> Option<Block> {
        self.module()
            .blocks
            .into_iter()
            .find(|block| block.identity == identity)
    }

    fn control_plane(&self) -> Block {
        self.block(&format!("{}.own", self.service().schema().kind))
            .unwrap()
    }

    fn pool(&self) -> Block {
        self.module()
            .blocks
            .into_iter()
            .find(|block| block.group.is_some())
            .unwrap()
    }

    fn pool_name(&self) -> Value {
        self.pool().body[self.service().schema().pools.name].clone()
    }

    fn refusal(&self) -> Option<String> {
        self.service()
            .check_change(&self.inputs())
            .err()
            .map(|error| windlass_protocol::Explanation::of(&error).to_string())
    }
}

#[test]
fn a_pool_that_must_be_replaced_keeps_its_address_and_is_created_first() {
    for cloud in [EKS, GKE, AKS] {
        let before = Case::new(cloud, "rootVolumeSize: 64");
        let after = Case::new(cloud, "rootVolumeSize: 200");
        assert_eq!(before.pool().identity, after.pool().identity);
        assert_ne!(before.pool_name(), after.pool_name());
        assert_eq!(
            after.pool().body["lifecycle"]["create_before_destroy"],
            true
        );
    }
}

/// These are the names that Windlass 0.1.0 gives. With another, an apply would replace the pools of
/// existing clusters.
#[test]
fn the_names_of_pools_never_change() {
    assert_eq!(
        [EKS, GKE, AKS].map(|cloud| Case::new(cloud, "").pool_name()),
        ["nodes-a8598f", "nodes-b-066adf", "nodes4b633c"]
    );
}

#[test]
fn a_successor_starts_as_large_as_the_autoscaler_has_made_the_old_pool() {
    let labels = json!({ "windlass/group": "nodes" });
    let old = json!({
        "name": "old", "node_group_name": "old", "node_count": 7, "scaling_config": [{ "desired_size": 7 }],
        "labels": labels, "node_labels": labels, "node_config": [{ "labels": labels }], "node_locations": ["us-east1-b"],
    });
    let cases = [
        (EKS, eks::POOL, "/scaling_config/desired_size"),
        (GKE, gke::POOL, "/initial_node_count"),
        (AKS, aks::POOL, "/node_count"),
    ];
    for (cloud, kind, size) in cases {
        let pool = Case::new(cloud, "minSize: 2, maxSize: 20")
            .with(kind, "any", old.clone())
            .pool();
        assert_eq!(pool.body.pointer(size), Some(&json!(7)), "{cloud}");
    }
}

#[test]
fn an_old_pool_is_drained_after_the_new_one_is_created_and_before_it_is_deleted() {
    let old = json!({ "name": "nodes-b-111111", "node_config": [{ "labels": { "windlass/group": "nodes" } }] });
    let desired = [Desired::new(
        ResourceId::terraform(gke::POOL, "new"),
        json!({}),
        "",
    )];
    let mut observed = vec![Observed::new(ResourceId::terraform(gke::POOL, "old"), old)];
    gke::SCHEMA.pools.add_drains(&desired, &mut observed);
    let plan = windlass_plan::plan(&desired, &observed).unwrap();
    let outline = plan.steps.iter().map(|step| {
        let after: Vec<&str> = step.after.iter().map(|id| id.name.as_str()).collect();
        format!(
            "{} {} after [{}]",
            step.action,
            step.resource.name,
            after.join(" ")
        )
    });
    let expected = [
        "create new after []",
        "delete nodes-b-111111 after [new]",
        "delete old after [new nodes-b-111111]",
    ];
    assert_eq!(outline.collect::<Vec<_>>(), expected);
    assert_eq!(
        plan.steps[1].properties,
        json!({ "group": "nodes", "nodeLabel": "cloud.google.com/gke-nodepool" })
    );

    assert!(
        Case::new(GKE, "")
            .inputs()
            .refuse_lockout_before_drain(&observed)
            .is_ok()
    );
    let restricted = Case::new(&format!("{GKE}, {RESTRICTED}"), "");
    assert!(
        restricted
            .inputs()
            .refuse_lockout_before_drain(&observed)
            .is_err()
    );
    assert_eq!(
        restricted.pool().body["node_drain_config"]["respect_pdb_during_node_pool_deletion"],
        true
    );
}

#[test]
fn only_a_node_group_that_eks_has_given_up_on_is_replaced_under_its_own_name() {
    let name = Case::new(EKS, "").pool_name();
    for (status, is_broken) in [("ACTIVE", false), ("CREATE_FAILED", true)] {
        let attributes = json!({ "node_group_name": name, "status": status });
        let pool = Case::new(EKS, "")
            .with(eks::POOL, "nodes", attributes.clone())
            .pool();
        assert_eq!(pool.is_broken, is_broken);
        assert_eq!(pool.body["lifecycle"]["create_before_destroy"], !is_broken);
        let replaced = Observed::new(ResourceId::terraform(eks::POOL, "nodes"), attributes)
            .condition(Condition::NeedsReplacing(String::new()));
        assert_eq!(
            eks::SCHEMA
                .pools
                .refuse_replacement_under_one_name(&[replaced])
                .is_ok(),
            is_broken
        );
    }
}

#[test]
fn an_upgrade_may_take_an_hour_for_each_node() {
    for cloud in [EKS, GKE, AKS] {
        let large = Case::new(cloud, "minSize: 3, maxSize: 100");
        assert_eq!(large.pool().body["timeouts"]["update"], "120h");
        assert_eq!(large.control_plane().body["timeouts"]["update"], "120h");
    }
    assert_eq!(Case::new(GKE, "").pool().body["timeouts"]["create"], "24h");
}

#[test]
fn the_api_of_aks_is_not_restricted_while_a_node_has_a_public_address() {
    let restricted = || Case::new(&format!("{AKS}, {RESTRICTED}"), "");
    assert_eq!(restricted().refusal(), None);
    let public = json!({ "node_public_ip_enabled": true });
    assert!(
        restricted()
            .with(aks::POOL, "nodes", public.clone())
            .refusal()
            .unwrap()
            .contains("lock out the nodes")
    );
    assert!(
        restricted()
            .with(
                aks::CLUSTER,
                "own",
                json!({ "default_node_pool": [public] })
            )
            .refusal()
            .is_some()
    );

    // A cluster whose nodes are locked out already must be able to replace them.
    let locked = json!({ "default_node_pool": [public], "api_server_access_profile": [{ "authorized_ip_ranges": ["203.0.113.0/24"] }] });
    assert_eq!(
        restricted().with(aks::CLUSTER, "own", locked).refusal(),
        None
    );
}

#[test]
fn a_restriction_that_leaves_the_manifest_is_lifted() {
    let on_gke = json!({ "master_authorized_networks_config": [{ "cidr_blocks": [{ "cidr_block": "203.0.113.0/24" }] }] });
    let body = Case::new(GKE, "")
        .with(gke::CLUSTER, "own", on_gke)
        .control_plane()
        .body;
    assert_eq!(
        body["master_authorized_networks_config"]["cidr_blocks"],
        json!([{ "cidr_block": "0.0.0.0/0" }])
    );
    let on_aks =
        json!({ "api_server_access_profile": [{ "authorized_ip_ranges": ["203.0.113.0/24"] }] });
    let body = Case::new(AKS, "")
        .with(aks::CLUSTER, "own", on_aks)
        .control_plane()
        .body;
    assert_eq!(
        body["api_server_access_profile"]["authorized_ip_ranges"],
        json!(["0.0.0.0/0"])
    );
    assert!(Case::new(AKS, "").control_plane().body["api_server_access_profile"].is_null());
}

#[test]
fn the_private_nodes_of_gke_do_not_lose_their_nat() {
    let private = json!({ "private_cluster_config": [{ "enable_private_nodes": true }] });
    assert!(
        Case::new(GKE, "")
            .with(gke::CLUSTER, "own", private)
            .refusal()
            .unwrap()
            .contains("type=Private")
    );
    assert_eq!(
        Case::new(GKE, "")
            .with(gke::CLUSTER, "own", json!({}))
            .refusal(),
        None
    );
}

#[test]
fn aks_pools_are_not_replaced_for_settings_that_others_have_made() {
    let text = Case::new(AKS, "").module().render(&mut Default::default());
    assert!(text.contains(">= 4.74, < 5.0"), "{text}");
    assert!(
        text.contains("[gpu_driver, upgrade_settings[0].drain_timeout_in_minutes"),
        "{text}"
    );
    assert!(
        text.contains("[default_node_pool[0].upgrade_settings[0].drain_timeout_in_minutes"),
        "{text}"
    );
}

#[test]
fn the_control_plane_of_eks_stays_in_its_zones_when_a_zone_is_added() {
    let three = EKS.replace(']', ", {name: c, zone: us-east-1c}]");
    let count = |case: Case| {
        case.control_plane().body["vpc_config"]["subnet_ids"]
            .as_array()
            .unwrap()
            .len()
    };
    assert_eq!(count(Case::new(&three, "")), 3);
    let running = Case::new(&three, "")
        .with(
            "aws_subnet",
            "a",
            json!({ "id": "subnet-a", "availability_zone": "us-east-1a" }),
        )
        .with(
            "aws_subnet",
            "b",
            json!({ "id": "subnet-b", "availability_zone": "us-east-1b" }),
        )
        .with(
            eks::CLUSTER,
            "own",
            json!({ "vpc_config": [{ "subnet_ids": ["subnet-a", "subnet-b"] }] }),
        );
    assert_eq!(count(running), 2);
}

#[test]
fn the_addons_of_eks_follow_its_minor_and_new_volumes_get_the_clusters_id() {
    let case = Case::new(&format!("{EKS}, kubernetesVersion: '1.35'"), "minSize: 1");
    for name in [
        "vpc-cni",
        "kube-proxy",
        "coredns",
        "eks-pod-identity-agent",
        "aws-ebs-csi-driver",
    ] {
        let version = format!("data.aws_eks_addon_version.{name}");
        assert_eq!(
            case.block(&version).unwrap().body["kubernetes_version"],
            "1.35"
        );
        let before = case
            .block(&format!("aws_eks_addon.{name}"))
            .unwrap()
            .prerequisites();
        assert!(
            before.contains(&version) && before.contains("aws_eks_node_group.nodes"),
            "{before:?}"
        );
    }
    let driver = case.block("aws_eks_addon.aws-ebs-csi-driver").unwrap();
    let settings: Value =
        serde_json::from_str(driver.body["configuration_values"].as_str().unwrap()).unwrap();
    assert_eq!(
        settings["controller"]["extraVolumeTags"]["windlass/made-by"],
        json!(case.lockfile.id)
    );
    assert_eq!(settings["defaultStorageClass"]["enabled"], true);
    // Until the cluster is known to be ours, an add-on of that name is another cluster's.
    assert!(!driver.may_exist);
}

#[test]
fn an_addon_whose_pods_could_not_run_is_not_created_and_not_removed() {
    let tainted = || Case::new(EKS, "minSize: 1, taints: ['a=b:NoSchedule']");
    assert!(
        tainted().block("aws_eks_addon.coredns").is_none()
            && tainted().block("aws_eks_addon.vpc-cni").is_some()
    );
    assert!(
        tainted()
            .with("aws_eks_addon", "coredns", json!({}))
            .block("aws_eks_addon.coredns")
            .is_some()
    );
}
