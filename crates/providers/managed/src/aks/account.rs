//! Whether an Azure subscription can hold a cluster on AKS. It is read through Azure's CLI.

use std::collections::BTreeMap;

use serde_json::Value;
use windlass_provider::{AccountCheck, Subject};
use windlass_state::Access;
use windlass_terraform::json::items;

use super::az::az;
use super::model::{SYSTEM_NODES, system_machine_type};
use crate::inputs::{Inputs, is_spot};

const RESOURCE_PROVIDERS: [&str; 3] = [
    "Microsoft.ContainerService",
    "Microsoft.Compute",
    "Microsoft.Network",
];
/// If one of these environment variables is set, Terraform's provider does not use the login of
/// `az`.
const OTHER_LOGINS: [&str; 4] = [
    "ARM_CLIENT_ID",
    "ARM_CLIENT_ID_FILE_PATH",
    "ARM_USE_MSI",
    "ARM_USE_AKS_WORKLOAD_IDENTITY",
];

/// The nodes that one pool starts with.
struct Machines<'a> {
    /// The machine type, which Azure calls a size.
    size: &'a str,
    count: u32,
    zones: &'a [String],
    is_spot: bool,
}

fn unreadable(subject: Subject, error: &anyhow::Error) -> AccountCheck {
    AccountCheck::unknown(
        subject,
        format!("{error:#}"),
        "run `az login` as somebody who may read the subscription",
    )
}

/// Checks the login, the resource providers, the Kubernetes version, the machine types and the
/// quotas. `exists` says that the cluster already exists, so that its nodes are part of the
/// subscription's usage.
pub(crate) async fn check(access: &Access, inputs: &Inputs<'_>, exists: bool) -> Vec<AccountCheck> {
    let subscription = inputs.managed.location.project.as_str();
    let region = inputs.managed.location.region.as_str();
    let has_other_login = OTHER_LOGINS
        .iter()
        .any(|name| access.variable(name).is_some())
        || inputs.extra().is_object();
    if let Err(error) = az(subscription, "account show").await {
        let fix = format!(
            "install Azure's CLI, and run `az login` as somebody who may use subscription {subscription}"
        );
        let was_refused =
            !error.is::<std::io::Error>() && !error.is::<tokio::time::error::Elapsed>();
        if was_refused && !has_other_login {
            return vec![AccountCheck::failed(
                Subject::Credentials,
                format!("{error:#}"),
                fix,
            )];
        }
        return vec![AccountCheck::unknown(
            Subject::Credentials,
            format!("{error:#}"),
            fix,
        )];
    }
    let mut checks = vec![AccountCheck::passed(
        Subject::Credentials,
        format!("`az` is logged in to subscription {subscription}"),
    )];
    for namespace in RESOURCE_PROVIDERS {
        checks.push(
            match az(
                subscription,
                &format!("provider show --namespace {namespace}"),
            )
            .await
            {
                Ok(provider) => check_registration(&provider, namespace, subscription),
                Err(error) => unreadable(Subject::Apis, &error),
            },
        );
    }

    let in_region =
        async |words: &str| az(subscription, &format!("{words} --location {region}")).await;
    let (versions, sizes, usage) = tokio::join!(
        in_region("aks get-versions"),
        in_region("vm list-skus --resource-type virtualMachines --all"),
        in_region("vm list-usage"),
    );
    checks.push(match versions {
        Ok(versions) => check_version(&versions, &inputs.minor(), region, exists),
        Err(error) => unreadable(Subject::Apis, &error),
    });
    let mut machines = vec![Machines {
        size: system_machine_type(inputs),
        count: SYSTEM_NODES,
        zones: &[],
        is_spot: false,
    }];
    for pool in &inputs.managed.pools {
        machines.push(Machines {
            size: &pool.machine_type,
            count: pool.size,
            zones: &pool.zones_or_subnets,
            is_spot: is_spot(pool),
        });
    }
    match sizes {
        Ok(sizes) => {
            checks.extend(
                machines
                    .iter()
                    .map(|wanted| check_size(&sizes, wanted, region)),
            );
            match usage {
                Ok(usage) => checks.extend(check_quotas(
                    &usage,
                    &vcpus_by_quota(&sizes, &machines),
                    region,
                    exists,
                )),
                Err(error) => checks.push(unreadable(Subject::Quotas, &error)),
            }
        }
        Err(error) => checks.push(unreadable(Subject::MachineTypes, &error)),
    }
    checks
}

/// `az` prints some numbers as strings.
fn number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.parse().ok())
}

fn has_name(value: &Value, name: &str) -> bool {
    value
        .as_str()
        .is_some_and(|text| text.eq_ignore_ascii_case(name))
}

fn check_registration(provider: &Value, namespace: &str, subscription: &str) -> AccountCheck {
    if provider["registrationState"] == "Registered" {
        return AccountCheck::passed(Subject::Apis, format!("{namespace} is registered"));
    }
    AccountCheck::unknown(
        Subject::Apis,
        format!(
            "{namespace} is not registered, and the first apply can register it only if it has that permission"
        ),
        format!("run `az provider register --namespace {namespace} --subscription {subscription}`"),
    )
}

/// Checks that AKS offers the minor version in the tier Standard. A version that has only long-term
/// support needs the tier Premium. For a cluster that `exists`, that is only a warning.
fn check_version(versions: &Value, minor: &str, region: &str, exists: bool) -> AccountCheck {
    let is_standard = |version: &&Value| {
        let plans: Vec<&Value> = items(&version["capabilities"]["supportPlan"]).collect();
        plans.is_empty() || plans.into_iter().any(|plan| plan == "KubernetesOfficial")
    };
    let standard = items(&versions["values"]).filter(is_standard);
    let offered: Vec<&str> = standard
        .filter_map(|version| version["version"].as_str())
        .collect();
    if offered.contains(&minor) {
        return AccountCheck::passed(
            Subject::Apis,
            format!("AKS offers Kubernetes {minor} in {region}"),
        );
    }
    let finding = format!("AKS does not list Kubernetes {minor} for the tier Standard in {region}");
    let fix = format!(
        "set spec.kubernetesVersion to one that `az aks get-versions --location {region}` lists"
    );
    if exists || offered.is_empty() {
        return AccountCheck::unknown(Subject::Apis, finding, fix);
    }
    AccountCheck::failed(Subject::Apis, finding, fix)
}

fn size_named<'a>(sizes: &'a Value, name: &str) -> Option<&'a Value> {
    items(sizes).find(|size| has_name(&size["name"], name))
}

fn check_size(sizes: &Value, wanted: &Machines, region: &str) -> AccountCheck {
    let name = wanted.size;
    let fix = format!(
        "choose a machine type and zones that `az vm list-skus --location {region} --output table` lists"
    );
    let Some(size) = size_named(sizes, name) else {
        return AccountCheck::failed(
            Subject::MachineTypes,
            format!("{region} has no machine type {name}"),
            fix,
        );
    };
    let restrictions: Vec<&Value> = items(&size["restrictions"]).collect();
    if restrictions
        .iter()
        .any(|restriction| restriction["type"] == "Location")
    {
        return AccountCheck::failed(
            Subject::MachineTypes,
            format!("the subscription may not use {name} in {region}"),
            fix,
        );
    }
    let lists = |zones: &Value, zone: &str| items(zones).any(|listed| listed == zone);
    let is_usable = |zone: &str| {
        lists(&size["locationInfo"][0]["zones"], zone)
            && !restrictions
                .iter()
                .any(|restriction| lists(&restriction["restrictionInfo"]["zones"], zone))
    };
    match wanted.zones.iter().find(|zone| !is_usable(zone)) {
        Some(zone) => AccountCheck::failed(
            Subject::Zones,
            format!("the subscription can't have {name} in zone {zone} of {region}"),
            fix,
        ),
        None => AccountCheck::passed(
            Subject::MachineTypes,
            format!("{name} is available in {region}"),
        ),
    }
}

/// Returns the vCPUs that the machines need, by the name of the quota. Spot machines count against
/// a separate quota. Any other machine counts against both the region's quota and its family's.
fn vcpus_by_quota(sizes: &Value, machines: &[Machines]) -> BTreeMap<String, u64> {
    let mut needed = BTreeMap::<String, u64>::new();
    for wanted in machines.iter().filter(|wanted| wanted.count > 0) {
        let Some(size) = size_named(sizes, wanted.size) else {
            continue;
        };
        let vcpus = items(&size["capabilities"]).find(|capability| capability["name"] == "vCPUs");
        let vcpus = vcpus
            .and_then(|capability| number(&capability["value"]))
            .unwrap_or(0);
        let family = size["family"].as_str().unwrap_or_default();
        let quotas = if wanted.is_spot {
            vec!["lowPriorityCores"]
        } else {
            vec!["cores", family]
        };
        for quota in quotas {
            *needed.entry(quota.into()).or_default() += vcpus * u64::from(wanted.count);
        }
    }
    needed
}

fn check_quotas(
    usage: &Value,
    needed: &BTreeMap<String, u64>,
    region: &str,
    exists: bool,
) -> Vec<AccountCheck> {
    let check = |(quota, vcpus): (&String, &u64)| {
        let fix = format!(
            "raise the quota under Quotas in Azure's portal; `az vm list-usage --location {region} --output table` shows it"
        );
        let entry = items(usage)
            .find(|entry| has_name(&entry["name"]["value"], quota))
            .unwrap_or(&Value::Null);
        let Some(limit) = number(&entry["limit"]) else {
            return AccountCheck::unknown(
                Subject::Quotas,
                format!("Azure lists no quota {quota} in {region}"),
                fix,
            );
        };
        let used = if exists {
            0
        } else {
            number(&entry["currentValue"]).unwrap_or(0)
        };
        let free = limit.saturating_sub(used);
        let finding = format!(
            "the cluster needs {vcpus} vCPUs of the quota {quota} in {region}, which has room for {free}"
        );
        if *vcpus > free {
            return AccountCheck::failed(Subject::Quotas, finding, fix);
        }
        AccountCheck::passed(Subject::Quotas, finding)
    };
    needed.iter().map(check).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_provider::Outcome;

    use super::*;

    fn sizes() -> Value {
        let size = |name: &str, restrictions: Value| {
            json!({
                "name": name, "family": "standardDDSv5Family", "capabilities": [{ "name": "vCPUs", "value": "4" }],
                "locationInfo": [{ "zones": ["1", "2"] }], "restrictions": restrictions,
            })
        };
        json!([
            size("Standard_Free", json!([])),
            size("Standard_Denied", json!([{ "type": "Location" }])),
            size(
                "Standard_Zonal",
                json!([{ "type": "Zone", "restrictionInfo": { "zones": ["2"] } }])
            ),
        ])
    }

    #[test]
    fn a_machine_type_must_be_open_to_the_subscription_in_each_zone() {
        let cases = [
            ("standard_free", "2", Outcome::Passed),
            ("Standard_Free", "3", Outcome::Failed),
            ("Standard_Zonal", "1", Outcome::Passed),
            ("Standard_Zonal", "2", Outcome::Failed),
            ("Standard_Denied", "1", Outcome::Failed),
            ("Standard_Missing", "1", Outcome::Failed),
        ];
        for (size, zone, expected) in cases {
            let zones = [zone.to_owned()];
            let check = check_size(
                &sizes(),
                &Machines {
                    size,
                    count: 1,
                    zones: &zones,
                    is_spot: false,
                },
                "westeurope",
            );
            assert_eq!(check.outcome, expected, "{}", check.finding);
        }
    }

    #[test]
    fn each_quota_must_have_room_and_a_cluster_does_not_count_against_itself() {
        let machines = [false, true].map(|is_spot| Machines {
            size: "Standard_Free",
            count: 2,
            zones: &[],
            is_spot,
        });
        let needed = vcpus_by_quota(&sizes(), &machines);
        let quota = |name: &str, used: &str| json!({ "name": { "value": name }, "currentValue": used, "limit": "10" });
        let usage = json!([quota("cores", "2"), quota("standardDDSv5Family", "8")]);
        let outcomes = |exists: bool| -> Vec<Outcome> {
            check_quotas(&usage, &needed, "westeurope", exists)
                .into_iter()
                .map(|check| check.outcome)
                .collect()
        };
        assert_eq!(
            outcomes(false),
            [Outcome::Passed, Outcome::Unknown, Outcome::Failed]
        );
        assert_eq!(
            outcomes(true),
            [Outcome::Passed, Outcome::Unknown, Outcome::Passed]
        );
    }

    #[test]
    fn a_minor_with_only_long_term_support_is_refused_for_a_new_cluster() {
        let version = |minor: &str, plan: &str| json!({ "version": minor, "capabilities": { "supportPlan": [plan] } });
        let versions = json!({ "values": [version("1.35", "KubernetesOfficial"), version("1.31", "AKSLongTermSupport")] });
        assert_eq!(
            check_version(&versions, "1.35", "westeurope", false).outcome,
            Outcome::Passed
        );
        assert_eq!(
            check_version(&versions, "1.31", "westeurope", false).outcome,
            Outcome::Failed
        );
        assert_eq!(
            check_version(&versions, "1.31", "westeurope", true).outcome,
            Outcome::Unknown
        );
    }
}
