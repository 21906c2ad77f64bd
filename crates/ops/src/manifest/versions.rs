//! The data of `windlass get versions`: each minor version of Kubernetes, with the versions of
//! etcd, containerd and the other components that a cluster would get with it.

use anyhow::Result;
use jiff::civil::Date;
use serde::Serialize;
use windlass_spec::catalog::{self, Channel, ChannelName, Components, Support};
use windlass_spec::{Asset, AssetSettings, AssetSource, ClusterName, KubernetesVersion, Platform};

use crate::manifest::channels::read_channel;
use crate::manifest::lockfile::next_assets;
use crate::session::Session;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Versions {
    /// The cluster that `recommendations` are for. Without one, they are for new clusters on clouds
    /// and SSH hosts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
    /// The versions that are pinned in that cluster's lockfile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked: Option<LockedVersions>,
    #[serde(flatten)]
    pub recommendations: Recommendations,
    /// The recommendations for new local clusters. There are none if the list is for one cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local: Option<Recommendations>,
    /// The versions of Kubernetes that the tests boot.
    pub booted: Vec<KubernetesVersion>,
    pub images: Vec<ListedImage>,
    pub managed: Offered,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LockedVersions {
    pub kubernetes: KubernetesVersion,
    pub components: Components,
}

#[derive(Serialize)]
pub struct Recommendations {
    /// The version that a new cluster gets.
    pub default: Option<KubernetesVersion>,
    pub minors: Vec<ListedMinor>,
}

/// The minor versions that EKS, GKE and AKS offer.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Offered {
    pub as_of: Date,
    /// Where these dates were taken from.
    pub source: &'static str,
    /// The minor version that `kubernetesVersion: portable` currently means.
    pub portable: String,
    pub offers: Vec<ListedOffer>,
}

#[derive(Serialize)]
pub struct ListedOffer {
    pub minor: String,
    #[serde(flatten)]
    pub offer: &'static catalog::Offer,
    pub support: Support,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedMinor {
    pub minor: String,
    /// Whether the tests boot a patch of this minor. Otherwise it is only known from upstream's
    /// source and documents.
    pub tested: bool,
    pub recommended: Option<KubernetesVersion>,
    pub end_of_life: Date,
    pub support: Support,
    /// The components of the recommended patch release, or else of the newest one.
    pub components: Components,
}

#[derive(Serialize)]
pub struct ListedImage {
    #[serde(flatten)]
    pub image: &'static catalog::Image,
    pub support: Support,
}

impl Recommendations {
    /// `assets` gives the files of a version, or none if the cluster's source lacks it.
    fn of(channel: &Channel, assets: impl Fn(&KubernetesVersion) -> Vec<Asset>) -> Self {
        let listed = |minor: &catalog::Minor| {
            let recommended = channel.patch(minor.minor);
            ListedMinor {
                minor: format!("1.{}", minor.minor),
                tested: minor.tested,
                components: Components::of(&assets(
                    recommended.as_ref().unwrap_or(&minor.newest_patch),
                )),
                recommended,
                end_of_life: minor.end_of_life,
                support: Support::on(crate::today(), minor.end_of_life),
            }
        };
        Self {
            default: channel.default_version(),
            minors: catalog::minors().iter().map(listed).collect(),
        }
    }

    fn for_new_cluster(channel: &Channel, settings: &AssetSettings) -> Self {
        Self::of(channel, |version| {
            catalog::assets(version, settings, windlass_protocol::architecture())
                .unwrap_or_default()
        })
    }
}

impl Versions {
    pub fn for_new_clusters(channel: &ChannelName) -> Result<Self> {
        let upstream = AssetSettings {
            source: Some(AssetSource::Upstream),
            ..AssetSettings::default()
        };
        // AWS, GCE and SSH hosts all get the same.
        let production =
            Recommendations::for_new_cluster(&read_channel(channel, Platform::Aws)?, &upstream);
        let local = Recommendations::for_new_cluster(
            &read_channel(channel, Platform::Local)?,
            &AssetSettings::default(),
        );
        Ok(Self {
            local: Some(local),
            ..Self::with(production)
        })
    }

    fn with(recommendations: Recommendations) -> Self {
        let image = |image: &'static catalog::Image| ListedImage {
            image,
            support: Support::on(crate::today(), image.end_of_life),
        };
        let offer = |offer: &'static catalog::Offer| ListedOffer {
            minor: format!("1.{}", offer.minor),
            offer,
            support: Support::on(crate::today(), offer.until),
        };
        let offers = catalog::offers();
        Self {
            cluster: None,
            locked: None,
            recommendations,
            local: None,
            booted: catalog::tested_versions(),
            images: catalog::images().iter().map(image).collect(),
            managed: Offered {
                as_of: offers.as_of,
                source: &offers.source,
                portable: format!("1.{}", catalog::portable_minor()),
                offers: offers.minors.iter().map(offer).collect(),
            },
        }
    }
}

/// What this cluster would get with each minor, given its cloud, its manifest's settings and its
/// lockfile.
pub async fn versions(session: &Session) -> Result<Versions> {
    let manifest = crate::manifest::stored::manifest(session).await?;
    if manifest.platform().is_managed() {
        return Versions::for_new_clusters(&manifest.channel());
    }
    let lockfile = session.stored_lockfile().await?;
    let channel = read_channel(&manifest.channel(), manifest.platform())?;
    // The errors of a manifest often send the operator here, so they must not hide the list.
    let Ok((cluster, _)) = manifest.resolve_in(lockfile.as_ref(), Some(&channel)) else {
        return Versions::for_new_clusters(&manifest.channel());
    };
    let recommendations = match &lockfile {
        Some(lockfile) => Recommendations::of(&channel, |version| {
            next_assets(lockfile, lockfile.architecture, version, &cluster.assets)
                .unwrap_or_default()
        }),
        None => Recommendations::for_new_cluster(&channel, &cluster.assets),
    };
    let locked = lockfile.map(|lockfile| LockedVersions {
        components: Components::of(&lockfile.assets),
        kubernetes: lockfile.kubernetes_version,
    });
    Ok(Versions {
        cluster: Some(session.name.clone()),
        locked,
        ..Versions::with(recommendations)
    })
}
