//! Releases and assets, for people.

use windlass_ops::{ListedAddon, ListedAsset};

use super::{or_dash, table};

pub fn addons(listed: &[ListedAddon]) -> String {
    let row = |own: &ListedAddon| {
        let pods = own
            .pods
            .map(|pods| format!("{}/{}", pods.ready, pods.wanted));
        [
            own.name.clone(),
            own.namespace.clone(),
            or_dash(own.version.as_ref()),
            or_dash(own.state),
            or_dash(pods),
            own.chart.clone(),
        ]
    };
    let messages = listed
        .iter()
        .filter_map(|own| Some(format!("\n{}: {}\n", own.name, own.message.as_ref()?)));
    table(
        ["NAME", "NAMESPACE", "VERSION", "STATE", "PODS", "CHART"],
        listed.iter().map(row),
    ) + &messages.collect::<String>()
}

pub fn assets(listed: &[ListedAsset]) -> String {
    let row = |own: &ListedAsset| {
        let outcome = own
            .error
            .as_ref()
            .map(|_| "FAILED")
            .or(own.outcome)
            .unwrap_or_default();
        [
            own.kind.into(),
            own.source.clone(),
            or_dash(own.mirror.as_ref()),
            outcome.into(),
        ]
    };
    table(["TYPE", "SOURCE", "MIRROR", ""], listed.iter().map(row))
}
