//! Throttling, conflicts, lost answers and paging.

use std::time::Duration;

use tokio::task::JoinSet;
use windlass_spec::ClusterName;
use windlass_state::{Author, Error, Key, LeaseTerm, documents};
use windlass_testkit::TestStore;
use windlass_testkit::gcs::Fault;

use crate::{open, plan_faults};

/// How many times faster than real time the clock runs in the tests that wait for back-offs.
const SPEED_UP: u32 = 10;

/// Makes tokio's clock run at most `SPEED_UP` times as fast as real time.
///
/// A clock that is only paused would jump to a request's time-out while the stand-in's thread is
/// still answering. This one moves in small steps, and slows down with its thread on a busy host.
fn speed_up_clock() {
    const STEP: Duration = Duration::from_millis(2);
    tokio::time::pause();
    tokio::spawn(async {
        loop {
            std::thread::sleep(STEP);
            tokio::time::sleep(STEP * SPEED_UP).await;
        }
    });
}

fn counter() -> Key<u32> {
    Key::new("counter.json")
}

/// Returns a store that takes one write a second to an object, by a clock that is sped up.
fn with_googles_write_limit() -> TestStore {
    speed_up_clock();
    let store = TestStore::gcs();
    store.bucket().write_interval = Duration::from_secs(1) / SPEED_UP;
    store
}

#[tokio::test]
async fn writers_of_one_object_all_get_their_turn_at_one_write_a_second() {
    let store = with_googles_write_limit();
    let mut writers = JoinSet::new();
    for number in 0..6 {
        let state = open(&store).root();
        writers.spawn(async move { state.overwrite(&counter(), &number).await.unwrap() });
    }
    writers.join_all().await;
    assert_eq!(store.bucket().writes["team/counter.json"], 6);
}

#[tokio::test]
async fn the_lease_is_written_only_for_news_and_steps_share_a_write() {
    let store = with_googles_write_limit();
    let writes = || store.bucket().writes["team/windlass/dev/lease.json"];
    let name: ClusterName = "dev".parse().unwrap();
    let author = Author {
        who: "ada".into(),
        command: "test".into(),
    };
    // So long that no renewal falls due.
    let term = LeaseTerm {
        length: Duration::from_secs(3600),
        is_brief: false,
    };
    let lease = open(&store).lease(&name, &author, term).await.unwrap();
    for _ in 0..5 {
        lease.confirm().await.unwrap();
    }
    assert_eq!(writes(), 1);

    let intended = tokio::join!(
        lease.intend("a"),
        lease.intend("b"),
        lease.intend("c"),
        lease.intend("d")
    );
    assert!(matches!(intended, (Ok(()), Ok(()), Ok(()), Ok(()))));
    assert_eq!(writes(), 3);

    open(&store).cluster(&name).unlock(true).await.unwrap();
    assert!(matches!(lease.confirm().await, Err(Error::LeaseLost)));
    let next = open(&store).lease(&name, &author, term).await.unwrap();
    let mut inherited = next.inherited().to_vec();
    inherited.sort();
    assert_eq!(inherited, ["a", "b", "c", "d"]);
}

#[tokio::test]
async fn a_conditional_request_conflict_is_not_taken_for_an_object_that_exists() {
    let store = TestStore::gcs();
    let state = open(&store).root();
    plan_faults(
        &store,
        "PUT",
        Fault::Refuse(409, "ConditionalRequestConflict"),
        2,
    );
    state.create_once(&counter(), &1).await.unwrap();
    assert_eq!(state.read(&counter()).await.unwrap(), Some(1));
}

#[tokio::test]
async fn a_request_outlasts_a_spell_of_slow_down() {
    speed_up_clock();
    let store = TestStore::gcs();
    plan_faults(&store, "GET", Fault::Refuse(503, "SlowDown"), 6);
    assert_eq!(open(&store).root().read(&counter()).await.unwrap(), None);
}

#[tokio::test]
async fn a_conditional_write_whose_answer_is_lost_counts_once() {
    let store = TestStore::gcs();
    let state = open(&store).root();
    for expected in 1..=2 {
        plan_faults(&store, "PUT", Fault::LoseAnswer, 1);
        state
            .update(&counter(), |count| Some(count.unwrap_or(0) + 1))
            .await
            .unwrap();
        assert_eq!(state.read(&counter()).await.unwrap(), Some(expected));
    }
}

#[tokio::test]
async fn a_write_that_gets_a_404_has_failed() {
    let store = TestStore::gcs();
    let state = open(&store).root();
    plan_faults(&store, "PUT", Fault::Refuse(404, "NotFound"), 2);
    assert!(matches!(
        state.overwrite(&counter(), &1).await,
        Err(Error::Unusable { .. })
    ));
    assert!(matches!(
        state.create_once(&counter(), &1).await,
        Err(Error::Unusable { .. })
    ));
}

#[tokio::test]
async fn a_listing_has_every_page() {
    let store = TestStore::gcs();
    for number in 0..2001 {
        store
            .bucket()
            .put(&format!("team/nodes-{number}.json"), Vec::new());
    }
    assert_eq!(
        documents::report_writers(&open(&store).root())
            .await
            .unwrap()
            .len(),
        2001
    );
}
