//! Configs for the tests of every module.

use std::collections::BTreeMap;

use windlass_spec::{
    Architecture, Cluster, ClusterId, Lockfile, MachineTraits, NodeConfig, Revision, Role,
    SecretName, Shape, catalog,
};

pub(crate) fn cluster_id() -> ClusterId {
    ClusterId::from_random([1; 8])
}

pub(crate) fn config(role: Role) -> NodeConfig {
    config_with(role, "{}")
}

/// `fields` is YAML for the cluster's `spec`.
pub(crate) fn cluster_with(fields: &str) -> (Cluster, Lockfile) {
    let mut values = Shape::default()
        .generate(&"dev".parse().unwrap(), "local")
        .unwrap()
        .values();
    values[0]["spec"] = windlass_spec::yaml::from_str(fields).unwrap();
    values[0]["spec"]["cloudProvider"] = "local".into();
    let (cluster, _) = windlass_spec::Manifest::from_values("test", &values)
        .unwrap()
        .resolve(None)
        .unwrap();
    let assets = catalog::assets(
        &cluster.kubernetes_version,
        &cluster.assets,
        Architecture::Amd64,
    )
    .unwrap();
    let lockfile = Lockfile::new(
        &cluster,
        cluster_id(),
        Architecture::Amd64,
        assets,
        ("127.0.0.1".into(), 1),
    );
    (cluster, lockfile)
}

pub(crate) fn config_with(role: Role, fields: &str) -> NodeConfig {
    config_with_secrets(role, fields, &BTreeMap::new())
}

/// `secrets` has the revision of each secret that is stored.
pub(crate) fn config_with_secrets(
    role: Role,
    fields: &str,
    secrets: &BTreeMap<SecretName, Revision>,
) -> NodeConfig {
    let (cluster, lockfile) = cluster_with(fields);
    let group = cluster
        .groups
        .iter()
        .find(|group| group.role == role)
        .unwrap();
    NodeConfig::new(
        &cluster,
        group,
        &lockfile,
        MachineTraits::default(),
        secrets,
    )
}
