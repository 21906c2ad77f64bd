//! Settings of machines that several providers have, each in its own section.

use crate::asset::Architecture;
use crate::cluster::{Cluster, Download};

impl Cluster {
    /// The agent that `spec.assets.agents` names for an architecture.
    pub fn pinned_agent(&self, architecture: Architecture) -> Option<&Download> {
        let on_aws = self.aws.iter().map(|aws| &aws.agents);
        let on_gce = self.gce.iter().map(|gce| &gce.agents);
        let on_hosts = self.metal.iter().map(|metal| &metal.agents);
        on_aws
            .chain(on_gce)
            .chain(on_hosts)
            .find_map(|agents| agents.get(&architecture))
    }

    /// The image that a group's machines boot on a cloud, by the cloud's name for it.
    pub fn image_of(&self, group: &str) -> Option<&str> {
        let on_aws = self
            .aws
            .iter()
            .flat_map(|aws| &aws.groups)
            .map(|fleet| (&fleet.name, &fleet.image));
        let on_gce = self
            .gce
            .iter()
            .flat_map(|gce| &gce.groups)
            .map(|fleet| (&fleet.name, &fleet.image));
        on_aws
            .chain(on_gce)
            .find(|(name, _)| *name == group)
            .map(|(_, image)| image.as_str())
    }
}
