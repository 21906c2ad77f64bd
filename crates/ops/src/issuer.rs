//! Finding the region of the bucket whose address is the issuer of service accounts' tokens.

use anyhow::{Context, Result};
use windlass_spec::Cluster;
use windlass_state::documents;

use crate::session::Session;
use crate::staleness::Configs;

impl Session {
    pub(crate) async fn locate_issuer(&self, cluster: &mut Cluster) -> Result<()> {
        // A cluster whose state is not in S3 can't be applied yet, and planning it must need no network.
        let Some(issuer) = cluster
            .unlocated_issuer()
            .filter(|_| self.store.to_string().starts_with("s3://"))
        else {
            return Ok(());
        };
        // Another URL would make every token invalid, so one that is in use stays, even if it names the wrong region.
        let region = if self.is_signing_as(&issuer.url).await? {
            issuer.region.clone()
        } else {
            let bucket = issuer.bucket();
            let found =
                windlass_state::s3_bucket_region(bucket, &issuer.region, self.store.access()).await;
            found.context("spec.serviceAccountIssuerDiscovery.discoveryStore can't be located")?.unwrap_or_else(|| {
                let region = &issuer.region;
                self.ui.warn(&format!(
                    "warning: the bucket {bucket} of discoveryStore does not exist, so the issuer's URL expects it in {region}\n\
                     hint: make it with `aws s3 mb s3://{bucket} --region {region}`"
                ));
                region.clone()
            })
        };
        cluster.locate_issuer(region);
        Ok(())
    }

    /// Whether the API server of any control plane is configured with this issuer.
    async fn is_signing_as(&self, url: &str) -> Result<bool> {
        let state = self.state();
        let Some(publication) = documents::published(&state).await? else {
            return Ok(false);
        };
        let configs = Configs::new(state).of_pins(&publication).await?;
        let mut servers = configs
            .iter()
            .filter_map(|config| config.settings.components.get("kube-apiserver"));
        Ok(servers.any(|server| {
            server
                .flag_values()
                .contains(&("service-account-issuer", url.to_owned()))
        }))
    }
}
