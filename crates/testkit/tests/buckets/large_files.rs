//! Files that take more than one request.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use windlass_state::{Key, Prefix};
use windlass_testkit::TestStore;
use windlass_testkit::gcs::Fault;

use crate::{open, plan_faults};

const PART: usize = 8 << 20;

struct Setup {
    store: TestStore,
    backups: Prefix,
    contents: Vec<u8>,
    source: PathBuf,
    folder: TempDir,
}

fn key(name: &str) -> Key<File> {
    Key::new(name)
}

impl Setup {
    fn new() -> Self {
        let store = TestStore::gcs();
        let folder = tempfile::tempdir().unwrap();
        // Its length is a prime, so that a part at a wrong offset shows.
        let pattern: Vec<u8> = (0..251).collect();
        let contents = pattern.repeat((2 * PART + 1000) / pattern.len());
        let source = folder.path().join("snapshot");
        std::fs::write(&source, &contents).unwrap();
        Self {
            backups: open(&store).root().below("backups"),
            store,
            contents,
            source,
            folder,
        }
    }

    fn is_stored(&self, name: &str) -> bool {
        self.store.bucket().get(&format!("team/backups/{name}")) == Some(self.contents.as_slice())
    }

    /// Drops an upload after its first part, as a kill would.
    async fn abandon_upload(&self, name: &str) {
        let before = self.backups.uploaded_bytes();
        let has_begun = async {
            while self.backups.uploaded_bytes() == before {
                tokio::task::yield_now().await;
            }
        };
        let key = key(name);
        tokio::select! {
            () = has_begun => {}
            outcome = self.backups.put_file(&key, &self.source) => panic!("the upload has ended: {outcome:?}"),
        }
    }
}

#[tokio::test]
async fn an_upload_goes_in_parts_and_survives_broken_connections() {
    let setup = Setup::new();
    plan_faults(&setup.store, "partNumber=2", Fault::LoseAnswer, 2);
    plan_faults(
        &setup.store,
        "partNumber=3",
        Fault::Refuse(400, "RequestTimeout"),
        1,
    );
    plan_faults(
        &setup.store,
        "POST /state/team/backups/a.db?uploadId",
        Fault::LoseAnswer,
        1,
    );
    setup
        .backups
        .put_file(&key("a.db"), &setup.source)
        .await
        .unwrap();
    assert!(setup.is_stored("a.db"));
    assert_eq!(setup.backups.uploaded_bytes(), setup.contents.len() as u64);

    setup
        .backups
        .put_file(&key("a.db"), &setup.source)
        .await
        .unwrap();
    let bucket = setup.store.bucket();
    assert!(bucket.faults.is_empty());
    assert_eq!(bucket.largest_request, PART);
    assert_eq!(bucket.writes["team/backups/a.db"], 1);
    assert_eq!(bucket.names(), ["team/backups/a.db"]);
}

#[tokio::test]
async fn a_download_goes_on_where_each_connection_broke() {
    let setup = Setup::new();
    setup
        .store
        .bucket()
        .put("team/backups/a.db", setup.contents.clone());
    // More often than any one request is retried.
    plan_faults(&setup.store, "GET", Fault::CutAfter(1 << 20), 7);
    let target = setup.folder.path().join("copy");
    setup.backups.get_file(&key("a.db"), &target).await.unwrap();
    assert!(std::fs::read(target).unwrap() == setup.contents);
}

#[tokio::test]
async fn an_upload_that_fails_leaves_nothing() {
    let setup = Setup::new();
    plan_faults(
        &setup.store,
        "partNumber=2",
        Fault::Refuse(403, "AccessDenied"),
        1,
    );
    setup
        .backups
        .put_file(&key("a.db"), &setup.source)
        .await
        .unwrap_err();
    assert_eq!(setup.store.bucket().unfinished_uploads(), 0);
    assert!(setup.store.bucket().names().is_empty());
}

#[tokio::test]
async fn the_parts_of_a_killed_upload_are_removed_later() {
    let setup = Setup::new();
    let unfinished = || setup.store.bucket().unfinished_uploads();
    setup.abandon_upload("a.db").await;
    setup.abandon_upload("b.db").await;
    assert_eq!(unfinished(), 2);
    assert!(setup.backups.paths().await.unwrap().is_empty());

    // That of another file may still be running.
    setup
        .backups
        .put_file(&key("a.db"), &setup.source)
        .await
        .unwrap();
    assert_eq!(unfinished(), 1);

    setup.store.bucket().clock_offset = Duration::from_secs(2 * 3600);
    setup
        .backups
        .put_file(&key("c.db"), &setup.source)
        .await
        .unwrap();
    assert_eq!(unfinished(), 0);

    setup.abandon_upload("d.db").await;
    setup.backups.abort_uploads().await.unwrap();
    assert_eq!(unfinished(), 0);
    assert_eq!(
        setup.store.bucket().names(),
        ["team/backups/a.db", "team/backups/c.db"]
    );
}

#[tokio::test]
async fn without_the_right_to_multipart_uploads_a_file_is_streamed_in_one_request() {
    let setup = Setup::new();
    plan_faults(
        &setup.store,
        "?uploads",
        Fault::Refuse(403, "AccessDenied"),
        1,
    );
    setup
        .backups
        .put_file(&key("a.db"), &setup.source)
        .await
        .unwrap();
    assert!(setup.is_stored("a.db"));
    assert_eq!(setup.store.bucket().largest_request, setup.contents.len());
}

#[tokio::test]
async fn a_mirrors_file_replaces_the_one_that_is_there() {
    let setup = Setup::new();
    setup
        .store
        .bucket()
        .put("team/backups/kubelet", b"corrupt".into());
    open(&setup.store)
        .put_mirrored_file("backups/kubelet", &setup.source)
        .await
        .unwrap();
    assert!(setup.is_stored("kubelet"));
    assert_eq!(setup.store.bucket().largest_request, PART);
}
