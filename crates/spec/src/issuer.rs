//! The OIDC issuer of service accounts' tokens, whose URL is the public address of an S3 bucket.
//!
//! The address has the bucket's region, which only S3 knows. A plan asks once, and the lock keeps the answer.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::cluster::Cluster;
use crate::partition::partition_of;
use crate::place::Place;

/// The flags of the API server that have the issuer's URL.
const FLAGS: [&str; 3] = [
    "service-account-issuer",
    "service-account-jwks-uri",
    "api-audiences",
];

/// Where anybody can read the keys that service accounts' tokens are signed with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Issuer {
    /// `s3://BUCKET/PATH`.
    pub store: String,
    /// The region that `url` names. It is the cluster's until the bucket has been located.
    pub region: String,
    pub url: String,
    pub has_provider: bool,
}

/// The region that the issuer's URL names for as long as the manifest names this store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IssuerLocation {
    pub store: String,
    pub region: String,
}

impl Issuer {
    pub(crate) fn new(store: String, has_provider: bool, place: &Place) -> Self {
        let located = place
            .issuer
            .as_ref()
            .filter(|location| location.store == store);
        let region = located
            .map_or(&place.region, |location| &location.region)
            .clone();
        let (bucket, path) = split(&store);
        let domain = partition_of(&region).1;
        // The certificate of S3 covers no bucket with a dot in its name.
        let url = if bucket.contains('.') {
            format!("https://s3.{region}.{domain}/{bucket}{path}")
        } else {
            format!("https://{bucket}.s3.{region}.{domain}{path}")
        };
        Self {
            store,
            region,
            url,
            has_provider,
        }
    }

    pub fn bucket(&self) -> &str {
        split(&self.store).0
    }
}

/// The bucket, and the path with its leading slash.
fn split(store: &str) -> (&str, &str) {
    let rest = store.trim_start_matches("s3://");
    rest.split_at(rest.find('/').unwrap_or(rest.len()))
}

impl Cluster {
    /// The cluster's issuer, if the lock does not have its region yet.
    pub fn unlocated_issuer(&self) -> Option<&Issuer> {
        self.aws
            .as_ref()
            .filter(|aws| aws.place.issuer.is_none())?
            .issuer
            .as_ref()
    }

    /// Makes the cluster what it would be with this region of the issuer in its lock.
    pub fn locate_issuer(&mut self, region: String) {
        let Some(aws) = &mut self.aws else { return };
        let Some(assumed) = aws.issuer.take() else {
            return;
        };
        aws.place.issuer = Some(IssuerLocation {
            store: assumed.store.clone(),
            region,
        });
        let located = Issuer::new(assumed.store, assumed.has_provider, &aws.place);
        let servers = self
            .groups
            .iter_mut()
            .filter_map(|group| group.settings.components.get_mut("kube-apiserver"));
        for (flag, value) in servers.flat_map(|server| &mut server.flags) {
            // Wherever a flag has the issuer, that comes first.
            let first = match value {
                Value::Array(items) => items.first_mut(),
                single => Some(single),
            };
            if FLAGS.contains(&flag.as_str())
                && let Some(Value::String(text)) = first
                && text.starts_with(&assumed.url)
            {
                text.replace_range(..assumed.url.len(), &located.url);
            }
        }
        aws.issuer = Some(located);
    }
}
