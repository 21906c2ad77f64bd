//! The way to the API, the machines' storage, and the scratch etcd that verifies a backup.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use windlass_pki::CertificateInfo;
use windlass_protocol::Contents;
use windlass_provider::{
    ApiAccess, ApiEndpoint, ApiLogin, NodeStorage, SnapshotExaminer, Storage, StorageHolder,
};
use windlass_spec::{Asset, Cluster, Lockfile};
use windlass_state::Store;

use super::infrastructure::folder_id;
use crate::keys::{TlsIdentity, ca_names};
use crate::kubernetes;
use crate::manifest::MachineKind;
use crate::objects::Object;
use crate::process::Process;

const API_HOST: &str = "api.test";

pub struct SimulatedServices {
    pub process: Arc<Process>,
    pub store: Store,
}

#[async_trait(?Send)]
impl ApiAccess for SimulatedServices {
    fn endpoint(&self, _: &Cluster, _: Option<&Lockfile>) -> Result<ApiEndpoint> {
        Ok(ApiEndpoint {
            host: API_HOST.into(),
            port: 443,
        })
    }

    async fn find_host(&self, _: &Lockfile) -> Result<String> {
        Ok(API_HOST.into())
    }

    async fn connect(&self, _: &Lockfile, login: ApiLogin<'_>) -> Result<kube::Client> {
        let tls = TlsIdentity {
            issuer: CertificateInfo::from_pem(&login.credential.certificate)?.issuer,
            trusted_cas: ca_names(login.ca_bundle),
        };
        Ok(kubernetes::connect(self.process.clone(), tls))
    }
}

impl Storage for SimulatedServices {
    fn node_storage(&self, _: &Lockfile) -> NodeStorage {
        let world = self.process.world();
        let prefix = |folder: &str| self.store.root().below(folder.trim_end_matches('/'));
        let kind = world.spec.kind;
        NodeStorage {
            copy: (kind == MachineKind::Hosts).then(|| prefix(world.machines_state())),
            keys: prefix(world.keys_folder()),
            backups: prefix(world.backups_folder()),
            outbox: prefix(world.backups_folder()),
            dumps: prefix("machines/dumps"),
            holder: match kind {
                MachineKind::ScalingGroups => StorageHolder::StateStore,
                MachineKind::Named | MachineKind::Hosts => StorageHolder::Resource(folder_id()),
            },
        }
    }
}

#[async_trait(?Send)]
impl SnapshotExaminer for SimulatedServices {
    async fn examine_snapshot(&self, _etcd: &Asset, snapshot: &Path) -> Result<Contents> {
        let world = self.process.world();
        let objects = world.snapshot_in(&std::fs::read(snapshot)?);
        let all = objects.all();
        let is_volume =
            |(_, object): &&(&str, Object)| matches!(object, Object::LocalVolume { .. });
        let volumes = all.iter().filter(is_volume);
        Ok(Contents {
            objects: all.len() as u64,
            secrets: objects.secrets.len() as u64,
            key_names: objects
                .secrets
                .values()
                .map(|key| key.name.clone())
                .collect(),
            volumes: volumes.map(|(name, volume)| volume.to_json(name)).collect(),
        })
    }
}
