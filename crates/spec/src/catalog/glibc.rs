//! Infers the glibc version of a machine image from its name. Versions are given as the minor
//! number only, so 35 means glibc 2.35.

use serde::Deserialize;

use super::CATALOG;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Distribution {
    /// The minor number of the distribution's glibc.
    minor: u32,
    /// The words in an image's name that identify the distribution.
    names: Vec<String>,
}

/// Returns the minor number of the glibc in the machine image called `name`. Returns `None` if the
/// name does not mention a distribution that the catalog knows.
pub fn glibc_of_image(name: &str) -> Option<u32> {
    let words = name
        .to_lowercase()
        .replace(|character: char| !character.is_ascii_alphanumeric(), "-");
    let words = format!("-{words}-");
    let is_named = |known: &&Distribution| {
        known
            .names
            .iter()
            .any(|name| words.contains(&format!("-{name}-")))
    };
    CATALOG.glibc.iter().find(is_named).map(|known| known.minor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_name_shows_its_glibc() {
        let cases = [
            (
                "099720109477/ubuntu/images/hvm-ssd/ubuntu-jammy-22.04-amd64-server-20260101",
                Some(35),
            ),
            (
                "ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id",
                Some(39),
            ),
            (
                "amazon/al2023-ami-2023.9.20260101.0-kernel-6.12-x86_64",
                Some(34),
            ),
            (
                "amazon/amzn2-ami-kernel-5.10-hvm-2.0.20260101.0-x86_64-gp2",
                Some(26),
            ),
            (
                "redhat/RHEL-9.6.0_HVM-20260101-x86_64-0-Hourly2-GP3",
                Some(34),
            ),
            ("debian-cloud/family/debian-12", Some(36)),
            ("cos-cloud/family/cos-arm64-125-lts", Some(37)),
            ("ami-0123456789abcdef0", None),
            ("example/golden-2024.04.01", None),
        ];
        for (name, glibc) in cases {
            assert_eq!(glibc_of_image(name), glibc, "{name}");
        }
        for source in CATALOG
            .images
            .iter()
            .filter_map(|image| image.source.as_ref())
        {
            assert!(glibc_of_image(source).is_some(), "{source}");
        }
    }
}
