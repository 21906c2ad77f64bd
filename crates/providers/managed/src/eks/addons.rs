//! EKS's add-ons, each at the version that EKS recommends for the cluster's minor version of
//! Kubernetes.

use serde_json::{Value, json};
use windlass_addons::{MADE_BY, VOLUME_KEY_ACTIONS};
use windlass_spec::managed::Pool;
use windlass_terraform::{Block, Module, attribute};

use super::iam::{role, trust};
use super::schema::{ADDON, CLUSTER, LONGEST_NAME, POOL, ROLE};
use crate::inputs::{Inputs, MAIN};

const VERSION: &str = "data.aws_eks_addon_version";
const CORE_DNS: &str = "coredns";
const EBS_DRIVER: &str = "aws-ebs-csi-driver";
const IDENTITY_AGENT: &str = "eks-pod-identity-agent";
const EBS_ROLE: &str = "ebs-csi";

pub(crate) fn add(module: &mut Module, inputs: &Inputs) {
    let wanted = &inputs.managed.eks_addons;
    if wanted.vpc_cni {
        add_one(module, inputs, "vpc-cni", "the pod network");
    }
    if wanted.kube_proxy {
        add_one(module, inputs, "kube-proxy", "the addresses of Services");
    }
    if wanted.core_dns && can_have_deployment(inputs, CORE_DNS) {
        add_one(module, inputs, CORE_DNS, "cluster DNS");
    }
    if wanted.ebs_csi_driver {
        add_ebs_driver(module, inputs);
    }
}

/// Returns whether an add-on that runs a Deployment may be in the module: if some pool's nodes can
/// take its pods, or if it already exists. The creation of an add-on fails unless its pods become
/// ready.
fn can_have_deployment(inputs: &Inputs, name: &str) -> bool {
    let takes_addons = |pool: &Pool| {
        pool.size > 0
            && pool
                .taints
                .iter()
                .all(|taint| !taint.repels() || taint.key == "CriticalAddonsOnly")
    };
    inputs.managed.pools.iter().any(takes_addons) || !inputs.attribute(ADDON, name).is_null()
}

fn add_one<'m>(
    module: &'m mut Module,
    inputs: &Inputs,
    name: &str,
    purpose: &str,
) -> &'m mut Block {
    module.add(
        VERSION,
        name,
        json!({ "addon_name": name, "kubernetes_version": inputs.minor() }),
        "",
    );
    let body = json!({
        "cluster_name": attribute(CLUSTER, MAIN, "name"),
        "addon_name": name,
        "addon_version": attribute(VERSION, name, "version"),
        // EKS installs the VPC CNI, kube-proxy and CoreDNS with each cluster, unmanaged, and an
        // add-on takes them over only by overwriting them.
        "resolve_conflicts_on_create": "OVERWRITE",
        "resolve_conflicts_on_update": "PRESERVE",
        // An add-on that is turned off in the manifest goes on running, for the operator to manage.
        "preserve": true,
        "tags=": inputs.tags(Value::Null),
    });
    let pools = module
        .blocks
        .iter()
        .filter(|block| block.kind == POOL)
        .map(|block| block.identity.clone())
        .collect();
    let block = module
        .add(ADDON, name, body, purpose)
        .imported_by(format!("{}:{name}", inputs.name(LONGEST_NAME)));
    // The add-on depends on the pools, because its pods need nodes, and EKS asks for add-ons to be
    // upgraded after the nodes.
    block.needs = pools;
    // On an existing cluster, the operator may have installed the add-on by hand. It is then
    // imported.
    block.may_exist = !inputs.attribute(CLUSTER, MAIN).is_null();
    block
}

/// Adds the EBS CSI driver, its IAM role, and the Pod Identity agent that hands it that role. The
/// driver's controller gets a role of its own, so that no node has the right to delete volumes.
fn add_ebs_driver(module: &mut Module, inputs: &Inputs) {
    let first = module.blocks.len();
    let mut of_pods = trust("pods.eks");
    of_pods["Action"] = json!(["sts:AssumeRole", "sts:TagSession"]);
    let role_name = role(
        module,
        inputs,
        EBS_ROLE,
        of_pods,
        &["service-role/AmazonEBSCSIDriverPolicy"],
    );
    // AWS's managed policy lacks these KMS permissions. The driver needs them in an account that
    // encrypts new volumes with a customer managed key.
    let keys = json!({
        "Effect": "Allow",
        "Action": VOLUME_KEY_ACTIONS.split_whitespace().collect::<Vec<_>>(),
        "Resource": "*",
        "Condition": { "StringEquals": { "kms:ViaService": format!("ec2.{}.amazonaws.com", inputs.managed.location.region) } },
    });
    let policy = json!({ "Version": "2012-10-17", "Statement": [keys] }).to_string();
    let body = json!({ "name": "volume-keys", "role": attribute(ROLE, EBS_ROLE, "name"), "policy": policy });
    module
        .add(
            "aws_iam_role_policy",
            EBS_ROLE,
            body,
            "the keys of encrypted volumes",
        )
        .imported_by(format!("{role_name}:volume-keys"));
    let rights: Vec<String> = module.blocks[first..]
        .iter()
        .map(|block| block.identity.clone())
        .collect();

    let agent = add_one(
        module,
        inputs,
        IDENTITY_AGENT,
        "gives the EBS driver its role",
    )
    .identity
    .clone();
    if !can_have_deployment(inputs, EBS_DRIVER) {
        return;
    }
    // The tag proves which cluster a volume belongs to, even after its PersistentVolume or the
    // whole cluster has been deleted.
    let settings = json!({
        "controller": { "extraVolumeTags": { MADE_BY: inputs.lockfile.id } },
        "defaultStorageClass": { "enabled": true },
    });
    let driver = add_one(
        module,
        inputs,
        EBS_DRIVER,
        "volumes for PersistentVolumeClaims, and a default StorageClass",
    );
    driver.body["configuration_values"] = json!(settings.to_string());
    driver.body["pod_identity_association"] = json!({ "role_arn": attribute(ROLE, EBS_ROLE, "arn"), "service_account": "ebs-csi-controller-sa" });
    driver.needs.extend(rights);
    driver.needs.push(agent);
}
