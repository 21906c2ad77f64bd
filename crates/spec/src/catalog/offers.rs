//! The minors of the clouds' managed clusters.

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::cluster::Cloud;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Offers {
    pub as_of: Date,
    pub source: String,
    pub minors: Vec<Offer>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Offer {
    pub cloud: Cloud,
    #[serde(skip_serializing)]
    pub minor: u32,
    pub until: Date,
    /// At a higher price.
    pub extended_until: Option<Date>,
}

pub fn offers() -> &'static Offers {
    &super::CATALOG.offers
}

pub fn offer(cloud: Cloud, minor: u32) -> Option<&'static Offer> {
    offers()
        .minors
        .iter()
        .find(|own| (own.cloud, own.minor) == (cloud, minor))
}

/// One behind the newest that all offer.
pub fn portable_minor() -> u32 {
    let is_everywhere = |minor: &u32| {
        Cloud::MANAGED
            .iter()
            .all(|cloud| offer(*cloud, *minor).is_some())
    };
    offers()
        .minors
        .iter()
        .map(|own| own.minor)
        .filter(is_everywhere)
        .max()
        .unwrap_or_default()
        .saturating_sub(1)
}
