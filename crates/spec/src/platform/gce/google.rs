//! The rules of Google's cloud that GCE and GKE share.

use crate::asset::Architecture;
use crate::diagnostic::Diagnostics;
use crate::group::Role;
use crate::location::{CloudLocation, RegionalSubnet};
use crate::manifest::Field;
use crate::platform::Inputs;
use crate::platform::regional::{plain_name, subnets};

const ARM: [&str; 4] = ["t2a", "c4a", "n4a", "a4x"];

pub(crate) fn series(machine_type: &str) -> &str {
    machine_type.split('-').next().unwrap_or_default()
}

pub(crate) fn architecture_of(machine_type: &str) -> Architecture {
    if ARM.contains(&series(machine_type)) {
        Architecture::Arm64
    } else {
        Architecture::Amd64
    }
}

/// Reads the project, any shared network, and the subnets.
pub(crate) fn resolve_location(
    inputs: &Inputs,
    found: &mut Diagnostics,
) -> (CloudLocation, Vec<RegionalSubnet>) {
    let spec = inputs.root.get("spec");
    let mut location = inputs.running.cloned().unwrap_or_default();
    inputs
        .root
        .get("metadata.name")
        .parse_with(found, |name| plain_name(&name.replace('.', "-"), 253));
    location.project = spec
        .get("project")
        .required(found)
        .parse_with(found, |text| plain_name(text, 30))
        .unwrap_or_default();
    let network = |text: &str| {
        text.splitn(2, '/')
            .try_for_each(|part| plain_name(part, 63).map(drop))
            .map(|()| text.to_owned())
    };
    location.network_id = spec
        .get("networkID")
        .word()
        .and(spec.get("networkID").parse_with(found, network));
    let subnets = subnets(inputs, &mut location, found);
    inputs.keep_location(&location, "project", found);
    (location, subnets)
}

/// Every region of Google's has the zones `b` and `c`.
pub(crate) fn zones_of(
    list: &Field,
    role: Role,
    region: &str,
    found: &mut Diagnostics,
) -> Vec<String> {
    let mut zones = Vec::new();
    for (item, zone) in list
        .items()
        .iter()
        .filter_map(|item| Some((item, item.text()?)))
    {
        if !region.is_empty()
            && zone
                .rsplit_once('-')
                .is_none_or(|(prefix, letter)| prefix != region || plain_name(letter, 4).is_err())
        {
            item.invalid(found, format!("{zone:?} is no zone of {region}"));
        } else if zones.contains(&zone) {
            item.invalid(found, "this zone is listed twice");
        }
        zones.push(zone);
    }
    if zones.is_empty() {
        zones.extend(
            ["b", "c"]
                .iter()
                .take(if role == Role::Node { 2 } else { 1 })
                .map(|letter| format!("{region}-{letter}")),
        );
    }
    zones
}

/// Google's labels are in small letters, which the providers see to.
pub(crate) fn check_labels(labels: &Field, found: &mut Diagnostics) {
    let fits = |text: &str| {
        text.len() <= 63
            && text
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    for (key, value) in labels.entries() {
        if !fits(key)
            || !key.starts_with(char::is_alphabetic)
            || !fits(&value.text().unwrap_or_default())
        {
            value.invalid(
                found,
                "a label's key starts with a letter, and it and its value have at most 63 letters, digits, '-' and '_'",
            );
        } else if ["windlass-", "k8s-io-"]
            .iter()
            .any(|start| key.to_lowercase().starts_with(start))
        {
            value
                .invalid(found, "this label is Windlass's own")
                .hint("remove it");
        }
    }
}
