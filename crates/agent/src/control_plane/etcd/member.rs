//! This machine's member of one etcd cluster.

use std::fs;

use anyhow::{Context, Result};

use super::client::EtcdClient;
use crate::control_plane::context::ControlPlane;
use crate::host::{Host, UnitAction};
use crate::services::Member;
use crate::services::etcd::EtcdCluster;

pub(crate) struct LocalMember<'a> {
    pub host: &'a dyn Host,
    pub cluster: EtcdCluster,
    pub member: &'a Member,
    pub client: EtcdClient,
}

impl<'a> LocalMember<'a> {
    /// `peers` are the other members that may be asked about the cluster's membership.
    pub fn new(plane: ControlPlane<'a>, cluster: EtcdCluster, peers: Vec<String>) -> Result<Self> {
        let host = plane.host();
        Ok(Self {
            host,
            cluster,
            member: plane.member,
            client: EtcdClient::new(host, cluster.client_port, peers)?,
        })
    }

    /// Stops the member, and leaves its disk blank. The files are renamed and not deleted, because
    /// an operator may still recover data from them.
    pub(super) async fn set_files_aside(&self) -> Result<()> {
        self.host
            .services()
            .control(UnitAction::Stop, &[self.cluster.service])
            .await?;
        let data = self
            .host
            .files()
            .locate(self.cluster.data_folder(self.member));
        if data.exists() {
            let aside = data.with_file_name(format!(
                "set-aside-{}",
                jiff::Timestamp::now().as_millisecond()
            ));
            fs::rename(&data, aside).with_context(|| {
                format!(
                    "can't move the etcd data directory {} aside",
                    data.display()
                )
            })?;
        }
        Ok(())
    }
}
