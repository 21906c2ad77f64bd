//! Carrying out plans. What to do is decided by pure code; this crate observes, acts and waits.

mod account_checks;
mod addons;
mod admitting;
mod agent_binary;
mod agent_check;
mod agents;
mod apply;
mod backups;
mod batches;
mod certificates;
mod channels;
mod cloud_labels;
mod delete;
mod drain;
mod dump;
mod etcd;
mod exec;
mod executor;
#[cfg(test)]
mod fake_api;
mod handover;
mod images;
mod instances;
mod issuer;
mod keys;
mod kubeconfig;
mod locking;
mod managed;
mod manifests;
mod mirror;
mod pod_admission;
mod preflight;
mod preview;
mod provider;
mod publishing;
mod recovery;
mod rehearsal;
mod roll;
mod rotation;
mod saved_plan;
mod secrets;
mod session;
mod staleness;
mod status;
mod storage;
mod terraform;
mod validate;
mod versions;
mod volumes;

pub use account_checks::{AccountCheck, Outcome, Subject};
pub use addons::ListedAddon;
pub use agent_check::{Agents, check_libc};
pub use agents::AgentVersion;
pub use backups::{ListedBackup, RestorePreview, Verified};
pub use certificates::ListedCertificate;
pub use channels::{Target, read_channel};
pub use cloud_labels::cloud_labels_in_history;
pub use delete::{DeletionPreview, Extent};
pub use dump::{Dumped, collect_bundles};
pub use etcd::{DefragmentPreview, DefragmentedMember, EtcdRepair};
pub use instances::{InstanceStatus, InstanceSummary, ListedInstance};
pub use kubeconfig::Credentials;
pub use managed::{CloudAccount, DriverVolume, LOAD_BALANCER_OBJECTS, ManagedRemains, POOL_NODES};
pub use manifests::{Edit, HistoryEntry, Storing};
pub use mirror::ListedAsset;
pub use preview::Preview;
pub use provider::{
    Bastion, ControlPlane, Engine, Groups, Hosts, INSTANCE, InGroup, Launch, Machine, Observation,
    Provider, Shell, Site, Unproven, Volume, instance_id, instance_resource, site_in_store,
    with_reports,
};
pub use recovery::RecoveryPreview;
pub use rehearsal::{Rehearsal, Script, Workloads};
pub use roll::{
    DrainOptions, Event, EventKind, GroupRole, InPlace, NodeVolume, Obstacle, Restarting,
    RollOptions, RollPreview, Selection, Turn, VolumeCheck,
};
pub use rotation::RotationPreview;
pub use saved_plan::SavedPlan;
pub use session::{Session, Ui};
pub use staleness::StaleNode;
pub use status::{Problem, Status};
pub use storage::Rewritten;
pub use validate::{Failure, Patience, Validation};
pub use versions::{Recommendations, Versions};
pub use volumes::PERSISTENT_VOLUME;

fn today() -> jiff::civil::Date {
    jiff::Timestamp::now()
        .to_zoned(jiff::tz::TimeZone::UTC)
        .date()
}

/// Without its causes and hints.
fn first_line(error: &anyhow::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().into()
}
