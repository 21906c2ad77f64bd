//! The container runtime.

use windlass_spec::CgroupDriver;

use super::{Node, Service};
use crate::files::File;
use crate::paths;

pub(super) fn files(node: &Node) -> Vec<File> {
    // Version 2 is the one format that containerd 1.7 and 2.x both read.
    let text = format!(
        r#"version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = {restrict}
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{cni}"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = {systemd}
"#,
        pause = crate::images::pause_image(&node.config),
        restrict = !node.host.can_lower_oom_score,
        cni = paths::CNI_BIN,
        systemd = node.config.cgroup_driver == CgroupDriver::Systemd,
    );
    let config = File::new("/etc/containerd/config.toml", text);
    let path = format!("Environment=PATH={}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", paths::BIN);
    // With KillMode=process, containers outlive a restart of containerd.
    let mut settings =
        vec!["Type=notify", "Delegate=yes", "KillMode=process", "TasksMax=infinity", "LimitNOFILE=1048576", &path];
    if node.host.can_lower_oom_score {
        settings.push("OOMScoreAdjust=-999");
    }
    vec![node.unit(Service::Containerd, &[("config", &config.path)], &settings), config]
}
