//! Compares what the cluster needs with the account's quotas, minus what other workloads already
//! use.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result};
use aws_sdk_ec2::types::{Instance, InstanceLifecycleType, NatGatewayState, Tenancy};
use futures::future::join_all;
use windlass_provider::{AccountCheck, Subject};

use super::machine_types;
use super::needs::{GroupNeeds, Needs};
use crate::account::failures::unchecked;
use crate::api::cluster::ClusterClient;
use crate::api::ec2_requests::{MAX_FILTER_VALUES, any_of};
use crate::api::instances::tag;
use crate::tags;

/// Each class of instances that has vCPU quotas of its own: its name, the letters that its families
/// start with, and the codes of its quotas for On-Demand and for Spot instances.
const VCPU_QUOTAS: [(&str, &[&str], &str, &str); 8] = [
    (
        "standard",
        &["a", "c", "d", "h", "i", "im", "is", "m", "r", "t", "z"],
        "L-1216C47A",
        "L-34B43A08",
    ),
    ("DL", &["dl"], "L-6E869C2A", "L-85EED4F7"),
    ("F", &["f"], "L-74FC7D96", "L-88CF9481"),
    ("G and VT", &["g", "gr", "vt"], "L-DB2E81BA", "L-3819A6DF"),
    ("Inf", &["inf"], "L-1945791B", "L-B5D1601B"),
    ("P", &["p"], "L-417A185B", "L-7212CCBC"),
    ("Trn", &["trn"], "L-2C3B7624", "L-6B0D517C"),
    ("X", &["x"], "L-7295265B", "L-E3A00192"),
];

/// How much of one quota the cluster needs.
#[derive(Debug, Clone, Default)]
struct Demand {
    /// `service` and `code` identify the quota in Service Quotas.
    service: &'static str,
    code: &'static str,
    /// What is counted, in the plural.
    unit: String,
    /// What the cluster needs with every group at its minSize.
    needed: usize,
    /// What the cluster needs with every group at its maxSize.
    needed_at_max_size: usize,
    used_by_others: usize,
}

impl Demand {
    /// Returns a demand that does not grow when groups scale up.
    fn fixed(
        service: &'static str,
        code: &'static str,
        unit: &str,
        needed: usize,
        used_by_others: usize,
    ) -> Self {
        Self {
            service,
            code,
            unit: unit.into(),
            needed,
            needed_at_max_size: needed,
            used_by_others,
        }
    }

    fn compare_with_quota(&self, region: &str, quota: usize) -> AccountCheck {
        let Self {
            service,
            code,
            unit,
            needed,
            needed_at_max_size,
            used_by_others,
        } = self;
        let free = quota.saturating_sub(*used_by_others);
        let usage = format!("the quota is {quota}, of which other workloads use {used_by_others}");
        let fix = format!(
            "use fewer, or run `aws service-quotas request-service-quota-increase --region {region} --service-code {service} \
             --quota-code {code} --desired-value {}`",
            used_by_others + needed_at_max_size
        );
        if *needed > free {
            AccountCheck::failed(
                Subject::Quotas,
                format!("{unit}: the cluster needs {needed}, and {usage}."),
                fix,
            )
        } else if *needed_at_max_size > free {
            let finding = format!(
                "{unit}: the cluster needs {needed_at_max_size} with its groups at their \
                 maxSize, and {usage}."
            );
            AccountCheck::unknown(Subject::Quotas, finding, fix)
        } else {
            AccountCheck::passed(
                Subject::Quotas,
                format!("{unit}: the cluster needs {needed}, and {usage}."),
            )
        }
    }
}

pub(super) async fn check(
    client: &ClusterClient,
    needs: &Needs,
    account: &str,
) -> Vec<AccountCheck> {
    let (vcpus, vpcs, addresses, gateways) = tokio::join!(
        vcpus(client, needs),
        vpcs(client, needs, account),
        elastic_ips(client, needs),
        nat_gateways(client, needs)
    );
    let mut checks = Vec::new();
    let mut demands = Vec::new();
    for (name, counted) in [
        ("vCPUs", vcpus),
        ("VPCs", vpcs),
        ("Elastic IPs", addresses),
        ("NAT gateways", gateways),
    ] {
        match counted {
            Ok(counted) => demands.extend(counted),
            Err(error) => checks.push(unchecked(
                Subject::Quotas,
                &format!("The quota of {name}"),
                &error,
            )),
        }
    }
    if needs.security_group_rules > 0 {
        demands.push(Demand::fixed(
            "vpc",
            "L-0EA8095F",
            "Rules in one security group",
            needs.security_group_rules,
            0,
        ));
    }
    let compare_with_quota = async |demand: &Demand| match quota(client, demand).await {
        Ok(quota) => demand.compare_with_quota(&client.location.region, quota),
        Err(error) => unchecked(
            Subject::Quotas,
            &format!("The quota \"{}\"", demand.unit),
            &error,
        ),
    };
    checks.extend(join_all(demands.iter().map(compare_with_quota)).await);
    checks
}

/// Returns the account's limit for the quota that the demand counts against.
async fn quota(client: &ClusterClient, demand: &Demand) -> Result<usize> {
    let quotas = client.api.quotas();
    let reply = send!(
        quotas
            .get_service_quota()
            .service_code(demand.service)
            .quota_code(demand.code)
    )?;
    let value = reply
        .quota()
        .and_then(|quota| quota.value())
        .context("Service Quotas GetServiceQuota returned no value")?;
    Ok(value as usize)
}

/// Returns the name of a machine type's class, and the code of the quota that it counts against.
fn vcpu_quota(machine_type: &str, is_spot: bool) -> Option<(&'static str, &'static str)> {
    let letters = machine_type
        .split(|character: char| !character.is_ascii_alphabetic())
        .next()?;
    let (class, _, on_demand, spot) = VCPU_QUOTAS
        .into_iter()
        .find(|(_, starts, ..)| starts.contains(&letters))?;
    Some((class, if is_spot { spot } else { on_demand }))
}

/// Returns the demands by quota code. A group with a choice of machine types counts with its
/// smallest, so that no need is overstated.
fn vcpu_demands(
    groups: &[GroupNeeds],
    vcpus_by_type: &HashMap<String, usize>,
) -> BTreeMap<&'static str, Demand> {
    let mut demands = BTreeMap::<&'static str, Demand>::new();
    for group in groups {
        let Some(vcpus) = group
            .machine_types
            .iter()
            .filter_map(|name| vcpus_by_type.get(name))
            .min()
        else {
            continue;
        };
        for is_spot in [false, true] {
            let mut quotas = group
                .machine_types
                .iter()
                .map(|name| vcpu_quota(name, is_spot));
            let Some((class, code)) = quotas.next().flatten() else {
                continue;
            };
            let count = |size: u32| {
                if is_spot {
                    size - group.on_demand(size)
                } else {
                    group.on_demand(size)
                }
            };
            if count(group.max_size) == 0 || quotas.any(|other| other != Some((class, code))) {
                continue;
            }
            let unit = format!(
                "vCPUs of {class} {} instances",
                if is_spot { "Spot" } else { "On-Demand" }
            );
            let demand = demands.entry(code).or_insert(Demand {
                service: "ec2",
                code,
                unit,
                ..Demand::default()
            });
            demand.needed += count(group.min_size) as usize * vcpus;
            demand.needed_at_max_size += count(group.max_size) as usize * vcpus;
        }
    }
    demands
}

/// Returns the cluster's demand on each vCPU quota, with the vCPUs that other workloads use.
async fn vcpus(client: &ClusterClient, needs: &Needs) -> Result<Vec<Demand>> {
    let running = client
        .api
        .ec2
        .describe_instances()
        .filters(any_of("instance-state-name", ["pending", "running"]));
    let (types, reservations) = tokio::try_join!(machine_types::describe(client, needs), async {
        all!(running.max_results(1000))
    })?;
    let vcpus_by_type = types
        .into_iter()
        .filter_map(|(name, info)| Some((name, info.v_cpu_info?.default_v_cpus? as usize)));
    let mut demands = vcpu_demands(&needs.groups, &vcpus_by_type.collect());

    let is_ours = |instance: &Instance| {
        tag(instance, tags::ID) == Some(client.cluster_id.as_str())
            || needs
                .eks_name
                .as_deref()
                .is_some_and(|name| tag(instance, "aws:eks:cluster-name") == Some(name))
    };
    // Dedicated Hosts have quotas of their own, and a capacity reservation may count against
    // another account's quota.
    let is_exempt = |instance: &Instance| {
        instance.capacity_reservation_id.is_some()
            || instance
                .placement()
                .and_then(|placement| placement.tenancy())
                == Some(&Tenancy::Host)
    };
    for instance in reservations
        .iter()
        .flat_map(|reservation| reservation.instances())
    {
        let is_spot = instance.instance_lifecycle() == Some(&InstanceLifecycleType::Spot);
        let quota = instance
            .instance_type()
            .and_then(|name| vcpu_quota(name.as_str(), is_spot));
        if let Some(demand) = quota.and_then(|(_, code)| demands.get_mut(code))
            && let Some(cpu) = instance.cpu_options()
            && !is_ours(instance)
            && !is_exempt(instance)
        {
            demand.used_by_others +=
                (cpu.core_count.unwrap_or(0) * cpu.threads_per_core.unwrap_or(1)) as usize;
        }
    }
    Ok(demands.into_values().collect())
}

async fn vpcs(client: &ClusterClient, needs: &Needs, account: &str) -> Result<Vec<Demand>> {
    if !needs.creates_vpc {
        return Ok(Vec::new());
    }
    let listed = all!(client.api.ec2.describe_vpcs())?;
    // A VPC that another account shares with this one counts against that account's quota.
    let others = listed
        .iter()
        .filter(|vpc| vpc.owner_id() == Some(account) && !client.is_ours(&tags_of!(vpc.tags())));
    Ok(vec![Demand::fixed(
        "vpc",
        "L-F678F1CE",
        "VPCs",
        1,
        others.count(),
    )])
}

async fn elastic_ips(client: &ClusterClient, needs: &Needs) -> Result<Vec<Demand>> {
    if needs.elastic_ips == 0 {
        return Ok(Vec::new());
    }
    let listed = send!(client.api.ec2.describe_addresses())?;
    // Addresses from the account's own IP ranges don't count, and neither do those that AWS gives
    // to load balancers.
    let others = listed.addresses().iter().filter(|address| {
        address
            .public_ipv4_pool()
            .is_none_or(|pool| pool == "amazon")
            && address.service_managed().is_none()
            && !client.is_ours(&tags_of!(address.tags()))
    });
    Ok(vec![Demand::fixed(
        "ec2",
        "L-0263D0A3",
        "Elastic IPs",
        needs.elastic_ips,
        others.count(),
    )])
}

async fn nat_gateways(client: &ClusterClient, needs: &Needs) -> Result<Vec<Demand>> {
    if needs.nat_gateways.is_empty() {
        return Ok(Vec::new());
    }
    let listed = all!(client.api.ec2.describe_nat_gateways())?;
    let others = listed.iter().filter(|gateway| {
        matches!(
            gateway.state(),
            Some(NatGatewayState::Pending | NatGatewayState::Available)
        ) && !client.is_ours(&tags_of!(gateway.tags()))
    });
    let subnet_ids: Vec<&str> = others.filter_map(|gateway| gateway.subnet_id()).collect();
    let mut zones = HashMap::new();
    for ids in subnet_ids.chunks(MAX_FILTER_VALUES) {
        let subnets = all!(
            client
                .api
                .ec2
                .describe_subnets()
                .filters(any_of("subnet-id", ids.iter().copied()))
        )?;
        zones.extend(
            subnets
                .into_iter()
                .filter_map(|subnet| subnet.subnet_id.zip(subnet.availability_zone)),
        );
    }
    let demand = |(zone, needed): (&String, &usize)| {
        let used = subnet_ids
            .iter()
            .filter(|id| zones.get(**id) == Some(zone))
            .count();
        Demand::fixed(
            "vpc",
            "L-FE5A380F",
            &format!("NAT gateways in {zone}"),
            *needed,
            used,
        )
    };
    Ok(needs.nat_gateways.iter().map(demand).collect())
}

#[cfg(test)]
mod tests {
    use windlass_provider::Outcome;

    use super::*;

    #[test]
    fn vcpus_count_by_class_and_by_the_way_they_are_bought() {
        let vcpus_by_type = [
            ("m5.large", 2),
            ("m5.xlarge", 4),
            ("inf2.xlarge", 4),
            ("hpc7a.12xlarge", 24),
        ];
        let vcpus_by_type = vcpus_by_type
            .map(|(name, vcpus)| (name.to_owned(), vcpus))
            .into();
        let groups = [
            GroupNeeds::sample(&["m5.xlarge"], 1),
            GroupNeeds {
                on_demand_base: 1,
                on_demand_percentage: 50,
                ..GroupNeeds::sample(&["m5.xlarge", "m5.large"], 4)
            },
            GroupNeeds {
                max_size: 3,
                ..GroupNeeds::sample(&["inf2.xlarge"], 0)
            },
            GroupNeeds::sample(&["hpc7a.12xlarge"], 1),
        ];
        let demands = vcpu_demands(&groups, &vcpus_by_type).into_values();
        let demands: Vec<String> = demands
            .map(|demand| {
                format!(
                    "{} {} {}",
                    demand.unit, demand.needed, demand.needed_at_max_size
                )
            })
            .collect();
        let expected = [
            "vCPUs of standard On-Demand instances 10 10",
            "vCPUs of Inf On-Demand instances 0 12",
            "vCPUs of standard Spot instances 2 2",
        ];
        assert_eq!(demands, expected);
    }

    #[test]
    fn a_quota_fails_only_if_the_smallest_cluster_does_not_fit() {
        let demand = Demand {
            needed_at_max_size: 8,
            ..Demand::fixed("ec2", "L-1", "vCPUs", 4, 2)
        };
        let outcomes =
            [5, 6, 10].map(|quota| demand.compare_with_quota("us-east-1", quota).outcome);
        assert_eq!(
            outcomes,
            [Outcome::Failed, Outcome::Unknown, Outcome::Passed]
        );
        assert!(
            demand
                .compare_with_quota("us-east-1", 5)
                .fix
                .unwrap()
                .ends_with("--quota-code L-1 --desired-value 10`")
        );
    }
}
