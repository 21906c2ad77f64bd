//! Warns when a Kubernetes minor or a machine image nears or passes its end of life.

use std::fmt;

use jiff::ToSpan;
use jiff::civil::Date;
use serde::Serialize;

use crate::names::KubernetesVersion;
use crate::platform::Platform;

/// Warnings start this long before the end of life, which is about how long it takes to plan,
/// rehearse and schedule an upgrade.
const NOTICE_DAYS: i32 = 90;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Support {
    Supported,
    EndingSoon,
    Ended,
}

impl Support {
    /// The state of support on the date `today`, for something whose support lasts until
    /// `end_of_life`.
    pub fn on(today: Date, end_of_life: Date) -> Self {
        match end_of_life {
            end if end < today => Self::Ended,
            end if end <= today.saturating_add(NOTICE_DAYS.days()) => Self::EndingSoon,
            _ => Self::Supported,
        }
    }
}

impl fmt::Display for Support {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Returns a warning for the Kubernetes version, and for each image, whose support ends soon or has
/// ended.
///
/// `images` has the cloud's names for the images that the groups run. If it is empty, the
/// platform's default image is checked.
pub fn end_of_life_warnings(
    version: &KubernetesVersion,
    platform: Platform,
    images: &[&str],
    today: Date,
) -> Vec<String> {
    let mut warnings = Vec::from_iter(version_warning(version, platform, today));
    let known_images = super::images()
        .iter()
        .filter(|image| image.platform == platform);
    for (index, image) in known_images.enumerate() {
        let is_in_use = if images.is_empty() {
            index == 0
        } else {
            images.iter().any(|name| is_build_of(name, image))
        };
        if is_in_use {
            let subject = format!("the image {}", image.name);
            warnings.extend(end_of_life_warning(&subject, image.end_of_life, today));
        }
    }
    warnings
}

/// Returns a warning if support for the version's minor ends soon or has ended. On a managed
/// service, the service's support dates apply instead of the Kubernetes project's.
fn version_warning(version: &KubernetesVersion, platform: Platform, today: Date) -> Option<String> {
    let minor = version.minor();
    let Some(offer) = super::offer(platform, minor) else {
        let end_of_life = super::minor(version).ok()?.end_of_life;
        return end_of_life_warning(&format!("Kubernetes 1.{minor}"), end_of_life, today);
    };
    let verb = match Support::on(today, offer.until) {
        Support::Supported => return None,
        Support::EndingSoon => "ends",
        Support::Ended => "ended",
    };
    Some(format!(
        "standard support for Kubernetes 1.{minor} on {} {verb} on {}",
        platform.traits().title,
        offer.until
    ))
}

fn end_of_life_warning(subject: &str, end_of_life: Date, today: Date) -> Option<String> {
    let verb = match Support::on(today, end_of_life) {
        Support::Supported => return None,
        Support::EndingSoon => "reaches",
        Support::Ended => "reached",
    };
    Some(format!("{subject} {verb} end of life on {end_of_life}"))
}

/// Whether the cloud's image `name` is a build of the catalog's `image`. The name of every build
/// contains its release, as `cos-arm64-121-18867-652-12` contains `cos-121` once `-arm64` is
/// removed.
fn is_build_of(name: &str, image: &super::Image) -> bool {
    let release = format!("/{}-", image.name.replace('.', ""));
    name.replace("-arm64", "").contains(&release)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_start_90_days_before_the_end_of_life() {
        let on = |day: &str| {
            end_of_life_warnings(
                &"1.35.0".parse().unwrap(),
                Platform::Local,
                &[],
                day.parse().unwrap(),
            )
        };
        assert_eq!(on("2026-11-29"), [""; 0]);
        assert_eq!(
            on("2026-11-30"),
            ["Kubernetes 1.35 reaches end of life on 2027-02-28"]
        );
        assert_eq!(
            on("2028-05-01"),
            ["Kubernetes 1.35 reached end of life on 2027-02-28"]
        );
        assert_eq!(
            on("2028-08-10")[1],
            "the image debian-13 reached end of life on 2028-08-09"
        );
        let of = |platform, images| {
            end_of_life_warnings(
                &"1.36.0".parse().unwrap(),
                platform,
                images,
                "2027-03-02".parse().unwrap(),
            )
        };
        assert_eq!(
            of(Platform::Gce, &["cos-cloud/cos-arm64-121-1-2"]),
            ["the image cos-121 reached end of life on 2027-03-01"]
        );
        assert_eq!(
            of(Platform::Gce, &["cos-cloud/family/cos-129-lts"]),
            [""; 0]
        );
    }
}
