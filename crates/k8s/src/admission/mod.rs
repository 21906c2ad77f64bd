//! Whether the API would admit the pods that replace evicted ones.
//!
//! An eviction succeeds even while a webhook, a policy or a quota refuses every new pod. The
//! workload then loses a pod for good, and nothing that a drain waits for shows it.

mod refusal;
mod webhooks;
mod workload;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
pub use refusal::Refusal;
use tokio::time::Instant;
pub use webhooks::Webhooks;
pub use workload::Workload;

use crate::eviction::{Dependence, PodWait};
use crate::pods::{controller, has_ended, is_pod_ready, pod_name};

/// How long pods may be refused before a command stops. Endpoints and the use of a quota lag by
/// some seconds.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(30);
/// This limit replaces [`REFUSAL_TIMEOUT`] while a webhook's pod is starting, as it does after a
/// drain has moved it to a node that lacks its image.
const WEBHOOK_START_TIMEOUT: Duration = Duration::from_secs(300);
/// How long the list of webhooks, and each successful dry run, is reused. A drain that a
/// PodDisruptionBudget holds up asks several times a second.
const ANSWER_LIFETIME: Duration = Duration::from_secs(2);

/// The next move for an operator who gets a [`PodsRefused`].
pub const REFUSAL_HINT: &str =
    "fix or remove the admission webhook, policy or quota that refuses the pods";

/// The error for pods that can't be created, or could not be after an eviction.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PodsRefused {
    /// The dry run of a running pod's replacement was refused.
    #[error("pod {pod} could not be recreated: {refusal}")]
    DryRunFailed { pod: String, refusal: Refusal },
    #[error("{workload} can't replace its evicted pod: {refusal}")]
    NotReplaced { workload: String, refusal: Refusal },
    #[error("Deployment {deployment} can't create its new pod: {refusal}")]
    DeploymentStuck {
        deployment: String,
        refusal: Refusal,
    },
    #[error("pod {pod} {dependence}")]
    OnlyPodOfWebhook { pod: String, dependence: Dependence },
}

impl PodsRefused {
    fn refusal(&self) -> Option<&Refusal> {
        match self {
            Self::DryRunFailed { refusal, .. }
            | Self::NotReplaced { refusal, .. }
            | Self::DeploymentStuck { refusal, .. } => Some(refusal),
            Self::OnlyPodOfWebhook { .. } => None,
        }
    }
}

fn not_replaced(workload: &Workload, refusal: Refusal) -> anyhow::Error {
    let workload = workload.to_string();
    PodsRefused::NotReplaced { workload, refusal }.into()
}

/// A workload from which pods have been evicted.
struct Evicted {
    /// One of the evicted pods, by which the workload is found again.
    pod: Pod,
    /// How many pods the workload had before the first eviction.
    count_before: usize,
}

/// Checks, for one drain or one restart of pods, that each evicted pod can be created again.
pub struct EvictionGuard<'a> {
    client: &'a kube::Client,
    webhooks: Webhooks,
    /// The UIDs of the controllers whose pods were admitted since `read_at`.
    admitted: HashSet<String>,
    /// When `webhooks` was last read from the API.
    read_at: Option<Instant>,
    /// The key is the UID of the workload's controller.
    evicted: HashMap<String, Evicted>,
    /// Since when every round has failed with [`PodsRefused`].
    refused_since: Option<Instant>,
}

impl<'a> EvictionGuard<'a> {
    pub fn new(client: &'a kube::Client) -> Self {
        Self {
            client,
            webhooks: Webhooks::default(),
            admitted: HashSet::new(),
            read_at: None,
            evicted: HashMap::new(),
            refused_since: None,
        }
    }

    /// Begins a round of evictions, which is one pass over the pods. It reads the webhooks again
    /// and forgets the earlier dry runs, if those are older than two seconds.
    pub async fn refresh(&mut self) -> Result<()> {
        if self
            .read_at
            .is_none_or(|read_at| read_at.elapsed() > ANSWER_LIFETIME)
        {
            self.webhooks = Webhooks::read(self.client).await?;
            self.admitted.clear();
            self.read_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Chooses which of a node's pods go now, or fails with [`PodsRefused`] if any of them could
    /// not come back. The `daemons`, which are the pods of DaemonSets, are not evicted, but must be
    /// created again on the node's new machine. `others_are_ending` says that pods evicted earlier
    /// are still terminating.
    ///
    /// The pods of webhooks go last, because the others' replacements need them. If pods are being
    /// refused, a webhook's pod that is not ready goes first, because its replacement may be what
    /// repairs the webhook.
    pub async fn choose<'p>(
        &mut self,
        pods: &[&'p Pod],
        daemons: &[&Pod],
        others_are_ending: bool,
    ) -> Result<Vec<&'p Pod>> {
        let (backends, others): (Vec<&Pod>, Vec<&Pod>) = pods
            .iter()
            .copied()
            .partition(|pod| self.webhooks.are_served_by(pod));
        let mut broken_backends = Vec::new();
        for pod in backends.iter().copied().filter(|pod| !is_pod_ready(pod)) {
            if Workload::refusal_of(self.client, pod).await?.is_none() {
                broken_backends.push(pod);
            }
        }
        match self.require_all_admitted(pods, daemons).await {
            Err(_) if !broken_backends.is_empty() => Ok(broken_backends),
            Err(refusal) => Err(refusal),
            Ok(()) if others.is_empty() && !others_are_ending => Ok(backends),
            Ok(()) => Ok(others),
        }
    }

    async fn require_all_admitted(&mut self, pods: &[&Pod], daemons: &[&Pod]) -> Result<()> {
        for daemon in daemons {
            self.require_admitted(daemon).await?;
        }
        for pod in pods {
            self.require_admitted(pod).await?;
            self.webhook_objection(pod).await?;
        }
        Ok(())
    }

    /// Fails with [`PodsRefused`] if the API would refuse the pod's replacement now.
    pub async fn require_admitted(&mut self, pod: &Pod) -> Result<()> {
        let Some(owner) =
            controller(pod).filter(|owner| !has_ended(pod) && !self.admitted.contains(&owner.uid))
        else {
            return Ok(());
        };
        if let Some(refusal) = Workload::refusal_of(self.client, pod).await? {
            let pod = pod_name(pod);
            return Err(PodsRefused::DryRunFailed { pod, refusal }.into());
        }
        self.admitted.insert(owner.uid.clone());
        Ok(())
    }

    /// Says why the pod must stay for now, or fails with [`PodsRefused`] if waiting would not help.
    async fn webhook_objection(&self, pod: &Pod) -> Result<Option<PodWait>> {
        let Some(dependence) = self.webhooks.dependence_on(self.client, pod).await? else {
            return Ok(None);
        };
        let pod = pod_name(pod);
        if dependence.is_lasting {
            return Err(PodsRefused::OnlyPodOfWebhook { pod, dependence }.into());
        }
        Ok(Some(PodWait::ServesWebhook { pod, dependence }))
    }

    /// Call this right before each eviction. It says why the pod must stay for now, if it must.
    pub async fn before_eviction(&mut self, pod: &Pod) -> Result<Option<PodWait>> {
        self.require_admitted(pod).await?;
        if let Some(objection) = self.webhook_objection(pod).await? {
            return Ok(Some(objection));
        }
        let Some(owner) = controller(pod) else {
            return Ok(None);
        };
        let Some(workload) = Workload::of(self.client, pod).await? else {
            return Ok(None);
        };
        if let Some(evicted) = self.evicted.get(&owner.uid) {
            // A full quota has room again once the pod that was evicted earlier has terminated.
            if let Some(refusal) = workload.why_fewer_than(evicted.count_before).await?
                && !refusal.is_quota_only_full
            {
                return Err(not_replaced(&workload, refusal));
            }
        } else if let Some(count_before) = workload.count_pods().await? {
            let pod = pod.clone();
            self.evicted
                .insert(owner.uid.clone(), Evicted { pod, count_before });
        }
        Ok(None)
    }

    /// Fails with [`PodsRefused`] if a workload lacks a pod that was evicted, because the API
    /// refuses the new one.
    pub async fn require_replacements(&self) -> Result<()> {
        for Evicted { pod, count_before } in self.evicted.values() {
            if let Some(workload) = Workload::of(self.client, pod).await?
                && let Some(refusal) = workload.why_fewer_than(*count_before).await?
            {
                return Err(not_replaced(&workload, refusal));
            }
        }
        Ok(())
    }

    /// Takes the outcome of each round, and says whether pods have been refused for too long to go
    /// on waiting.
    pub async fn has_waited_enough<T>(&mut self, outcome: &Result<T>) -> bool {
        let error = outcome.as_ref().err();
        let Some(refused) = error.and_then(|error| error.downcast_ref::<PodsRefused>()) else {
            self.refused_since = None;
            return false;
        };
        let waited = self
            .refused_since
            .get_or_insert_with(Instant::now)
            .elapsed();
        if waited <= REFUSAL_TIMEOUT {
            return false;
        }
        match refused.refusal() {
            Some(refusal) if waited <= WEBHOOK_START_TIMEOUT => {
                let is_starting = self.webhooks.is_one_starting(self.client, refusal).await;
                matches!(is_starting, Ok(false))
            }
            _ => true,
        }
    }

    /// Whether the pod is behind the Service of a webhook that must admit new pods.
    pub fn serves_a_webhook(&self, pod: &Pod) -> bool {
        self.webhooks.are_served_by(pod)
    }

    /// Whether no pod could be created any more without this pod, because it is a webhook's only
    /// pod.
    pub async fn is_irreplaceable(&self, pod: &Pod) -> Result<bool> {
        Ok(self
            .webhooks
            .dependence_on(self.client, pod)
            .await?
            .is_some_and(|dependence| dependence.is_lasting))
    }
}

#[cfg(test)]
mod tests;
