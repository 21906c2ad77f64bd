//! Which glibc an image has, and which one containerd needs. A version is the minor of glibc 2.

use serde::Deserialize;

use super::{CATALOG, release_of};
use crate::asset::Origin;
use crate::cluster::Group;
use crate::lock::Lock;

/// From 2.1 on, containerd is built on Ubuntu 22.04. Its release notes name that system's glibc 2.35, but the newest
/// symbols that it uses are of 2.34, which is what RHEL 9 and Amazon Linux 2023 have.
const CONTAINERD_GLIBC: u32 = 34;
const FIRST_CONTAINERD_THAT_NEEDS_IT: (u32, u32) = (2, 1);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Distribution {
    minor: u32,
    names: Vec<String>,
}

/// `None` if the name does not show a distribution that the catalog knows.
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

/// The cause and the hint, if a machine of this group that has this glibc can't run the containerd that it would get.
pub fn containerd_glibc_fault(lock: &Lock, group: &Group, glibc: u32) -> Option<String> {
    if glibc >= CONTAINERD_GLIBC
        || group.settings.containerd.skip_install
        || group.settings.containerd.is_of_image
    {
        return None;
    }
    let architecture = group.architecture.unwrap_or(lock.architecture);
    let asset = lock
        .assets_for(architecture)
        .iter()
        .find(|asset| asset.name == "containerd")?;
    let version =
        release_of(asset).filter(|version| version.line() >= FIRST_CONTAINERD_THAT_NEEDS_IT)?;
    let Origin::Release { url, .. } = &asset.origin else {
        return None;
    };
    let url = url.replace(
        &format!("/containerd-{version}-linux"),
        &format!("/containerd-static-{version}-linux"),
    );
    let key = architecture.field_suffix();
    Some(format!(
        "containerd {version} needs glibc 2.{CONTAINERD_GLIBC}, and the system has 2.{glibc}\n\
         hint: use a newer system, or containerd's static build: set spec.containerd.packages.url{key} to {url} \
         and hash{key} to the checksum in {url}.sha256sum"
    ))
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
