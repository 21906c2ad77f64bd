//! What a cluster needs of its Google Cloud project, according to its manifest.

use windlass_spec::{CloudLocation, ClusterId, ClusterName, ZoneSize};

/// An API that only some clusters need. `Container` is that of GKE.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GoogleApi {
    Iam,
    Dns,
    Container,
}

/// What a cluster needs of its project.
pub struct ProjectNeeds<'a> {
    pub name: &'a ClusterName,
    /// The cluster's unique id. The instances and disks that are labelled with it are already part
    /// of the quotas' usage.
    pub id: &'a ClusterId,
    pub location: &'a CloudLocation,
    /// The APIs that must be enabled, besides Compute Engine and Resource Manager.
    pub apis: Vec<GoogleApi>,
    /// The permissions that the operator needs on the project.
    pub permissions: Vec<&'a str>,
    pub machines: Vec<MachineNeeds<'a>>,
    /// The type and the size in GiB of each disk that is not a boot disk.
    pub disks: Vec<(&'a str, u64)>,
}

/// The machines of one instance group.
pub struct MachineNeeds<'a> {
    pub group: &'a str,
    pub machine_type: &'a str,
    pub zone_sizes: Vec<ZoneSize>,
    pub disk_type: &'a str,
    /// The size of the boot disk, in GiB.
    pub disk_size: u32,
    pub is_spot: bool,
    pub has_external_address: bool,
}
