//! Changing a host.

use anyhow::{Context, Result, bail};
use windlass_node::{Assignment, Boot, Identity, InPlace, paths};
use windlass_ops::{INSTANCE, Launch};
use windlass_plan::{Action, Step};
use windlass_spec::{Lock, Secret};
use windlass_state::documents::{self, Admission, Standing};

use crate::driver::Metal;
use crate::facts::Marker;
use crate::fleet::{Enrolled, Fleet, Host};
use crate::programs;
use crate::script::{self, BACKUPS, DUMPS, KEYS, MARKER, REPORTS, STATE, Script};
use crate::shell::NotOurs;
use crate::survey::{DISK, HOST};

impl Metal {
    pub(crate) async fn carry_out(
        &self,
        step: &Step,
        lock: &Lock,
        launch: Option<&Launch>,
    ) -> Result<()> {
        let (fleet, name) = (self.fleet(lock), &step.resource.name);
        let is_meant = |host: &Host| {
            if step.resource.kind == DISK {
                host.record.node.etcd_member.as_ref() == Some(name)
            } else {
                host.name() == name
            }
        };
        let host = fleet.hosts().await?.into_iter().find(is_meant);
        // There is nothing of ours to remove from a host that is not.
        let remove = async |command| match &host {
            Some(host) => host
                .run(Script::plain(command))
                .await
                .map(drop)
                .or_else(|error| {
                    if error.is::<NotOurs>() {
                        Ok(())
                    } else {
                        Err(error)
                    }
                }),
            None => Ok(()),
        };
        let enrolled = || host.as_ref().context("its host is not enrolled");
        match (step.resource.kind, step.action) {
            (HOST, Action::Delete) => {
                remove("clean").await?;
                fleet.change(|records| drop(records.remove(name))).await
            }
            (DISK, Action::Delete) => remove("clear_disk").await,
            (INSTANCE, Action::Delete) => remove("end_node").await,
            (HOST, _) => {
                self.enrol(&fleet, serde_json::from_value(step.properties.clone())?)
                    .await
            }
            (DISK, _) => enrolled()?
                .run(Script::new("mkdir -p", [script::DISK]))
                .await
                .map(drop),
            (INSTANCE, Action::Update) => {
                let host = enrolled()?;
                programs::stage(host, &self.cache, std::iter::empty(), None).await?;
                let script =
                    Script::new("use_agent", [programs::agent_checksum(host, &self.cache)?]);
                host.run(script.and(Script::plain("start_agent")))
                    .await
                    .map(drop)
            }
            (INSTANCE, _) => {
                let assignment = launch
                    .and_then(|launch| launch.assignment.as_ref())
                    .context("no config was given")?;
                self.make_node(&fleet, enrolled()?, lock, assignment).await
            }
            _ => bail!("a cluster on hosts has no {}", step.resource),
        }
    }

    async fn enrol(&self, fleet: &Fleet, record: Enrolled) -> Result<()> {
        fleet
            .change(|records| drop(records.insert(record.node.name.clone(), record.clone())))
            .await?;
        let host = fleet.host_of(record);
        let marker = Marker {
            owner: &host.owner,
            cluster: self.name.as_str(),
            store: &self.store.to_string(),
        };
        let script = Script::new("claim", [&host.owner]).put(MARKER, marker.text().into_bytes());
        host.shell
            .run(script.then("install -d -m 700", [paths::DATA]))
            .await?;
        fleet.bring_up_to_date(&host).await
    }

    async fn make_node(
        &self,
        fleet: &Fleet,
        host: &Host,
        lock: &Lock,
        assignment: &Assignment,
    ) -> Result<()> {
        // Whatever an earlier node has left goes first.
        let begin = Script::new("use_agent", [programs::agent_checksum(host, &self.cache)?])
            .and(Script::plain("end_node"));
        if host.is_control_plane() {
            host.run(begin).await?;
            fleet.list_control_planes().await?;
        } else {
            // SSH has shown who the host is, so it needs no token.
            let output = host.run(begin.then(paths::AGENT, ["node", "keys"])).await?;
            let keys = serde_json::from_slice(&output).context("the host's keys are garbled")?;
            let standing = Standing::Joined {
                keys,
                proof: Secret::new(String::new()),
            };
            let (address, granted) = (
                Some(host.record.private_address),
                Some(assignment.config.revision()),
            );
            let admit = |own: Option<Admission>| {
                Some(Admission {
                    standing: standing.clone(),
                    address,
                    granted: granted.clone(),
                    ..own?
                })
            };
            fleet
                .copy()
                .update(&documents::admission(host.name()), admit)
                .await?;
        }
        self.hand(fleet, host, lock, assignment).await
    }

    /// The boot document goes last, since it says that the host has a node.
    pub(crate) async fn hand(
        &self,
        fleet: &Fleet,
        host: &Host,
        lock: &Lock,
        assignment: &Assignment,
    ) -> Result<()> {
        let identity = match &host.record.node.etcd_member {
            Some(member) => {
                fleet
                    .give_etcd_records(host, member, &assignment.config)
                    .await?;
                let (state, keys, backups) = (STATE.into(), KEYS.into(), BACKUPS.into());
                Identity::ControlPlane {
                    state,
                    keys,
                    member: member.clone(),
                    disk: script::DISK.into(),
                    backups,
                }
            }
            None => Identity::Admitted,
        };
        let store = assignment
            .config
            .backup_store
            .as_ref()
            .map_or(Ok(self.store.clone()), |place| self.store.open_other(place))?;
        let bucket = Some(store.backups_of(&self.name))
            .filter(|own| host.is_control_plane() && own.folder().is_none() && own.takes_files());
        let boot = Boot {
            cluster_id: lock.id.clone(),
            name: host.name().into(),
            discovery: format!("{STATE}/discovery"),
            reports: REPORTS.into(),
            dumps: DUMPS.into(),
            identity,
            cloud: None,
            in_place: Some(InPlace {
                address: host.record.private_address,
                bucket: bucket.map(|own| own.to_string()),
            }),
        };
        let folders = lock
            .assets
            .iter()
            .chain(&lock.other_assets)
            .chain(assignment.config.assets.values())
            .map(programs::folder);
        let script = Script::new("use_agent", [programs::agent_checksum(host, &self.cache)?])
            .then(
                "prune",
                folders.filter_map(|folder| Some(folder.rsplit_once('/')?.1.to_owned())),
            )
            .put(paths::ASSIGNMENT, windlass_state::encode(assignment))
            .put_as(
                paths::AGENT_UNIT,
                "644",
                windlass_node::agent_unit().into_bytes(),
            )
            .put(paths::BOOT, windlass_state::encode(&boot));
        host.run(script.and(Script::plain("start_agent")))
            .await
            .map(drop)
    }
}
