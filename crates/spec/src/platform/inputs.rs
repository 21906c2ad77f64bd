//! What a platform's resolver is given, and the checks that the clouds' resolvers share.

use super::Platform;
use crate::asset::Architecture;
use crate::diagnostic::Diagnostics;
use crate::location::CloudLocation;
use crate::manifest::readers::refuse_change;
use crate::manifest::{Field, Manifest};
use crate::names::ClusterName;
use crate::network::Network;

/// What is known of a cluster before its platform's fields are read.
pub(crate) struct Inputs<'a> {
    pub manifest: &'a Manifest,
    /// The cluster's name. It is `None` if the name is not valid.
    pub name: Option<&'a ClusterName>,
    /// The whole `Cluster` document.
    pub root: &'a Field<'a>,
    pub network: &'a Network,
    /// The sum of the groups' `maxSize`.
    pub max_nodes: u32,
    pub ssh_keys: &'a [String],
    /// Whether the cluster has never been applied.
    pub is_new: bool,
    /// Where the existing cluster is in its cloud, as its lockfile records. It is `None` for a new
    /// cluster, and outside the clouds.
    pub running: Option<&'a CloudLocation>,
}

impl Inputs<'_> {
    /// Reports a move to another project, region or network. `project` is the path of the field
    /// that names the project.
    pub(super) fn refuse_move(
        &self,
        location: &CloudLocation,
        project: &str,
        diagnostics: &mut Diagnostics,
    ) {
        let Some(running) = self.running else { return };
        let spec = self.root.get("spec");
        let network = |location: &CloudLocation| {
            location
                .network_id
                .clone()
                .unwrap_or("a network of its own".into())
        };
        refuse_change(
            &spec.get(project),
            &location.project,
            &running.project,
            diagnostics,
        );
        refuse_change(
            &spec.get("subnets"),
            &location.region,
            &running.region,
            diagnostics,
        );
        refuse_change(
            &spec.get("networkID"),
            &network(location),
            &network(running),
            diagnostics,
        );
    }
}

/// Returns the cloud's name for the machine image `name`. It reports `field` if the image is for
/// another architecture than the machine type.
pub(super) fn resolve_image(
    field: &Field,
    name: &str,
    platform: Platform,
    machine_type: &str,
    architecture: Architecture,
    diagnostics: &mut Diagnostics,
) -> String {
    let image = crate::catalog::image_for(name, platform, architecture);
    let others: &[&str] = if architecture == Architecture::Arm64 {
        &["amd64", "x86_64"]
    } else {
        &["arm64", "aarch64"]
    };
    if let Some(other) = others.iter().find(|other| image.contains(**other)) {
        field
            .invalid(
                diagnostics,
                format!("the image is for {other}, and {machine_type} is {architecture}"),
            )
            .hint("remove it, to get the default image for the machine type's architecture");
    }
    image
}
