//! Which steps make a cloud terminate the nodes of a pool.

use windlass_plan::{Action, Change, Step};

/// The attributes for whose change the cloud replaces every node. GKE can't give running machines
/// other labels.
const REPLACING: [&str; 3] = [
    "version",
    "orchestrator_version",
    "node_config[0].resource_labels",
];
/// The attributes that limit a pool's size, on EKS, GKE and AKS. If one is lowered, the cloud
/// chooses which nodes to terminate.
const SIZES: [&str; 5] = [
    "scaling_config[0].desired_size",
    "scaling_config[0].max_size",
    "autoscaling[0].max_node_count",
    "node_count",
    "max_count",
];

fn terminates_nodes(change: &Change) -> bool {
    let is_below = |attribute: &&str| {
        change.path == *attribute || change.path.starts_with(&format!("{attribute}."))
    };
    let is_lowered = change
        .from
        .as_u64()
        .zip(change.to.as_u64())
        .is_some_and(|(from, to)| to < from);
    REPLACING.iter().any(is_below) || (SIZES.contains(&change.path.as_str()) && is_lowered)
}

/// Returns the instance group whose nodes the cloud may terminate because of this step, if any.
pub(crate) fn group_disrupted_by(step: &Step) -> Option<String> {
    let disrupts = match step.action {
        Action::Create => false,
        Action::Update => step.changes.iter().any(terminates_nodes),
        Action::Replace | Action::Delete => true,
    };
    step.facts.group.clone().filter(|_| disrupts)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use windlass_plan::{Desired, Observed, ResourceId, plan};

    use super::*;

    /// Null stands for a pool that does not exist.
    fn disrupts(before: Value, after: Value) -> bool {
        let id = ResourceId::terraform("pool", "a");
        let mut observed = Vec::new();
        let mut desired = Vec::new();
        if !before.is_null() {
            observed.push(Observed::new(id.clone(), before));
            observed[0].set_group("nodes");
        }
        if !after.is_null() {
            desired.push(Desired::new(id, after, ""));
            desired[0].set_group("nodes");
        }
        group_disrupted_by(&plan(&desired, &observed).unwrap().steps[0])
            .is_some_and(|group| group == "nodes")
    }

    #[test]
    fn a_pool_loses_nodes_when_it_is_deleted_upgraded_or_shrunk() {
        let sized = |size: u32| json!({ "scaling_config": [{ "desired_size": size }] });
        let labelled =
            |kind: &str, value: &str| json!({ "node_config": [{ kind: { "team": value } }] });
        assert!(disrupts(json!({}), Value::Null));
        assert!(disrupts(
            json!({ "version": "1.33" }),
            json!({ "version": "1.34" })
        ));
        assert!(disrupts(sized(3), sized(2)));
        assert!(disrupts(
            json!({ "node_count": 3 }),
            json!({ "node_count": 0 })
        ));
        assert!(disrupts(
            labelled("resource_labels", "a"),
            labelled("resource_labels", "b")
        ));
        assert!(!disrupts(labelled("labels", "a"), labelled("labels", "b")));
        assert!(!disrupts(sized(2), sized(3)));
        assert!(!disrupts(Value::Null, sized(2)));
    }
}
