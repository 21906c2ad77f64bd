//! The Kubernetes minors that EKS, GKE and AKS offer, and how long they support each one.

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::platform::Platform;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Offers {
    /// The date on which this list was last updated.
    pub as_of: Date,
    pub source: String,
    pub minors: Vec<Offer>,
}

/// One Kubernetes minor on one managed service.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Offer {
    #[serde(rename = "cloud")]
    pub platform: Platform,
    #[serde(skip_serializing)]
    pub minor: u32,
    /// The last day of standard support.
    pub until: Date,
    /// The end of extended support, which costs more.
    pub extended_until: Option<Date>,
}

pub fn offers() -> &'static Offers {
    &super::CATALOG.offers
}

/// The support dates of Kubernetes 1.`minor` on a managed service. It is `None` if the service does
/// not offer that minor, or if `platform` is not a managed service.
pub fn offer(platform: Platform, minor: u32) -> Option<&'static Offer> {
    offers()
        .minors
        .iter()
        .find(|offer| offer.platform == platform && offer.minor == minor)
}

/// The minor that `kubernetesVersion: portable` selects. It is one below the newest minor that
/// every managed service offers.
pub fn portable_minor() -> u32 {
    let is_everywhere =
        |minor: &u32| Platform::managed().all(|platform| offer(platform, *minor).is_some());
    offers()
        .minors
        .iter()
        .map(|offer| offer.minor)
        .filter(is_everywhere)
        .max()
        .unwrap_or_default()
        .saturating_sub(1)
}
