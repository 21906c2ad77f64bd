//! What to use in place of the commands and flags that kOps has and Windlass lacks.

use clap::error::{ContextKind, ContextValue};

const LOCAL_ONLY: &str = "is for clouds, and the only provider is local: leave it out";
const NO_ROTATION: &str =
    "is not needed: `windlass rotate` does every stage, and `windlass get certificates` lists them";

/// Words of kOps' command line, and what to say of each. One that ends in `*` is the start of several.
const ADVICE: [(&str, &str); 27] = [
    (
        "--interactive -i",
        "is not there: roll one group with --instance-group, or one node with `windlass delete instance`",
    ),
    ("--validate-count", "is not needed: a new machine counts once it is healthy, and --node-interval adds a pause"),
    ("--bastion-interval", "is not needed: no group is a bastion"),
    ("keypair keypairs promote trust distrust", NO_ROTATION),
    (
        "--k8s-resources --private-key --ssh-user",
        "is not needed: nodes upload their own dumps, and the objects are always gathered",
    ),
    (
        "addons clusterapi enroll instance-selector",
        "has no counterpart: `windlass toolbox` has only `template` and `dump`; addons go in spec.addons",
    ),
    ("ciliumpassword", "is for Cilium, which is not supported: the secrets are dockerconfig and encryptionconfig"),
    ("gen-cli-docs", "is not there: use --help, or docs/cli.md"),
    (
        "terraform cloudformation --out",
        "is for Terraform output, which local clusters lack: review changes with --save-plan FILE and -o json",
    ),
    (
        "--phase --lifecycle-overrides --instance-group --instance-group-roles",
        "is not there: a plan is carried out whole, and replaces no node. `rolling-update cluster` takes groups and roles",
    ),
    ("--prune", "is not needed: whatever left the manifest is always in the plan"),
    ("--ignore-kubelet-version-skew", "is not needed: workers get a version only once every API server has it"),
    (
        "--internal --api-server --api-public-name --api-loadbalancer-type --api-ssl-certificate",
        "is not there: a local cluster's API is on 127.0.0.1, and spec.local.apiPort sets the port",
    ),
    (
        "--kubeconfig --use-kubeconfig",
        "is not needed: Windlass reaches the API with the keys in the state, and KUBECONFIG says where it exports to",
    ),
    ("--max-unready-nodes", "is not there: `validate cluster -o json` lists each failure, for a script to weigh"),
    (
        "--external --region",
        "is not there: `windlass local discard ID` deletes the machines of a cluster whose state is gone",
    ),
    ("--wait --count --interval", "is not needed: this command returns when its work is done"),
    ("--config", "is not there: use --state, or WINDLASS_STATE_STORE"),
    (
        "-v --v --logtostderr --alsologtostderr --vmodule",
        "is not there: progress and causes are always printed, and `windlass exec NODE -- journalctl` has the nodes' logs",
    ),
    ("--container-runtime", "is not needed: every node runs containerd"),
    ("--ssh-public-key", "belongs to `windlass create sshpublickey -i FILE`"),
    ("set unset", "is `windlass edit cluster --set PATH=VALUE`, or --unset PATH"),
    ("describe", "is `windlass get`, with -o yaml"),
    ("--server", "is not there: `windlass history` shows who changed the cluster, and `kubectl version` what it runs"),
    ("--type", "is not there: `windlass get clusters` and `windlass get secrets` list what is stored"),
    ("aws gce azure openstack digitalocean hetzner scaleway", "is not supported: the only provider is local"),
    (
        "--zone --zones --subnet --subnets --utility-subnets --topology --bastion* --dns* --image --project --vpc --network-id --ipv6 \
         --admin-access --ssh-access --associate-public-ip --cloud-labels --disable-subnet-tags --discovery-store --instance-manager \
         --encrypt-etcd-storage --etcd-storage-type --gce-* --os-* --control-plane-* --master-* --node-*",
        LOCAL_ONLY,
    ),
];

/// The message for a word that is kOps', in place of the parser's own.
pub fn advice(error: &clap::Error) -> Option<String> {
    let kinds = [ContextKind::InvalidSubcommand, ContextKind::InvalidValue, ContextKind::InvalidArg];
    let ContextValue::String(word) = kinds.into_iter().find_map(|kind| error.get(kind))? else { return None };
    let word = word.split('=').next()?;
    // A flag of ours with a bad value is named with its placeholder, and a near miss has a better suggestion.
    let is_typo = error.get(ContextKind::SuggestedArg).is_some() && word.contains("-cou");
    let matches = |known: &str| {
        known
            .strip_suffix('*')
            .map_or(word == known, |start| word.starts_with(start) && !word.contains(' ') && !is_typo)
    };
    let (_, advice) = ADVICE.iter().find(|(words, _)| words.split_whitespace().any(matches))?;
    Some(format!("error: kOps' {word} {advice}"))
}
