//! The Helm commands for one release.

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use windlass_addons::Release;
use windlass_helm::Helm;
use windlass_k8s::call_if_found;
use windlass_protocol::{ReleaseReport, ReleaseState};
use windlass_spec::Revision;

use super::history::{History, LABEL, Version, VersionStatus};
use super::prerequisites::prepare;
use super::records::Records;
use crate::core::credentials::AGENT;
use crate::host::Files;
use crate::{paths, services};

/// This suffix follows the release's hash in its label if it was installed without waiting for it
/// to be ready. The label then differs from the wanted hash, so the next round upgrades the release
/// again, and waits.
const UNCHECKED: &str = "-unchecked";

pub(super) struct Installer {
    pub records: Records,
    client: kube::Client,
    helm: Helm,
    /// The whole `--kubeconfig=PATH` argument.
    kubeconfig: String,
}

impl Installer {
    pub fn new(files: &Files, client: &kube::Client) -> Result<Self> {
        let kubeconfig = services::kubeconfig(AGENT);
        files.write_generated(&kubeconfig)?;
        let logins = files.locate(paths::REGISTRY_LOGINS);
        let helm = Helm {
            binary: files.locate(paths::binary("helm")),
            home: files.locate(paths::data("helm")),
            logins: Some(logins).filter(|file| file.exists()),
        };
        Ok(Self {
            records: Records::new(client),
            client: client.clone(),
            helm,
            kubeconfig: format!("--kubeconfig={}", kubeconfig.path),
        })
    }

    async fn run(&self, namespace: &str, arguments: &[&str], input: &str) -> Result<()> {
        self.helm
            .run(
                &[arguments, &[&self.kubeconfig, "--namespace", namespace]].concat(),
                input,
            )
            .await?;
        Ok(())
    }

    /// Installs or upgrades a release. If Helm fails, that goes into the release's record, and is
    /// not returned as an error. `previous` is the release's last record, and `waits` says whether
    /// Helm waits until the release is ready.
    pub async fn install(
        &self,
        release: &Release,
        history: &History,
        previous: Option<&ReleaseReport>,
        waits: bool,
    ) -> Result<()> {
        let mut record = ReleaseReport::new(release, ReleaseState::Installing, Timestamp::now());
        if let Some(previous) =
            previous.filter(|earlier| earlier.revision == record.revision && earlier.failures > 0)
        {
            record.failures = previous.failures;
            record.message = previous.message.clone();
        }
        self.records.set(&release.name, Some(&record)).await?;
        let prepared = async {
            self.clear_pending(release, history).await?;
            let chart = self.helm.fetch(&release.chart).await?;
            prepare(&self.client, &self.helm, release, &chart).await?;
            self.helm
                .install_plugin()
                .map(|()| chart.display().to_string())
        };
        let (state, cause) = match prepared.await {
            Err(error) => (ReleaseState::Failed, error),
            Ok(chart) => match self.upgrade(release, &chart, waits).await {
                // The next round finds it in Helm's history.
                Ok(()) => return Ok(()),
                Err(error) => self.undo(release, error).await?,
            },
        };
        tracing::warn!("Helm release {} failed: {cause:#}", release.name);
        let failed = ReleaseReport {
            state,
            message: Some(format!("{cause:#}")),
            failures: record.failures + 1,
            since: Timestamp::now(),
            ..record
        };
        self.records.set(&release.name, Some(&failed)).await
    }

    /// Cleans up after a Helm that was killed during an install, an upgrade or an uninstall. Helm
    /// refuses to touch a release in that state.
    async fn clear_pending(&self, release: &Release, history: &History) -> Result<()> {
        let Some(last) = history.0.last() else {
            return Ok(());
        };
        if last.status == VersionStatus::Uninstalling {
            return self
                .run(&release.namespace, &["uninstall", &release.name], "")
                .await;
        }
        if last.status != VersionStatus::Pending {
            return Ok(());
        }
        if let Some(deployed) = history.deployed() {
            // The rollback deletes the objects that only the abandoned version had.
            self.roll_back(release, deployed.number).await?;
        }
        let secrets = Api::<Secret>::namespaced(self.client.clone(), &release.namespace);
        call_if_found(secrets.delete(&last.secret, &Default::default())).await?;
        Ok(())
    }

    async fn upgrade(&self, release: &Release, chart: &str, waits: bool) -> Result<()> {
        let label = format!(
            "--labels={LABEL}={}{}",
            release.revision(),
            if waits { "" } else { UNCHECKED }
        );
        let timeout = format!("--timeout={}s", release.timeout_seconds);
        let mut arguments = vec![
            "upgrade",
            "--install",
            &release.name,
            chart,
            &label,
            &timeout,
            "--values=-",
            "--reset-values",
        ];
        arguments.extend([
            "--skip-crds",
            "--history-max=10",
            "--post-renderer=windlass",
            "--server-side=true",
            "--force-conflicts",
        ]);
        let options = windlass_helm::postrender_options(release);
        arguments.extend(["--post-renderer-args", &options]);
        if waits {
            arguments.push("--wait=watcher");
        }
        self.run(&release.namespace, &arguments, &release.values.to_string())
            .await
    }

    async fn roll_back(&self, release: &Release, number: u32) -> Result<()> {
        let arguments = [
            "rollback",
            &release.name,
            &number.to_string(),
            "--history-max=10",
            "--server-side=true",
            "--force-conflicts",
        ];
        self.run(&release.namespace, &arguments, "").await
    }

    /// Rolls a failed upgrade back to the last version that worked, and returns the state and the
    /// error to record. A failed first install stays, since it may be the pod network.
    async fn undo(
        &self,
        release: &Release,
        cause: anyhow::Error,
    ) -> Result<(ReleaseState, anyhow::Error)> {
        let history = super::history::read(&self.client)
            .await?
            .remove(&(release.name.clone(), release.namespace.clone()))
            .unwrap_or_default();
        let has_worked = |version: &&Version| {
            version
                .revision
                .as_ref()
                .is_none_or(|revision| !revision.ends_with(UNCHECKED))
        };
        let is_touched = history
            .0
            .last()
            .is_some_and(|last| last.status != VersionStatus::Deployed);
        let Some(good) = history.deployed().filter(has_worked).filter(|_| is_touched) else {
            return Ok((ReleaseState::Failed, cause));
        };
        Ok(match self.roll_back(release, good.number).await {
            Ok(()) => (ReleaseState::RolledBack, cause),
            Err(error) => (
                ReleaseState::Failed,
                cause.context(format!("the rollback failed too ({error})")),
            ),
        })
    }

    /// Uninstalls a release. If Helm fails, that goes into the release's record, and is not
    /// returned as an error.
    pub async fn remove(
        &self,
        name: &str,
        namespace: &str,
        previous: Option<&ReleaseReport>,
    ) -> Result<()> {
        let Err(error) = self
            .run(
                namespace,
                &[
                    "uninstall",
                    name,
                    "--ignore-not-found",
                    "--wait=watcher",
                    "--timeout=2m",
                ],
                "",
            )
            .await
        else {
            return Ok(());
        };
        let record = ReleaseReport {
            revision: Revision::of(&name),
            state: ReleaseState::Removing,
            message: Some(format!("{error:#}")),
            failures: 1 + previous
                .filter(|earlier| earlier.state == ReleaseState::Removing)
                .map_or(0, |earlier| earlier.failures),
            since: Timestamp::now(),
            after: previous
                .map(|earlier| earlier.after.clone())
                .unwrap_or_default(),
        };
        self.records.set(name, Some(&record)).await
    }
}
