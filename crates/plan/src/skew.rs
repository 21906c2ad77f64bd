//! Which versions may run together. No kubelet is ever of a newer minor than any API server.

use windlass_spec::KubernetesVersion;

/// Whether workers must keep their older config, because an API server has not reached `target`
/// yet.
pub fn holds_workers<'a>(
    target: &KubernetesVersion,
    api_servers: impl IntoIterator<Item = &'a KubernetesVersion>,
) -> bool {
    api_servers.into_iter().any(|version| version < target)
}

/// Whether a control plane that moves to `target` must keep its older kubelet, because one of the
/// `others` (the other control planes) is of an older minor version. It is then updated a second
/// time, after them.
pub fn holds_kubelet<'a>(
    target: &KubernetesVersion,
    others: impl IntoIterator<Item = &'a KubernetesVersion>,
) -> bool {
    others
        .into_iter()
        .any(|version| version.minor() < target.minor())
}
