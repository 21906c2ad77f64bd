//! Every honoured field has an effect, and every flag exists in the real programs.

mod google;
mod metrics_firewall;
mod modules;

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::{Value, json};
use windlass_spec::*;
use windlass_testkit::samples::{self, Sample, samples};
use windlass_testkit::{run, variants};

/// These have one valid value, which is also what happens without them.
const ONLY_VALUE: [&str; 10] = [
    "api.loadBalancer.class",
    "instanceInterruptionBehavior",
    "kubeDNS.domain",
    "kubeDNS.serverIP",
    "networking.calico.nftablesMode",
    "networking.cilium.enableRemoteNodeIdentity",
    "cloudProvider",
    "networking.kubenet",
    "authorization.rbac",
    "kubeDNS.provider",
];
/// Nothing scales a local group, and the sample's groups don't need an agent for ARM.
const ONLY_CHECKED: [&str; 3] = [
    "maxSize",
    "assets.agents.urlArm64",
    "assets.agents.hashArm64",
];

fn documents(version: &str) -> Vec<Value> {
    let shape = Shape {
        kubernetes_version: version.parse().ok(),
        ..Shape::default()
    };
    let mut documents = shape
        .generate(&"dev".parse().unwrap(), "local")
        .unwrap()
        .values();
    documents.push(
        json!({ "apiVersion": "windlass/v1", "kind": "SSHCredential", "spec": { "publicKey": samples::ssh_key(1) } }),
    );
    documents
}

fn resolve(documents: &[Value]) -> Result<(Cluster, Lock, Vec<NodeConfig>), Diagnostics> {
    let mut cluster = variants::resolve(documents)?;
    windlass_addons::meet_needs_of_nodes(&mut cluster);
    let assets = catalog::assets(
        &cluster.kubernetes_version,
        &cluster.assets,
        Architecture::Amd64,
    )
    .unwrap();
    let lock = Lock::new(
        &cluster,
        ClusterId::from_random([1; 8]),
        Architecture::Amd64,
        assets,
        ("127.0.0.1".into(), 1),
    );
    let secrets = [(SecretName::EncryptionConfig, Revision::of(&1))].into();
    let config =
        |group| NodeConfig::new(&cluster, group, &lock, MachineTraits::default(), &secrets);
    let configs = cluster.groups.iter().map(config).collect();
    Ok((cluster, lock, configs))
}

/// All that a plan is made from.
fn effect(documents: &[Value]) -> Result<String, Diagnostics> {
    let (cluster, lock, configs) = resolve(documents)?;
    if cluster.managed.is_some() {
        return Ok(modules::of(&cluster, &lock).unwrap());
    }
    let for_arm = catalog::assets(
        &cluster.kubernetes_version,
        &cluster.assets,
        Architecture::Arm64,
    )
    .ok();
    let releases: Vec<_> = windlass_addons::addons(&cluster, 34)
        .into_iter()
        .map(|addon| (addon.release, addon.needs))
        .collect();
    let addons = (windlass_addons::core_objects(&cluster), releases);
    let limits: Vec<_> = cluster
        .groups
        .iter()
        .map(|group| (group.rolling_update, &group.hosts, group.architecture))
        .collect();
    let rest = (
        &cluster.local,
        &cluster.metal,
        &cluster.keys,
        limits,
        cluster.max_concurrent_nodes,
        cluster.upkeep,
    );
    Ok(format!(
        "{} {rest:?}",
        json!([
            configs,
            addons,
            cluster.instances(),
            for_arm,
            modules::of(&cluster, &lock)
        ])
    ))
}

#[test]
fn changing_any_honoured_field_changes_what_is_planned() {
    let (samples, mut faults) = (samples(), Vec::new());
    for sample in &samples {
        let [before, after] =
            [false, true].map(|changed| effect(&sample.applied_to(documents(""), changed)));
        match (before, after) {
            (Err(refusal), _) | (_, Err(refusal)) => {
                faults.push(format!("{} is refused: {refusal}", sample.path))
            }
            (Ok(before), Ok(after)) => {
                let is_exempt = ONLY_VALUE
                    .iter()
                    .chain(&ONLY_CHECKED)
                    .any(|path| sample.path == *path);
                faults.extend(
                    (before == after && !is_exempt)
                        .then(|| format!("{} {} has no effect", sample.kind, sample.path)),
                );
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    assert!(samples.len() > 450, "{}", samples.len());
}

/// The test above tries each field on one cloud only.
#[test]
fn on_gce_and_in_managed_clusters_every_field_has_an_effect_or_a_diagnostic() {
    let (mut faults, mut effects) = (Vec::new(), 0);
    let findings = |documents: &[Value]| {
        Some(
            Manifest::from_values("sample", documents)
                .ok()?
                .resolve(None)
                .ok()?
                .1
                .0
                .len(),
        )
    };
    for (cloud, sample) in samples()
        .iter()
        .flat_map(|sample| ["gce", "eks", "gke", "aks"].map(|cloud| (cloud, sample)))
    {
        if (cloud == "gce" && sample.cloud.is_none())
            || ONLY_VALUE
                .iter()
                .chain(&ONLY_CHECKED)
                .any(|path| sample.path == *path)
        {
            continue;
        }
        let [before, after] =
            [false, true].map(|changed| sample.on(cloud).applied_to(documents(""), changed));
        if findings(&after).is_some_and(|count| {
            Some(count) <= findings(&variants::documents(json!({ "cloudProvider": cloud })))
        }) {
            effects += 1;
            faults.extend(
                (effect(&before).ok() == effect(&after).ok())
                    .then(|| format!("{cloud} ignores {} {}", sample.kind, sample.path)),
            );
        }
    }
    assert!(faults.is_empty() && effects > 60, "{effects}: {faults:#?}");
}

/// A program reads all its flags before it prints its version, so that checks their names and their values' forms.
#[test]
#[ignore = "needs root: see scripts/test"]
fn every_flag_is_one_that_the_programs_of_each_tested_minor_take() {
    let is_flag = |sample: &Sample| {
        sample.kind == "Cluster"
            && !sample.path.starts_with("kubeDNS")
            && ["kube", "masterKubelet"]
                .iter()
                .any(|start| sample.path.starts_with(start))
    };
    let samples: Vec<Sample> = samples()
        .into_iter()
        .filter(|sample| is_flag(sample) && sample.path != "kubernetesVersion")
        .collect();
    for version in catalog::tested_versions().iter().map(ToString::to_string) {
        let mut arguments = BTreeMap::<String, std::collections::BTreeSet<String>>::new();
        for sample in &samples {
            let (_, _, configs) = resolve(&sample.applied_to(documents(&version), true)).unwrap();
            for (program, component) in configs[0]
                .settings
                .components
                .iter()
                .filter(|(name, _)| name.starts_with("kube"))
            {
                let flags = component
                    .flag_values()
                    .into_iter()
                    .map(|(flag, value)| format!("--{flag}={value}"));
                arguments.entry(program.clone()).or_default().extend(flags);
            }
        }
        assert!(
            arguments.len() == 5
                && arguments.values().map(|flags| flags.len()).sum::<usize>() > 180
        );
        for (program, flags) in arguments {
            let asset = windlass_testkit::packages(&version)
                .into_iter()
                .find(|asset| asset.programs.contains(&program))
                .unwrap();
            let path = windlass_testkit::fetch(&asset).join(&program);
            assert_eq!(
                run(Command::new(&path).args(flags).arg("--version"), "")
                    .ok()
                    .trim(),
                format!("Kubernetes v{version}")
            );
            run(
                Command::new(&path).args(["--no-such-flag=1", "--version"]),
                "",
            )
            .fails_with(&["no-such-flag"]);
        }
    }
}

/// The scheduler checks its gates before it prints its version, and refuses those that it does not know.
#[test]
#[ignore = "needs root: see scripts/test"]
fn what_the_catalog_calls_removed_or_locked_is_refused_by_that_minor_and_no_earlier() {
    let catalog: Value = yaml::from_str(include_str!("../../../spec/catalog.yaml")).unwrap();
    let (versions, mut faults, mut count) = (catalog::tested_versions(), Vec::new(), 0);
    let takes = |version: &KubernetesVersion, program: &str, argument: &str| {
        let asset = windlass_testkit::packages(&version.to_string())
            .into_iter()
            .find(|asset| asset.programs.iter().any(|own| own == program));
        let outcome = run(
            Command::new(windlass_testkit::fetch(&asset.unwrap()).join(program))
                .args([argument, "--version"]),
            "",
        );
        outcome.code == Some(0)
    };
    for (index, version) in versions.iter().enumerate() {
        let words = |list: &Value| {
            list.as_str()
                .unwrap_or_default()
                .split_whitespace()
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        let (removed, locked) = (
            &catalog["minors"][index]["removed"],
            &catalog["minors"][index]["locked"],
        );
        let gates = |list: &Value, value| {
            words(list)
                .into_iter()
                .map(move |gate| ("kube-scheduler", format!("--feature-gates={gate}={value}")))
        };
        let flags = removed["flags"].as_object().into_iter().flatten();
        let flags = flags.flat_map(|(program, list)| {
            words(list)
                .into_iter()
                .map(move |flag| (program.as_str(), format!("--{flag}=1")))
        });
        let refused = gates(&removed["gates"], true).chain(gates(&removed["gates"], false));
        for (program, argument) in refused
            .chain(flags)
            .chain(gates(&locked["enabled"], false))
            .chain(gates(&locked["disabled"], true))
        {
            count += 1;
            faults.extend(
                takes(version, program, &argument)
                    .then(|| format!("{program} {version} takes {argument}")),
            );
        }
        for gate in words(&removed["gates"]).iter().filter(|_| index > 0) {
            let was_known = [true, false].iter().any(|value| {
                takes(
                    &versions[index - 1],
                    "kube-scheduler",
                    &format!("--feature-gates={gate}={value}"),
                )
            });
            faults.extend((!was_known).then(|| format!("{gate} is gone before {version}")));
        }
    }
    assert!(faults.is_empty() && count > 100, "{count}: {faults:#?}");
}
