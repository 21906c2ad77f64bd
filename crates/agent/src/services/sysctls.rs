//! The kernel settings that must survive a reload of the host's own.

use windlass_spec::NodeConfig;

use super::File;

pub(crate) const FORWARDING: &str = "net.ipv4.ip_forward";

/// Builds the file in `/etc/sysctl.d` with the manifest's sysctls and IP forwarding. A package
/// upgrade or a restart of the network applies that directory again, and GCE's images and hardened
/// hosts turn forwarding off there. The agent's default limits are not in this file, since they
/// would override a host's higher ones.
pub(crate) fn drop_in(config: &NodeConfig) -> File {
    let mut text = String::new();
    for (key, value) in &config.settings.sysctl_parameters {
        // The dash makes it no failure if the key's kernel module is not loaded yet.
        text += &format!("-{key} = {}\n", value.replace(['\n', '\r'], " "));
    }
    File::new(
        "/etc/sysctl.d/99-zz-windlass.conf",
        format!("{text}{FORWARDING} = 1\n"),
    )
}

#[cfg(test)]
mod tests {
    use crate::services::tests::control_plane_with;

    #[test]
    fn forwarding_and_the_manifests_values_survive_a_reload_of_the_hosts_settings() {
        let node = control_plane_with(r#"{sysctlParameters: ["net.ipv4.tcp_rmem=1 2\n3"]}"#);
        let file = node
            .files()
            .into_iter()
            .find(|file| file.path.starts_with("/etc/sysctl.d/"))
            .unwrap();
        assert_eq!(
            file.text,
            "-net.ipv4.tcp_rmem = 1 2 3\nnet.ipv4.ip_forward = 1\n"
        );
        assert!(file.path.as_str() > "/etc/sysctl.d/99-sysctl.conf");
    }
}
