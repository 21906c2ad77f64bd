//! Tests how manifests for GCE, EKS, GKE and AKS are resolved and checked.

use serde_json::{Value, json};
use windlass_spec::*;

const GOOGLE: &str = "project: p, subnets: [{name: a, region: us-east1}]";
const AMAZON: &str =
    "cloudProvider: eks, subnets: [{name: a, zone: us-east-1a}, {name: b, zone: us-east-1b}]";
const AZURE: &str = "cloudProvider: aks, subnets: [{name: a, region: westeurope}], \
    cloudConfig: {azure: {subscriptionId: 00000000-0000-4000-8000-000000000001}}";

/// Resolves a manifest from the `spec` of its cluster and of each group, in flow style without the
/// outer braces.
fn resolve(
    cluster: &str,
    groups: &[&str],
    lockfile: Option<&Lockfile>,
) -> Result<(Cluster, Diagnostics), Diagnostics> {
    let document = |kind: &str, name: String, spec: &str| {
        let spec: Value = yaml::from_str(&format!("{{{spec}}}")).unwrap();
        json!({ "apiVersion": "windlass/v1", "kind": kind, "metadata": { "name": name }, "spec": spec })
    };
    let groups = groups
        .iter()
        .enumerate()
        .map(|(index, spec)| document("InstanceGroup", format!("g{index}"), spec));
    let documents: Vec<Value> = [document("Cluster", "dev".into(), cluster)]
        .into_iter()
        .chain(groups)
        .collect();
    Manifest::from_values("sample", &documents)?.resolve(lockfile)
}

fn on_gce(
    cluster: &str,
    workers: &str,
    lockfile: Option<&Lockfile>,
) -> Result<(Cluster, Diagnostics), Diagnostics> {
    resolve(
        &format!("cloudProvider: gce, {GOOGLE}, {cluster}"),
        &["role: ControlPlane", &format!("role: Node, {workers}")],
        lockfile,
    )
}

fn lock(cluster: &Cluster) -> Lockfile {
    Lockfile::new(
        cluster,
        ClusterId::from_random([1; 8]),
        Architecture::Amd64,
        Vec::new(),
        (String::new(), 443),
    )
}

#[test]
fn ranges_and_control_planes_are_sized_from_the_node_count_and_never_shrink() {
    let sizes = |max_size: u32, lockfile: Option<&Lockfile>| {
        let workers = format!("maxSize: {max_size}, zones: [us-east1-b, us-east1-c, us-east1-d]");
        let cluster = on_gce("networking: {gce: {}}", &workers, lockfile)
            .unwrap()
            .0;
        let gce = cluster.gce().unwrap();
        let first = &gce.groups[0];
        let subnet = gce.subnets[0].range.unwrap();
        (
            format!(
                "{subnet} {} {} {} {}",
                cluster.network.pods, first.machine_type, first.root_size, gce.etcd_size
            ),
            cluster,
        )
    };
    assert_eq!(
        sizes(3, None).0,
        "10.0.16.0/20 100.96.0.0/14 e2-standard-2 64 20"
    );
    let (large, cluster) = sizes(5000, None);
    assert_eq!(large, "10.0.64.0/18 100.96.0.0/11 e2-standard-32 500 200");
    assert_eq!(sizes(3, Some(&lock(&cluster))).0, large);
    let refusal = on_gce(
        "networking: {gce: {}}",
        "maxSize: 2000",
        Some(&lock(&sizes(3, None).1)),
    )
    .unwrap_err();
    assert!(refusal.to_string().contains("100.96.0.0/14"), "{refusal}");
}

#[test]
fn the_machine_type_chooses_the_architecture_and_the_catalogs_image_follows() {
    let image = |workers: &str| {
        let machines = on_gce("", workers, None)
            .unwrap()
            .0
            .gce()
            .cloned()
            .unwrap()
            .groups
            .remove(1);
        format!("{} {}", machines.architecture, machines.image)
    };
    assert!(
        image("machineType: t2a-standard-2")
            .starts_with("arm64 ubuntu-os-cloud/ubuntu-2404-noble-arm64-")
    );
    assert_eq!(
        image("machineType: c4a-standard-2, image: cos-125"),
        "arm64 cos-cloud/family/cos-arm64-125-lts"
    );
    assert_eq!(
        image("image: cos-125"),
        "amd64 cos-cloud/family/cos-125-lts"
    );
}

#[test]
fn each_error_points_at_its_field() {
    let gke = format!("cloudProvider: gke, {GOOGLE}");
    let labels = (0..56)
        .map(|number| format!("a{number}: b"))
        .collect::<Vec<_>>()
        .join(", ");
    #[rustfmt::skip]
    let cases = [
        (on_gce("", "machineType: t2a-standard-2, image: cos-cloud/cos-125-1", None), "spec.image", "arm64"),
        (on_gce("", "image: cos-125, packages: [a]", None), "spec.packages", "has no package manager"),
        (on_gce("", "zones: [us-west1-a]", None), "spec.zones[0]", "not a zone of us-east1"),
        (on_gce("", "maxSize: 4002", None), "spec.zones", "at most 2000"),
        (on_gce("", "rootVolumeIops: 3000", None), "spec.rootVolumeIops", "no such setting"),
        (on_gce("cloudLabels: {a/b: c}", "", None), "spec.cloudLabels.a/b", "a label's key"),
        (on_gce(&format!("cloudLabels: {{{labels}}}"), "cloudLabels: {c: d}", None), "spec.cloudLabels", "57 labels"),
        (resolve(&gke, &["role: ControlPlane"], None), "spec.role", "runs the control plane"),
        (resolve(&gke, &["role: Node, image: a/b"], None), "spec.image", "requires cloudProvider"),
        (resolve(&gke, &["role: Node, nodeLabels: {node-role.kubernetes.io/a: b}"], None), "spec.nodeLabels.node-role.kubernetes.io/a", "does not allow a node pool"),
        (resolve(&format!("{gke}, kubeAPIServer: {{logLevel: 3}}"), &[], None), "spec.kubeAPIServer", "is not supported on gke"),
        (resolve(&format!("{AMAZON}, podCIDR: 10.9.0.0/16"), &[], None), "spec.podCIDR", "is not supported on eks"),
        (resolve("cloudProvider: eks, subnets: [{name: a, zone: us-east-1a}]", &[], None), "spec.subnets", "two zones"),
        (resolve("cloudProvider: aks, subnets: [{name: a, region: b}]", &[], None), "spec.cloudConfig.azure.subscriptionId", "required"),
        (resolve(&format!("{AZURE}, kubernetesApiAccess: [203.0.113.0/24]"), &[], None), "spec.kubernetesApiAccess", "locks out the nodes"),
        (resolve(&format!("{AZURE}, podCIDR: 172.30.0.0/16"), &[], None), "spec.podCIDR", "AKS reserves"),
        (resolve(&format!("{gke}, kubernetesApiAccess: [10.0.0.0/8]"), &[], None), "spec.kubernetesApiAccess", "only private ranges"),
        (resolve(&format!("{AMAZON}, kubernetesApiAccess: [203.0.113.0/24, 10.0.0.0/8]"), &[], None), "spec.kubernetesApiAccess[1]", "only public"),
        (resolve(&format!("{AMAZON}, serviceClusterIPRange: 10.0.0.0/11"), &[], None), "spec.serviceClusterIPRange", "up to a /12"),
    ];
    for (outcome, path, words) in cases {
        let found = json!(outcome.map(drop).expect_err(path).0);
        let is_expected = |diagnostic: &Value| {
            diagnostic["path"] == path
                && diagnostic["severity"] == "error"
                && diagnostic["message"].as_str().unwrap().contains(words)
        };
        assert!(
            found.as_array().unwrap().iter().any(is_expected),
            "{path}: {found:#}"
        );
    }
}

#[test]
fn portable_is_one_behind_the_newest_of_all_three_and_stays_as_it_is_locked() {
    let is_offered = |minor: &u32| {
        [Platform::Eks, Platform::Gke, Platform::Aks]
            .iter()
            .all(|cloud| catalog::offer(*cloud, *minor).is_some())
    };
    let minor = (30..60).rfind(is_offered).unwrap() - 1;
    for (spec, group) in [
        (AMAZON, "role: Node"),
        ("cloudProvider: local", "role: ControlPlane"),
    ] {
        let spec = format!("{spec}, kubernetesVersion: portable");
        let cluster = resolve(&spec, &[group], None).unwrap().0;
        assert_eq!(cluster.kubernetes_version.minor(), minor);
        let version = KubernetesVersion::first_of(minor - 2);
        let mut earlier = lock(&cluster);
        earlier.kubernetes_version = version.clone();
        earlier.portable = Some(version.clone());
        assert_eq!(
            resolve(&spec, &[group], Some(&earlier))
                .unwrap()
                .0
                .kubernetes_version,
            version
        );
    }
}

#[test]
fn an_eks_cluster_that_was_made_without_addons_gets_only_those_that_its_manifest_asks_for() {
    let addons = |more: &str, lockfile: &Lockfile| {
        resolve(&format!("{AMAZON}, {more}"), &[], Some(lockfile))
            .unwrap()
            .0
            .managed()
            .cloned()
            .unwrap()
            .eks_addons
    };
    let mut lockfile = lock(&resolve(AMAZON, &[], None).unwrap().0);
    let new_cluster = addons("", &lockfile);
    assert!(new_cluster.vpc_cni && new_cluster.ebs_csi_driver && new_cluster.undecided.is_empty());

    lockfile.location.as_mut().unwrap().has_eks_addons = false;
    let old_cluster = addons("eksAddons: {coreDNS: true, vpcCNI: false}", &lockfile);
    assert!(
        old_cluster.core_dns
            && !old_cluster.vpc_cni
            && !old_cluster.kube_proxy
            && !old_cluster.ebs_csi_driver
    );
    assert_eq!(old_cluster.undecided, ["spec.eksAddons.kubeProxy"]);
}

#[test]
fn a_leader_election_lock_that_kubernetes_has_removed_is_refused() {
    for section in [
        "kubeControllerManager",
        "kubeScheduler",
        "cloudControllerManager",
    ] {
        let with_lockfile = |kind| {
            on_gce(
                &format!("{section}: {{leaderElection: {{leaderElectResourceLock: {kind}}}}}"),
                "",
                None,
            )
        };
        assert!(with_lockfile("leases").is_ok());
        assert!(
            with_lockfile("endpoints")
                .unwrap_err()
                .to_string()
                .contains("only the lock type leases")
        );
    }
}

#[test]
fn an_empty_string_leaves_an_optional_field_unset() {
    // Each `@` is an empty string in one manifest, and null in the other.
    let common = "networkID: @, channel: @, keyStore: @, secretStore: @, dnsZone: @, \
        masterPublicName: @, networkCIDR: @, podCIDR: @, serviceClusterIPRange: @, \
        nonMasqueradeCIDR: @, clusterDNSDomain: @, updatePolicy: @, kubelet: {cgroupDriver: @}, \
        containerd: {configOverride: @, version: @}, \
        assets: {containerProxy: @, containerRegistry: @, fileRepository: @}";
    let clouds = [
        (
            "cloudProvider: gce, project: p, subnets: [{name: a, region: us-east1, cidr: @, id: @}]",
            "role: Node, machineType: @",
        ),
        (
            "cloudProvider: aws, networking: {calico: {}}, kubernetesApiAccess: [192.0.2.0/24], \
             subnets: [{name: a, zone: us-east-1a, type: Public, cidr: @, id: @, egress: @}]",
            "role: Node, machineType: @, maxPrice: @, securityGroupOverride: @",
        ),
    ];
    for (cloud, workers) in clouds {
        let [empty, unset] = ["''", "null"].map(|value| {
            let cluster = format!("{cloud}, {common}").replace('@', value);
            let workers = workers.replace('@', value);
            resolve(&cluster, &["role: ControlPlane", &workers], None)
                .unwrap_or_else(|errors| panic!("{cluster}\n{errors}"))
                .0
        });
        assert_eq!(empty, unset);
    }
}

#[test]
fn an_empty_string_in_a_list_is_still_refused() {
    let cluster = "cloudProvider: aws, networking: {calico: {}}, \
        kubernetesApiAccess: [192.0.2.0/24], subnets: [{name: a, zone: us-east-1a}]";
    let groups = [
        "role: ControlPlane",
        "role: Node, additionalSecurityGroups: ['']",
    ];
    let errors = resolve(cluster, &groups, None).unwrap_err().to_string();
    assert!(errors.contains("additionalSecurityGroups[0]"), "{errors}");
}
