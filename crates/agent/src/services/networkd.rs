//! Drop-ins that keep systemd-networkd, udev and cloud-init away from what the pod network sets up.

use windlass_spec::PodNetwork;

use super::File;
use super::Node;

/// By default, networkd deletes the routes and rules that it did not create whenever it restarts or
/// reconfigures a link. An unattended upgrade of systemd restarts it on all nodes within hours.
const KEEP_FOREIGN_ROUTES: &str =
    "[Network]\nManageForeignRoutes=no\nManageForeignRoutingPolicyRules=no\n";

/// udev would change a new veth's MAC address after the CNI plugin has given the pod a static ARP
/// entry for it.
const KEEP_VETH_ADDRESSES: &str = "[Match]\nDriver=veth\n\n[Link]\nMACAddressPolicy=none\n";

/// On EC2, cloud-init would write a netplan config for each ENI that is attached later, and hand it
/// to networkd.
const NO_HOTPLUG: &str = "updates:\n  network:\n    when: [boot-new-instance]\n";

pub(super) fn files(node: &Node) -> Vec<File> {
    let mut files = vec![File::new(
        "/etc/systemd/networkd.conf.d/50-windlass.conf",
        KEEP_FOREIGN_ROUTES,
    )];
    // A node's config does not say whether Cilium is in ENI mode. In its other modes these files do
    // no harm.
    let may_attach_enis = matches!(
        node.config.network.provider,
        PodNetwork::AmazonVpc | PodNetwork::Cilium
    );
    if node.config.is_in_cloud && may_attach_enis {
        files.extend([
            File::new(
                "/etc/systemd/network/50-windlass-veth.link",
                KEEP_VETH_ADDRESSES,
            ),
            File::new(
                "/etc/cloud/cloud.cfg.d/99-windlass-no-hotplug.cfg",
                NO_HOTPLUG,
            ),
            secondary_enis_unmanaged(&node.facts.interface),
        ]);
    }
    files
}

/// Builds the file that makes networkd ignore every ENI but the primary one. networkd takes the
/// first file that matches. This one sorts after the primary interface's own file, and before the
/// catch-all files of some images. It matches by driver, since the names of ENIs depend on the
/// instance type. A negated `Name=` would not do, because networkd also tests it against an
/// interface's alternative names.
fn secondary_enis_unmanaged(primary: &str) -> File {
    let text = format!(
        "[Match]\nDriver=ena ixgbevf vif\nProperty=!INTERFACE={primary}\n\n[Link]\nUnmanaged=yes\n"
    );
    File::new(
        "/etc/systemd/network/75-windlass-secondary-enis.network",
        text,
    )
}
