//! Checking files by themselves, with no state.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::diagnostic::{Code, Diagnostic, Diagnostics, Source};
use crate::kind::Kind;
use crate::manifest::Manifest;

/// The documents of all `files`, given by name and contents, and every finding about them. They may hold several
/// clusters, and groups without their cluster.
pub fn lint(files: &[(String, Vec<u8>)]) -> Diagnostics {
    let mut found = Diagnostics::default();
    let all = Manifest::read_all(files, &mut found);
    let named: Vec<_> = all
        .of_kind(Kind::Cluster)
        .map(|cluster| (cluster.source.clone(), cluster.name()))
        .collect();
    let mut clusters = BTreeMap::<Option<String>, Manifest>::new();
    for document in all.documents {
        let in_same_file = || {
            named
                .iter()
                .find(|(source, _)| Arc::ptr_eq(source, &document.source))
        };
        let owner = match named.as_slice() {
            // Beside a single cluster, another name in a label is a mistake, which the checks report.
            [(_, name)] => Some(name.clone()),
            _ => document
                .owner()
                .map(|(_, name)| name)
                .or_else(|| Some(in_same_file()?.1.clone())),
        };
        clusters.entry(owner).or_default().documents.push(document);
    }
    for manifest in clusters.values() {
        let (Ok(more) | Err(more)) = match manifest.of_kind(Kind::Cluster).next() {
            Some(_) => manifest.check(None),
            None => Ok(manifest.check_parts()),
        };
        found.0.extend(more.0);
    }
    found.tidied()
}

impl Manifest {
    /// The documents of all `files`. If one can't be read, the error has all that `lint` finds.
    pub fn parse_all(files: &[(String, Vec<u8>)]) -> Result<Self, Diagnostics> {
        let mut found = Diagnostics::default();
        let manifest = Self::read_all(files, &mut found);
        if found.has_errors() {
            Err(lint(files))
        } else {
            Ok(manifest)
        }
    }

    fn read_all(files: &[(String, Vec<u8>)], found: &mut Diagnostics) -> Self {
        let mut all = Self::default();
        files
            .iter()
            .for_each(|(name, bytes)| all.append(Self::read(name, bytes, found)));
        if let Some((name, _)) = files
            .first()
            .filter(|_| all.documents.is_empty() && found.0.is_empty())
        {
            let diagnostic = Diagnostic::new(Code::Missing, format!("{name} holds no document"));
            found
                .add(diagnostic.at(&Source::new(name, String::new()), 0..0))
                .hint("give a Cluster or its groups");
        }
        all
    }
}
