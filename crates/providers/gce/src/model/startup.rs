//! What a machine runs at every boot. It holds no secret, no authority and no Kubernetes version.

use anyhow::Result;
use serde_json::json;
use windlass_node::{Boot, Identity, agent_unit, paths};
use windlass_spec::PodNetwork;
use windlass_spec::gce::Fleet;

use super::{Inputs, Model};
use crate::machine::Settings;

/// Below the one folder of `/mnt` that every image lets us write.
const DISKS: &str = "/mnt/disks/windlass";

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl Model<'_> {
    pub(super) fn boot(&self, fleet: &Fleet) -> Boot {
        let Inputs {
            places,
            lock,
            cluster,
            gce,
            ..
        } = self.given;
        let identity =
            self.member(fleet)
                .map_or(Identity::Cloud, |member| Identity::ControlPlane {
                    state: places.state.clone(),
                    keys: places.keys.clone(),
                    member: member.clone(),
                    disk: DISKS.into(),
                    backups: places.backups.clone(),
                });
        let settings = Settings {
            cluster: cluster.name.clone(),
            project: gce.place.project.clone(),
            endpoint: gce.place.endpoint.clone(),
        };
        let [discovery, reports, dumps] =
            [&places.discovery, &places.reports, &places.dumps].map(String::clone);
        Boot {
            cluster_id: lock.id.clone(),
            name: String::new(),
            discovery,
            reports,
            dumps,
            identity,
            cloud: Some(json!(settings)),
            in_place: None,
        }
    }

    pub(super) fn script(&self, fleet: &Fleet) -> Result<String> {
        let Inputs {
            gce,
            places,
            agent,
            cluster,
            ..
        } = self.given;
        let (download, checksum) = match gce.agents.get(&fleet.architecture) {
            Some(own) => (
                format!("curl -fsSL {}", quoted(&own.url)),
                own.sha256.as_str(),
            ),
            None => (
                format!(
                    "from_bucket {}",
                    quoted(&format!(
                        "{}/agents/{agent}",
                        places.discovery.trim_start_matches("gs://")
                    ))
                ),
                *agent,
            ),
        };
        let boot = String::from_utf8(windlass_state::encode(&self.boot(fleet)))?;
        let lines = [
            Some(if fleet.is_container_optimized() {
                "unseal".into()
            } else {
                "install_nft".into()
            }),
            Some("hide_metadata".into()),
            (cluster.network.provider == PodNetwork::Gce).then(|| "leave_aliases_to_pods".into()),
            fleet.spec["localSSDs"]
                .as_u64()
                .filter(|count| *count > 0)
                .map(|count| format!("mount_local_disks {count}")),
            Some(format!("put {} {}", paths::BOOT, quoted(&boot))),
            Some(format!(
                "put {} {}",
                paths::AGENT_UNIT,
                quoted(&agent_unit())
            )),
            Some(format!("run_agent {} {checksum} {download}", paths::AGENT)),
        ];
        Ok(format!(
            "{}\n{}\n",
            include_str!("startup.sh"),
            lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
        ))
    }
}
