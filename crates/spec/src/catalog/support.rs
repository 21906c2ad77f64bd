//! How long a minor or an image gets fixes.

use std::fmt;

use jiff::ToSpan;
use jiff::civil::Date;
use serde::Serialize;

use crate::cluster::Cloud;
use crate::names::KubernetesVersion;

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

pub fn end_of_life_warnings(version: &KubernetesVersion, cloud: Cloud, today: Date) -> Vec<String> {
    let of_minor = super::minor(version).ok().and_then(|super::Minor { minor, end_of_life, .. }| {
        match Support::on(today, *end_of_life) {
            Support::Supported => None,
            Support::EndingSoon => Some(format!("Kubernetes 1.{minor} gets no fixes after {end_of_life}")),
            Support::Ended => Some(format!("Kubernetes 1.{minor} has had no fixes since {end_of_life}")),
        }
    });
    let image = super::images().iter().find(|image| image.cloud == cloud).filter(|image| image.end_of_life < today);
    let of_image = image.map(|image| format!("the image {} has had no fixes since {}", image.name, image.end_of_life));
    of_minor.into_iter().chain(of_image).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minor_warns_ahead_of_its_end_and_an_image_after_it() {
        let on = |day: &str| end_of_life_warnings(&"1.35.0".parse().unwrap(), Cloud::Local, day.parse().unwrap());
        assert_eq!(on("2026-11-29"), [""; 0]);
        assert_eq!(on("2026-11-30"), ["Kubernetes 1.35 gets no fixes after 2027-02-28"]);
        assert_eq!(on("2028-08-09"), ["Kubernetes 1.35 has had no fixes since 2027-02-28"]);
        assert_eq!(on("2028-08-10")[1], "the image debian-13 has had no fixes since 2028-08-09");
    }
}
