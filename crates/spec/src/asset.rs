//! A file that nodes need, and where it comes from.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::names::InvalidValue;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AssetSource {
    /// conda-forge and Debian.
    Packages,
    /// The projects' own release files, or a mirror of them.
    Upstream,
}

impl FromStr for AssetSource {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        match text {
            "packages" => Ok(Self::Packages),
            "upstream" => Ok(Self::Upstream),
            _ => Err(InvalidValue(format!(
                "{text:?} is not packages or upstream"
            ))),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    /// How the names of the manifest's fields for it end, as in `urlAmd64`.
    pub fn field_suffix(self) -> &'static str {
        match self {
            Self::Amd64 => "Amd64",
            Self::Arm64 => "Arm64",
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Amd64 {
            "amd64"
        } else {
            "arm64"
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Asset {
    pub name: String,
    pub version: String,
    pub origin: Origin,
    /// Of the download. Absent until it is read from the publisher.
    pub sha256: Option<String>,
    /// The programs to take from it, by file name.
    pub programs: Vec<String>,
    /// Workers do without it.
    pub control_plane_only: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(
    tag = "type",
    rename_all = "camelCase",
    rename_all_fields = "camelCase"
)]
pub enum Origin {
    /// A program or a gzipped tar archive.
    Release { url: String, checksum_url: String },
    /// A conda-forge package for linux-64.
    Conda { file: String },
    /// Installed in the machine's image.
    System { folder: String },
}

impl Asset {
    pub(crate) fn is_runtime(&self) -> bool {
        ["containerd", "runc"].contains(&self.name.as_str())
    }

    pub fn is_downloaded(&self) -> bool {
        !matches!(self.origin, Origin::System { .. })
    }
}

/// What the manifest says about where binaries come from.
#[derive(Debug, Clone, PartialEq, Eq, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AssetSettings {
    pub source: Option<AssetSource>,
    pub file_repository: Option<String>,
    /// Versions that differ from the catalog's, by asset name.
    pub versions: BTreeMap<String, String>,
    /// Files that take the place of the catalog's, by `<asset name>/<architecture>`.
    pub downloads: BTreeMap<String, Download>,
    /// Every group's machines have a containerd and a runc of their own.
    #[serde(default, skip_serializing_if = "crate::settings::is_default")]
    pub skips_runtime: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Download {
    pub url: String,
    pub sha256: String,
}

