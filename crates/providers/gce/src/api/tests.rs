use std::time::Duration;

use reqwest::Method;
use serde_json::json;

use crate::api::fake::{FakeGoogle, error_reply, failed_operation};

#[tokio::test(start_paused = true)]
async fn throttled_calls_are_retried_for_longer_than_server_errors_and_refused_ones_never() {
    // Each case has the number of calls, and the least time in seconds that they are spread over.
    let cases = [
        (403, "rateLimitExceeded", 18, 60),
        (429, "", 18, 60),
        (400, "resourceNotReady", 18, 60),
        (503, "backendError", 8, 15),
        (403, "quotaExceeded", 1, 0),
        (400, "invalid", 1, 0),
    ];
    for (status, reason, calls, seconds) in cases {
        let google = FakeGoogle::start(move |_, _| error_reply(status, reason));
        let start = tokio::time::Instant::now();
        let api = google.compute().without_timeout();
        let error = api.get("global/networks/a").await.unwrap_err().to_string();
        let call = format!("GET {}compute/projects/shop/global/networks/a", google.url);
        assert_eq!(error, format!("{call} failed with HTTP {status}: refused"));
        assert_eq!(google.requests().len(), calls, "{reason}");
        assert!(start.elapsed() >= Duration::from_secs(seconds), "{reason}");
    }
}

#[tokio::test]
async fn a_throttled_operation_is_started_again_with_a_new_request_id() {
    let google = FakeGoogle::start(|_, earlier_calls| match earlier_calls {
        0 => failed_operation(403, "RESOURCE_OPERATION_RATE_EXCEEDED"),
        _ => (200, json!({ "status": "DONE" })),
    });
    assert!(
        google
            .compute()
            .change(Method::POST, "zones/z/instances/a/attachDisk", None)
            .await
            .unwrap()
    );
    let requests = google.requests();
    assert!(
        requests.len() == 2 && requests[0] != requests[1],
        "{requests:?}"
    );
}

#[tokio::test]
async fn a_resource_that_goes_during_its_deletion_counts_as_deleted() {
    let google = FakeGoogle::start(|_, _| failed_operation(404, "RESOURCE_NOT_FOUND"));
    assert!(
        !google
            .compute()
            .change(Method::DELETE, "global/routes/a", None)
            .await
            .unwrap()
    );
    assert!(
        google
            .compute()
            .change(Method::POST, "zones/z/instances/a/attachDisk", None)
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_list_without_one_of_the_clusters_zones_is_an_error() {
    let reachable = json!({ "instances": [{ "name": "a" }] });
    let empty = json!({ "warning": { "code": "NO_RESULTS_ON_PAGE" } });
    let pages = [
        json!({ "items": { "zones/us-east1-b": reachable, "zones/us-east1-c": empty }, "unreachables": ["zones/us-west1-a"] }),
        json!({ "items": { "zones/us-east1-b": reachable, "zones/us-west1-a": { "warning": { "code": "UNREACHABLE" } } } }),
    ];
    for page in pages {
        let google = FakeGoogle::start(move |_, _| (200, page.clone()));
        let api = google.compute();
        assert_eq!(
            api.in_region("us-east1", "instances", "", "name")
                .await
                .unwrap()
                .len(),
            1
        );
        let error = api
            .in_region("us-west1", "instances", "", "name")
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("can't reach zones/us-west1-a"),
            "{error}"
        );
        assert!(api.everywhere("instances", "", "name").await.is_err());
    }
}
