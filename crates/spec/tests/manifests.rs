use proptest::prelude::*;
use windlass_spec::*;

const CLUSTER: &str =
    "apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\nmetadata:\n  name: dev\nspec:\n  cloudProvider: local\n";
const CONTROL_PLANE: &str =
    "apiVersion: kops/v1alpha2\nkind: InstanceGroup\nmetadata:\n  name: cp\nspec:\n  role: Master\n";
const WORKERS: &str = "apiVersion: windlass/v1\nkind: InstanceGroup\nmetadata:\n  name: nodes\nspec:\n  role: Node\n";

fn text(cluster: &str, control_plane: &str, workers: &str) -> String {
    format!("{CLUSTER}{cluster}---\n{CONTROL_PLANE}{control_plane}---\n{WORKERS}{workers}")
}

fn resolve(text: &str, lock: Option<&Lock>) -> Result<Cluster, Diagnostics> {
    Ok(Manifest::parse("cluster.yaml", text.as_bytes())?.resolve(lock)?.0)
}

fn lock(cluster: &Cluster) -> Lock {
    let assets = catalog::assets(&cluster.kubernetes_version, &cluster.assets, Architecture::Amd64).unwrap();
    Lock::new(cluster, ClusterId::from_random([1; 8]), Architecture::Amd64, assets, ("127.0.0.1".into(), 20000))
}

fn revisions(text: &str) -> Vec<Revision> {
    let cluster = resolve(text, None).unwrap();
    let config = |group| NodeConfig::new(&cluster, group, &lock(&cluster), MachineTraits::default());
    cluster.groups.iter().map(|group| config(group).revision()).collect()
}

#[test]
fn defaults_give_one_control_plane_and_two_workers() {
    let cluster = resolve(&text("", "", ""), None).unwrap();
    let names: Vec<_> = cluster.instances().into_iter().map(|instance| instance.name).collect();
    assert_eq!(names, ["cp-1", "nodes-1", "nodes-2"]);
    assert_eq!(cluster.network.pods.to_string(), "100.96.0.0/11");
    assert_eq!(cluster.network.dns_service().to_string(), "100.64.0.10");
}

#[test]
fn all_errors_come_together_with_their_lines() {
    let manifest = text("  kubernetesversion: 1.34.3\n  podCIDR: 172.20.0.0/20\n", "", "  machineType: t3.small\n");
    insta::assert_snapshot!(resolve(&manifest, None).unwrap_err());
}

#[test]
fn each_fault_is_named_at_its_field() {
    #[rustfmt::skip]
    let cases = [
        ("  kubernetesVersion: 1.30\n", "", "", "spec.kubernetesVersion", "no patch number"),
        ("  kubernetesVersion: 1.99.0\n", "", "", "spec.kubernetesVersion", "unknown Kubernetes version 1.99.0"),
        ("  kubernetesVersion: 1.34.9\n  assets: {source: packages}\n", "", "", "spec.assets.source", "has no Kubernetes"),
        ("  assets: {source: packages, fileRepository: 'http://m'}\n", "", "", "spec.assets.fileRepository", "needs source upstream"),
        ("  assets: {fileRepository: 'https://a:b@m'}\n", "", "", "spec.assets.fileRepository", "holds a login"),
        ("  networking: {calico: {}}\n", "", "", "spec.networking.calico", "not supported"),
        ("  networking: {kubenet: {mtu: 1}}\n", "", "", "spec.networking.kubenet.mtu", "unknown field"),
        ("  kubelet: {anonymousAuth: true}\n", "", "", "spec.kubelet.anonymousAuth", "never serves"),
        ("  kubelet: {cgroupDriver: other}\n", "", "", "spec.kubelet.cgroupDriver", "systemd or cgroupfs"),
        ("  local: {isolated: 3}\n", "", "", "spec.local.isolated", "true or false"),
        ("  local: {apiPort: 70000}\n", "", "", "spec.local.apiPort", "65535"),
        ("  networkCIDR: 100.64.0.0/16\n", "", "", "spec.networkCIDR", "overlaps the default serviceClusterIPRange"),
        ("  networkCIDR: 10.0.0.1/16\n", "", "", "spec.networkCIDR", "host bits"),
        ("  podCIDR: 10.0.0.0/23\n", "", "", "spec.podCIDR", "fits 2 nodes"),
        ("  etcdClusters: [{name: main}, {name: events}]\n", "", "", "spec.etcdClusters[1].name", "only one"),
        ("", "  minSize: 2\n", "", "spec.minSize", "odd number"),
        ("", "  minSize: 0\n", "", "spec.minSize", "no control plane"),
        ("", "", "  minSize: -1\n", "spec.minSize", "whole number"),
        ("", "", "  minSize: 4000000000\n", "spec.minSize", "at most 5000"),
        ("", "", "  minSize: 3\n  maxSize: 2\n", "spec.maxSize", "less than minSize"),
        ("", "", "  taints: [a=b]\n", "spec.taints[0]", "Effect"),
        ("", "", "  nodeLabels: {a: b c}\n", "spec.nodeLabels.a", "not a valid value"),
    ];
    for (cluster, control_plane, workers, path, message) in cases {
        let found = resolve(&text(cluster, control_plane, workers), None).expect_err(path);
        let [only] = found.0.as_slice() else { panic!("{found}") };
        assert_eq!(only.path, path);
        assert!(only.message.contains(message) && only.line().is_some(), "{only}");
    }
}

#[test]
fn broken_yaml_is_named_with_its_line() {
    let bomb: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let cases = [
        ("a: 1\na: 2\n".to_owned(), "duplicate key"),
        ("é: 1\nb: [\n".to_owned(), "invalid YAML"),
        (format!("a0: &a0 x\n{bomb}"), "aliases are expanded"),
        (format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "levels deep"),
    ];
    for (text, message) in cases {
        let found = resolve(&text, None).unwrap_err();
        assert!(found.to_string().contains(message) && found.0[0].line().is_some(), "{found}");
    }
}

#[test]
fn files_from_other_editors_read_the_same() {
    let plain = text("", "", "  minSize: 3\n");
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let merged = text("", "", "  <<: {minSize: 3, role: Master}\n");
    let variants = [plain.replace('\n', "\r\n"), format!("\u{feff}{plain}"), format!("---\n{plain}---\n"), merged];
    for bytes in variants.map(String::into_bytes).into_iter().chain([utf16]) {
        let (cluster, _) = Manifest::parse("variant.yaml", &bytes).unwrap().resolve(None).unwrap();
        assert_eq!(cluster, resolve(&plain, None).unwrap());
    }
}

#[test]
fn zero_is_not_unset_and_null_is() {
    assert_eq!(resolve(&text("", "", "  minSize: 0\n"), None).unwrap().instances().len(), 1);
    let nulls = text("  local:\n  kubelet:\n  etcdClusters:\n  networking:\n    kubenet:\n", "", "  taints:\n");
    assert_eq!(resolve(&nulls, None).unwrap(), resolve(&text("", "", ""), None).unwrap());
}

#[test]
fn stored_documents_keep_their_values() {
    let labels = "  nodeLabels: {a: '1.30', b: 'true', c: '007', d: '', e: 'null', f: '1', g: 1.50}\n";
    let manifest = Manifest::parse("cluster.yaml", text("", "", labels).as_bytes()).unwrap();
    assert_eq!(Manifest::from_values("stored", &manifest.values()).unwrap().values(), manifest.values());
}

#[test]
fn a_kubelet_setting_changes_the_revision_and_a_size_does_not() {
    let before = revisions(&text("", "", ""));
    assert_eq!(revisions(&text("", "", "  minSize: 4\n  maxSize: 9\n")), before);
    let after = revisions(&text("", "", "  kubelet: {maxPods: 50}\n"));
    assert!(after[0] == before[0] && after[1] != before[1]);
}

#[test]
fn a_running_cluster_keeps_what_it_was_made_with() {
    let made = resolve(&text("  kubernetesVersion: v1.33.4\n  podCIDR: 10.8.0.0/16\n", "", ""), None).unwrap();
    let lock = lock(&made);
    assert_eq!(resolve(&text("", "", ""), Some(&lock)).unwrap(), made);
    let changes = [
        text("  kubernetesVersion: 1.34.3\n", "", ""),
        text("  podCIDR: 10.9.0.0/16\n", "", ""),
        text("  assets: {source: upstream}\n", "", ""),
        text("  etcdClusters: [{name: main, etcdMembers: [{name: a, instanceGroup: cp}]}]\n", "", ""),
        text("", "  minSize: 3\n", ""),
    ];
    for changed in changes {
        assert!(resolve(&changed, Some(&lock)).unwrap_err().to_string().contains("can't change"), "{changed}");
    }
}

#[test]
fn flags_change_only_what_they_name() {
    let manifest = Manifest::parse("cluster.yaml", text("", "", "  taints: ['a:NoSchedule']\n").as_bytes()).unwrap();
    let shape = Shape { node_count: Some(5), isolated: Some(true), ..Shape::default() };
    let (cluster, _) = shape.apply(&manifest).unwrap().resolve(None).unwrap();
    assert_eq!((cluster.groups[1].size, cluster.groups[1].taints.len(), cluster.local.isolated), (5, 1, true));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_manifest_never_panics(at in any::<prop::sample::Index>(), cut in 0..12usize, junk in "[-:\\[\\]{}&*!|>'\"#\t\r\n a0é😀]{0,6}") {
        let mut text = text("  podCIDR: 10.0.0.0/16\n  etcdClusters:\n  - name: main\n", "", "  taints: ['a:NoExecute']\n");
        let start = at.index(text.len());
        text.replace_range(start..(start + cut).min(text.len()), &junk);
        if let Err(found) = resolve(&text, None) {
            prop_assert!(found.to_string().contains("error: "));
        }
    }
}
