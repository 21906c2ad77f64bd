//! Why a scaling group has fewer machines than it should.

use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vacancy {
    pub group: String,
    /// The number of machines that count toward the group's size.
    pub present: u64,
    pub wanted: u64,
    pub cause: VacancyCause,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum VacancyCause {
    /// Somebody has told the cloud to launch no machines in the group.
    LaunchSuspended,
    /// The cloud is still trying to launch machines for the whole group.
    Launching {
        cloud: &'static str,
        /// What the cloud says about its last attempt, such as that a quota is used up.
        last_error: Option<String>,
    },
    /// The same, on a cloud where each zone of a group has a size of its own. The numbers are
    /// then those of this zone.
    LaunchingInZone {
        cloud: &'static str,
        zone: String,
        last_error: Option<String>,
    },
}

impl fmt::Display for Vacancy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            group,
            present,
            wanted,
            cause,
        } = self;
        let last_error = match cause {
            VacancyCause::LaunchSuspended => {
                return write!(
                    f,
                    "group {group} has {present} of its {wanted} machines, and its process Launch is suspended"
                );
            }
            VacancyCause::Launching { cloud, last_error } => {
                write!(
                    f,
                    "{cloud} has launched {present} of the {wanted} machines of {group}"
                )?;
                last_error
            }
            VacancyCause::LaunchingInZone {
                cloud,
                zone,
                last_error,
            } => {
                write!(
                    f,
                    "{cloud} has made {present} of the {wanted} machines of {group} in {zone}"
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
