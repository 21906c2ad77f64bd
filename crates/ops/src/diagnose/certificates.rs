//! The list of a cluster's certificates.

use anyhow::Result;
use jiff::Timestamp;

use crate::health::certificates::{ListedCertificate, of_bundle, of_nodes};
use crate::keystore::keyring;
use crate::manifest::stored;
use crate::session::Session;

/// Lists the certificates of the CAs, and those of each running node.
pub async fn certificates(session: &Session) -> Result<Vec<ListedCertificate>> {
    let lockfile = stored::self_hosted_lockfile(session).await?;
    let machines = session
        .self_hosted(&lockfile)?
        .machines
        .list(&lockfile)
        .await?;
    let bundles = keyring(session).await?.bundles();
    for machine in machines.iter().filter(|machine| machine.report.is_none()) {
        session.ui.warn(&format!(
            "warning: the agent of {} has not reported, so that node's certificates are not \
             listed",
            machine.instance.name
        ));
    }
    let now = Timestamp::now();
    let mut certificates = of_bundle(&bundles.concat(), now);
    certificates.extend(of_nodes(&machines, now));
    Ok(certificates)
}
