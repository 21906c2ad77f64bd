//! Runs the system's `ssh` with the operator's own SSH config, and explains why a login fails.

use std::collections::HashMap;
use std::fmt;
use std::process::Stdio;

use anyhow::{Context, Result};
use tokio::process::Command;
use windlass_hint::Hinted;
use windlass_protocol::Explanation;
use windlass_spec::Login;

use crate::script::quoted;

/// The preferred cipher. Processors have instructions for it, and the binaries that hosts are sent
/// are large.
const FAST_CIPHER: &str = "aes128-gcm@openssh.com";

/// A reason for a failed login that only the operator can remove.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Refusal {
    ChangedHostKey,
    UnknownHostKey,
    PermissionDenied,
    TooManyKeys,
    Sudo,
    NoBash,
    NoClient,
}

/// What `ssh` or the host prints for each refusal. The first that is found counts, because a
/// changed key also fails the verification.
const SIGNS: [(&str, Refusal); 6] = [
    ("IDENTIFICATION HAS CHANGED", Refusal::ChangedHostKey),
    ("Host key verification failed", Refusal::UnknownHostKey),
    ("Permission denied (", Refusal::PermissionDenied),
    ("Too many authentication failures", Refusal::TooManyKeys),
    ("sudo:", Refusal::Sudo),
    ("bash: not found", Refusal::NoBash),
];

impl Refusal {
    /// Returns our own words for the refusal, where those of `ssh` are not clear by themselves.
    fn explanation(self) -> Option<&'static str> {
        match self {
            Self::ChangedHostKey => Some("its host key has changed"),
            Self::UnknownHostKey => Some("its host key is not known"),
            Self::PermissionDenied
            | Self::TooManyKeys
            | Self::Sudo
            | Self::NoBash
            | Self::NoClient => None,
        }
    }

    fn hint(self) -> &'static str {
        match self {
            Self::ChangedHostKey => {
                "if you expected that, remove the old key with `ssh-keygen -R`, and log in once \
                 by hand"
            }
            Self::UnknownHostKey => {
                "log in once by hand, or set `StrictHostKeyChecking accept-new` in your SSH config"
            }
            Self::PermissionDenied => {
                "check the user name, and add its key to your SSH agent or SSH config; Windlass \
                 never asks for a password"
            }
            Self::TooManyKeys => {
                "name the key with IdentityFile and IdentitiesOnly in your SSH config"
            }
            Self::Sudo => {
                "log in as root, or as a user who may run bash through sudo without a password"
            }
            Self::NoBash => "install bash on the host",
            Self::NoClient => "install OpenSSH's client",
        }
    }
}

/// Why there is no shell on a host. It converts into an error that has the cause and a hint below
/// it, and that can still be downcast to this type.
#[derive(Debug, Clone)]
pub(crate) struct Unreachable {
    login: Login,
    cause: String,
    refusal: Option<Refusal>,
}

impl Unreachable {
    fn new(login: &Login, cause: impl Into<String>, refusal: Option<Refusal>) -> Self {
        Self {
            login: login.clone(),
            cause: cause.into(),
            refusal,
        }
    }

    /// Works out why a login failed or a connection dropped. `lines` are the last lines of the
    /// standard error of an `ssh` that has exited.
    pub fn from_ssh_errors(login: &Login, lines: &[String]) -> Self {
        for (sign, refusal) in SIGNS {
            if let Some(line) = lines.iter().find(|line| line.contains(sign)) {
                return Self::new(login, refusal.explanation().unwrap_or(line), Some(refusal));
            }
        }
        if lines.is_empty() {
            return Self::new(login, "the connection was lost", None);
        }
        Self::new(
            login,
            lines[lines.len().saturating_sub(2)..].join("; "),
            None,
        )
    }

    /// `ssh` could not be started on this machine.
    pub fn without_client(login: &Login, error: &anyhow::Error) -> Self {
        Self::new(login, format!("{error:#}"), Some(Refusal::NoClient))
    }

    pub fn login_timed_out(login: &Login) -> Self {
        Self::new(login, "the login timed out", None)
    }

    /// Whether only the operator can fix the failure. Trying again would then not help, and may get
    /// this machine banned.
    pub fn is_refusal(&self) -> bool {
        self.refusal.is_some()
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "can't reach {} over SSH", self.login)
    }
}

impl From<Unreachable> for anyhow::Error {
    fn from(unreachable: Unreachable) -> Self {
        let hint = unreachable.refusal.map(|refusal| refusal.hint().to_owned());
        let cause = Hinted::new(unreachable.cause.clone(), Vec::from_iter(hint));
        Self::new(cause).context(unreachable)
    }
}

/// Puts an error and its hints on one line, for a list of hosts in which each has its own fix.
pub(crate) fn describe_with_fix(error: &anyhow::Error) -> String {
    let explanation = Explanation::of(error);
    let mut parts = vec![explanation.summary()];
    parts.extend(explanation.hints);
    parts.join("; ")
}

pub(crate) fn give_up_hint(host: &str) -> String {
    format!("if {host} is permanently gone, run `windlass metal give-up {host}`")
}

/// What the operator's SSH config says about a host, by lower-case keyword.
pub(crate) struct SshConfig(HashMap<String, String>);

/// Returns an `ssh` command with the login's user and port, and no destination yet.
fn ssh_as(login: &Login) -> Command {
    let mut command = Command::new("ssh");
    if let Some(user) = &login.user {
        command.args(["-l", user]);
    }
    if let Some(port) = login.port {
        command.args(["-p", &port.to_string()]);
    }
    command
}

impl SshConfig {
    /// Asks `ssh -G`, which makes no connection.
    pub async fn read(login: &Login) -> Result<Self> {
        let mut command = ssh_as(login);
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

    /// Returns the name or address that `ssh` connects to, or `None` if it goes through a jump host
    /// or a proxy command.
    pub fn direct_name(&self) -> Option<&str> {
        let is_direct = !["proxyjump", "proxycommand"]
            .iter()
            .any(|key| self.0.contains_key(*key));
        self.0
            .get("hostname")
            .map(String::as_str)
            .filter(|_| is_direct)
    }

    /// Returns the `-o` options that Windlass sets over the operator's config.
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
        // With `no`, a changed host key would be only a warning.
        if is("stricthostkeychecking", &["false", "no", "off"]) {
            options.push("StrictHostKeyChecking=accept-new".into());
        }
        // Without these two, a host that has gone would hold up the command for minutes.
        if is("connecttimeout", &["none"]) {
            options.push("ConnectTimeout=10".into());
        }
        if is("serveraliveinterval", &["0"]) {
            options.push("ServerAliveInterval=5".into());
        }
        if let Some(ciphers) = self.0.get("ciphers")
            && ciphers.split(',').any(|cipher| cipher == FAST_CIPHER)
        {
            options.push(format!("Ciphers={FAST_CIPHER},{ciphers}"));
        }
        options
    }

    /// Returns an `ssh` command that runs `words` as root on the host.
    pub fn command(&self, login: &Login, flags: &[String], words: &[&str]) -> Command {
        let as_root = r#"[ "$(id -u)" = 0 ] && exec "$@"; exec sudo -n "$@""#;
        let remote: Vec<_> = ["sh", "-c", as_root, "sh"]
            .iter()
            .chain(words)
            .map(|word| quoted(word))
            .collect();
        let mut command = ssh_as(login);
        command
            .args(self.options().iter().flat_map(|option| ["-o", option]))
            .args(flags);
        command.args(["--", &login.address, &remote.join(" ")]);
        command
    }
}

#[cfg(test)]
mod tests {
    use windlass_spec::Manifest;

    use super::*;

    #[test]
    fn ssh_logs_in_as_the_manifest_says() {
        let defaults = "metal: {sshUser: admin, sshPort: 2200}";
        for (of_cluster, of_host, expected) in [
            ("", "", "-- one"),
            ("", "address: host.test", "-- host.test"),
            (defaults, "", "-l admin -p 2200 -- one"),
            (defaults, "user: me, port: 2222", "-l me -p 2222 -- one"),
        ] {
            let text = format!(
                "apiVersion: windlass/v1\nkind: Cluster\nmetadata: {{name: a}}\n\
                 spec: {{cloudProvider: metal, {of_cluster}}}\n---\n\
                 apiVersion: windlass/v1\nkind: InstanceGroup\nmetadata: {{name: a}}\n\
                 spec: {{role: ControlPlane, hosts: [{{name: one, {of_host}}}]}}"
            );
            let manifest = Manifest::parse("test", text.as_bytes()).unwrap();
            let (cluster, _) = manifest.resolve(None).unwrap();
            let login = &cluster.groups[0].hosts.as_ref().unwrap()[0].login;
            let command = SshConfig(HashMap::new()).command(login, &[], &["true"]);
            let arguments = command.as_std().get_args();
            let mut words: Vec<&str> = arguments.map(|word| word.to_str().unwrap()).collect();
            // The remote command and the options are the same for every host.
            words.pop();
            words.retain(|word| *word != "-o" && !word.contains('='));
            assert_eq!(words.join(" "), expected);
        }
    }

    #[test]
    fn only_a_refusal_has_a_hint_and_stops_further_logins() {
        let login: Login = "root@host.test".parse().unwrap();
        let unreachable = |errors: &str| {
            let lines: Vec<String> = errors.lines().map(str::to_owned).collect();
            Unreachable::from_ssh_errors(&login, &lines)
        };
        let cases = [
            ("", "the connection was lost", None),
            ("a\nb\nConnection refused", "b; Connection refused", None),
            (
                "Host key verification failed.",
                "its host key is not known",
                Some(Refusal::UnknownHostKey),
            ),
            (
                "REMOTE HOST IDENTIFICATION HAS CHANGED!\nHost key verification failed.",
                "its host key has changed",
                Some(Refusal::ChangedHostKey),
            ),
            (
                "sudo: a password is required",
                "sudo: a password is required",
                Some(Refusal::Sudo),
            ),
        ];
        for (errors, cause, refusal) in cases {
            let found = unreachable(errors);
            assert_eq!(found.cause, cause);
            assert_eq!(found.refusal, refusal, "{errors}");
            let is_refusal = found.is_refusal();
            let error = anyhow::Error::from(found);
            let explanation = Explanation::of(&error);
            assert!(error.is::<Unreachable>());
            assert_eq!(
                explanation.summary(),
                format!("can't reach {login} over SSH: {cause}")
            );
            assert_eq!(explanation.hints.len(), usize::from(is_refusal));
        }
    }

    #[test]
    fn the_operators_settings_stay_unless_they_would_take_a_changed_key() {
        let options = |pairs: &[(&str, &str)]| {
            SshConfig(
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
