//! Reading why the API server refuses a pod. It gives the reason only as prose, so this is the one
//! place that looks inside its messages.

/// The API server's reason for not creating a pod.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    message: String,
    /// The admission webhooks that the API server could not call.
    failed_webhooks: Vec<String>,
    /// A quota has no room for one more pod, but is not overdrawn. So an evicted pod makes room
    /// for its replacement.
    pub(super) is_quota_only_full: bool,
}

impl Refusal {
    /// Takes the message of a failed request, or of a workload's `ReplicaFailure` condition.
    pub fn parse(message: impl Into<String>) -> Self {
        let message = message.into();
        let after_each_webhook = message.split("failed calling webhook \"").skip(1);
        Self {
            failed_webhooks: after_each_webhook
                .filter_map(|rest| Some(rest.split_once('"')?.0.to_owned()))
                .collect(),
            is_quota_only_full: is_quota_only_full(&message),
            message,
        }
    }

    /// Turns the error of a dry run into a refusal. Returns `None` unless the dry run's error shows
    /// that admission control would refuse the controller too. `is_exact` says that the dry run
    /// sent the same request as the controller would. If it did not, a denial may be due to the
    /// difference, so then only a webhook that is down and a quota count.
    pub(super) fn of_dry_run(code: u16, message: &str, is_exact: bool) -> Option<Self> {
        let says = |parts: &[&str]| parts.iter().any(|part| message.contains(part));
        let refuses_any_pod = says(&["failed calling webhook", "exceeded quota: "]);
        let is_about_the_dry_run = says(&[
            "does not support dry run",
            "cannot impersonate",
            "cannot create resource",
        ]);
        let needs_no_pods = says(&["because it is being terminated"]);
        let is_denial = code == 403 || says(&["admission webhook", "denied request"]);
        let refuses_this_pod = is_exact && is_denial && !is_about_the_dry_run && !needs_no_pods;
        (refuses_any_pod || refuses_this_pod).then(|| Self::parse(message))
    }

    pub(super) fn blames_webhook(&self, name: &str) -> bool {
        self.failed_webhooks.iter().any(|failed| failed == name)
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// Whether the message is about a quota whose use is within its limits. The API words it as
/// `exceeded quota: q, requested: pods=1, used: pods=2, limited: pods=2`.
fn is_quota_only_full(message: &str) -> bool {
    let Some((used, limits)) = message
        .split_once("exceeded quota: ")
        .and_then(|(_, rest)| rest.split_once(", used: ")?.1.split_once(", limited: "))
    else {
        return false;
    };
    let amounts = |list: &str| -> Vec<Option<f64>> {
        list.split(',')
            .map(|entry| windlass_spec::parse_amount(entry.split_once('=')?.1))
            .collect()
    };
    amounts(used)
        .into_iter()
        .zip(amounts(limits))
        .all(|(used, limit)| used <= limit)
}
