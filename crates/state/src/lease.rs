//! The lease, which lets only one command at a time change a cluster.
//!
//! The lease also records *intents*: the resources on which a destructive step has begun and not
//! finished. The next holder inherits them, and so knows what an interrupted command was doing.
//!
//! Every change to the lease is a conditional write, so a holder that was asleep finds out that it
//! has lost it. No conditional delete is used in a bucket, because MinIO ignores the condition.
//!
//! Cloud Storage accepts one write a second to an object. So the lease is written only to renew it
//! or to change its intents, and the changes that wait together share one write.

use std::sync::{Arc, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::file_names::LEASE;
use crate::holder::Process;
use crate::{Author, Error, Holder, Key, Prefix, Version};

/// How long a command waits for a holder that only stores a document.
const BRIEF_HOLDER_TIMEOUT: Duration = Duration::from_secs(30);

/// The conditions on which a command takes the lease.
#[derive(Debug, Clone, Copy)]
pub struct LeaseTerm {
    /// How long the lease lasts without a renewal.
    pub length: Duration,
    /// Whether other commands should wait for this holder.
    pub is_brief: bool,
}

impl LeaseTerm {
    /// This is for a command that only stores a document. Other commands wait for it rather than
    /// fail.
    pub const BRIEF: Self = Self {
        length: Duration::from_secs(60),
        is_brief: true,
    };
    /// This is for a command that changes the cluster. Other commands fail at once.
    pub const LONG: Self = Self {
        is_brief: false,
        ..Self::BRIEF
    };
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Record {
    holder: Option<Holder>,
    /// The resources on which a destructive step has begun and not finished. They pass from holder
    /// to holder.
    intents: Vec<String>,
}

impl Record {
    /// Identifies the holder by the fields that a renewal does not change.
    fn identity(&self) -> Option<(Process, Timestamp)> {
        self.holder
            .as_ref()
            .map(|holder| (holder.process.clone(), holder.since))
    }
}

fn key() -> Key<Record> {
    Key::new(LEASE)
}

/// The right to change one cluster. If it is not released, it lasts until its process ends or it
/// expires.
pub struct Lease {
    shared: Arc<Shared>,
    inherited: Vec<String>,
    renewal: JoinHandle<()>,
}

struct Shared {
    state: Prefix,
    term: LeaseTerm,
    /// The intents as the next write will store them.
    intents: std::sync::Mutex<Vec<String>>,
    /// The record that was stored last. It is `None` once the lease is lost or released.
    held: Mutex<Option<(Record, Version)>>,
}

impl Lease {
    /// Takes the lease. It waits for brief holders, and fails at once if there is any other.
    pub(crate) async fn take(
        state: Prefix,
        author: &Author,
        term: LeaseTerm,
    ) -> Result<Self, Error> {
        let mut start = Instant::now();
        let mut waited_for = None;
        loop {
            let (found, version) = state
                .read_versioned(&key())
                .await?
                .map(|found| (found.value, found.version))
                .unzip();
            let found = found.unwrap_or_default();
            if found.holder.is_some() && found.identity() != waited_for {
                waited_for = found.identity();
                start = Instant::now();
            }
            let Record { holder, intents } = found;
            match holder.filter(|holder| !holder.is_gone()) {
                Some(holder) if !holder.is_brief || start.elapsed() > BRIEF_HOLDER_TIMEOUT => {
                    return Err(Error::Busy(holder.into()));
                }
                Some(_) => {}
                None => match Self::try_take(&state, author, term, intents, version.as_ref()).await
                {
                    // Another command took it first, and may be a brief holder.
                    Err(Error::Conflict(_)) if start.elapsed() < BRIEF_HOLDER_TIMEOUT => {}
                    taken => return taken,
                },
            }
            // A brief holder is done within milliseconds, so a growing backoff would only starve
            // the commands that have waited longest. The random part keeps them from colliding
            // again.
            let [jitter] = windlass_pki::random();
            let pause = Duration::from_millis(20 + u64::from(jitter) / 4);
            tracing::debug!(?pause, "waiting for another command to release the lease");
            sleep(state.pace(pause)).await;
        }
    }

    /// Writes this command in as the holder, if the lease's document is still at `expected`.
    async fn try_take(
        state: &Prefix,
        author: &Author,
        term: LeaseTerm,
        intents: Vec<String>,
        expected: Option<&Version>,
    ) -> Result<Self, Error> {
        let since = Timestamp::now();
        let holder = Holder {
            author: author.clone(),
            process: Process::current(),
            since,
            expires: since + term.length,
            is_brief: term.is_brief,
        };
        let record = Record {
            holder: Some(holder),
            intents: intents.clone(),
        };
        let version = state.write(&key(), &record, expected).await?;
        state
            .backend
            .check_conditions(&state.path_of(&key()), &crate::encode(&record))
            .await?;
        tracing::info!(%state, "took the cluster's lease");
        let shared = Arc::new(Shared {
            intents: intents.clone().into(),
            held: Mutex::new(Some((record, version))),
            state: state.clone(),
            term,
        });
        Ok(Self {
            renewal: tokio::spawn(shared.clone().keep_renewed()),
            shared,
            inherited: intents,
        })
    }

    /// The intents that earlier holders left unfinished.
    pub fn inherited(&self) -> &[String] {
        &self.inherited
    }

    /// Fails if the lease is lost. It asks the store only if less than half of the term is left.
    pub async fn check(&self) -> Result<(), Error> {
        let is_fresh =
            |holder: &Holder| Timestamp::now() + self.shared.term.length / 2 < holder.expires;
        let is_fresh = self
            .shared
            .held
            .lock()
            .await
            .as_ref()
            .is_some_and(|(record, _)| record.holder.as_ref().is_some_and(is_fresh));
        if is_fresh {
            Ok(())
        } else {
            self.confirm().await
        }
    }

    /// Proves that the lease is still held, and that most of its term is left. Unlike
    /// [`Self::check`], this always asks the store.
    pub async fn confirm(&self) -> Result<(), Error> {
        let mut held = self.shared.held.lock().await;
        let (record, version) = held.as_ref().ok_or(Error::LeaseLost)?;
        let is_current = record.intents == *self.shared.intents();
        if is_current && self.shared.is_recent(record) {
            let stored = self.shared.state.read_versioned(&key()).await?;
            let is_ours = stored.is_some_and(|stored| {
                stored.version == *version && stored.value.identity() == record.identity()
            });
            // The read may have taken long, so the time is checked again.
            if is_ours && self.shared.is_recent(record) {
                return Ok(());
            }
        }
        self.shared.renew(&mut held).await
    }

    /// Records that a destructive step on `resource` begins. This must succeed before each such
    /// step.
    pub async fn intend(&self, resource: &str) -> Result<(), Error> {
        self.shared.add_intent(resource);
        self.confirm().await
    }

    /// Records that the destructive step on `resource` has finished.
    pub async fn finish_intent(&self, resource: &str) -> Result<(), Error> {
        self.shared.intents().retain(|other| other != resource);
        self.confirm().await
    }

    pub async fn release(self) -> Result<(), Error> {
        let Some((record, version)) = self.shared.held.lock().await.take() else {
            return Ok(());
        };
        match vacate(&self.shared.state, record, &version).await {
            Err(Error::Conflict(_)) => Ok(()),
            result => result,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewal.abort();
    }
}

impl Shared {
    async fn keep_renewed(self: Arc<Self>) {
        loop {
            sleep(self.term.length / 4).await;
            // Other errors are ignored, because a store that is down may be back before the lease
            // expires.
            let mut held = self.held.lock().await;
            if let Err(Error::LeaseLost) = self.renew(&mut held).await {
                return;
            }
        }
    }

    fn intents(&self) -> std::sync::MutexGuard<'_, Vec<String>> {
        self.intents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add_intent(&self, resource: &str) {
        let mut intents = self.intents();
        if !intents.iter().any(|other| other == resource) {
            intents.push(resource.into());
        }
    }

    /// Whether the next renewal is not due yet. It goes by the wall clock, which also runs while
    /// the host sleeps.
    fn is_recent(&self, record: &Record) -> bool {
        record
            .holder
            .as_ref()
            .is_some_and(|holder| Timestamp::now() + self.term.length * 3 / 4 < holder.expires)
    }

    async fn renew(&self, held: &mut Option<(Record, Version)>) -> Result<(), Error> {
        let (mut record, mut version) = held.clone().ok_or(Error::LeaseLost)?;
        record.intents = self.intents().clone();
        if let Some(holder) = &mut record.holder {
            holder.expires = Timestamp::now() + self.term.length;
        }
        loop {
            match self.state.write(&key(), &record, Some(&version)).await {
                Err(Error::Conflict(_)) => {}
                written => return written.map(|version| *held = Some((record, version))),
            }
            // An earlier renewal that seemed to fail may have arrived.
            match self.state.read_versioned(&key()).await? {
                Some(found)
                    if found.value.identity() == record.identity() && found.version != version =>
                {
                    version = found.version
                }
                _ => {
                    *held = None;
                    return Err(Error::LeaseLost);
                }
            }
        }
    }
}

/// Gives the lease up. The lease's document is deleted if it has no intents and the store can
/// delete on a condition. It is always deleted if the cluster does not exist, so that nothing is
/// left of that cluster.
async fn vacate(state: &Prefix, record: Record, version: &Version) -> Result<(), Error> {
    let path = state.path_of(&key());
    let exists = state.holds_cluster().await?;
    if (record.intents.is_empty() || !exists) && state.backend.remove_if(&path, version).await? {
        return Ok(());
    }
    if exists {
        return state
            .write(
                &key(),
                &Record {
                    holder: None,
                    ..record
                },
                Some(version),
            )
            .await
            .map(drop);
    }
    // The lease is renewed first, so that nobody can take it between this write and the deletion.
    let holder = record.holder.map(|holder| Holder {
        expires: Timestamp::now() + LeaseTerm::LONG.length,
        ..holder
    });
    state
        .write(&key(), &Record { holder, ..record }, Some(version))
        .await?;
    state.backend.remove(&path).await
}

impl Prefix {
    /// Who is changing the cluster now.
    pub async fn holder(&self) -> Result<Option<Holder>, Error> {
        Ok(self
            .read(&key())
            .await?
            .and_then(|record| record.holder)
            .filter(|holder| !holder.is_gone()))
    }

    /// Ends the lease if its holder is gone, or with `force`. Returns the holder, and whether the
    /// lease was ended.
    pub async fn unlock(&self, force: bool) -> Result<Option<(Holder, bool)>, Error> {
        let found = match self.read_versioned(&key()).await {
            Err(Error::Damaged { .. }) if force => return self.remove(&key()).await.map(|()| None),
            found => found?,
        };
        let Some((holder, mut found)) =
            found.and_then(|found| Some((found.value.holder.clone()?, found)))
        else {
            return Ok(None);
        };
        if !force && !holder.is_gone() {
            return Ok(Some((holder, false)));
        }
        let start = Instant::now();
        loop {
            let identity = found.value.identity();
            let outcome = self.end_lease(found.value, &found.version).await;
            if !force
                || !matches!(outcome, Err(Error::Conflict(_)))
                || start.elapsed() > BRIEF_HOLDER_TIMEOUT
            {
                return outcome.map(|()| Some((holder, true)));
            }
            // A running holder renews the lease often, so this tries again. The lease of a new
            // holder is left alone.
            match self
                .read_versioned(&key())
                .await?
                .filter(|now| now.value.holder.is_some())
            {
                Some(now) if now.value.identity() == identity => found = now,
                Some(_) => return outcome.map(|()| None),
                None => return Ok(Some((holder, true))),
            }
        }
    }

    async fn end_lease(&self, record: Record, version: &Version) -> Result<(), Error> {
        if self.backend.on_this_host(&self.path).is_some() {
            return vacate(self, record, version).await;
        }
        // The document is not deleted, because Vault would count a new one's versions from 1 again,
        // and the old holder's next write could match.
        self.write(
            &key(),
            &Record {
                holder: None,
                ..record
            },
            Some(version),
        )
        .await
        .map(drop)
    }
}
