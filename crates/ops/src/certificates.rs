//! When each certificate ends.

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use windlass_pki::{Facts, Validity};
use windlass_state::documents::Inventory;

use crate::provider::Machine;
use crate::session::Session;

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedCertificate {
    pub name: String,
    /// Absent for an authority.
    pub node: Option<String>,
    #[serde(flatten)]
    pub validity: Validity,
    /// It should have been renewed, or rotated, by now.
    pub is_ending: bool,
}

impl ListedCertificate {
    fn new(name: &str, node: Option<&String>, validity: Validity, now: Timestamp) -> Self {
        Self {
            name: name.into(),
            node: node.cloned(),
            validity,
            is_ending: validity.is_ending(now),
        }
    }
}

fn of_bundle(bundle: &str, now: Timestamp) -> Vec<ListedCertificate> {
    let facts = bundle
        .split_inclusive("-----END CERTIFICATE-----")
        .filter_map(|pem| Facts::from_pem(pem.trim_start()).ok());
    facts
        .map(|facts| ListedCertificate::new(&facts.common_name, None, facts.validity, now))
        .collect()
}

/// The cluster's authority, which is as old as the other two, and what the running nodes report.
pub(crate) fn known<'a>(
    inventory: &Inventory,
    machines: impl IntoIterator<Item = &'a Machine>,
    now: Timestamp,
) -> Vec<ListedCertificate> {
    let mut all = of_bundle(inventory.authority.as_deref().unwrap_or_default(), now);
    for Machine {
        instance, report, ..
    } in machines
    {
        let own = report.iter().flat_map(|report| &report.certificates);
        all.extend(own.map(|(name, validity)| {
            ListedCertificate::new(name, Some(&instance.name), *validity, now)
        }));
    }
    all
}

/// One warning with its fix, for the authority and for each node.
pub(crate) fn ending<'a>(
    inventory: &Inventory,
    machines: impl IntoIterator<Item = &'a Machine>,
) -> Vec<(String, &'static str)> {
    warnings(
        known(inventory, machines, Timestamp::now()),
        Timestamp::now(),
    )
}

fn warnings(mut all: Vec<ListedCertificate>, now: Timestamp) -> Vec<(String, &'static str)> {
    all.retain(|own| own.is_ending);
    all.sort_by_key(|own| (own.node.clone(), own.validity.not_after));
    all.dedup_by_key(|own| own.node.clone());
    let warning = |ListedCertificate {
                       name,
                       node,
                       validity: Validity { not_after, .. },
                       ..
                   }| {
        let ends = format!(
            "{} at {not_after:.0}",
            if not_after < now {
                "expired"
            } else {
                "expires"
            }
        );
        match node {
            None => (
                format!("the authority {name} {ends}"),
                "run `windlass rotate ca`",
            ),
            Some(node) => (
                format!("the certificate {name} of {node} {ends}"),
                "its agent should have renewed it, and `windlass status` says why not",
            ),
        }
    };
    all.into_iter().map(warning).collect()
}

impl Session {
    /// The authorities, and those of each running node.
    pub async fn certificates(&self) -> Result<Vec<ListedCertificate>> {
        let (lock, now) = (self.lock().await?, Timestamp::now());
        let (machines, bundles) = (
            self.provider(lock.cloud)?.machines(&lock).await?,
            self.keyring().await?.bundles(),
        );
        for machine in machines.iter().filter(|machine| machine.report.is_none()) {
            self.ui.warn(&format!(
                "warning: {} does not report, so its certificates are not known",
                machine.instance.name
            ));
        }
        Ok([
            of_bundle(&bundles.concat(), now),
            known(&Inventory::default(), &machines, now),
        ]
        .concat())
    }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    #[test]
    fn a_warning_comes_months_before_the_end() {
        let (start, days) = (Timestamp::UNIX_EPOCH, |days: i64| {
            SignedDuration::from_hours(24 * days)
        });
        let said = |day| {
            let lasting = |length| Validity {
                not_before: start,
                not_after: start + days(length),
            };
            let (node, now) = ("a".to_owned(), start + days(day));
            let all = [
                ("ca", None, 3650),
                ("x", Some(&node), 455),
                ("y", Some(&node), 456),
            ];
            let all = all.map(|(name, node, length)| {
                ListedCertificate::new(name, node, lasting(length), now)
            });
            warnings(all.into(), now)
                .into_iter()
                .map(|(message, _)| message)
                .collect::<Vec<_>>()
                .join("; ")
        };
        assert_eq!(said(330), "");
        assert_eq!(
            said(435),
            "the certificate x of a expires at 1971-04-01T00:00:00Z"
        );
        assert!(
            said(3500).starts_with("the authority ca expires")
                && said(3500).contains("of a expired at")
        );
    }
}
