//! Each resource's address, and those that it has had.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use windlass_spec::Revision;

use crate::block::Block;

/// The addresses of each resource, by its identity. None is ever forgotten, because nobody knows
/// which of the earlier files was applied last.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses(BTreeMap<String, Entry>);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    /// The current address is the last one.
    addresses: Vec<String>,
    is_present: bool,
    is_kept: bool,
}

fn address(kind: &str, label: &str) -> String {
    let name: String = label
        .chars()
        .map(|c| {
            if c.is_ascii_alphanumeric() || c == '_' {
                c
            } else {
                '-'
            }
        })
        .collect();
    format!(
        "{kind}.{}{name}",
        if name.starts_with(char::is_alphabetic) {
            ""
        } else {
            "_"
        }
    )
}

impl Addresses {
    /// Files of Windlass 0.1.0 had the hash of a resource's name in its address too. Terraform's
    /// state may have any of those addresses, so the resource takes them all over, with the one of
    /// the latest file last.
    fn inherit_hashed_addresses(&mut self, identity: &str, blocks: &[&Block]) {
        let is_hash = |text: &str| text.len() == 6 && text.chars().all(|c| c.is_ascii_hexdigit());
        let is_predecessor = |other: &String| {
            other
                .rsplit_once('-')
                .is_some_and(|(start, end)| start == identity && is_hash(end))
                && blocks.iter().all(|block| block.identity != *other)
        };
        let mut earlier: Vec<Entry> = self
            .0
            .extract_if(.., |other, _| is_predecessor(other))
            .map(|(_, entry)| entry)
            .collect();
        earlier.sort_by_key(|entry| entry.is_present);
        let addresses = earlier
            .into_iter()
            .flat_map(|entry| entry.addresses)
            .collect();
        self.0.insert(
            identity.into(),
            Entry {
                addresses,
                ..Entry::default()
            },
        );
    }

    pub(crate) fn assign(&mut self, blocks: &[&Block], shared: &[(String, String)]) {
        for block in blocks {
            if block.name_attribute.is_some() && !self.0.contains_key(&block.identity) {
                self.inherit_hashed_addresses(&block.identity, blocks);
            }
        }
        let mut owners: HashMap<String, String> = HashMap::new();
        let shared: HashSet<String> = shared
            .iter()
            .map(|(kind, label)| address(kind, label))
            .collect();
        for (identity, entry) in &mut self.0 {
            entry.is_present = false;
            entry.is_kept |= entry
                .addresses
                .iter()
                .any(|address| shared.contains(address));
            owners.extend(
                entry
                    .addresses
                    .iter()
                    .map(|address| (address.clone(), identity.clone())),
            );
        }
        for block in blocks {
            let mut current = address(&block.kind, &block.label);
            if *owners
                .entry(current.clone())
                .or_insert(block.identity.clone())
                != block.identity
            {
                current = format!("{current}-{:.6}", Revision::of(&block.identity));
            }
            let entry = self.0.entry(block.identity.clone()).or_default();
            // Only a resource can be moved, and only within its type.
            entry.addresses.retain(|other| {
                *other != current
                    && other
                        .rsplit_once('.')
                        .is_some_and(|(kind, _)| kind == block.kind && !kind.contains('.'))
            });
            entry.addresses.push(current);
            entry.is_present = true;
            entry.is_kept = block.prevent_destroy;
        }
    }

    pub fn of(&self, identity: &str) -> &str {
        self.0
            .get(identity)
            .and_then(|entry| entry.addresses.last())
            .map_or("", String::as_str)
    }

    /// The `moved` blocks. They form chains, because Terraform refuses two moves to one address.
    pub(crate) fn moves(&self) -> impl Iterator<Item = (&String, &String)> {
        let present = self.0.values().filter(|entry| entry.is_present);
        present.flat_map(|entry| entry.addresses.iter().zip(&entry.addresses[1..]))
    }

    pub(crate) fn released(&self) -> impl Iterator<Item = &String> {
        self.0
            .values()
            .filter(|entry| entry.is_kept && !entry.is_present)
            .flat_map(|entry| &entry.addresses)
    }
}
