//! Loading the operator's images onto present and future nodes.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use windlass_state::Lease;
use windlass_state::documents::discovery::{self, Image};

use crate::drain::persist;
use crate::session::Session;

impl Session {
    /// Returns the images' names once every running node has them.
    pub async fn load_image(
        &self,
        archive: &Path,
        limit: Duration,
        _lease: &Lease,
    ) -> Result<Vec<String>> {
        let lock = self.lock().await?;
        let prefix = self.machines_state(&lock)?.discovery();
        self.ui.doing(&format!("reading {}", archive.display()));
        let loadable = windlass_assets::prepare_archive(archive, self.cache.root())?;
        prefix
            .put_file(&discovery::image(&loadable.sha256), loadable.file.path())
            .await?;

        let (provider, listed) = (
            self.provider(lock.cloud)?,
            prefix.read(&discovery::images()).await?.unwrap_or_default(),
        );
        // A load that was interrupted may have left an archive that no node takes.
        let reports: Vec<_> = provider
            .machines(&lock)
            .await?
            .into_iter()
            .flat_map(|machine| machine.report)
            .collect();
        let is_refused = |image: &Image| {
            !reports.is_empty()
                && reports
                    .iter()
                    .all(|report| report.image_failures.contains_key(&image.sequence))
        };
        let (refused, before): (Vec<_>, Vec<_>) = listed.iter().cloned().partition(is_refused);
        for image in refused {
            self.ui.warn(&format!(
                "warning: {} is dropped, because no node can load it",
                image.names.join(", ")
            ));
        }
        // By the clock too, so that the number of a load that was taken back is never used again.
        let now = jiff::Timestamp::now().as_millisecond().unsigned_abs();
        let sequence = listed.last().map_or(now, |last| now.max(last.sequence + 1));
        let image = Image {
            sequence,
            sha256: loadable.sha256,
            names: loadable.names,
        };
        let is_superseded =
            |other: &&Image| other.names.iter().all(|name| image.names.contains(name));
        let after: Vec<Image> = before
            .iter()
            .filter(|other| !is_superseded(other))
            .chain([&image])
            .cloned()
            .collect();
        prefix
            .update(&discovery::images(), |_| Some(after.clone()))
            .await?;

        let check = async || {
            let mut behind = Vec::new();
            for machine in provider
                .machines(&lock)
                .await?
                .into_iter()
                .filter(|machine| machine.address.is_some())
            {
                let report = machine.report.unwrap_or_default();
                if let Some(cause) = report.image_failures.get(&sequence) {
                    return Ok(Some(format!("{}: {cause}", machine.instance.name)));
                }
                behind
                    .extend((!report.images.contains(&sequence)).then_some(machine.instance.name));
            }
            if behind.is_empty() {
                Ok(None)
            } else {
                bail!("the image is not yet on {}", behind.join(", "))
            }
        };
        let failure = persist(
            &|wait| self.ui.doing(&format!("waiting: {wait}")),
            limit,
            check,
        )
        .await
        .context("the image is stored, and nodes load it once they work")?;

        // An archive that containerd refuses would fail every later node too.
        let kept = if failure.is_some() { &before } else { &after };
        prefix
            .update(&discovery::images(), |_| Some(kept.clone()))
            .await?;
        for unused in listed
            .iter()
            .chain(&after)
            .filter(|image| !kept.iter().any(|kept| kept.sha256 == image.sha256))
        {
            prefix.remove(&discovery::image(&unused.sha256)).await?;
        }
        match failure {
            Some(failure) => bail!("{failure}\nhint: the archive was not kept"),
            None => Ok(image.names),
        }
    }
}
