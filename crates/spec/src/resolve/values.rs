//! Reports values with which a component would refuse to start, before they reach a node.

use crate::diagnostic::Diagnostics;
use crate::fields::{Type, parse_duration};
use crate::manifest::Field;

const CHOICES: [(&str, &str); 5] = [
    ("cpuManagerPolicy", "none, static"),
    (
        "topologyManagerPolicy",
        "none, best-effort, restricted, single-numa-node",
    ),
    ("memorySwapBehavior", "NoSwap, LimitedSwap"),
    ("proxyMode", "iptables, ipvs, nftables"),
    (
        "tlsMinVersion",
        "VersionTLS10, VersionTLS11, VersionTLS12, VersionTLS13",
    ),
];

/// Checks the section of any component. Fields that the component does not have are simply absent.
pub(super) fn check(section: &Field, diagnostics: &mut Diagnostics) {
    for (name, choices) in CHOICES {
        let field = section.get(name);
        if let Some(word) = field
            .nonempty_text()
            .filter(|word| !choices.split(", ").any(|choice| choice == word))
        {
            field.invalid_with(
                diagnostics,
                format!("{word:?} is not a valid value"),
                &format!("use one of {choices}"),
            );
        }
    }
    for field in
        ["imageGCHighThresholdPercent", "imageGCLowThresholdPercent"].map(|name| section.get(name))
    {
        if field.count().is_some_and(|percent| percent > 100) {
            field.invalid(diagnostics, "a percentage must be at most 100");
        }
    }
    for field in ["evictionHard", "evictionSoft"].map(|name| section.get(name)) {
        let is_threshold = |text: &str| {
            text.split_once('<')
                .is_some_and(|(_, amount)| Type::Amount.read(&amount.trim().into()).is_some())
        };
        if field
            .nonempty_text()
            .is_some_and(|text| !text.split_terminator(',').all(is_threshold))
        {
            let hint = "write it like memory.available<100Mi,nodefs.available<10%";
            field.invalid_with(diagnostics, "this is not a list of thresholds", hint);
        }
    }
    for (_, field) in ["kubeReserved", "systemReserved"]
        .iter()
        .flat_map(|name| section.get(name).entries())
    {
        if field.is_set() && field.read(Type::Number).is_none() {
            field.invalid_with(
                diagnostics,
                "this is not an amount",
                "write it like 100m or 1Gi",
            );
        }
    }
    let total = section.get("shutdownGracePeriod");
    let critical = section.get("shutdownGracePeriodCriticalPods");
    let length = |field: &Field| parse_duration(&field.text()?);
    if length(&total)
        .zip(length(&critical))
        .is_some_and(|(total, critical)| critical > total)
    {
        critical.invalid_with(
            diagnostics,
            "it is longer than shutdownGracePeriod",
            "shorten it; it is the final part of shutdownGracePeriod",
        );
    }
}

/// Reports an unreplaced `${...}` in a field that takes any string, or in its items or entries.
pub(super) fn refuse_placeholders(field: &Field, diagnostics: &mut Diagnostics) {
    let parts = field
        .items()
        .into_iter()
        .chain(field.entries().into_iter().map(|(_, part)| part));
    for part in parts.chain([field.clone()]) {
        if part.text().is_some_and(|text| {
            text.split_once("${")
                .is_some_and(|(_, rest)| rest.contains('}'))
        }) {
            part.invalid(diagnostics, "it contains a placeholder");
        }
    }
}
