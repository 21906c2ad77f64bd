//! What to use in place of the commands and flags that kOps has and Windlass lacks.

use clap::error::{ContextKind, ContextValue};

const A_FIELD: &str =
    "is not there: docs/fields.md says whether a field does that, and --set sets one";
const NO_ROTATION: &str =
    "is not needed: `windlass rotate` does every stage, and `windlass get certificates` lists them";

/// Words of kOps' command line, and what to say of each. One that ends in `*` is the start of several.
const ADVICE: [(&str, &str); 26] = [
    (
        "--interactive -i",
        "is not there: roll one group with --instance-group, or one node with `windlass delete instance`",
    ),
    (
        "--validate-count",
        "is not needed: a new machine counts once it is healthy, and --node-interval adds a pause",
    ),
    ("keypair keypairs promote trust distrust", NO_ROTATION),
    (
        "--k8s-resources --private-key --ssh-user",
        "is not needed: nodes upload their own dumps, and the objects are always gathered",
    ),
    (
        "addons clusterapi enroll instance-selector",
        "has no counterpart: `windlass toolbox` has only `template` and `dump`; addons go in spec.addons",
    ),
    (
        "ciliumpassword",
        "is for Cilium, which is not supported: the secrets are dockerconfig and encryptionconfig",
    ),
    ("gen-cli-docs", "is not there: use --help, or docs/cli.md"),
    (
        "cloudformation --target --out",
        "is not there: `update cluster --target terraform --out FOLDER` writes the files for Terraform",
    ),
    (
        "--phase --lifecycle-overrides --instance-group --instance-group-roles",
        "is not there: a plan is carried out whole, and replaces no node. `rolling-update cluster` takes groups and roles",
    ),
    (
        "--prune",
        "is not needed: whatever left the manifest is always in the plan",
    ),
    (
        "--ignore-kubelet-version-skew",
        "is not needed: workers get a version only once every API server has it",
    ),
    (
        "--internal --api-server",
        "is not there: the API has one address, which spec.api or spec.local.apiPort decides",
    ),
    (
        "--kubeconfig --use-kubeconfig",
        "is not needed: Windlass reaches the API with the keys in the state, and KUBECONFIG says where it exports to",
    ),
    (
        "--max-unready-nodes",
        "is not there: `validate cluster -o json` lists each failure, for a script to weigh",
    ),
    (
        "--external --region",
        "is not there: `windlass local discard ID` deletes the machines of a cluster whose state is gone",
    ),
    (
        "--wait --count --interval",
        "is not needed: this command returns when its work is done",
    ),
    (
        "--config",
        "is not there: use --state, or WINDLASS_STATE_STORE",
    ),
    (
        "-v --v --logtostderr --alsologtostderr --vmodule",
        "is not there: progress and causes are always printed, and `windlass exec NODE -- journalctl` has the nodes' logs",
    ),
    (
        "--container-runtime",
        "is not needed: every node runs containerd",
    ),
    (
        "--ssh-public-key",
        "belongs to `windlass create sshpublickey -i FILE`",
    ),
    (
        "set unset",
        "is `windlass edit cluster --set PATH=VALUE`, or --unset PATH",
    ),
    ("describe", "is `windlass get`, with -o yaml"),
    (
        "--server",
        "is not there: `windlass history` shows who changed the cluster, and `kubectl version` what it runs",
    ),
    (
        "--type",
        "is not there: `windlass get clusters` and `windlass get secrets` list what is stored",
    ),
    (
        "azure openstack digitalocean hetzner scaleway",
        "is not supported: the providers are local, metal, aws, gce, eks, gke and aks",
    ),
    (
        "--zone --subnet --ipv6 --instance-manager --encrypt-etcd-storage --etcd-storage-type --gce-* --os-* \
         --bastion-* --control-plane-* --master-* --node-*",
        A_FIELD,
    ),
];

/// The message for a word that is kOps', in place of the parser's own.
pub fn advice(error: &clap::Error) -> Option<String> {
    let kinds = [
        ContextKind::InvalidSubcommand,
        ContextKind::InvalidValue,
        ContextKind::InvalidArg,
    ];
    let ContextValue::String(word) = kinds.into_iter().find_map(|kind| error.get(kind))? else {
        return None;
    };
    let word = word.split('=').next()?;
    // A flag of ours with a bad value is named with its placeholder, and a near miss has a better suggestion.
    let is_typo = error.get(ContextKind::SuggestedArg).is_some() && word.contains("-cou");
    let matches = |known: &str| {
        known.strip_suffix('*').map_or(word == known, |start| {
            word.starts_with(start) && !word.contains(' ') && !is_typo
        })
    };
    let (_, advice) = ADVICE
        .iter()
        .find(|(words, _)| words.split_whitespace().any(matches))?;
    Some(format!("error: kOps' {word} {advice}"))
}
