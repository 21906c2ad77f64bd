//! Evicting one pod. The eviction API enforces PodDisruptionBudgets, which a deletion would not.

use k8s_openapi::api::core::v1::Pod;
use kube::api::EvictParams;
use kube::{Api, ResourceExt};

use crate::error::Error;
use crate::pods::{finalizers, namespace, pod_name};
use crate::request::call;

/// Why a pod that has to go is still there. Each `pod` is written as `namespace/name`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PodWait {
    Terminating {
        pod: String,
    },
    HeldByFinalizers {
        pod: String,
        finalizers: String,
    },
    /// The pod's workload has other replicas, and none of them is ready yet.
    LastReadyReplica {
        pod: String,
    },
    /// An admission webhook needs the pod until another of the webhook's pods is ready.
    ServesWebhook {
        pod: String,
        dependence: Dependence,
    },
    /// The API has not evicted the pod, most often because of a PodDisruptionBudget.
    EvictionFailed {
        pod: String,
        error: Error,
    },
}

impl PodWait {
    /// Whether the wait ends with a change to the pod itself, which a watch on it would announce.
    pub fn ends_with_the_pod(&self) -> bool {
        match self {
            Self::Terminating { .. } | Self::HeldByFinalizers { .. } => true,
            Self::LastReadyReplica { .. }
            | Self::ServesWebhook { .. }
            | Self::EvictionFailed { .. } => false,
        }
    }
}

impl std::fmt::Display for PodWait {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Terminating { pod } => write!(f, "pod {pod} is terminating"),
            Self::HeldByFinalizers { pod, finalizers } => {
                write!(f, "pod {pod} is held by the {finalizers}")
            }
            Self::LastReadyReplica { pod } => {
                write!(f, "pod {pod} is the last ready replica of its workload")
            }
            Self::ServesWebhook { pod, dependence } => write!(f, "pod {pod} {dependence}"),
            Self::EvictionFailed { pod, error } => write!(f, "pod {pod} can't be evicted: {error}"),
        }
    }
}

/// Why a pod's eviction would leave an admission webhook without a pod for good.
/// It is displayed as the rest of a sentence that starts with the pod's name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Dependence {
    pub webhook: String,
    /// If the pod has a controller, the webhook would have to admit its own replacement.
    pub has_controller: bool,
    /// Whether the webhook has no other pod that could become ready, so that waiting won't help.
    pub is_lasting: bool,
}

impl std::fmt::Display for Dependence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let webhook = &self.webhook;
        let consequence = if self.has_controller {
            "its replacement can't be created without it"
        } else {
            "no controller would recreate it"
        };
        write!(
            f,
            "is the only ready pod of admission webhook {webhook}, and {consequence}"
        )
    }
}

/// Why a pod that is being deleted still exists.
pub fn why_still_there(pod: &Pod) -> PodWait {
    let name = pod_name(pod);
    match finalizers(pod) {
        Some(finalizers) => PodWait::HeldByFinalizers {
            pod: name,
            finalizers,
        },
        None => PodWait::Terminating { pod: name },
    }
}

/// Asks for the pod's eviction, and says what there is to wait for then.
pub async fn evict(client: &kube::Client, pod: &Pod) -> PodWait {
    let pods = Api::<Pod>::namespaced(client.clone(), namespace(pod));
    let name = pod.name_any();
    match call(pods.evict(&name, &EvictParams::default())).await {
        Ok(_) | Err(Error::Refused { code: 404, .. }) => {
            tracing::info!(pod = %pod_name(pod), "evicted a pod");
            why_still_there(pod)
        }
        Err(error) => PodWait::EvictionFailed {
            pod: pod_name(pod),
            error,
        },
    }
}
