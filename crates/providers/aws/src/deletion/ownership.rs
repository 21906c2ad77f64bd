//! Decides which load balancers, target groups and security groups the cluster's own controllers
//! have created. A wrong "yes" here deletes somebody else's load balancer.
//!
//! Controllers tag them with the cluster's name, and another cluster may have that name too. The
//! load balancer controller also adds the cluster's id. The cloud controller has no setting for
//! that, so its resources need other evidence: the instances that they send traffic to, or the
//! network that they are in.
//!
//! A *candidate* is any such resource in the cluster's VPC. A load balancer's *parts* are its
//! target groups and security groups. The tag `tags::ID` holds the cluster's id on what Windlass
//! itself creates, and the tag `MADE_BY` holds it on what controllers create.

use std::collections::HashSet;

use anyhow::Result;
use serde_json::Value;
use windlass_addons::MADE_BY;

use crate::resources::vpc_contents::{Candidate, has_cluster_name};
use crate::tags;

/// What is known about the cluster and its VPC.
#[derive(Debug, Clone, Default)]
pub(super) struct Evidence {
    /// The name that the cluster's controllers put into tags.
    pub name: String,
    /// The cluster's unique id.
    pub id: String,
    /// Whether the VPC was created for this cluster, as opposed to being shared.
    pub owns_vpc: bool,
    /// The ids of the subnets that were created for this cluster.
    pub our_subnets: HashSet<String>,
    pub our_instances: HashSet<String>,
    /// The ids of the VPC's instances that are not this cluster's.
    pub other_instances: HashSet<String>,
    /// Whether one of `other_instances` is tagged with the cluster's name.
    pub has_instance_with_same_cluster_name: bool,
}

/// `Err` says why a resource can't be counted as the cluster's.
pub(super) type Verdict = Result<(), String>;

impl Evidence {
    /// Returns each candidate whose tags suggest that the cluster's controllers have created it,
    /// with its verdict. Load balancers are judged first, because their parts depend on the result.
    pub fn judge<'a>(&self, all: &'a [Candidate]) -> Vec<(&'a Candidate, Verdict)> {
        let looks_ours = |candidate: &&Candidate| {
            let tags = &candidate.tags;
            tags[tags::ID].is_null()
                && (tags[MADE_BY] == self.id || has_cluster_name(tags, &self.name))
        };
        let (load_balancers, parts): (Vec<_>, Vec<_>) = all
            .iter()
            .filter(looks_ours)
            .partition(|candidate| candidate.is_load_balancer());
        let mut verdicts: Vec<_> = load_balancers
            .into_iter()
            .map(|candidate| (candidate, self.verdict(candidate, all, false)))
            .collect();
        let proven: HashSet<&String> = verdicts
            .iter()
            .filter(|(_, verdict)| verdict.is_ok())
            .map(|(load_balancer, _)| &load_balancer.id)
            .collect();
        for part in parts {
            let users: Vec<&Candidate> = all
                .iter()
                .filter(|user| user.uses.contains(&part.id))
                .collect();
            let verdict = match users.iter().find(|user| !proven.contains(&user.id)) {
                Some(user) => Err(format!(
                    "load balancer {} uses it, and is not provably the cluster's",
                    user.id
                )),
                None => self.verdict(part, all, !users.is_empty()),
            };
            verdicts.push((part, verdict));
        }
        verdicts
    }

    /// Judges one candidate: by the cluster id in its tags, or else by the instances that it sends
    /// traffic to, or else by its network. `is_part_of_ours` says that load balancers use the
    /// candidate, and that all of them are ours.
    fn verdict(&self, candidate: &Candidate, all: &[Candidate], is_part_of_ours: bool) -> Verdict {
        match candidate.tags[MADE_BY].as_str() {
            Some(id) if id == self.id => return Ok(()),
            Some(id) => return Err(format!("it has the id of another cluster, {id}")),
            None => {}
        }
        let parts = all.iter().filter(|part| candidate.uses.contains(&part.id));
        let targets: Vec<&String> = parts
            .chain([candidate])
            .flat_map(|part| &part.targets)
            .collect();
        if let Some(instance) = targets
            .iter()
            .find(|id| self.other_instances.contains(**id))
        {
            return Err(format!(
                "it sends traffic to {instance}, which is not an instance of this cluster"
            ));
        }
        if is_part_of_ours || targets.iter().any(|id| self.our_instances.contains(*id)) {
            return Ok(());
        }
        let in_our_subnets = !candidate.subnets.is_empty()
            && candidate
                .subnets
                .iter()
                .all(|id| self.our_subnets.contains(id));
        if self.has_cluster_with_same_name(all) {
            Err(
                "it has only the cluster's name, and another cluster of that name uses this VPC"
                    .into(),
            )
        } else if self.owns_vpc || in_our_subnets {
            Ok(())
        } else {
            Err(
                "it has only the cluster's name, is in a shared VPC, and serves none of the \
                     cluster's instances"
                    .into(),
            )
        }
    }

    /// Returns whether another cluster with our name uses the VPC. That cluster may use our network
    /// as a shared one, and a resource's being in the network then proves nothing.
    fn has_cluster_with_same_name(&self, all: &[Candidate]) -> bool {
        let has_other_id = |tags: &Value| {
            [tags::ID, MADE_BY]
                .iter()
                .any(|key| tags[key].is_string() && tags[key] != self.id)
        };
        self.has_instance_with_same_cluster_name
            || all.iter().any(|candidate| {
                has_cluster_name(&candidate.tags, &self.name) && has_other_id(&candidate.tags)
            })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kind::Kind;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    fn named(kind: Kind, id: &str, uses: &str, targets: &str) -> Candidate {
        let tags = json!({ "kubernetes.io/cluster/prod": "owned" });
        Candidate {
            kind,
            id: id.into(),
            tags,
            subnets: Vec::new(),
            uses: words(uses),
            targets: words(targets),
        }
    }

    fn tagged(mut candidate: Candidate, key: &str, value: &str) -> Candidate {
        candidate.tags[key] = json!(value);
        candidate
    }

    fn shared_vpc() -> Evidence {
        Evidence {
            name: "prod".into(),
            id: "1".into(),
            our_subnets: ["subnet-ours".into()].into(),
            our_instances: ["i-ours".into()].into(),
            other_instances: ["i-theirs".into()].into(),
            ..Evidence::default()
        }
    }

    /// Returns the ids of the candidates that are deleted, and of those that are only listed.
    fn outcome(evidence: &Evidence, all: &[Candidate]) -> [String; 2] {
        [true, false].map(|is_proven| {
            let verdicts = evidence
                .judge(all)
                .into_iter()
                .filter(|(_, verdict)| verdict.is_ok() == is_proven);
            verdicts
                .map(|(candidate, _)| candidate.id.as_str())
                .collect::<Vec<_>>()
                .join(" ")
        })
    }

    #[test]
    fn in_a_shared_vpc_a_name_proves_nothing() {
        let all = [
            tagged(
                named(Kind::LoadBalancer, "with-id", "shared-group", ""),
                MADE_BY,
                "1",
            ),
            tagged(
                named(Kind::LoadBalancer, "other-id", "shared-group", ""),
                MADE_BY,
                "2",
            ),
            named(
                Kind::ClassicLoadBalancer,
                "classic",
                "its-group",
                "i-ours i-terminated",
            ),
            named(Kind::ClassicLoadBalancer, "mixed", "", "i-ours i-theirs"),
            named(
                Kind::ClassicLoadBalancer,
                "idle",
                "idle-group",
                "i-terminated",
            ),
            named(Kind::LoadBalancer, "network", "its-targets", ""),
            named(Kind::LoadBalancer, "theirs", "their-targets", ""),
            named(Kind::TargetGroup, "its-targets", "", "i-ours"),
            named(Kind::TargetGroup, "their-targets", "", "i-theirs"),
            named(Kind::SecurityGroup, "its-group", "", ""),
            named(Kind::SecurityGroup, "idle-group", "", ""),
            tagged(
                named(Kind::SecurityGroup, "shared-group", "", ""),
                MADE_BY,
                "1",
            ),
            tagged(
                named(Kind::SecurityGroup, "of-the-model", "", ""),
                tags::ID,
                "1",
            ),
            Candidate {
                tags: json!({}),
                ..named(Kind::ClassicLoadBalancer, "made-by-hand", "", "i-ours")
            },
        ];
        assert_eq!(
            outcome(&shared_vpc(), &all),
            [
                "with-id classic network its-targets its-group",
                "other-id mixed idle theirs their-targets idle-group shared-group"
            ]
        );
    }

    #[test]
    fn our_own_network_is_proof_until_another_cluster_of_the_name_uses_it() {
        let mut all = vec![
            Candidate {
                subnets: words("subnet-ours"),
                ..named(Kind::ClassicLoadBalancer, "inside", "", "")
            },
            Candidate {
                subnets: words("subnet-ours subnet-shared"),
                ..named(Kind::ClassicLoadBalancer, "across", "", "")
            },
        ];
        let dedicated_vpc = Evidence {
            owns_vpc: true,
            ..shared_vpc()
        };
        assert_eq!(outcome(&shared_vpc(), &all), ["inside", "across"]);
        assert_eq!(outcome(&dedicated_vpc, &all), ["inside across", ""]);
        assert_eq!(
            outcome(
                &Evidence {
                    has_instance_with_same_cluster_name: true,
                    ..dedicated_vpc.clone()
                },
                &all
            ),
            ["", "inside across"]
        );
        all.push(tagged(
            named(Kind::SecurityGroup, "their-nodes", "", ""),
            tags::ID,
            "2",
        ));
        assert_eq!(outcome(&dedicated_vpc, &all), ["", "inside across"]);
    }
}
