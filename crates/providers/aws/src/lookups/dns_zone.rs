//! Finds the Route 53 zone that holds the cluster's DNS records.

use anyhow::{Result, bail, ensure};
use windlass_spec::aws::DnsZone;

use crate::api::cluster::{ClusterClient, HostedZone};

pub(crate) fn is_zone_id(zone: &DnsZone) -> bool {
    !zone.name.contains('.') && zone.name.starts_with('Z')
}

/// Returns `None` for a cluster without DNS records. The zone is looked up once for each command.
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

/// Takes the zone with the wanted id, or else the one with the longest domain that the name ends
/// in.
async fn find(client: &ClusterClient, wanted: &DnsZone) -> Result<HostedZone> {
    let mut fitting = Vec::new();
    for zone in all!(client.api.dns.list_hosted_zones())? {
        let is_private = zone.config().is_some_and(|config| config.private_zone);
        let id = zone.id().trim_start_matches("/hostedzone/");
        let name = zone.name().trim_end_matches('.');
        let has_name = format!(".{}", wanted.name).ends_with(&format!(".{name}"));
        if id == wanted.name || (is_private == wanted.is_private && has_name) {
            fitting.push(HostedZone {
                id: id.into(),
                name: name.into(),
            });
        }
    }
    fitting.sort_by_key(|zone| zone.name.len());
    let Some(zone) = fitting.pop() else {
        let visibility = if wanted.is_private {
            "private"
        } else {
            "public"
        };
        bail!(
            "Route 53 has no {visibility} zone for {}\nhint: make it, set spec.dnsZone, or set spec.topology.dns.type to None",
            wanted.name
        );
    };
    let count = 1 + fitting
        .iter()
        .filter(|other| other.name == zone.name)
        .count();
    ensure!(
        count == 1,
        "Route 53 has {count} zones named {}\nhint: put the id of one into spec.dnsZone",
        zone.name
    );
    Ok(zone)
}
