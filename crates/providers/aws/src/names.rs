//! The names of load balancers. They can't be listed by tag, so they are found by name first.

use windlass_spec::ClusterId;

/// The name of the API's load balancer starts with this.
pub(crate) const API: &str = "api";
/// The name of the bastions' load balancer starts with this.
pub(crate) const BASTION: &str = "bastion";

/// The end of the name of each load balancer and target group. It only says whose tags are worth
/// reading, and proves nothing.
pub(crate) fn load_balancer_suffix(cluster: &ClusterId) -> String {
    format!("-{:.6}", cluster.as_str())
}
