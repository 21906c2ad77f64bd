//! The system's packages, and its unattended upgrades.

use std::path::Path;

use anyhow::{Context, Result, bail};
use windlass_spec::{NodeSettings, UpdatePolicy};

use super::files::FILES;
use super::process::run;
use super::systemd::systemctl;
use crate::services::File;

pub(super) const UPGRADES: &str = "/etc/apt/apt.conf.d/90windlass-upgrades";
const APT: [&str; 4] = [
    "DEBIAN_FRONTEND=noninteractive",
    "apt-get",
    "--quiet=2",
    "--option=DPkg::Lock::Timeout=300",
];

pub(super) async fn install(settings: &NodeSettings) -> Result<()> {
    let is_automatic = settings
        .update_policy
        .map(|policy| policy == UpdatePolicy::Automatic);
    let mut packages: Vec<&str> = settings.packages.iter().map(String::as_str).collect();
    if packages.is_empty() && is_automatic.is_none() {
        Ok(())
    } else if Path::new("/usr/bin/apt-get").exists() {
        if is_automatic == Some(true) {
            packages.push("unattended-upgrades");
        }
        with_apt(&packages, is_automatic).await
    } else if Path::new("/usr/bin/dnf").exists() {
        if is_automatic == Some(true) {
            packages.push("dnf-automatic");
        }
        with_dnf(&packages, is_automatic).await
    } else {
        bail!(
            "the manifest's packages and updatePolicy need apt or dnf, and this machine has \
             neither; remove those fields, or use another image"
        )
    }
}

/// Installs the packages, and turns unattended upgrades on or off unless `is_automatic` is `None`.
/// apt runs only if a package is missing, so a machine that has them all boots without a network.
async fn with_apt(packages: &[&str], is_automatic: Option<bool>) -> Result<()> {
    if !has_debs(packages).await {
        // An earlier attempt may have been cut short, and one source that is down need not matter.
        let _ = run("env", &[APT[0], "dpkg", "--configure", "--pending"]).await;
        let _ = run(
            "env",
            &[&APT[..], &["--option=Acquire::Retries=0", "update"]].concat(),
        )
        .await;
        let options = [
            "install",
            "--yes",
            "--no-remove",
            "--allow-downgrades",
            "--no-install-recommends",
            "--option=Dpkg::Options::=--force-confold",
        ];
        run("env", &[&APT[..], &options, packages].concat())
            .await
            .with_context(|| format!("can't install {}", packages.join(", ")))?;
    }
    let Some(is_automatic) = is_automatic else {
        return Ok(());
    };
    let lines = ["Enable", "Update-Package-Lists", "Unattended-Upgrade"]
        .map(|key| format!("APT::Periodic::{key} \"{}\";\n", u8::from(is_automatic)));
    FILES.write_generated(&File::new(UPGRADES, lines.concat()))?;
    if is_automatic {
        systemctl("start", &["apt-daily.timer", "apt-daily-upgrade.timer"]).await
    } else {
        Ok(())
    }
}

async fn has_debs(packages: &[&str]) -> bool {
    for package in packages {
        let (name, version) = package
            .split_once('=')
            .map_or((*package, None), |(name, version)| (name, Some(version)));
        let shown = run(
            "dpkg-query",
            &[
                "--show",
                "--showformat=${db:Status-Status} ${Version}\n",
                name,
            ],
        )
        .await;
        let installed = shown
            .iter()
            .flat_map(|lines| lines.lines())
            .find_map(|line| line.strip_prefix("installed "));
        if installed.is_none() || (version.is_some() && version != installed) {
            return false;
        }
    }
    true
}

async fn with_dnf(packages: &[&str], is_automatic: Option<bool>) -> Result<()> {
    if !packages.is_empty()
        && run("rpm", &[&["--query"], packages].concat())
            .await
            .is_err()
    {
        run("dnf", &[&["install", "--assumeyes"], packages].concat())
            .await
            .with_context(|| format!("can't install {}", packages.join(", ")))?;
    }
    let switch = async |verb| systemctl(verb, &["--now", "dnf-automatic-install.timer"]).await;
    match is_automatic {
        Some(true) => switch("enable").await,
        // The timer is not there unless somebody installed it.
        Some(false) => switch("disable").await.or(Ok(())),
        None => Ok(()),
    }
}
