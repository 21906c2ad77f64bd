//! Why no plan can be made.

use windlass_spec::Revision;

use crate::configs::MissingConfig;
use crate::steps::Conflict;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Conflict(#[from] Conflict),
    #[error(transparent)]
    MissingConfig(#[from] MissingConfig),
    #[error("the addon list {0} is missing")]
    MissingAddons(Revision),
    #[error(transparent)]
    DamagedAddons(#[from] serde_json::Error),
    /// The manifest gives an existing etcd member to another instance, or takes it from its instance. Either would
    /// leave two machines with a claim to one member's data.
    #[error(
        "{wanted} can't have this role or etcd member while {existing} exists as it is\nhint: use a new name"
    )]
    RivalEtcdMember { wanted: String, existing: String },
}
