//! What operations know about a resource without reading its properties.

use windlass_spec::Instance;

/// The typed part of a resource or a step. Code that decides something reads these, while the JSON
/// properties are for showing and for the resource's provider. The constructors and setters of
/// [`Desired`](crate::Desired) and [`Observed`](crate::Observed) fill in both.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Facts {
    /// The machine, if the resource is an instance.
    pub instance: Option<Instance>,
    /// The instance group that the resource is deleted with.
    pub group: Option<String>,
    /// Whether the resource lists instance groups, so that it must change when one is removed.
    pub follows_groups: bool,
    /// The address under which OpenTofu knows the resource.
    pub terraform_address: Option<String>,
    /// The PersistentVolumeClaim that a disk was made for, as `namespace/name`.
    pub claim: Option<String>,
    /// The key of the label in which each node of a managed pool has the pool's name.
    pub node_label: Option<String>,
}

impl Facts {
    pub(crate) fn of_instance(instance: &Instance) -> Self {
        Self {
            instance: Some(instance.clone()),
            group: Some(instance.group.clone()),
            ..Self::default()
        }
    }

    /// The etcd member that the instance runs, if it is a control plane.
    pub fn etcd_member(&self) -> Option<&str> {
        self.instance.as_ref()?.etcd_member.as_deref()
    }
}
