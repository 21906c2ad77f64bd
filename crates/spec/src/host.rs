//! The existing hosts of a `metal` cluster, which Windlass reaches over SSH.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::names::InvalidValue;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    /// The name of the host's Node.
    pub name: String,
    pub login: Login,
    /// The address at which other hosts reach this one. It defaults to the address of the host's
    /// default route.
    pub private_address: Option<Ipv4Addr>,
}

/// The destination that is passed to `ssh`. Whatever is `None` comes from the operator's SSH
/// config.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Login {
    pub address: String,
    pub user: Option<String>,
    pub port: Option<u16>,
}

impl Login {
    /// Checks an address or a user name. `ssh` must never mistake it for an option, and substitutes
    /// it into shell commands such as `ProxyCommand`, so it must not contain shell syntax.
    pub(crate) fn check_word(text: &str) -> Result<String, InvalidValue> {
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "-_.:".contains(character);
        if !text.is_empty() && !text.starts_with('-') && text.chars().all(is_plain) {
            Ok(text.into())
        } else {
            Err(InvalidValue(format!(
                "{text:?} may contain only letters, digits, '-', '_', '.' and ':', and must not start with '-'"
            )))
        }
    }
}

/// Reads `[USER@]ADDRESS[:PORT]`.
impl FromStr for Login {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (user, rest) = text
            .split_once('@')
            .map_or((None, text), |(user, rest)| (Some(user), rest));
        let with_port = rest
            .split_once(':')
            .and_then(|(address, port)| Some((address, Some(port.parse().ok()?))));
        let (address, port) = with_port.unwrap_or((rest, None));
        Ok(Self {
            address: Self::check_word(address)?,
            user: user.map(Self::check_word).transpose()?,
            port,
        })
    }
}

impl fmt::Display for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(user) = &self.user {
            write!(f, "{user}@")?;
        }
        f.write_str(&self.address)?;
        if let Some(port) = self.port {
            write!(f, ":{port}")?;
        }
        Ok(())
    }
}
