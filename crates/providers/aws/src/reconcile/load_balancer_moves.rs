//! Handles a load balancer that must move to another subnet of a zone that it is already in. AWS
//! can't make that change in one call, and never removes a load balancer's last subnet.

use anyhow::{Result, ensure};
use windlass_hint::hinted;
use windlass_plan::reference::reference;
use windlass_plan::{Condition, Desired, Observed};
use windlass_spec::aws::Subnet;

use crate::kind::Kind;
use crate::names::LoadBalancerFor;
use crate::properties::Properties;

/// Marks the bastions' load balancer for replacement if it must move. For the API's load balancer
/// this fails instead, because kubeconfigs hold that load balancer's DNS name, which a replacement
/// would change.
pub(crate) fn review(
    subnets: &[Subnet],
    desired: &[Desired],
    observed: &mut Vec<Observed>,
) -> Result<()> {
    let zone_of = |subnet: &str| {
        let ours = desired
            .iter()
            .find(|resource| reference(&resource.id) == subnet);
        let shared = subnets
            .iter()
            .find(|shared| shared.id.as_deref() == Some(subnet));
        ours.and_then(|ours| ours.properties.text("availability_zone"))
            .or(shared.map(|shared| shared.zone.clone()))
    };
    for want in desired
        .iter()
        .filter(|resource| resource.id.kind == Kind::LoadBalancer)
    {
        let is_same = |resource: &&mut Observed| {
            resource.id == want.id && resource.condition == Condition::Sound
        };
        let Some(have) = observed.iter_mut().find(is_same) else {
            continue;
        };
        let moved = want
            .properties
            .items("subnet_mapping")
            .iter()
            .find_map(|mapping| {
                let zone = zone_of(mapping.text_or_empty("subnet_id"))?;
                let current = have.properties["subnets_by_zone"].text(&zone)?;
                (current != mapping.text_or_empty("subnet_id")).then_some((zone, current))
            });
        let Some((zone, current)) = moved else {
            continue;
        };
        ensure!(
            LoadBalancerFor::Bastions.has_id(&want.id),
            hinted(
                format!(
                    "AWS can't move the API's load balancer to another subnet of {zone}, so \
                     nothing was changed"
                ),
                format!(
                    "keep {}, and list the load balancer's current subnets in \
                     spec.api.loadBalancer.subnets",
                    current.trim_matches(['«', '»'])
                )
            )
        );
        have.condition = Condition::NeedsReplacing(format!(
            "AWS can't move it to another subnet of {zone}; the new load balancer gets another \
             DNS name"
        ));
        // AWS deletes the listeners with their load balancer, so the plan must create them again.
        let load_balancer = reference(&want.id);
        observed.retain(|resource| {
            resource.id.kind != Kind::Listener
                || resource.properties["load_balancer_arn"] != load_balancer
        });
        let dns_name = reference(format!("{}#dns_name", want.id));
        for record in observed
            .iter_mut()
            .filter(|resource| resource.id.kind == Kind::DnsRecord)
        {
            if record.properties["target"] == dns_name {
                record.condition = Condition::NeedsRepair("its load balancer is replaced".into());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Returns the steps that move a load balancer from the subnet `old` of zone `a` to the subnet
    /// `new` of `zone`.
    fn steps(serves: LoadBalancerFor, zone: &str) -> Result<Vec<String>> {
        let load_balancer = serves.id(false);
        let parts = [
            (Kind::Subnet.id("new"), json!({ "availability_zone": zone })),
            (
                Kind::Listener.id("22"),
                json!({ "load_balancer_arn": reference(&load_balancer) }),
            ),
            (
                Kind::DnsRecord.id("in"),
                json!({ "target": reference(format!("{load_balancer}#dns_name")) }),
            ),
        ];
        let mut desired = vec![Desired::new(
            load_balancer.clone(),
            json!({ "subnet_mapping": [{ "subnet_id": "«subnet new»" }] }),
            "",
        )];
        let mut observed = vec![Observed::new(
            load_balancer,
            json!({ "subnets_by_zone": { "a": "«subnet old»" } }),
        )];
        for (id, properties) in parts {
            desired.push(Desired::new(id.clone(), properties.clone(), ""));
            observed.push(Observed::new(id, properties));
        }
        review(&[], &desired, &mut observed)?;
        let plan = windlass_plan::plan(&desired, &observed)?;
        Ok(plan
            .steps
            .iter()
            .map(|step| format!("{} {}", step.action, step.resource))
            .collect())
    }

    #[test]
    fn a_move_within_a_zone_replaces_the_bastions_load_balancer_and_is_refused_for_the_api() {
        assert_eq!(
            steps(LoadBalancerFor::Bastions, "a").unwrap(),
            [
                "replace balancer bastion",
                "create listener 22",
                "update record in"
            ]
        );
        let refusal =
            windlass_protocol::Explanation::of(&steps(LoadBalancerFor::Api, "a").unwrap_err());
        assert!(
            refusal.hints[0].starts_with("keep subnet old,"),
            "{refusal}"
        );
        assert_eq!(
            steps(LoadBalancerFor::Api, "b").unwrap(),
            ["update balancer api"]
        );
    }
}
