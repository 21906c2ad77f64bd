//! The OIDC issuer of service accounts' tokens, whose URL is the public address of an S3 bucket.
//!
//! The address has the bucket's region, which only S3 knows. A plan asks once, and the lockfile keeps the answer.

use serde_json::Value;

use super::{Aws, partition_of};
use crate::group::Group;
use crate::location::{CloudLocation, IssuerLocation};

/// The flags of the API server that have the issuer's URL.
const FLAGS: [&str; 3] = [
    "service-account-issuer",
    "service-account-jwks-uri",
    "api-audiences",
];

/// Where anybody can read the keys that service accounts' tokens are signed with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Issuer {
    /// The store, as `s3://BUCKET/PATH`.
    pub store: String,
    /// The region that `url` names. It is the cluster's until the bucket has been located.
    pub region: String,
    pub url: String,
    pub has_provider: bool,
}

impl Issuer {
    pub(crate) fn new(store: String, has_provider: bool, location: &CloudLocation) -> Self {
        let located = location
            .issuer
            .as_ref()
            .filter(|known| known.store == store);
        let region = located
            .map_or(&location.region, |known| &known.region)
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

impl Aws {
    pub(crate) fn unlocated_issuer(&self) -> Option<&Issuer> {
        self.issuer
            .as_ref()
            .filter(|_| self.location.issuer.is_none())
    }

    /// Gives the issuer its URL in `region`, also in the flags of the API servers of `groups`.
    pub(crate) fn locate_issuer(&mut self, region: String, groups: &mut [Group]) {
        let Some(assumed) = self.issuer.take() else {
            return;
        };
        self.location.issuer = Some(IssuerLocation {
            store: assumed.store.clone(),
            region,
        });
        let located = Issuer::new(assumed.store, assumed.has_provider, &self.location);
        let servers = groups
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
        self.issuer = Some(located);
    }
}
