//! The tables of `get addons` and `get assets`.

use windlass_ops::addons::ListedAddon;
use windlass_ops::assets::ListedAsset;

use super::text::{or_dash, table};

pub fn addons(listed: &[ListedAddon]) -> String {
    let row = |addon: &ListedAddon| {
        let pods = addon
            .pods
            .map(|pods| format!("{}/{}", pods.ready, pods.wanted));
        [
            addon.name.clone(),
            addon.namespace.clone(),
            or_dash(addon.version.as_ref()),
            or_dash(addon.state),
            or_dash(pods),
            addon.chart.clone(),
        ]
    };
    let messages = listed
        .iter()
        .filter_map(|addon| Some(format!("\n{}: {}\n", addon.name, addon.message.as_ref()?)));
    table(
        ["NAME", "NAMESPACE", "VERSION", "STATE", "PODS", "CHART"],
        listed.iter().map(row),
    ) + &messages.collect::<String>()
}

pub fn assets(listed: &[ListedAsset]) -> String {
    let row = |asset: &ListedAsset| {
        let outcome = asset
            .error
            .as_ref()
            .map(|_| "FAILED")
            .or(asset.outcome)
            .unwrap_or_default();
        [
            asset.kind.into(),
            asset.source.clone(),
            or_dash(asset.mirror.as_ref()),
            outcome.into(),
        ]
    };
    table(["TYPE", "SOURCE", "MIRROR", ""], listed.iter().map(row))
}
