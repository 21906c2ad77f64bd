//! The partitions of AWS. Each has its own accounts, ARNs and host names.

use crate::location::CloudLocation;

/// Each entry has the prefix of a partition's region names, its name in ARNs, and the DNS suffix of
/// its endpoints.
const PARTITIONS: [(&str, &str, &str); 7] = [
    ("cn-", "aws-cn", "amazonaws.com.cn"),
    ("us-gov-", "aws-us-gov", "amazonaws.com"),
    ("eusc-", "aws-eusc", "amazonaws.eu"),
    ("us-iso-", "aws-iso", "c2s.ic.gov"),
    ("us-isob-", "aws-iso-b", "sc2s.sgov.gov"),
    ("eu-isoe-", "aws-iso-e", "cloud.adc-e.uk"),
    ("us-isof-", "aws-iso-f", "csp.hci.ic.gov"),
];

/// The name of a region's partition as ARNs have it, and the DNS suffix of the region's endpoints.
pub fn partition_of(region: &str) -> (&'static str, &'static str) {
    let partition = PARTITIONS
        .iter()
        .find(|(prefix, ..)| region.starts_with(prefix));
    partition.map_or(("aws", "amazonaws.com"), |&(_, name, dns_suffix)| {
        (name, dns_suffix)
    })
}

impl CloudLocation {
    /// On AWS, the second part of an ARN, and the DNS suffix of the region's endpoints.
    pub fn partition(&self) -> (&'static str, &'static str) {
        partition_of(&self.region)
    }
}
