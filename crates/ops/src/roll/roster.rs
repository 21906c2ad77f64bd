//! The instances that a cluster has, by its state and its provider, and why each is stale.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use windlass_node::api::NEEDS_UPDATE;
use windlass_plan::roll::Mark;
use windlass_plan::{Change, Swap, diff};
use windlass_spec::{Instance, Lock, Revision};
use windlass_state::documents::{Admission, Publication, Standing};

use crate::provider::{Machine, Provider};
use crate::staleness::{Configs, StaleNode};

#[derive(Clone)]
pub(crate) struct Roster {
    /// Of every instance, even a machine whose own is lost.
    pub admissions: BTreeMap<String, Admission>,
    pub machines: HashMap<String, Machine>,
    /// The machines whose replacement was asked for: their generation, and by whom.
    pub requests: HashMap<String, (u32, &'static str)>,
}

impl Roster {
    pub fn new(
        mut admissions: BTreeMap<String, Admission>,
        machines: Vec<Machine>,
        lock: Option<&Lock>,
        provider: &dyn Provider,
    ) -> Self {
        // A cloud ends machines without a word, and no other gets their names.
        if provider.groups().is_some() {
            let living: HashSet<&String> = machines
                .iter()
                .map(|machine| &machine.instance.name)
                .collect();
            admissions.retain(|name, own| living.contains(name) || own.mark == Some(Mark::Leaving));
        }
        for (name, admission) in &mut admissions {
            admission.member = admission
                .member
                .take()
                .or_else(|| lock?.etcd_members.get(name).cloned());
        }
        for Machine {
            instance, in_group, ..
        } in &machines
        {
            let is_spare = in_group.as_ref().is_some_and(|own| own.is_spare);
            let lost = Admission {
                is_spare,
                ..Admission::new(&instance.group, instance.role, Standing::Closed)
            };
            admissions
                .entry(instance.name.clone())
                .or_insert(lost)
                .member
                .clone_from(&instance.etcd_member);
        }
        let mut roster = Self {
            admissions,
            machines: HashMap::new(),
            requests: HashMap::new(),
        };
        roster.see(machines);
        roster
    }

    pub fn see(&mut self, machines: Vec<Machine>) {
        self.machines = machines
            .into_iter()
            .map(|machine| (machine.instance.name.clone(), machine))
            .collect();
    }

    pub fn instance(&self, name: &str, admission: &Admission) -> Instance {
        let Admission {
            group,
            role,
            member,
            ..
        } = admission.clone();
        Instance {
            name: name.into(),
            group,
            role,
            etcd_member: member,
        }
    }

    /// Control planes first, then by group, and `nodes-10` after `nodes-9`.
    pub fn in_order(&self) -> Vec<(&String, &Admission)> {
        let mut all: Vec<_> = self.admissions.iter().collect();
        all.sort_by_key(|(name, admission)| (admission.role, &admission.group, name.len()));
        all
    }

    pub fn request(&mut self, name: &str, reason: &'static str) {
        self.requests.extend(
            self.admissions
                .get(name)
                .map(|admission| (name.into(), (admission.generation, reason))),
        );
    }

    /// A new machine on trial may still have its predecessor's Node.
    pub fn note_requests(&mut self, nodes: &[Node]) {
        for name in nodes
            .iter()
            .filter(|node| node.annotations().contains_key(NEEDS_UPDATE))
            .map(Node::name_any)
        {
            if self
                .admissions
                .get(&name)
                .is_some_and(|admission| admission.mark != Some(Mark::OnTrial))
            {
                self.request(
                    &name,
                    "its Node has the annotation kops.k8s.io/needs-update",
                );
            }
        }
    }

    /// A machine that is stopped will come back with the config that it was given.
    pub fn revision<'a>(
        &'a self,
        name: &str,
        publication: &'a Publication,
    ) -> Option<&'a Revision> {
        let (admission, machine) = (self.admissions.get(name)?, self.machines.get(name));
        let pin = admission
            .member
            .as_ref()
            .and_then(|member| publication.pins.get(member));
        let reported = machine.and_then(|machine| machine.report.as_ref()?.revision.as_ref());
        let noted = machine.and_then(|machine| machine.in_group.as_ref()?.revision.as_ref());
        reported
            .or(noted)
            .or(pin)
            .or(machine.and(admission.granted.as_ref()))
    }

    /// The reasons to replace an instance that are no difference between configs.
    pub fn notes(&self, name: &str, publication: &Publication) -> Vec<Change> {
        let Some(admission) = self.admissions.get(name) else {
            return Vec::new();
        };
        let report = self
            .machines
            .get(name)
            .and_then(|machine| machine.report.as_ref());
        let has_peers = publication.pins.len() > 1;
        let notes = [
            self.requests
                .get(name)
                .filter(|(generation, _)| *generation == admission.generation)
                .map(|(_, reason)| *reason),
            report
                .filter(|report| report.has_lost_disk)
                .map(|_| "its etcd disk is lost"),
            report
                .filter(|report| report.is_timed_alone && has_peers)
                .map(|_| "its etcd member is timed for a cluster of one"),
            (admission.mark == Some(Mark::Ending)).then_some("an earlier roll began to replace it"),
        ];
        let in_group = self
            .machines
            .get(name)
            .and_then(|machine| machine.in_group.as_ref());
        let of_machine = in_group
            .filter(|own| !own.template.is_null())
            .map(|own| diff("", &own.made_with, &own.template));
        notes
            .into_iter()
            .flatten()
            .map(Change::note)
            .chain(of_machine.into_iter().flatten())
            .collect()
    }

    /// How an instance gets to a config, unless its machine is replaced for that.
    pub async fn swap(
        &self,
        name: &str,
        to: Option<&Revision>,
        publication: &Publication,
        configs: &Configs,
    ) -> Result<Option<Swap>> {
        let Some(to) = to else { return Ok(None) };
        let to = configs.get(to).await?;
        Ok(match self.revision(name, publication) {
            _ if !to.is_in_place => None,
            Some(running) if self.notes(name, publication).is_empty() => {
                Some(Swap::between(&*configs.get(running).await?, &to))
            }
            _ => Some(Swap::whole()),
        })
    }

    /// Those that differ from the config that their group ends up with.
    pub async fn stale_nodes(
        &self,
        publication: &Publication,
        configs: &Configs,
    ) -> Result<Vec<StaleNode>> {
        let mut stale = Vec::new();
        for (name, Admission { group, .. }) in
            self.in_order().into_iter().filter(|(_, own)| !own.is_spare)
        {
            let mut reasons = match self
                .revision(name, publication)
                .zip(publication.target(group))
            {
                Some((running, target)) => configs.changes(running, target).await?,
                None => Vec::new(),
            };
            reasons.extend(self.notes(name, publication));
            stale.extend((!reasons.is_empty()).then(|| StaleNode {
                name: name.clone(),
                group: group.clone(),
                reasons,
            }));
        }
        Ok(stale)
    }
}
