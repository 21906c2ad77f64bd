//! Downloads the pinned OpenTofu and its providers.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use windlass_assets::{Cache, Progress};
use windlass_spec::{Asset, Origin};

/// The version, and the checksum of conda-forge's package for Linux on amd64.
const TOFU: (&str, &str) = (
    "1.11.5",
    "e960bb0f76a530a78c50a36f9e4cbfc69c64dcf2162382a1d250afa7f8dca27b",
);
/// Each Terraform provider's name, with its version and the checksum of its conda-forge package.
const PROVIDERS: [(&str, (&str, &str)); 3] = [
    (
        "aws",
        (
            "6.46.0",
            "63a69da2df254f8d5c4ce76162ad9b1f56f065877875d35cf95828fa5e6af7a7",
        ),
    ),
    (
        "azurerm",
        (
            "4.74.0",
            "4e27e87d9a8020f281d29ce89740d35e6930e041e02ca248bc2f75512e81cda8",
        ),
    ),
    (
        "google",
        (
            "7.33.0",
            "d24a275c1af2fceca4ec73173a7dd86726eb3bf6303c2ba982dc18bb0b80bd35",
        ),
    ),
];
/// Whether conda-forge's packages are used. On other systems, OpenTofu comes from its own releases,
/// and downloads the providers itself.
const IS_PACKAGED: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));
/// The name of OpenTofu's settings file, in the folder that is given to [`install`].
pub(crate) const SETTINGS: &str = "settings.tfrc";

/// Returns the version and the checksum that [`PROVIDERS`] has for a provider.
fn pin(provider: &str) -> Result<(&'static str, &'static str)> {
    PROVIDERS
        .iter()
        .find(|(name, _)| *name == provider)
        .map(|(_, pin)| *pin)
        .with_context(|| {
            format!("this Windlass has no pinned version of the Terraform provider {provider}")
        })
}

pub(crate) fn version_of(provider: &str) -> Result<&'static str> {
    Ok(pin(provider)?.0)
}

/// Describes a conda-forge package for the cache to download. `build` is conda's build string.
fn packaged(name: &str, build: &str, (version, sha256): (&str, &str), binary: &str) -> Asset {
    Asset {
        name: name.into(),
        version: version.into(),
        origin: Origin::Conda {
            file: format!("{name}-{version}-{build}.conda"),
        },
        sha256: Some(sha256.into()),
        binaries: vec![binary.into()],
        control_plane_only: false,
    }
}

/// Removes the checksums from the lock file that `init` has written into `folder`.
///
/// With them, every plan, show and apply hashes the provider again, which is up to 1 GB. A packaged
/// provider was checked against its pinned checksum when it entered the cache, and `init` has only
/// hashed that same file.
pub(crate) fn skip_repeated_checksums(providers: &[&str], folder: &Path) -> Result<()> {
    if !IS_PACKAGED {
        return Ok(());
    }
    let mut text = String::new();
    for provider in providers {
        let version = version_of(provider)?;
        text += &format!(
            "provider \"registry.opentofu.org/hashicorp/{provider}\" {{\n  version = {version:?}\n}}\n"
        );
    }
    fs::write(folder.join(".terraform.lock.hcl"), text).context("can't write OpenTofu's lock file")
}

/// Installs OpenTofu, and returns the paths of its binary and its settings file. The settings are
/// written into `folder`, which must be on the cache's file system.
pub async fn install(
    cache: &Cache,
    providers: &[&str],
    folder: &Path,
    progress: &dyn Progress,
) -> Result<(PathBuf, PathBuf)> {
    let mut tofu = packaged("opentofu", "ha770c72_0", TOFU, "tofu");
    let mirror = folder.join("providers");
    let settings = if IS_PACKAGED {
        for provider in providers {
            let name = format!("terraform-provider-{provider}");
            let pin @ (version, _) = pin(provider)?;
            let binary = format!("{name}_v{version}");
            let fetched = cache
                .fetch(&packaged(&name, "h520bb56_0", pin, &binary), progress)
                .await?;
            // OpenTofu does not follow symbolic links in a mirror, so this is a hard link.
            let directory = mirror.join(format!(
                "registry.opentofu.org/hashicorp/{provider}/{version}/linux_amd64"
            ));
            fs::create_dir_all(&directory)
                .and_then(|()| fs::hard_link(fetched.join(&binary), directory.join(&binary)))
                .with_context(|| {
                    format!(
                        "can't link the provider {provider} into {}",
                        directory.display()
                    )
                })?;
        }
        format!(
            "provider_installation {{\n  filesystem_mirror {{\n    path = {mirror:?}\n  }}\n}}\n"
        )
    } else {
        let version = TOFU.0;
        let system = std::env::consts::OS.replace("macos", "darwin");
        let url_prefix = format!(
            "https://github.com/opentofu/opentofu/releases/download/v{version}/tofu_{version}"
        );
        let url = format!(
            "{url_prefix}_{system}_{}.tar.gz",
            windlass_protocol::architecture()
        );
        tofu.origin = Origin::Release {
            url,
            checksum_url: format!("{url_prefix}_SHA256SUMS"),
        };
        tofu.sha256 = None;
        let plugin_cache = cache.root().join("tofu/providers");
        fs::create_dir_all(&plugin_cache)
            .with_context(|| format!("can't create {}", plugin_cache.display()))?;
        format!(
            "plugin_cache_dir = {plugin_cache:?}\nplugin_cache_may_break_dependency_lock_file = true\n"
        )
    };
    fs::write(folder.join(SETTINGS), settings)
        .with_context(|| format!("can't write into {}", folder.display()))?;
    Ok((
        cache.fetch(&tofu, progress).await?.join("tofu"),
        folder.join(SETTINGS),
    ))
}
