//! Live views of objects, and waiting on them.

mod events;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
pub use events::{Watchable, events};
use futures::StreamExt;
use kube::api::ListParams;
use kube::runtime::watcher::Event;
use kube::{Api, ResourceExt};
use tokio::sync::watch::{Receiver, Sender, channel};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use crate::error::Error;
use crate::request::call;

/// How often the API is asked for one object, to see that it still works. A watch does not show
/// that: it stays open and silent when its server has lost etcd, or its machine has lost power.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// Each watch is renewed after this many seconds. If one API server of several vanishes without
/// closing its connections, the probe may reach another, and only the renewal gets the view going.
const WATCH_SECONDS: u32 = 10;
/// A caller is woken at most this often, since the objects of a large cluster change all the time.
const WAKE_INTERVAL: Duration = Duration::from_millis(50);

type Filter<K> = Arc<dyn Fn(&K) -> bool + Send + Sync>;

/// A live view of some objects. A task keeps it current from its first use until it is dropped.
///
/// The view lags behind the API, usually by milliseconds, and by some seconds when an API server
/// vanishes. Use [`Watch::relist`] before a step that must not act on old facts.
pub struct Watch<K> {
    api: Api<K>,
    selection: ListParams,
    keep: Filter<K>,
    updater: Option<Updater<K>>,
}

/// The background task that keeps a view current, and the channel on which the view arrives.
struct Updater<K> {
    view: Receiver<View<K>>,
    task: JoinHandle<()>,
}

impl<K> Drop for Updater<K> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

enum View<K> {
    Listing,
    /// The objects are keyed by `namespace/name`, which is the order in which the API lists them.
    Current(BTreeMap<String, K>),
    Down(Error),
}

impl<K: Watchable> Watch<K> {
    pub fn new(api: Api<K>, selection: ListParams) -> Self {
        Self {
            api,
            selection,
            keep: Arc::new(|_: &K| true),
            updater: None,
        }
    }

    /// A view that has the object of this name, or nothing while that does not exist.
    pub fn one(api: Api<K>, name: &str) -> Self {
        let selection = ListParams::default().fields(&format!("metadata.name={name}"));
        Self::new(api, selection)
    }

    /// Narrows the view to the objects that `keep` accepts. Others take no memory, and wake nobody.
    pub fn keeping(self, keep: impl Fn(&K) -> bool + Send + Sync + 'static) -> Self {
        Self {
            keep: Arc::new(keep),
            updater: None,
            ..self
        }
    }

    /// Returns the objects, or the API's error while that is down. It waits only while the objects
    /// are being listed, and never for a change.
    pub async fn current(&mut self) -> Result<Vec<K>, Error> {
        let is_known = |view: &View<K>| !matches!(view, View::Listing);
        let view = self.view().wait_for(is_known).await;
        match view.as_deref() {
            Ok(View::Current(objects)) => Ok(objects.values().cloned().collect()),
            Ok(View::Down(error)) => Err(error.clone()),
            Ok(View::Listing) | Err(_) => Err(Error::watch_ended()),
        }
    }

    /// Lists the objects again, so the result has every write that came before this call.
    pub async fn relist(&mut self) -> Result<Vec<K>, Error> {
        self.updater = None;
        self.current().await
    }

    /// Returns once the view differs from what the caller has last seen or been woken for, or else
    /// after `at_most`. It loses no change if it is cancelled.
    pub async fn changed(&mut self, at_most: Duration) {
        let view = self.view();
        let change = async {
            sleep(WAKE_INTERVAL).await;
            view.changed().await
        };
        // A time-out and an ended task both leave it to the caller's next look at the view.
        let _ = timeout(at_most, change).await;
    }

    /// Waits until `check` succeeds. Its errors, and those of an API that is down, are passed to
    /// `on_wait` as the reason for waiting. After `limit`, the last reason is returned.
    pub async fn wait_until<T, Reason: Display>(
        &mut self,
        limit: Duration,
        on_wait: impl Fn(&str),
        mut check: impl FnMut(&[K]) -> Result<T, Reason>,
    ) -> anyhow::Result<T> {
        let start = Instant::now();
        let mut logged = String::new();
        loop {
            // A view that lags must never be the cause of a time-out.
            let is_last = start.elapsed() >= limit;
            let objects = if is_last {
                self.relist().await
            } else {
                self.current().await
            };
            let reason = match objects.map(|objects| check(&objects)) {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(reason)) => anyhow!("{reason:#}"),
                Err(error) => anyhow::Error::from(error),
            };
            if is_last {
                return Err(reason);
            }
            let reason = reason.to_string();
            on_wait(&reason);
            if reason != logged {
                tracing::debug!(waited = ?start.elapsed(), "waiting: {reason}");
                logged = reason;
            }
            self.changed(limit.saturating_sub(start.elapsed())).await;
        }
    }

    fn view(&mut self) -> &mut Receiver<View<K>> {
        let updater = self.updater.get_or_insert_with(|| {
            let (sender, view) = channel(View::Listing);
            let api = self.api.clone();
            let task = tokio::spawn(update(
                api,
                self.selection.clone(),
                self.keep.clone(),
                sender,
            ));
            Updater { view, task }
        });
        &mut updater.view
    }
}

/// Does [`Watch::wait_until`] for one object. `check` gets `None` while that does not exist.
pub async fn wait_for_object<K: Watchable, T, Reason: Display>(
    api: Api<K>,
    name: &str,
    limit: Duration,
    on_wait: impl Fn(&str),
    mut check: impl FnMut(Option<&K>) -> Result<T, Reason>,
) -> anyhow::Result<T> {
    let mut watch = Watch::one(api, name);
    watch
        .wait_until(limit, on_wait, |objects| check(objects.first()))
        .await
}

/// Applies the API's events to `view` for ever, and starts over whenever the probe fails.
async fn update<K: Watchable>(
    api: Api<K>,
    selection: ListParams,
    keep: Filter<K>,
    view: Sender<View<K>>,
) {
    loop {
        let mut changes =
            events::events_renewed(api.clone(), selection.clone(), Some(WATCH_SECONDS));
        let mut probe = std::pin::pin!(probe_until_down(&api));
        let mut listed = BTreeMap::new();
        loop {
            let change = tokio::select! {
                biased;
                error = &mut probe => {
                    view.send_if_modified(|view| view.fail(error));
                    break;
                }
                Some(change) = changes.next() => change,
            };
            view.send_if_modified(|view| match change {
                Ok(event) => view.apply(event, &mut listed, &keep),
                Err(error) => view.fail(error),
            });
        }
    }
}

async fn probe_until_down<K: Watchable>(api: &Api<K>) -> Error {
    // With a selector, the API server may have to read every object to find one.
    let any_one = ListParams::default().limit(1);
    loop {
        sleep(PROBE_INTERVAL).await;
        if let Err(error) = call(api.list(&any_one)).await {
            return error;
        }
    }
}

fn key<K: Watchable>(object: &K) -> String {
    let namespace = object.namespace().unwrap_or_default();
    format!("{namespace}/{}", object.name_any())
}

/// Each method returns whether the callers should be woken.
impl<K: Watchable> View<K> {
    fn fail(&mut self, error: Error) -> bool {
        let is_news = !matches!(self, Self::Down(known) if *known == error);
        *self = Self::Down(error);
        is_news
    }

    /// `listed` gathers the pages of a list, so that nobody sees half of one.
    fn apply(
        &mut self,
        event: Event<K>,
        listed: &mut BTreeMap<String, K>,
        keep: &Filter<K>,
    ) -> bool {
        match event {
            Event::Init => {
                listed.clear();
                // An API that was down counts as down until a list succeeds.
                if matches!(self, Self::Current(_)) {
                    *self = Self::Listing;
                }
                false
            }
            Event::InitApply(object) => {
                if keep(&object) {
                    listed.insert(key(&object), object);
                }
                false
            }
            Event::InitDone => {
                *self = Self::Current(std::mem::take(listed));
                true
            }
            Event::Apply(object) if keep(&object) => {
                if let Self::Current(objects) = self {
                    objects.insert(key(&object), object);
                }
                true
            }
            Event::Apply(object) | Event::Delete(object) => match self {
                Self::Current(objects) => objects.remove(&key(&object)).is_some(),
                Self::Listing | Self::Down(_) => false,
            },
        }
    }
}

#[cfg(test)]
mod tests;
