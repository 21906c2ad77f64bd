//! Tests that a run notices the loss of its lease.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;

use serde_json::json;
use windlass_assets::Progress;
use windlass_plan::{Desired, ResourceId, ResourceKind, Step};
use windlass_provider::ProviderUi;
use windlass_spec::ClusterName;
use windlass_state::{Access, Author, LeaseTerm, Store};
use windlass_terraform::{Addresses, Module};

use windlass_provider::OpenTofuRunner;

use super::*;
use crate::record::Record;
use crate::state::Attributes;

/// Does what `windlass unlock --yes` does to a store in a directory, just as the last step
/// finishes.
struct UnlocksAtTheEnd {
    lease_file: PathBuf,
}

impl Progress for UnlocksAtTheEnd {}

impl ProviderUi for UnlocksAtTheEnd {
    fn finished(&self, _: &Step) {
        std::fs::remove_file(&self.lease_file).unwrap();
    }

    fn warn(&self, _: &str) {}
    fn doing(&self, _: &str) {}

    fn catch_interrupt(&self, _: bool) {}

    fn is_interrupted(&self) -> bool {
        false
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
    let lease = store.lease(&name, &author, LeaseTerm::LONG).await.unwrap();
    let planned = ReviewedPlan {
        loaded: LoadedRecord {
            record: Record::default(),
            version: None,
            adopted: Vec::new(),
        },
        wanted: Module::default(),
        module: Module::default(),
        addresses: Addresses::default(),
        destroys: false,
        known: Attributes::new(),
        reviewed: BTreeSet::new(),
        is_plan_used: false,
    };
    let tofu = Tofu {
        state: store.cluster(&name),
        cache: Cache::new(folder.path().join("cache"), true),
        ui: Rc::new(UnlocksAtTheEnd {
            lease_file: folder.path().join("windlass/late/lease.json"),
        }),
        workspace: OnceCell::new(),
        forgotten: RefCell::default(),
        types: SpecialTypes::default(),
        planned: RefCell::new(Some(planned)),
    };
    // This step only stores the record, so the test needs no OpenTofu.
    let plan = windlass_plan::plan(
        &[Desired::new(
            ResourceId::new(ResourceKind::OpenTofuState, "own"),
            json!({}),
            "",
        )],
        &[],
    )
    .unwrap();
    let error = tofu.run(&[&plan.steps[0]], &lease).await.unwrap_err();
    assert!(
        matches!(error.downcast_ref(), Some(windlass_state::Error::LeaseLost)),
        "{error:#}"
    );
}
