//! Whether a host can become a node, from its facts. Each fault comes with its cure.

use std::net::Ipv4Addr;

use windlass_node::paths::CNI_BIN;
use windlass_node::{API_PORT, CgroupVersion};
use windlass_ops::Agents;
use windlass_spec::{
    Architecture, CgroupDriver, Cluster, Component, Group, Lock, PodNetwork, Role, catalog,
};

use crate::facts::Facts;
use crate::script::Script;

const FAMILIES: [&str; 5] = ["debian", "ubuntu", "rhel", "fedora", "centos"];
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
/// In MiB.
const ROOM: [(&str, u64); 3] = [("/var/lib", 4096), ("/var/cache", 2048), ("/opt", 512)];
const MOST_SKEW_SECONDS: i64 = 30;
const JOIN_PORT: u16 = 3988;
const KUBELET_PORT: u16 = 10250;
const ETCD_PORTS: [u16; 2] = [2379, 2380];
const NODE_PORTS: [u16; 5] = [API_PORT, 10248, 10249, KUBELET_PORT, 10256];
const CONTROL_PLANE_PORTS: [u16; 6] = [2379, 2380, 2381, JOIN_PORT, 10257, 10259];
const EVENTS_PORTS: [u16; 3] = [2382, 2383, 2384];

/// The ports that a node of one role must reach on one of another.
pub(crate) fn ports_between(from: Role, to: Role) -> Vec<u16> {
    match (from, to) {
        (Role::ControlPlane, Role::ControlPlane) => {
            [&[API_PORT, JOIN_PORT, KUBELET_PORT][..], &ETCD_PORTS].concat()
        }
        (Role::Node, Role::ControlPlane) => vec![API_PORT, JOIN_PORT],
        (Role::ControlPlane, Role::Node) => vec![KUBELET_PORT],
        (Role::Node, Role::Node) => Vec::new(),
    }
}

/// What the hosts of one group are checked against.
#[derive(Clone, Copy)]
pub(crate) struct Needs<'a> {
    pub cluster: &'a Cluster,
    pub lock: &'a Lock,
    pub group: &'a Group,
}

impl Needs<'_> {
    pub fn architecture(&self) -> Architecture {
        self.group.architecture.unwrap_or(self.lock.architecture)
    }

    fn component(&self, name: &str) -> Component {
        self.group
            .settings
            .components
            .get(name)
            .cloned()
            .unwrap_or_default()
    }

    pub fn inspection(&self) -> Script {
        let socket = self
            .component("containerd")
            .flag("address")
            .unwrap_or("/run/containerd/containerd.sock")
            .to_owned();
        Script::new(
            "inspect",
            [socket]
                .into_iter()
                .chain(self.group.settings.kernel_modules.clone()),
        )
    }

    /// `now` is this machine's time, in seconds, when the facts came.
    pub fn faults(&self, facts: &Facts, now: i64) -> Vec<String> {
        if facts.one("system") != "Linux" {
            return vec![format!(
                "it runs {}, and nodes need Linux",
                facts.one("system")
            )];
        }
        let skew = facts
            .one("clock")
            .parse::<i64>()
            .map_or(0, |clock| clock - now);
        let clock = (skew.abs() > MOST_SKEW_SECONDS).then(|| {
            format!(
                "its clock is {}s {} this machine's; set it, best by NTP",
                skew.abs(),
                if skew > 0 { "ahead of" } else { "behind" }
            )
        });
        [
            self.of_system(facts),
            self.of_kernel(facts),
            self.of_room(facts),
            self.of_tenants(facts),
            crate::firewall::faults(facts, self.cluster.network.pods),
            Vec::from_iter(clock),
        ]
        .concat()
    }

    /// Why the host can't run its agent or its containerd, as lines. One of the wrong system has a fault for that already.
    pub fn binary_faults(&self, facts: &Facts, agents: &Agents) -> Vec<String> {
        if facts.one("system") != "Linux" || facts.architecture() != self.architecture().to_string()
        {
            return Vec::new();
        }
        let fault = agents
            .fault(self.lock, self.group, facts.glibc())
            .unwrap_or_default();
        fault.lines().map(str::to_owned).collect()
    }

    fn of_system(&self, facts: &Facts) -> Vec<String> {
        let (mut faults, wanted) = (Vec::new(), self.architecture());
        if !facts
            .one("family")
            .split(' ')
            .any(|name| FAMILIES.contains(&name))
        {
            faults.push(format!(
                "it runs {:?}; use Debian, Ubuntu or one of the RHEL family",
                facts.one("release")
            ));
        }
        let machine = facts.architecture();
        if machine != wanted.to_string() {
            faults.push(format!(
                "it is {machine}, and group {} is {wanted}; set the group's `architecture`",
                self.group.name
            ));
        }
        faults.extend((!facts.has("systemd")).then(|| "it is not run by systemd".into()));
        let installs_nft = self
            .group
            .settings
            .packages
            .iter()
            .any(|package| package.starts_with("nftables"));
        for name in facts
            .all("lacks")
            .filter(|name| *name != "nft" || !installs_nft)
        {
            let package = match name {
                "ip" | "ss" => "iproute2, or iproute",
                "nft" => "nftables",
                "flock" | "unshare" => "util-linux",
                other => other,
            };
            faults.push(format!("it lacks {name}; install {package}"));
        }
        faults
    }

    fn of_kernel(&self, facts: &Facts) -> Vec<String> {
        let (kubelet, proxy) = (self.component("kubelet"), self.component("kube-proxy"));
        let mut faults: Vec<String> = facts
            .all("module")
            .map(|name| format!("its kernel lacks the module {name}"))
            .collect();
        let release: Vec<u32> = facts
            .one("kernel")
            .split(['.', '-'])
            .take(2)
            .flat_map(str::parse)
            .collect();
        if release < vec![5, 13]
            && !proxy.disabled
            && proxy
                .flag("proxy-mode")
                .is_none_or(|mode| mode == "nftables")
        {
            let kernel = facts.one("kernel");
            faults.push(format!(
                "its kernel is {kernel}, and kube-proxy's nftables mode needs 5.13; set kubeProxy.proxyMode to iptables"
            ));
        }
        let version = &self.cluster.kubernetes_version;
        let refuses_v1 =
            catalog::refuses_cgroup_v1(version) && kubelet.flag("fail-cgroupv1") != Some("false");
        let absent: Vec<&str> = CONTROLLERS
            .into_iter()
            .filter(|name| !facts.one("controllers").split(' ').any(|own| own == *name))
            .collect();
        faults.extend(match CgroupVersion::detect(facts.one("mounts")) {
            None => Some("it has no cgroups mounted".into()),
            Some(CgroupVersion::V1) if refuses_v1 => Some(format!(
                "it has cgroup v1, which kubelet {version} refuses; boot it with systemd.unified_cgroup_hierarchy=1"
            )),
            Some(_) => (!absent.is_empty())
                .then(|| format!("its cgroups lack {}; enable them on the kernel's command line", absent.join(", "))),
        });
        if facts.has("swap") && kubelet.flag("fail-swap-on") != Some("false") {
            faults.push(format!(
                "it swaps to {}; turn that off for good, or set kubelet.failSwapOn to false",
                facts.one("swap")
            ));
        }
        faults
    }

    fn of_room(&self, facts: &Facts) -> Vec<String> {
        let short = facts.all("room").filter_map(|text| {
            let (path, free) = text.split_once(' ')?;
            let (_, needed) = ROOM.iter().find(|(own, needed)| {
                *own == path && free.parse().is_ok_and(|free: u64| free < *needed)
            })?;
            Some(format!("{path} has {free} MiB free, and needs {needed}"))
        });
        short
            .chain(
                facts
                    .all("noexec")
                    .map(|path| format!("{path} is mounted noexec, and will hold programs")),
            )
            .collect()
    }

    /// What is there already, and in the way.
    fn of_tenants(&self, facts: &Facts) -> Vec<String> {
        let (settings, is_control_plane) =
            (&self.group.settings, self.group.role == Role::ControlPlane);
        let has_unit = |name: &str| facts.all("unit").any(|own| own == name);
        let mut faults = Vec::new();
        if let Some(sign) = facts
            .all("kubernetes")
            .next()
            .or(has_unit("kubelet").then_some("kubelet.service"))
        {
            faults.push(format!(
                "it has a Kubernetes already, by {sign}; remove that first"
            ));
        }
        faults.extend(
            (is_control_plane && has_unit("etcd"))
                .then(|| "it has an etcd.service already; remove that first".into()),
        );
        faults.extend(facts.all("remnant").map(|path| {
            format!("{path} is in a folder that a node would take over; move it away")
        }));
        let has_systemd_driver = facts.one("cri").contains("true");
        faults.extend(match (settings.containerd.skip_install, facts.has("cri")) {
            (false, _) => has_unit("containerd").then(|| "it has a containerd already; remove that, or set containerd.skipInstall".into()),
            (true, false) => Some("containerd.skipInstall is set, and `ctr` finds no containerd that serves CRI; start one with that plugin".into()),
            (true, true) => (has_systemd_driver != (settings.cgroup_driver == CgroupDriver::Systemd)).then(|| {
                let driver = if has_systemd_driver { "systemd" } else { "cgroupfs" };
                format!("its containerd uses the cgroup driver {driver}; give kubelet.cgroupDriver the same, or change SystemdCgroup there")
            }),
        });
        // Debian's build looks elsewhere.
        let lacks_plugins =
            facts.has("plugins") && !facts.all("plugins").any(|line| line.contains(CNI_BIN));
        if settings.containerd.skip_install
            && lacks_plugins
            && self.cluster.network.provider != PodNetwork::Cni
        {
            faults.push(format!(
                "its containerd does not look for CNI plugins in {CNI_BIN}; set cni.bin_dir there"
            ));
        }
        let has_events = is_control_plane && settings.components.contains_key("etcd-events");
        let needed = NODE_PORTS
            .iter()
            .chain(CONTROL_PLANE_PORTS.iter().filter(|_| is_control_plane))
            .chain(EVENTS_PORTS.iter().filter(|_| has_events));
        let taken: Vec<String> = needed
            .map(u16::to_string)
            .filter(|port| facts.all("port").any(|own| own == port))
            .collect();
        faults.extend(
            (!taken.is_empty())
                .then(|| format!("something listens on port {}; stop it", taken.join(", "))),
        );
        faults
    }

    /// `peers` are the other hosts' names and addresses.
    pub fn of_address(
        &self,
        facts: &Facts,
        address: Ipv4Addr,
        peers: &[(&str, Ipv4Addr)],
    ) -> Vec<String> {
        let network = &self.cluster.network;
        if !facts.has_address(address) {
            return vec![format!("no link of it has the privateAddress {address}")];
        }
        let is_far = |(_, peer): &&(&str, Ipv4Addr)| {
            network.provider == PodNetwork::Kubenet
                && !facts.ranges().any(|(_, range)| range.contains(peer))
        };
        let far = peers.iter().find(is_far).map(|(name, peer)| {
            format!("it shares no link with {name} at {peer}, so kubenet can't route their pods; set privateAddress, or use another pod network")
        });
        network
            .admits(address)
            .err()
            .map(|cause| format!("its address {cause}"))
            .into_iter()
            .chain(far)
            .collect()
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use windlass_spec::{ClusterId, Manifest};

    use super::*;

    const FIT: &str = "system=Linux;family=rocky rhel centos fedora;release=Rocky;libc=glibc 2.99;systemd=;kernel=5.14.0-1.el9;clock=1000;\
        controllers=cpuset cpu io memory pids;mounts=cgroup2 /sys/fs/cgroup cgroup2 rw 0 0;room=/var/lib 9000;port=22;range=eth0 10.0.0.5/24";

    fn cluster_and_lock(fields: &str) -> (Cluster, Lock) {
        let text = format!(
            "apiVersion: windlass/v1\nkind: Cluster\nmetadata: {{name: a}}\nspec: {{cloudProvider: metal, {fields}}}\n---\n\
             apiVersion: windlass/v1\nkind: InstanceGroup\nmetadata: {{name: a}}\nspec: {{role: ControlPlane, hosts: [{{name: a}}]}}"
        );
        let (cluster, _) = Manifest::parse("a", text.as_bytes())
            .unwrap()
            .resolve(None)
            .unwrap();
        let architecture = windlass_node::architecture();
        let assets =
            catalog::assets(&cluster.kubernetes_version, &cluster.assets, architecture).unwrap();
        let lock = Lock::new(
            &cluster,
            ClusterId::from_random([1; 8]),
            architecture,
            assets,
            Default::default(),
        );
        (cluster, lock)
    }

    fn facts(differences: &str) -> Facts {
        let mut facts = Facts::default();
        facts.add(
            format!("{differences};machine={};{FIT}", std::env::consts::ARCH)
                .replace(';', "\0")
                .as_bytes(),
        );
        facts
    }

    #[test]
    fn a_glibc_that_is_too_old_for_containerd_is_found_and_the_static_build_fixes_it() {
        let fault = |fields: &str, glibc: &str| {
            let (cluster, lock) = cluster_and_lock(fields);
            let needs = Needs {
                cluster: &cluster,
                lock: &lock,
                group: &cluster.groups[0],
            };
            needs
                .binary_faults(&facts(&format!("libc=glibc {glibc}")), &Agents::default())
                .join("\n")
        };
        let refusal = fault("", "2.28");
        assert!(
            refusal.contains("needs glibc 2.34, and the system has 2.28"),
            "{refusal}"
        );
        let url = refusal
            .split(' ')
            .find(|word| word.contains("/containerd-static-"))
            .unwrap();
        let key = windlass_node::architecture().field_suffix();
        let fixed = format!(
            "containerd: {{packages: {{url{key}: '{url}', hash{key}: {}}}}}",
            "a".repeat(64)
        );
        for fields in [
            fixed.as_str(),
            "containerd: {skipInstall: true}",
            "containerd: {version: 2.0.11}",
        ] {
            assert_eq!(fault(fields, "2.28"), "", "{fields}");
        }
        assert_eq!(fault("", "2.34"), "");
    }

    fn faults(fields: &str, differences: &str) -> String {
        let (cluster, lock) = cluster_and_lock(fields);
        let needs = Needs {
            cluster: &cluster,
            lock: &lock,
            group: &cluster.groups[0],
        };
        let facts = facts(differences);
        let peer = facts
            .one("peer")
            .parse()
            .unwrap_or(Ipv4Addr::new(10, 0, 0, 6));
        [
            needs.faults(&facts, 1000),
            needs.of_address(&facts, Ipv4Addr::new(10, 0, 0, 5), &[("b", peer)]),
        ]
        .concat()
        .join("\n")
    }

    #[test]
    fn each_fault_is_found_and_the_manifest_can_allow_some() {
        let (own_containerd, v1) = (
            "containerd: {skipInstall: true}",
            "mounts=cgroup /sys/fs/cgroup/cpu cgroup rw 0 0",
        );
        let cases = [
            ("", "", ""),
            ("", "system=FreeBSD", "nodes need Linux"),
            ("", "family=alpine ", "use Debian"),
            ("", "machine=riscv64", "it is riscv64"),
            ("", "lacks=nft", "install nftables"),
            ("packages: [nftables]", "lacks=nft", ""),
            ("", "module=veth", "module veth"),
            ("", "kernel=4.18.0", "needs 5.13"),
            ("kubeProxy: {proxyMode: iptables}", "kernel=4.18.0", ""),
            ("", "mounts=", "no cgroups"),
            ("kubernetesVersion: 1.34.3", v1, ""),
            ("", v1, "cgroup v1"),
            ("", "controllers=cpuset cpu pids", "lack memory"),
            ("", "swap=/dev/sda2", "swaps to /dev/sda2"),
            ("kubelet: {failSwapOn: false}", "swap=/dev/sda2", ""),
            ("", "room=/var/cache 100", "100 MiB free"),
            ("", "noexec=/opt", "noexec"),
            ("", "clock=900", "100s behind"),
            ("", "port=2380", "port 2380"),
            ("", "unit=kubelet", "Kubernetes already"),
            ("", "remnant=/var/lib/windlass/clusters", "move it away"),
            ("", "unit=containerd", "skipInstall"),
            (own_containerd, "unit=containerd", "serves CRI"),
            (
                own_containerd,
                "unit=containerd;cri=SystemdCgroup = false",
                "cgroupfs",
            ),
            (
                own_containerd,
                "unit=containerd;cri=SystemdCgroup = true",
                "",
            ),
            (
                own_containerd,
                "unit=containerd;cri=true;plugins=bin_dir = '/usr/lib/cni'",
                "cni.bin_dir",
            ),
            ("networkCIDR: 10.1.0.0/16", "", "outside networkCIDR"),
            ("", "peer=10.0.1.6", "shares no link with b"),
            ("networking: {calico: {}}", "peer=10.0.1.6", ""),
        ];
        for (fields, differences, expected) in cases {
            let found = faults(fields, differences);
            assert!(
                found.contains(expected)
                    && found.lines().count() == usize::from(!expected.is_empty()),
                "{differences}: {found}"
            );
        }
    }
}
