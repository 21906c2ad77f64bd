//! How long a minor or an image gets fixes.

use std::fmt;

use jiff::ToSpan;
use jiff::civil::Date;
use serde::Serialize;

use crate::names::KubernetesVersion;
use crate::platform::Platform;

/// About as long as an upgrade takes to plan, rehearse and schedule.
const NOTICE_DAYS: i32 = 90;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Support {
    Supported,
    EndingSoon,
    Ended,
}

impl Support {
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

/// `images` are those that groups run, by their cloud's names. Without any, the cloud's first counts.
pub fn end_of_life_warnings(
    version: &KubernetesVersion,
    platform: Platform,
    images: &[&str],
    today: Date,
) -> Vec<String> {
    let minor = version.minor();
    let of_minor = match super::offer(platform, minor) {
        Some(offer) => match Support::on(today, offer.until) {
            Support::Supported => None,
            Support::EndingSoon => Some(format!(
                "{platform}'s standard support of Kubernetes 1.{minor} ends on {}",
                offer.until
            )),
            Support::Ended => Some(format!(
                "{platform}'s standard support of Kubernetes 1.{minor} ended on {}",
                offer.until
            )),
        },
        None => super::minor(version).ok().and_then(|entry| {
            match Support::on(today, entry.end_of_life) {
                Support::Supported => None,
                Support::EndingSoon => Some(format!(
                    "Kubernetes 1.{minor} gets no fixes after {}",
                    entry.end_of_life
                )),
                Support::Ended => Some(format!(
                    "Kubernetes 1.{minor} has had no fixes since {}",
                    entry.end_of_life
                )),
            }
        }),
    };
    // Its release is in the name of each of its builds: `cos-121` in `cos-arm64-121-18867-652-12`.
    let is_run = |(index, image): &(usize, &super::Image)| {
        let release = format!("/{}-", image.name.replace('.', ""));
        (images.is_empty() && *index == 0)
            || images
                .iter()
                .any(|name| name.replace("-arm64", "").contains(&release))
    };
    let run = super::images()
        .iter()
        .filter(|image| image.platform == platform)
        .enumerate()
        .filter(is_run);
    let of_images = run.filter_map(
        |(
            _,
            super::Image {
                name, end_of_life, ..
            },
        )| match Support::on(today, *end_of_life) {
            Support::Supported => None,
            Support::EndingSoon => Some(format!(
                "the image {name} gets no fixes after {end_of_life}"
            )),
            Support::Ended => Some(format!(
                "the image {name} has had no fixes since {end_of_life}"
            )),
        },
    );
    of_minor.into_iter().chain(of_images).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minor_and_an_image_warn_ahead_of_their_ends() {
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
            ["Kubernetes 1.35 gets no fixes after 2027-02-28"]
        );
        assert_eq!(
            on("2028-05-01"),
            ["Kubernetes 1.35 has had no fixes since 2027-02-28"]
        );
        assert_eq!(
            on("2028-08-10")[1],
            "the image debian-13 has had no fixes since 2028-08-09"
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
            ["the image cos-121 has had no fixes since 2027-03-01"]
        );
        assert_eq!(
            of(Platform::Gce, &["cos-cloud/family/cos-129-lts"]),
            [""; 0]
        );
    }
}
