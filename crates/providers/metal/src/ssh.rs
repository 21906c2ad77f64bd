//! The system's `ssh`, under the operator's own config.

use std::collections::HashMap;
use std::fmt;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;
use windlass_spec::Login;

use crate::script::quoted;

const FAST_CIPHER: &str = "aes128-gcm@openssh.com";

/// Why there is no shell on a host.
#[derive(Debug, Clone)]
pub(crate) struct OutOfReach {
    login: Login,
    cause: String,
    hint: Option<&'static str>,
}

impl fmt::Display for OutOfReach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "can't reach {} over SSH: {}", self.login, self.cause)?;
        self.hint
            .iter()
            .try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for OutOfReach {}

/// What `ssh` or the host says, what that means if the words don't, and the cure.
#[rustfmt::skip]
const REFUSALS: [(&str, Option<&str>, &str); 7] = [
    ("IDENTIFICATION HAS CHANGED", Some("its host key has changed"),
        "if you know why, remove the old key with `ssh-keygen -R`, and log in once by hand"),
    ("Host key verification failed", Some("its host key is not known"),
        "log in once by hand, or set `StrictHostKeyChecking accept-new` in your SSH config"),
    ("Permission denied (", None, "name the right user, and add its key to your agent or your SSH config; no password is asked for"),
    ("Too many authentication failures", None, "name the key with IdentityFile and IdentitiesOnly in your SSH config"),
    ("sudo:", None, "log in as root, or as a user who may run bash through sudo without a password"),
    ("bash: not found", None, "install bash there"),
    ("can't run ssh", None, "install OpenSSH's client"),
];

impl OutOfReach {
    /// `said` are the last lines of `ssh`'s errors.
    pub fn new(login: &Login, said: &[String]) -> Self {
        let line_with = |sign: &str| {
            said.iter()
                .find(|line| line.contains(sign))
                .map(String::as_str)
        };
        let refusal = REFUSALS.iter().find_map(|(sign, meaning, hint)| {
            Some((line_with(sign).map(|line| meaning.unwrap_or(line))?, *hint))
        });
        let last = || said[said.len().saturating_sub(2)..].join("; ");
        let cause = refusal.map_or_else(last, |(cause, _)| cause.into());
        let cause = if cause.is_empty() {
            "the connection was lost".into()
        } else {
            cause
        };
        Self {
            login: login.clone(),
            cause,
            hint: refusal.map(|(_, hint)| hint),
        }
    }

    /// Trying again would not help, and may get this machine banned.
    pub fn is_refusal(&self) -> bool {
        self.hint.is_some()
    }
}

/// What the operator's config says about a host, by lower-case keyword.
pub(crate) struct Settings(HashMap<String, String>);

fn bare(login: &Login) -> Command {
    let mut command = Command::new("ssh");
    command.args(login.user.iter().flat_map(|user| ["-l", user]));
    command.args(
        login
            .port
            .iter()
            .flat_map(|port| ["-p".into(), port.to_string()]),
    );
    command
}

impl Settings {
    /// It makes no connection.
    pub async fn read(login: &Login) -> Result<Self> {
        let mut command = bare(login);
        let output = command
            .args(["-G", "--", &login.address])
            .stdin(Stdio::null())
            .output()
            .await
            .context("can't run ssh")?;
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(Self(
            text.lines()
                .filter_map(|line| line.split_once(' '))
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        ))
    }

    /// The name at which this machine reaches the host by itself, unless it goes through another.
    pub fn direct_name(&self) -> Option<&str> {
        let is_direct = !["proxyjump", "proxycommand"]
            .iter()
            .any(|key| self.0.contains_key(*key));
        self.0
            .get("hostname")
            .map(String::as_str)
            .filter(|_| is_direct)
    }

    fn options(&self) -> Vec<String> {
        let is = |key: &str, values: &[&str]| {
            self.0
                .get(key)
                .is_some_and(|value| values.contains(&value.as_str()))
        };
        let mut options = [
            "BatchMode=yes",
            "ControlMaster=no",
            "ExitOnForwardFailure=no",
            "RemoteCommand=none",
            "LogLevel=INFO",
        ]
        .map(String::from)
        .to_vec();
        let unless_set = [
            // With `no`, a changed key is only a warning.
            (
                is("stricthostkeychecking", &["false", "no", "off"]),
                "StrictHostKeyChecking=accept-new",
            ),
            (is("connecttimeout", &["none"]), "ConnectTimeout=10"),
            (is("serveraliveinterval", &["0"]), "ServerAliveInterval=5"),
        ];
        options.extend(
            unless_set
                .into_iter()
                .filter(|(applies, _)| *applies)
                .map(|(_, option)| option.into()),
        );
        // Processors have instructions for it, and programs are large.
        let ciphers = self
            .0
            .get("ciphers")
            .filter(|list| list.split(',').any(|own| own == FAST_CIPHER));
        options.extend(ciphers.map(|list| format!("Ciphers={FAST_CIPHER},{list}")));
        options
    }

    /// Runs `words` as root.
    pub fn command(&self, login: &Login, flags: &[String], words: &[&str]) -> Command {
        let as_root = r#"[ "$(id -u)" = 0 ] && exec "$@"; exec sudo -n "$@""#;
        let remote: Vec<_> = ["sh", "-c", as_root, "sh"]
            .iter()
            .chain(words)
            .map(|word| quoted(word))
            .collect();
        let mut command = bare(login);
        command
            .args(self.options().iter().flat_map(|option| ["-o", option]))
            .args(flags);
        command.args(["--", &login.address, &remote.join(" ")]);
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_operators_settings_stay_unless_they_would_take_a_changed_key() {
        let options = |pairs: &[(&str, &str)]| {
            Settings(
                pairs
                    .iter()
                    .map(|(key, value)| ((*key).into(), (*value).into()))
                    .collect(),
            )
            .options()[5..]
                .join(" ")
        };
        assert_eq!(
            options(&[
                ("stricthostkeychecking", "true"),
                ("connecttimeout", "60"),
                ("ciphers", "aes256-ctr")
            ]),
            ""
        );
        assert_eq!(
            options(&[
                ("stricthostkeychecking", "false"),
                ("connecttimeout", "none")
            ]),
            "StrictHostKeyChecking=accept-new ConnectTimeout=10"
        );
    }
}
