//! What a plan does with a load balancer that is to have another subnet in a zone that it is in
//! already. AWS can't make that change in one call, and never takes a load balancer's last subnet
//! away.

use anyhow::{Result, ensure};
use windlass_plan::reference::reference;
use windlass_plan::{Condition, Desired, Observed};
use windlass_spec::aws::Subnet;

use crate::kind::Kind;
use crate::names::BASTION;
use crate::properties::Read;

/// The bastions' load balancer is replaced. The API's must keep its DNS name, which kubeconfigs
/// have, so that is an error.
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
        let is_it = |resource: &&mut Observed| {
            resource.id == want.id && resource.condition == Condition::Sound
        };
        let Some(have) = observed.iter_mut().find(is_it) else {
            continue;
        };
        let moved = want
            .properties
            .items("subnet_mapping")
            .iter()
            .find_map(|mapping| {
                let zone = zone_of(mapping.text_or_empty("subnet_id"))?;
                let present = have.properties["subnets_by_zone"].text(&zone)?;
                (present != mapping.text_or_empty("subnet_id")).then_some((zone, present))
            });
        let Some((zone, present)) = moved else {
            continue;
        };
        ensure!(
            want.id.name.starts_with(BASTION),
            "AWS can't move the API's load balancer to another subnet of {zone}, and nothing was changed\n\
             hint: keep {}, and list the load balancer's present subnets in spec.api.loadBalancer.subnets",
            present.trim_matches(['«', '»'])
        );
        have.condition = Condition::NeedsReplacing(format!(
            "AWS can't move it to another subnet of {zone}; its successor has another DNS name"
        ));
        // Its listeners go with it.
        let balancer = reference(&want.id);
        observed.retain(|resource| {
            resource.id.kind != Kind::Listener
                || resource.properties["load_balancer_arn"] != balancer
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
    use crate::names::API;

    /// The steps that put a load balancer, which is in the subnet `old` of zone `a`, into the
    /// subnet `new` of `zone`.
    fn steps(name: &str, zone: &str) -> Result<Vec<String>> {
        let balancer = Kind::LoadBalancer.id(name);
        let parts = [
            (Kind::Subnet.id("new"), json!({ "availability_zone": zone })),
            (
                Kind::Listener.id("22"),
                json!({ "load_balancer_arn": reference(&balancer) }),
            ),
            (
                Kind::DnsRecord.id("in"),
                json!({ "target": reference(format!("{balancer}#dns_name")) }),
            ),
        ];
        let mut desired = vec![Desired::new(
            balancer.clone(),
            json!({ "subnet_mapping": [{ "subnet_id": "«subnet new»" }] }),
            "",
        )];
        let mut observed = vec![Observed::new(
            balancer,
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
            steps(BASTION, "a").unwrap(),
            [
                "replace balancer bastion",
                "create listener 22",
                "update record in"
            ]
        );
        assert!(
            steps(API, "a")
                .unwrap_err()
                .to_string()
                .contains("hint: keep subnet old,")
        );
        assert_eq!(steps(API, "b").unwrap(), ["update balancer api"]);
    }
}
