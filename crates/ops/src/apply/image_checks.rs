//! Checks that each instance group's machine image can run the agent binary and containerd.
//! Otherwise a machine would fail before anything on it could report why.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use windlass_provider::{AgentBinaries, SelfHosted};
use windlass_spec::{Cluster, Lockfile, catalog};

use crate::session::Session;

/// Fails if a group's machines are known to be unable to start, and warns if that is only a risk.
/// An image's name tells which glibc it has. For an image that is given by its id, the cloud is
/// asked for the name only if `asks_cloud` is set.
pub(super) async fn check_images(
    session: &Session,
    cluster: &Cluster,
    lockfile: &Lockfile,
    backend: &SelfHosted,
    asks_cloud: bool,
) -> Result<()> {
    let agents = AgentBinaries::read(cluster, lockfile, &session.cache, &*session.ui).await?;
    let mut warnings: BTreeSet<String> = agents.warnings().iter().cloned().collect();
    let mut glibc_by_image = BTreeMap::new();
    for group in &cluster.groups {
        let Some(image) = cluster.image_of(&group.name) else {
            continue;
        };
        let glibc = match glibc_by_image.get(image) {
            Some(known) => *known,
            None => glibc_of(image, lockfile, backend, asks_cloud).await?,
        };
        glibc_by_image.insert(image, glibc);
        if let Some(problem) = agents.fault(lockfile, group, glibc) {
            return Err(anyhow::Error::from(problem).context(format!(
                "the machines of group {} would not start on the image {image}",
                group.name
            )));
        }
        if glibc.is_none() {
            warnings.extend(agents.risk(lockfile.architecture_of(group), image));
        }
    }
    for warning in warnings {
        session.ui.warn(&format!("warning: {warning}"));
    }
    Ok(())
}

/// The minor version of the image's glibc, if the catalog knows the image by its name.
async fn glibc_of(
    image: &str,
    lockfile: &Lockfile,
    backend: &SelfHosted,
    asks_cloud: bool,
) -> Result<Option<u32>> {
    let known = catalog::glibc_of_image(image);
    if known.is_none()
        && asks_cloud
        && let Some(images) = &backend.images
        && let Some(name) = images.image_name(lockfile, image).await?
    {
        return Ok(catalog::glibc_of_image(&name));
    }
    Ok(known)
}
