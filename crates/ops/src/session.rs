//! One command's hold on one cluster.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use anyhow::{Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use windlass_assets::{Cache, Progress};
use windlass_pki::kubeconfig::{ADMIN_USER, Kubeconfigs};
use windlass_pki::{Credential, Keyring, Profile};
use windlass_plan::Step;
use windlass_spec::{Cloud, ClusterName, Lock, Manifest, Secret};
use windlass_state::{Author, Lease, Prefix, Store, Term, documents};

use crate::provider::Provider;
use crate::roll::Event;

/// How an operation tells the operator what is going on.
pub trait Ui: Progress {
    fn warn(&self, message: &str);
    /// What is being done or waited for now.
    fn doing(&self, activity: &str);
    fn finished(&self, step: &Step);
    fn event(&self, event: &Event);
    /// While any caller has this on, the first Ctrl-C only sets [`Ui::is_interrupted`].
    fn catch_interrupt(&self, is_on: bool);
    fn is_interrupted(&self) -> bool;
    /// The passphrase of the cluster's keys. One that `is_new` has nothing to be checked against.
    fn passphrase(&self, is_new: bool) -> Result<Secret>;
}

pub struct Session {
    pub store: Store,
    pub name: ClusterName,
    pub cache: Cache,
    pub kubeconfigs: Kubeconfigs,
    pub ui: Rc<dyn Ui>,
    pub providers: Providers,
    pub author: Author,
    pub(crate) passphrase: OnceCell<Secret>,
    /// One more place to look for backups.
    pub backup_store: Option<String>,
    pub(crate) keyring: RefCell<Option<Keyring>>,
    /// The steps that rolls have finished.
    pub(crate) journal: RefCell<Vec<Event>>,
    /// Whether this command has come as far as handing the machines their keys, which every apply and roll does.
    pub(crate) has_changed_machines: Cell<bool>,
}

type Providers = fn(Cloud, &Session) -> Result<Box<dyn Provider>>;

impl Session {
    pub fn new(
        store: Store,
        name: ClusterName,
        cache: Cache,
        kubeconfigs: Kubeconfigs,
        ui: Rc<dyn Ui>,
        providers: Providers,
        author: Author,
    ) -> Self {
        Self {
            store,
            name,
            cache,
            kubeconfigs,
            ui,
            providers,
            author,
            passphrase: OnceCell::new(),
            keyring: RefCell::default(),
            backup_store: None,
            journal: RefCell::default(),
            has_changed_machines: Cell::default(),
        }
    }

    /// Does `work` as the cluster's only writer. Unless that only stores a document, the state must be as new as the
    /// cluster, and the control planes get a checkpoint of it afterwards.
    pub async fn leased<T>(
        &self,
        term: Term,
        work: impl AsyncFnOnce(&Lease) -> Result<T>,
    ) -> Result<T> {
        let guarded = async |lease: &Lease| {
            if term.is_brief {
                return work(lease).await;
            }
            self.require_current_state().await?;
            self.require_whole_state().await?;
            let result = work(lease).await;
            // A command that has refused to work on this state has nothing to record, and says why itself.
            if lease.check().await.is_ok()
                && (result.is_ok() || self.has_changed_machines.get())
                && let Err(error) = self.finish_with_checkpoint().await
            {
                self.ui.warn(&format!(
                    "warning: the control planes' checkpoint of the state is behind: {error:#}"
                ));
            }
            result
        };
        self.leased_as_it_is(term, guarded).await
    }

    /// As [`Session::leased`], for the commands that repair or discard a state which may be older than its cluster.
    pub async fn leased_as_it_is<T>(
        &self,
        term: Term,
        work: impl AsyncFnOnce(&Lease) -> Result<T>,
    ) -> Result<T> {
        let lease = self.store.lease(&self.name, &self.author, term).await?;
        let mut result = work(&lease).await;
        // Another command may have undone the last steps.
        if result.is_ok()
            && !term.is_brief
            && matches!(lease.confirm().await, Err(windlass_state::Error::LeaseLost))
        {
            result = Err(windlass_state::Error::LeaseLost.into());
        }
        if let Err(error) = lease.release().await {
            self.ui.warn(&format!(
                "warning: the lease could not be given back, and will expire: {:#}",
                anyhow!(error)
            ));
        }
        result
    }

    /// The state as the machines see it, with all that they write.
    pub(crate) fn machines_state(&self, lock: &Lock) -> Result<Prefix> {
        Ok(self
            .provider(lock.cloud)?
            .site(lock)
            .copy
            .unwrap_or(self.state()))
    }

    pub fn state(&self) -> Prefix {
        self.store.cluster(&self.name)
    }

    pub(crate) fn provider(&self, cloud: Cloud) -> Result<Box<dyn Provider>> {
        (self.providers)(cloud, self)
    }

    pub async fn stored_manifest(&self) -> Result<Option<Manifest>> {
        self.read_manifest()
            .await?
            .map(|stored| self.read_stored(&stored.value.documents))
            .transpose()
    }

    pub(crate) fn read_stored(&self, values: &[serde_json::Value]) -> Result<Manifest> {
        Ok(Manifest::from_values(
            &format!("stored manifest of {}", self.name),
            values,
        )?)
    }

    pub async fn manifest(&self) -> Result<Manifest> {
        self.stored_manifest()
            .await?
            .ok_or_else(|| self.not_found())
    }

    pub(crate) fn not_found(&self) -> anyhow::Error {
        anyhow!(
            "there is no cluster {} in {}\nhint: `windlass get clusters` lists those that are",
            self.name,
            self.store
        )
    }

    /// Absent until the first apply.
    pub async fn stored_lock(&self) -> Result<Option<Lock>> {
        Ok(documents::stored_lock(&self.state()).await?)
    }

    /// It follows the lock, so that a killed command never leaves a copy that looks like a lost lock.
    pub(crate) async fn keep_lock_copy(&self, lock: &Lock) -> Result<()> {
        let changed = |found: Option<Lock>| (found.as_ref() != Some(lock)).then(|| lock.clone());
        match self.state().update(&documents::lock_copy(), changed).await {
            Err(windlass_state::Error::Damaged { .. }) => Ok(self
                .state()
                .overwrite(&documents::lock_copy(), lock)
                .await?),
            updated => Ok(updated?),
        }
    }

    pub(crate) async fn applied_lock(&self) -> Result<Lock> {
        match self.stored_lock().await? {
            Some(lock) => Ok(lock),
            None => Err(self.not_applied().await),
        }
    }

    /// For a command that needs the machines' agents.
    pub(crate) async fn lock(&self) -> Result<Lock> {
        self.applied_lock()
            .await
            .and_then(|lock| crate::managed::refuse(&lock).map(|()| lock))
    }

    pub(crate) async fn not_applied(&self) -> anyhow::Error {
        let name = &self.name;
        let error = || {
            anyhow!(
                "cluster {name} is stored, but not applied\nhint: run `windlass up --name {name} --yes`"
            )
        };
        self.manifest().await.err().unwrap_or_else(error)
    }

    /// A client with an admin credential that is never written down, so the operator's kubeconfig plays no part.
    pub(crate) async fn api(&self, lock: &Lock) -> Result<kube::Client> {
        if lock.cloud.is_managed() {
            let own = self.control_plane(lock).await?;
            return windlass_node::api::client_through(&own.server, &own.authority, &own.plugin);
        }
        let keyring = self.keyring().await?;
        let credential = admin(&keyring, SignedDuration::from_hours(24))?;
        let (url, tls_name) = match self.provider(lock.cloud)?.hosts() {
            Some(hosts) => (
                format!("https://127.0.0.1:{}", hosts.api_port(lock).await?),
                Some("kubernetes"),
            ),
            None => self.api_url(lock).await?,
        };
        windlass_node::api::client_of(&url, tls_name, &keyring.bundle(), &credential)
    }

    /// With the name to expect in its certificate, which can't have one that the cloud chooses.
    pub(crate) async fn api_url(&self, lock: &Lock) -> Result<(String, Option<&'static str>)> {
        let host = self.provider(lock.cloud)?.find_api_host(lock).await?;
        Ok((
            format!("https://{host}:{}", lock.api_port),
            lock.api_host.is_empty().then_some("kubernetes"),
        ))
    }
}

pub(crate) fn admin(keyring: &Keyring, lifetime: SignedDuration) -> Result<Credential> {
    Ok(keyring.cluster.issue(
        &Profile::client(ADMIN_USER, Some("system:masters")),
        Timestamp::now(),
        lifetime,
    )?)
}
