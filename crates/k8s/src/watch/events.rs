//! A stream of changes that outlives the API server it started with.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use windlass_retry::{Pace, Poller};

use crate::error::Error;
use crate::list::PAGE_SIZE;
use crate::request::REQUEST_TIMEOUT;

/// After a watch has lasted this long, its end counts as a new outage, which starts with short
/// pauses. A watch that keeps breaking sooner gets longer and longer ones.
const STABLE_AFTER: Duration = Duration::from_secs(5);

/// Any type of Kubernetes object.
pub trait Watchable: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static {}

impl<K: Resource + Clone + DeserializeOwned + Debug + Send + Sync + 'static> Watchable for K {}

/// Lists the selected objects and then follows their changes. The stream never ends.
///
/// After any break it starts over with [`Event::Init`] and a new list, because a restored cluster
/// has older resource versions, from which no watch can resume. An error means that such a list has
/// failed. So behind a proxy that lets no watch through, the stream turns into polling.
///
/// `selection.limit` is the size of a page.
pub fn events<K: Watchable>(
    api: Api<K>,
    selection: ListParams,
) -> BoxStream<'static, Result<Event<K>, Error>> {
    events_renewed(api, selection, None)
}

/// Does the same as [`events`], and renews the watch after `seconds` instead of kube's 5 minutes.
pub(super) fn events_renewed<K: Watchable>(
    api: Api<K>,
    selection: ListParams,
    seconds: Option<u32>,
) -> BoxStream<'static, Result<Event<K>, Error>> {
    let config = watcher::Config {
        label_selector: selection.label_selector,
        field_selector: selection.field_selector,
        timeout: seconds,
        page_size: Some(selection.limit.unwrap_or(PAGE_SIZE)),
        ..watcher::Config::default()
    };
    let follower = Follower {
        watcher: watcher::watcher(api.clone(), config.clone()).boxed(),
        api,
        config,
        listed_at: None,
        broken_by: None,
        pauses: Poller::unlimited(Pace::Local),
    };
    let next = |mut follower: Follower<K>| async move {
        let event = follower.next_event().await;
        Some((event, follower))
    };
    stream::unfold(follower, next).boxed()
}

/// Holds kube's watcher, and replaces it with a new one after each error.
struct Follower<K> {
    api: Api<K>,
    config: watcher::Config,
    watcher: BoxStream<'static, watcher::Result<Event<K>>>,
    /// When `watcher` finished its list. It is absent while the list is being read.
    listed_at: Option<Instant>,
    /// The error after which `watcher` has to be replaced.
    broken_by: Option<Error>,
    /// Spaces out the attempts to start over.
    pauses: Poller,
}

impl<K: Watchable> Follower<K> {
    async fn next_event(&mut self) -> Result<Event<K>, Error> {
        loop {
            if let Some(error) = self.broken_by.take() {
                self.start_over(error).await;
            }
            let error = match self.read().await {
                Ok(event) => {
                    if matches!(event, Event::InitDone) {
                        self.listed_at = Some(Instant::now());
                    }
                    return Ok(event);
                }
                Err(error) => error,
            };
            self.broken_by = Some(error.clone());
            // Watches break for harmless reasons too. The next list shows whether the API is down.
            if self.listed_at.is_none() {
                return Err(error);
            }
        }
    }

    async fn start_over(&mut self, error: Error) {
        let listed_at = self.listed_at.take();
        if listed_at.is_some_and(|listed_at| listed_at.elapsed() > STABLE_AFTER) {
            self.pauses = Poller::unlimited(Pace::Local);
        }
        self.watcher = watcher::watcher(self.api.clone(), self.config.clone()).boxed();
        self.pauses.wait(&error).await;
    }

    async fn read(&mut self) -> Result<Event<K>, Error> {
        // kube sets no time limit on the pages of the list.
        let event = match self.listed_at {
            Some(_) => self.watcher.next().await,
            None => timeout(REQUEST_TIMEOUT, self.watcher.next())
                .await
                .map_err(|_| Error::TimedOut)?,
        };
        let event = event.ok_or_else(Error::watch_ended)?;
        event.map_err(|error| match error {
            watcher::Error::InitialListFailed(error)
            | watcher::Error::WatchStartFailed(error)
            | watcher::Error::WatchFailed(error) => Error::from(error),
            watcher::Error::WatchError(status) => Error::from(&*status),
            error @ watcher::Error::NoResourceVersion => Error::Unreachable {
                cause: error.to_string(),
            },
        })
    }
}
