//! The names of load balancers. AWS can't list them by tag, so they are found by name first.

use windlass_plan::ResourceId;
use windlass_spec::ClusterId;

use crate::kind::Kind;

/// What one of the cluster's load balancers sends its traffic to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum LoadBalancerFor {
    Api,
    Bastions,
}

impl LoadBalancerFor {
    /// Returns the start of the load balancer's name, in plans and in AWS.
    pub fn name_prefix(self) -> &'static str {
        match self {
            Self::Api => "api",
            Self::Bastions => "bastion",
        }
    }

    pub fn id(self, is_internal: bool) -> ResourceId {
        Kind::LoadBalancer.id(with_scheme(self.name_prefix(), is_internal))
    }

    /// Returns whether `id` is this load balancer, with either scheme: internal or internet-facing.
    pub fn has_id(self, id: &ResourceId) -> bool {
        *id == self.id(true) || *id == self.id(false)
    }
}

/// Returns the name of a load balancer or target group for a scheme. A load balancer can't change
/// its scheme, and a target group serves only one load balancer, so each scheme has its own names.
pub(crate) fn with_scheme(name: &str, is_internal: bool) -> String {
    if is_internal {
        format!("{name}-int")
    } else {
        name.to_owned()
    }
}

/// Returns the end of the name of each load balancer and target group. It only narrows down whose
/// tags are worth reading, and does not prove ownership.
pub(crate) fn load_balancer_suffix(cluster: &ClusterId) -> String {
    format!("-{:.6}", cluster.as_str())
}
