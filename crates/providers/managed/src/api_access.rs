//! The ranges that may reach the API, and the changes to them that would lock somebody out.
//! Everything here is pure.

use anyhow::{Result, ensure};
use ipnet::Ipv4Net;
use windlass_hint::hinted;
use windlass_plan::{Observed, ResourceKind};

use crate::inputs::{Inputs, MAIN};

impl Inputs<'_> {
    /// Returns the ranges that may reach the existing cluster's API. The list is empty if the API
    /// has no such restriction, or if the cluster is not known to exist.
    fn present_api_ranges(&self) -> Vec<Ipv4Net> {
        let ranges = (self.schema.api_ranges)(self.attribute(self.schema.kind, MAIN));
        ranges
            .into_iter()
            .filter_map(|range| range.as_str()?.parse().ok())
            .collect()
    }

    /// Returns the ranges that the module should allow, or `None` if it needs no list. The
    /// Terraform providers of GKE and AKS don't lift a restriction that is merely left out, so a
    /// cluster that has had one gets the range of all addresses.
    pub fn api_ranges(&self) -> Option<Vec<Ipv4Net>> {
        if !self.managed.api_access.is_empty() {
            return Some(self.managed.api_access.clone());
        }
        (!self.present_api_ranges().is_empty()).then(|| vec![Ipv4Net::default()])
    }

    /// Whether an address that may reach the API now would lose that access with the manifest's
    /// ranges.
    pub fn narrows_api_access(&self) -> bool {
        let wanted = &self.managed.api_access;
        let present = self.present_api_ranges();
        let stays = |range: &Ipv4Net| wanted.iter().any(|outer| outer.contains(range));
        !wanted.is_empty() && (present.is_empty() || !present.iter().all(stays))
    }

    /// Fails if one apply would both narrow the API's ranges and drain a pool. Windlass can't know
    /// from which address the cloud sees this command, so any narrower list may lock it out.
    pub fn refuse_lockout_before_drain(&self, observed: &[Observed]) -> Result<()> {
        let drains = observed
            .iter()
            .any(|resource| resource.id.kind == ResourceKind::PoolNodes);
        ensure!(
            !drains || !self.narrows_api_access(),
            hinted(
                "nothing was changed, because narrowing spec.kubernetesApiAccess could lock this \
                 command out before it has drained the old pools",
                format!(
                    "revert that field with `windlass edit cluster --name {}`, apply the other \
                     changes, and then narrow it",
                    self.cluster.name
                )
            )
        );
        Ok(())
    }
}
