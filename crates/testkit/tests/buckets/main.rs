//! The bucket stores against the limits and failures that S3 and Cloud Storage document, and
//! Google's logins.

mod google_login;
mod large_files;
mod limits;

use windlass_state::{Access, Store};
use windlass_testkit::TestStore;
use windlass_testkit::gcs::Fault;

/// Each call gives a client of its own, as another process would have.
fn open(store: &TestStore) -> Store {
    let access = Access {
        variables: store.variables.iter().cloned().collect(),
        ..Access::default()
    };
    Store::open(&store.location, access).unwrap()
}

/// The next `count` requests that contain `text` get this fault.
fn plan_faults(store: &TestStore, text: &str, fault: Fault, count: usize) {
    store
        .bucket()
        .faults
        .extend(vec![(text.to_owned(), fault); count]);
}
