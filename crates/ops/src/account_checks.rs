//! Checking that a cloud account can hold a cluster, without changing anything in it.

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;
use windlass_spec::{ClusterId, Lock, Manifest};

use crate::preview::{Preview, Work};
use crate::session::Session;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    Credentials,
    Bucket,
    Apis,
    Quotas,
    Zones,
    MachineTypes,
    Image,
    EncryptionKeys,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Passed,
    /// The cluster can't come up until this is fixed.
    Failed,
    /// It could not be checked, or it is only a risk.
    Unknown,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct AccountCheck {
    pub subject: Subject,
    pub outcome: Outcome,
    pub finding: String,
    /// Absent only if the check has passed.
    pub fix: Option<String>,
}

impl AccountCheck {
    pub fn passed(subject: Subject, finding: impl Into<String>) -> Self {
        Self {
            subject,
            outcome: Outcome::Passed,
            finding: finding.into(),
            fix: None,
        }
    }

    pub fn failed(subject: Subject, finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            subject,
            outcome: Outcome::Failed,
            finding: finding.into(),
            fix: Some(fix.into()),
        }
    }

    pub fn unknown(subject: Subject, finding: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            subject,
            outcome: Outcome::Unknown,
            finding: finding.into(),
            fix: Some(fix.into()),
        }
    }

    fn describe(&self) -> String {
        let fix = self
            .fix
            .as_ref()
            .map(|fix| format!("\n  fix: {fix}"))
            .unwrap_or_default();
        format!("{}: {}{fix}", self.subject, self.finding)
    }
}

impl Session {
    /// Checks the account of the stored cluster or, with `given` documents, of the cluster that they would make of it.
    pub async fn check_account(&self, given: Option<&Manifest>) -> Result<Vec<AccountCheck>> {
        let mut checks = Vec::new();
        let stored = async { anyhow::Ok((self.edit().await?, self.stored_lock().await?)) };
        let (manifest, stored_lock) = match (given, stored.await) {
            (None, stored) => {
                let (edit, lock) = stored?;
                ensure!(!edit.is_new(), self.not_found());
                (edit.manifest, lock)
            }
            (Some(given), Ok((mut edit, lock))) => {
                self.overlay(&mut edit, given, crate::Storing::Either)?;
                (edit.manifest, lock)
            }
            // A bucket that does not exist yet must not hide the account's other faults.
            (Some(given), Err(error)) => {
                let error = format!("{error:#}");
                let (cause, fix) = error.split_once("\nhint: ").unwrap_or((
                    &error,
                    "create the bucket and give your credentials access to it, or name another one with --state",
                ));
                checks.push(AccountCheck::failed(
                    Subject::Bucket,
                    format!("the state can't be read: {cause}"),
                    fix,
                ));
                (given.clone(), None)
            }
        };
        let channel = self.channel_of_new(&manifest, stored_lock.is_none())?;
        let (mut cluster, _) = manifest.resolve_in(stored_lock.as_ref(), channel.as_ref())?;
        if cluster.managed.is_none() {
            // The provider's check of the issuer's bucket reports a failure of this.
            let _ = self.locate_issuer(&mut cluster).await;
            windlass_addons::meet_needs_of_nodes(&mut cluster);
        }
        let provider = self.provider(cluster.cloud)?;
        // The checks need no release files, so this lock pins none.
        let lock = Lock::new(
            &cluster,
            stored_lock.as_ref().map_or_else(
                || ClusterId::from_random(windlass_pki::random()),
                |lock| lock.id.clone(),
            ),
            stored_lock
                .as_ref()
                .map_or(windlass_node::architecture(), |lock| lock.architecture),
            Vec::new(),
            provider.api_endpoint(&cluster, stored_lock.as_ref())?,
        );
        checks.extend(provider.check_account(&cluster, &lock).await);
        checks.sort_by_key(|check| check.subject);
        Ok(checks)
    }

    /// Stops a cluster's first apply if the account can't hold the cluster, so that it is never left half made.
    pub async fn require_usable_account(&self, preview: &Preview) -> Result<()> {
        let Work {
            stored_lock: None,
            provider,
            cluster,
            lock,
            ..
        } = &preview.work
        else {
            return Ok(());
        };
        let mut failures = Vec::new();
        for check in provider.check_account(cluster, lock).await {
            match check.outcome {
                Outcome::Passed => {}
                Outcome::Unknown => self.ui.warn(&format!("warning: {}", check.describe())),
                Outcome::Failed => failures.push(check.describe()),
            }
        }
        ensure!(
            failures.is_empty(),
            "the cloud account can't hold this cluster yet, so nothing was created\n{}\n\
             hint: apply each fix; if a check is wrong, add --ignore-findings account",
            failures.join("\n")
        );
        Ok(())
    }
}
