use std::path::PathBuf;

use windlass_assets::Progress;
use windlass_ops::Event;
use windlass_spec::{ClusterName, Secret};
use windlass_state::{Access, Author, Store, Term};

use super::*;

/// Does what `windlass unlock --yes` does to a folder store, just as the last step finishes.
struct UnlocksAtTheEnd {
    lease_file: PathBuf,
}

impl Progress for UnlocksAtTheEnd {}

impl Ui for UnlocksAtTheEnd {
    fn finished(&self, _: &Step) {
        std::fs::remove_file(&self.lease_file).unwrap();
    }

    fn warn(&self, _: &str) {}
    fn doing(&self, _: &str) {}
    fn event(&self, _: &Event) {}
    fn catch_interrupt(&self, _: bool) {}

    fn is_interrupted(&self) -> bool {
        false
    }

    fn passphrase(&self, _: bool) -> Result<Secret> {
        bail!("the cluster has no keys")
    }
}

#[tokio::test]
async fn a_run_that_loses_its_lease_at_the_last_moment_fails() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path().to_str().unwrap(), Access::default()).unwrap();
    let name: ClusterName = "late".parse().unwrap();
    let author = Author {
        who: "tester".into(),
        command: "up".into(),
    };
    let lease = store.lease(&name, &author, Term::LONG).await.unwrap();
    let planned = Planned {
        loaded: Loaded {
            record: Record::default(),
            version: None,
            adopted: Vec::new(),
        },
        wanted: Module::default(),
        module: Module::default(),
        addresses: Addresses::default(),
        destroys: false,
        known: Known::new(),
        reviewed: BTreeSet::new(),
        is_spent: false,
    };
    let tofu = Tofu {
        state: store.cluster(&name),
        cache: Cache::new(folder.path().join("cache"), true),
        ui: Rc::new(UnlocksAtTheEnd {
            lease_file: folder.path().join("windlass/late/lease.json"),
        }),
        workspace: OnceCell::new(),
        forgotten: RefCell::default(),
        parts: &[],
        planned: RefCell::new(Some(planned)),
    };
    // This step only stores the record, so the test needs no OpenTofu.
    let plan = windlass_plan::plan(
        &[Desired::new(ResourceId::new(STATE, "own"), json!({}), "")],
        &[],
    )
    .unwrap();
    let error = tofu.run(&[&plan.steps[0]], &lease).await.unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(windlass_state::Error::LeaseLost)),
        "{error:#}"
    );
}

#[test]
fn a_part_is_left_to_the_cloud_only_if_what_it_is_part_of_is_deleted() {
    let remaining = |kinds: &[&str]| {
        let resource = |kind: &&str| json!({ "mode": "managed", "type": kind, "name": "x", "instances": [{}] });
        let mut state = json!({ "resources": kinds.iter().map(resource).collect::<Vec<_>>() });
        leave_out(
            &[Part {
                kind: "a_pool",
                of: "a_cluster",
            }],
            &mut state,
        );
        resources(&state).into_keys().collect::<Vec<_>>()
    };
    assert_eq!(
        remaining(&["a_cluster", "a_network", "a_pool"]),
        ["a_cluster.x", "a_network.x"]
    );
    assert_eq!(
        remaining(&["a_network", "a_pool"]),
        ["a_network.x", "a_pool.x"]
    );
}
