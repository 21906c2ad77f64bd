//! What the manifest says about hosts that exist already, and are reached over SSH.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::names::InvalidValue;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Host {
    /// The name of its node.
    pub name: String,
    pub login: Login,
    /// Without it, the host uses the address of its default route.
    pub private_address: Option<Ipv4Addr>,
}

/// What `ssh` is given. All that is absent comes from the operator's own config.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Login {
    pub address: String,
    pub user: Option<String>,
    pub port: Option<u16>,
}

impl Login {
    /// `ssh` must never take it for an option, and puts it into the commands of its config.
    pub(crate) fn check_word(text: &str) -> Result<String, InvalidValue> {
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "-_.:".contains(character);
        match !text.is_empty() && !text.starts_with('-') && text.chars().all(is_plain) {
            true => Ok(text.into()),
            false => Err(InvalidValue(format!(
                "{text:?} may hold only letters, digits, and inner '-', '_', '.' or ':'"
            ))),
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
