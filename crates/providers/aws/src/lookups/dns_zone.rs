//! Finds the Route 53 zone that holds the cluster's DNS records.

use anyhow::{Result, bail, ensure};
use windlass_hint::hinted;
use windlass_spec::aws::DnsZone;

use crate::api::cluster::{ClusterClient, HostedZone};

/// Returns whether the manifest names the zone by its Route 53 id instead of by a domain.
pub(crate) fn is_zone_id(zone: &DnsZone) -> bool {
    !zone.name.contains('.') && zone.name.starts_with('Z')
}

/// Returns the cluster's zone, or `None` for a cluster without DNS records. The zone is looked up
/// once for each command.
pub(crate) async fn hosted_zone(client: &ClusterClient) -> Result<Option<&HostedZone>> {
    let Some(wanted) = &client.location.dns else {
        return Ok(None);
    };
    client
        .zone
        .get_or_try_init(|| find(client, wanted))
        .await
        .map(Some)
}

/// Returns the zone with the wanted id, or else the zone with the longest domain that the wanted
/// name ends in.
async fn find(client: &ClusterClient, wanted: &DnsZone) -> Result<HostedZone> {
    let mut matching = Vec::new();
    for zone in all!(client.api.dns.list_hosted_zones())? {
        let is_private = zone.config().is_some_and(|config| config.private_zone);
        let id = zone.id().trim_start_matches("/hostedzone/");
        let name = zone.name().trim_end_matches('.');
        let has_name = format!(".{}", wanted.name).ends_with(&format!(".{name}"));
        if id == wanted.name || (is_private == wanted.is_private && has_name) {
            matching.push(HostedZone {
                id: id.into(),
                name: name.into(),
            });
        }
    }
    matching.sort_by_key(|zone| zone.name.len());
    let Some(zone) = matching.pop() else {
        let visibility = if wanted.is_private {
            "private"
        } else {
            "public"
        };
        bail!(hinted(
            format!("Route 53 has no {visibility} zone for {}", wanted.name),
            "create the zone, set spec.dnsZone, or set spec.topology.dns.type to None"
        ));
    };
    let count = 1 + matching
        .iter()
        .filter(|other| other.name == zone.name)
        .count();
    ensure!(
        count == 1,
        hinted(
            format!("Route 53 has {count} zones named {}", zone.name),
            "set spec.dnsZone to the id of the right one"
        )
    );
    Ok(zone)
}
