//! Graceful node shutdown: kubelet holds up a shutdown through logind, until it has stopped its
//! pods.

use std::time::Duration;

use windlass_spec::{Component, PodNetwork, parse_duration};

use super::File;
use super::{Node, Service};

/// kubelet writes this file itself if logind allows too short a delay.
pub(crate) const KUBELETS_LOGIND_DROP_IN: &str = "/etc/systemd/logind.conf.d/99-kubelet.conf";
/// The last file by name wins. kubelet's own loses to `unattended-upgrades-logind-maxdelay.conf` of
/// Debian and Ubuntu.
pub(crate) const LOGIND_DROP_IN: &str = "/etc/systemd/logind.conf.d/zz-windlass.conf";

const WHOLE_PERIOD: &str = "shutdownGracePeriod";
const CRITICAL_PERIOD: &str = "shutdownGracePeriodCriticalPods";
const DEFAULT_FOR_REGULAR_PODS: Duration = Duration::from_secs(20);
const DEFAULT_FOR_CRITICAL_PODS: Duration = Duration::from_secs(10);
/// unattended-upgrades needs this long to finish a package, so a shorter grace period must not
/// lower the limit.
const LEAST_INHIBIT_SECONDS: u64 = 30;

/// The settings for kubelet's config file, unless the manifest has its own grace period or there
/// should be none.
pub(super) fn kubelet_defaults(node: &Node) -> Vec<(&'static str, String)> {
    let Some((whole, critical)) = default_periods(node) else {
        return Vec::new();
    };
    vec![
        (WHOLE_PERIOD, format!("{}s", seconds(whole))),
        (CRITICAL_PERIOD, format!("{}s", seconds(critical))),
    ]
}

pub(super) fn logind_drop_in(node: &Node) -> Option<File> {
    let default = default_periods(node).map(|(whole, _)| whole);
    let whole = configured(&node.component(Service::Kubelet), WHOLE_PERIOD).or(default)?;
    let delay = seconds(whole).max(LEAST_INHIBIT_SECONDS);
    (!whole.is_zero()).then(|| {
        File::new(
            LOGIND_DROP_IN,
            format!("[Login]\nInhibitDelayMaxSec={delay}\n"),
        )
    })
}

/// The whole grace period, and its last part for critical pods.
fn default_periods(node: &Node) -> Option<(Duration, Duration)> {
    let kubelet = node.component(Service::Kubelet);
    if kubelet.config.contains_key(WHOLE_PERIOD) || is_feature_off(&kubelet) {
        return None;
    }
    // kOps leaves it off with the VPC CNI too, where it leaks network interfaces.
    let is_on_by_default =
        !node.facts.is_container && node.config.network.provider != PodNetwork::AmazonVpc;
    let critical = configured(&kubelet, CRITICAL_PERIOD)
        .or(is_on_by_default.then_some(DEFAULT_FOR_CRITICAL_PODS))?;
    Some((critical.saturating_add(DEFAULT_FOR_REGULAR_PODS), critical))
}

fn configured(kubelet: &Component, setting: &str) -> Option<Duration> {
    parse_duration(kubelet.config.get(setting)?.as_str()?)
}

/// Whether the manifest turns the feature gate `GracefulNodeShutdown` off. kubelet does not start
/// with a grace period if the feature gate is off.
fn is_feature_off(kubelet: &Component) -> bool {
    let flags = kubelet.flag_values();
    let gates = flags
        .iter()
        .filter(|(name, _)| *name == "feature-gates")
        .flat_map(|(_, gates)| gates.split(','));
    let gates: Vec<(&str, &str)> = gates.filter_map(|gate| gate.split_once('=')).collect();
    let value_of = |wanted: &str| {
        gates
            .iter()
            .rfind(|(name, _)| name.trim() == wanted)
            .map(|(_, value)| value.trim())
    };
    // These are Go's spellings of false.
    let is_false = |value: &str| ["false", "f", "0"].contains(&value.to_lowercase().as_str());
    value_of("GracefulNodeShutdown")
        .or(value_of("AllBeta"))
        .is_some_and(is_false)
}

fn seconds(period: Duration) -> u64 {
    period.as_secs_f64().ceil() as u64
}
