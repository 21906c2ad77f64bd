//! Why a scaling group has fewer machines than it should.

use std::fmt;

/// A scaling group that has fewer machines than it should, and the reason.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shortfall {
    pub group: String,
    /// The number of machines that count toward the group's size.
    pub present: u64,
    pub wanted: u64,
    pub cause: ShortfallCause,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ShortfallCause {
    /// Somebody has told the cloud to launch no machines in the group.
    LaunchSuspended,
    /// The cloud is still trying to launch machines for the whole group.
    Launching {
        cloud: &'static str,
        /// What the cloud says about its last attempt, such as that a quota is used up.
        last_error: Option<String>,
    },
    /// The cloud is still trying to launch machines in one zone of the group. Each zone has a size
    /// of its own there, and the numbers are those of this zone.
    LaunchingInZone {
        cloud: &'static str,
        zone: String,
        last_error: Option<String>,
    },
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            group,
            present,
            wanted,
            cause,
        } = self;
        let last_error = match cause {
            ShortfallCause::LaunchSuspended => {
                return write!(
                    f,
                    "group {group} has {present} of its {wanted} machines, and gets no more \
                     while its scaling process Launch is suspended"
                );
            }
            ShortfallCause::Launching { cloud, last_error } => {
                write!(
                    f,
                    "{cloud} has launched {present} of the {wanted} machines of group {group}"
                )?;
                last_error
            }
            ShortfallCause::LaunchingInZone {
                cloud,
                zone,
                last_error,
            } => {
                write!(
                    f,
                    "{cloud} has launched {present} of the {wanted} machines of group {group} in \
                     {zone}"
                )?;
                last_error
            }
        };
        match last_error {
            Some(error) => write!(f, ": {error}"),
            None => Ok(()),
        }
    }
}
