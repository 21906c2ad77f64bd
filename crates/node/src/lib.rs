//! All that runs on a machine. The same code boots every kind of node: what differs is in its [`Boot`] document.

mod agent;
pub mod api;
mod boot;
mod bundle;
mod cloud;
mod control_plane;
mod credentials;
mod exec;
mod files;
mod forwarder;
mod health;
mod helm;
mod host;
mod images;
mod in_place;
mod join;
mod kubenet;
mod logs;
mod machine;
mod metrics;
mod nat;
pub mod paths;
mod postrender;
mod process;
mod proxy_chains;
mod published;
pub mod redact;
mod registry_login;
mod report;
mod restarts;
mod services;
mod smoke;
mod snapshot;
mod snapshot_volumes;
mod status;
mod systemd;
mod traffic;

pub use agent::run_agent;
pub use boot::{Boot, Identity, InPlace};
pub use cloud::{Attached, Cloud, HEALTH_PORT, PUBLIC_PORT, Vouched};
pub use control_plane::audit_log::{read_audit_segment, store_audit_log};
pub use exec::{ExecClient, ExecStreams};
pub use forwarder::{forward, run_forwarder};
pub use helm::Helm;
pub use host::{CgroupVersion, architecture};
pub use in_place::{Assignment, Setback, public_keys, reset};
pub use metrics::METRICS_PORTS;
pub use postrender::postrender;
pub use proxy_chains::delete_emptied_chains;
pub use registry_login::registry_login;
pub use report::{
    AgentReport, Answer, Failure, MemberReport, MemberStatus, ReleaseReport, ReleaseState, Report,
    ServiceReport, Stage, Traffic,
};
pub use services::{API_PORT, agent_unit};
pub use smoke::{SMOKE_PORT, run_smoke_server};
pub use snapshot::{Contents, examine_snapshot};
