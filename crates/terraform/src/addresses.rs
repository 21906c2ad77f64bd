//! Assigns each resource its Terraform address, and remembers its earlier addresses. From those, a
//! generated Terraform file gets the `moved` and `removed` blocks that keep Terraform from
//! destroying a resource that was renamed.
//!
//! A resource is known here by its identity: Windlass's own name for it, which stays the same when
//! its address changes.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use windlass_spec::Revision;

use crate::block::Block;

/// The addresses of each resource, by its identity. No address is ever forgotten, because Windlass
/// does not know which of the earlier files the operator applied last.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addresses(BTreeMap<String, Entry>);

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    /// Every address that the resource has had. The current address is the last one.
    addresses: Vec<String>,
    /// Whether the latest file has the resource.
    is_present: bool,
    /// Whether the resource must survive once it has left the file.
    is_kept: bool,
}

/// Builds the address `kind.label`, with the label changed into a valid HCL name.
fn address(kind: &str, label: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let name = label.replace(|c: char| !is_allowed(c), "-");
    // A name in HCL can't start with a digit or a dash.
    if name.starts_with(char::is_alphabetic) {
        format!("{kind}.{name}")
    } else {
        format!("{kind}._{name}")
    }
}

impl Addresses {
    /// Creates the entry for `identity`, with the addresses that the resource had in files of
    /// Windlass 0.1.0. Those addresses ended in the hash of the resource's name. Terraform's state
    /// may have any of them, so the resource takes them all over, with the address in the latest
    /// file last.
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

    /// Gives each block its address in the next file. `shared` has the types and labels of the
    /// resources that the operator has taken over.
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
            // An address never passes to another resource, or Terraform would turn the old resource
            // into the new one.
            if *owners
                .entry(current.clone())
                .or_insert(block.identity.clone())
                != block.identity
            {
                current = format!("{current}-{:.6}", Revision::of(&block.identity));
            }
            let entry = self.0.entry(block.identity.clone()).or_default();
            // Terraform can move only a resource, not a data source, and only within its type.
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

    /// Returns the current address, which is empty for an unknown identity.
    pub fn of(&self, identity: &str) -> &str {
        self.0
            .get(identity)
            .and_then(|entry| entry.addresses.last())
            .map_or("", String::as_str)
    }

    /// Returns the old and new address of each `moved` block. They form chains, because Terraform
    /// refuses two moves to one address.
    pub(crate) fn moves(&self) -> impl Iterator<Item = (&String, &String)> {
        let present = self.0.values().filter(|entry| entry.is_present);
        present.flat_map(|entry| entry.addresses.iter().zip(&entry.addresses[1..]))
    }

    /// Returns the addresses that Terraform must remove from its state without destroying them.
    pub(crate) fn released(&self) -> impl Iterator<Item = &String> {
        self.0
            .values()
            .filter(|entry| entry.is_kept && !entry.is_present)
            .flat_map(|entry| &entry.addresses)
    }
}
