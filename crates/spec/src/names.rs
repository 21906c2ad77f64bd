//! Names, ids and versions. Each is validated once, when it is parsed, so other code can trust it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Explains why a string could not be parsed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidValue(pub(crate) String);

/// Declares a string type whose only constructor is `FromStr`, which serde uses too.
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = InvalidValue;

            fn from_str(text: &str) -> Result<Self, InvalidValue> {
                $check(text).map(|()| Self(text.to_owned()))
            }
        }

        impl TryFrom<String> for $name {
            type Error = InvalidValue;

            fn try_from(text: String) -> Result<Self, InvalidValue> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

checked_string!(
    /// A cluster's name. It is a DNS name, so it is safe as one part of a path.
    ClusterName,
    |text| check_dns_name(text, 253)
);
checked_string!(
    /// A random id that marks the resources that a cluster owns. Unlike a name, it is never reused.
    ClusterId,
    |text| check_hex(text, 16)
);
checked_string!(
    /// The hash that names an immutable document, such as a node configuration. It is not the
    /// number of a revision of Helm, of etcd or of the manifest's history.
    Revision,
    |text| check_hex(text, 16)
);

impl ClusterId {
    pub fn from_random(bytes: [u8; 8]) -> Self {
        Self(hex::encode(bytes))
    }
}

impl Revision {
    /// A random revision, for a secret whose hash could reveal its contents.
    pub fn from_random(bytes: [u8; 8]) -> Self {
        Self(hex::encode(bytes))
    }

    /// Hashes the document's JSON form.
    pub fn of(document: &impl Serialize) -> Self {
        let mut value = serde_json::to_value(document).unwrap_or_default();
        // Reordering a struct's fields must not change the hash, or every node would need updating.
        value.sort_all_objects();
        Self(hex::encode(&Sha256::digest(value.to_string())[..8]))
    }
}

/// Checks that `text` is a lower-case DNS name of at most `limit` characters.
pub(crate) fn check_dns_name(text: &str, limit: usize) -> Result<(), InvalidValue> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label
                .bytes()
                .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    if text.len() > limit {
        Err(InvalidValue(format!(
            "{text:?} is longer than {limit} characters"
        )))
    } else if text.split('.').all(is_label) {
        Ok(())
    } else {
        Err(InvalidValue(format!(
            "{text:?} is not a DNS name: use lower-case letters and digits, with '-' or '.' only between them"
        )))
    }
}

fn check_hex(text: &str, length: usize) -> Result<(), InvalidValue> {
    if text.len() == length
        && text
            .bytes()
            .all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    {
        Ok(())
    } else {
        Err(InvalidValue(format!(
            "{text:?} is not {length} hexadecimal digits"
        )))
    }
}

/// A full Kubernetes version, written with or without the leading `v`. The type also holds the
/// versions of etcd, containerd and other projects that number their releases in the same way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct KubernetesVersion {
    pub(crate) major: u32,
    pub(crate) minor: u32,
    patch: u32,
    pre_release: Option<String>,
}

impl KubernetesVersion {
    /// Kubernetes 1.`minor`.0.
    pub fn first_of(minor: u32) -> Self {
        Self {
            major: 1,
            minor,
            patch: 0,
            pre_release: None,
        }
    }

    /// The major and the minor number, which together name a release line such as 1.34.
    pub fn line(&self) -> (u32, u32) {
        (self.major, self.minor)
    }

    pub fn minor(&self) -> u32 {
        self.minor
    }

    /// The sort key. A release comes after its pre-releases, and `rc.10` comes after `rc.9`.
    fn rank(&self) -> impl Ord {
        let parts = self.pre_release.iter().flat_map(|text| text.split('.'));
        let parts: Vec<(Option<u64>, String)> =
            parts.map(|part| (part.parse().ok(), part.into())).collect();
        (
            self.major,
            self.minor,
            self.patch,
            self.pre_release.is_none(),
            parts,
        )
    }
}

impl Ord for KubernetesVersion {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.rank().cmp(&other.rank())
    }
}

impl PartialOrd for KubernetesVersion {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for KubernetesVersion {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let bare = text.strip_prefix('v').unwrap_or(text);
        let (release, pre_release) = bare
            .split_once('-')
            .map_or((bare, None), |(release, pre)| (release, Some(pre)));
        let numbers: Result<Vec<u32>, _> = release.split('.').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[major, minor, patch])
                if pre_release.is_none_or(|pre| check_dns_name(pre, 32).is_ok()) =>
            {
                Ok(Self {
                    major,
                    minor,
                    patch,
                    pre_release: pre_release.map(str::to_owned),
                })
            }
            Ok(&[_, _]) if text.starts_with('v') => Err(InvalidValue(format!(
                "{text} needs a patch number, as in {text}.0"
            ))),
            Ok(&[_, _]) => Err(InvalidValue(format!(
                "{text} needs a patch number, as in {release}.0; without one, YAML reads it as a number"
            ))),
            _ => Err(InvalidValue(format!(
                "{text:?} is not a version such as 1.34.3"
            ))),
        }
    }
}

impl TryFrom<String> for KubernetesVersion {
    type Error = InvalidValue;

    fn try_from(text: String) -> Result<Self, InvalidValue> {
        text.parse()
    }
}

impl From<KubernetesVersion> for String {
    fn from(version: KubernetesVersion) -> Self {
        version.to_string()
    }
}

impl fmt::Display for KubernetesVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)?;
        if let Some(pre_release) = &self.pre_release {
            write!(f, "-{pre_release}")?;
        }
        Ok(())
    }
}

/// A key or token. It can be stored, but printing it gives a placeholder.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: String) -> Self {
        Self(text)
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

impl ClusterName {
    /// The name with dashes in place of dots, for cloud resources whose names can't contain dots.
    pub fn dashed(&self) -> String {
        self.as_str().replace('.', "-")
    }
}

/// Lists items as a sentence does: `a, b or c`.
pub(crate) fn alternatives(items: impl IntoIterator<Item: fmt::Display>) -> String {
    let words: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match words.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => words.concat(),
    }
}

/// Shortens a name to at most `limit` characters. A truncated name ends in a hash of the full name,
/// so that it stays unique.
pub fn shortened(name: &str, limit: usize) -> String {
    if name.len() <= limit {
        name.into()
    } else {
        format!("{name:.*}-{:.6}", limit - 7, Revision::of(&name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_name_cannot_leave_its_folder() {
        for name in ["", ".", "..", "a/b", "../a", "a..b", "-a", "A", "a b"] {
            assert!(name.parse::<ClusterName>().is_err(), "{name:?}");
        }
        assert!("1st.example.com".parse::<ClusterName>().is_ok());
    }

    #[test]
    fn versions_round_trip_without_the_v() {
        for (text, shown) in [("v1.34.3", "1.34.3"), ("1.35.0-rc.1", "1.35.0-rc.1")] {
            assert_eq!(
                text.parse::<KubernetesVersion>().unwrap().to_string(),
                shown
            );
        }
        for text in ["1.30", "latest", "1.34.3-../x", "1.34.3.1"] {
            assert!(text.parse::<KubernetesVersion>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_revision_ignores_the_order_of_keys() {
        let revision = |value| Revision::of(&value);
        assert_eq!(
            revision(serde_json::json!({"a": 1, "b": 2})),
            revision(serde_json::json!({"b": 2, "a": 1}))
        );
        assert_ne!(
            revision(serde_json::json!({"a": 1})),
            revision(serde_json::json!({"a": 2}))
        );
    }

    #[test]
    fn a_secret_prints_a_placeholder() {
        assert_eq!(format!("{:?}", Secret::new("hunter2".into())), "<secret>");
    }
}
