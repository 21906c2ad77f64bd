//! A cluster as it really is, and what a roll gets to see of it.

use std::collections::BTreeMap;

use windlass_plan::roll::{
    ControlPlane, Etcd, Fate, Health, Limits, Mark, MemberState, Node, Scene,
};
use windlass_plan::skew;
use windlass_spec::KubernetesVersion;

use super::Millis;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Config {
    pub version: KubernetesVersion,
    pub kubelet: KubernetesVersion,
    pub edit: u32,
    /// No node turns Ready with it.
    pub is_bad: bool,
}

impl Config {
    pub fn new(version: &str, edit: u32) -> Self {
        let version: KubernetesVersion = version.parse().expect("a version");
        Self {
            kubelet: version.clone(),
            version,
            edit,
            is_bad: false,
        }
    }
}

#[derive(Debug, Clone)]
pub(super) struct Machine {
    pub config: Config,
    pub is_stopped: bool,
    pub ready_at: Millis,
    /// When its etcd member has caught up.
    pub caught_up_at: Millis,
    /// Until when its agent does not answer.
    pub silent_until: Millis,
    pub is_drained: bool,
    pub is_withdrawn: bool,
    pub has_lost_disk: bool,
}

#[derive(Debug, Clone)]
pub(super) struct Instance {
    pub name: String,
    pub group: usize,
    /// Only a control plane has one.
    pub pin: Option<Config>,
    pub is_admitted: bool,
    pub is_wanted: bool,
    pub is_spare: bool,
    pub mark: Option<Mark>,
    pub is_cordoned: bool,
    pub has_data: bool,
    pub machine: Option<Machine>,
}

#[derive(Debug, Clone)]
pub struct World {
    pub(super) now: Millis,
    pub(super) instances: Vec<Instance>,
    /// The control planes' first.
    pub(super) groups: Vec<Limits>,
    pub(super) max_concurrent: usize,
    /// Whether each member votes.
    pub(super) members: BTreeMap<String, bool>,
    pub(super) target: Config,
    /// What a new worker gets.
    pub(super) published: Config,
    pub(super) snapshots: usize,
    /// How many the manifest asks for.
    pub(super) control_planes: usize,
    /// Machines are handed their new configs, and never replaced.
    pub is_in_place: bool,
}

impl Instance {
    pub fn running(&self) -> Option<&Machine> {
        self.machine.as_ref().filter(|machine| !machine.is_stopped)
    }
}

impl World {
    /// A healthy cluster. Each of `groups` has a size and limits.
    pub fn new(
        control_planes: usize,
        groups: &[(usize, Limits)],
        max_concurrent: usize,
        config: &Config,
    ) -> Self {
        let own = (
            control_planes,
            Limits {
                max_surge: 0,
                max_unavailable: 1,
            },
        );
        let mut world = Self {
            now: 0,
            instances: Vec::new(),
            groups: Vec::new(),
            max_concurrent,
            members: BTreeMap::new(),
            target: config.clone(),
            published: config.clone(),
            snapshots: 0,
            control_planes,
            is_in_place: false,
        };
        for (group, (size, limits)) in std::iter::once(&own).chain(groups).enumerate() {
            world.groups.push(*limits);
            for number in 0..size + limits.max_surge {
                let instance = world.instance(group, number, number >= *size);
                world
                    .members
                    .extend((group == 0).then(|| (instance.name.clone(), true)));
                world.instances.push(instance);
            }
        }
        world
    }

    fn instance(&self, group: usize, number: usize, is_spare: bool) -> Instance {
        Instance {
            name: format!("group{group}-{number}"),
            group,
            pin: (group == 0).then(|| self.target.clone()),
            is_admitted: !is_spare,
            is_wanted: !is_spare,
            is_spare,
            mark: None,
            is_cordoned: false,
            has_data: true,
            machine: (!is_spare).then(|| Machine::new(self.target.clone(), 0, 0)),
        }
    }

    /// What an apply does with a changed config.
    pub fn publish(&mut self, target: Config) {
        if !skew::holds_workers(&target.version, self.pins().map(|(_, pin)| &pin.version)) {
            self.published = target.clone();
        }
        self.target = target;
    }

    /// What an apply does with another number of control planes. New ones join etcd by themselves.
    pub fn resize(&mut self, control_planes: usize) {
        self.control_planes = control_planes;
        for number in 0..7 {
            let new = Instance {
                has_data: false,
                ..self.instance(0, number, false)
            };
            match self
                .instances
                .iter_mut()
                .find(|instance| instance.name == new.name && instance.is_admitted)
            {
                Some(instance) => {
                    instance.is_wanted =
                        number < control_planes && instance.mark != Some(Mark::Leaving)
                }
                None if number < control_planes => {
                    let at = self.now + 3000 * number as Millis;
                    let new = Instance {
                        machine: Some(Machine::new(self.target.clone(), at, at)),
                        ..new
                    };
                    match self
                        .instances
                        .iter_mut()
                        .find(|instance| instance.name == new.name)
                    {
                        Some(earlier) => *earlier = new,
                        None => self.instances.push(new),
                    }
                }
                None => {}
            }
        }
    }

    /// The last control plane's, while its member runs on.
    pub fn lose_a_disk(&mut self) {
        let last = self
            .instances
            .iter_mut()
            .rfind(|instance| instance.pin.is_some())
            .filter(|_| self.members.len() > 1);
        last.into_iter()
            .flat_map(|instance| &mut instance.machine)
            .for_each(|machine| machine.has_lost_disk = true);
    }

    pub(super) fn pins(&self) -> impl Iterator<Item = (&Instance, &Config)> {
        let admitted = self
            .instances
            .iter()
            .filter(|instance| instance.is_admitted);
        admitted.filter_map(|instance| Some((instance, instance.pin.as_ref()?)))
    }

    /// The config that a roll would give the instance now.
    pub(super) fn next_config(&self, instance: &Instance) -> Config {
        let Some(pin) = &instance.pin else {
            return self.published.clone();
        };
        let others = self
            .pins()
            .filter(|(other, _)| other.name != instance.name)
            .map(|(_, pin)| &pin.version);
        let is_held = skew::holds_kubelet(&self.target.version, others);
        Config {
            kubelet: if is_held {
                &pin.kubelet
            } else {
                &self.target.kubelet
            }
            .clone(),
            ..self.target.clone()
        }
    }

    pub(super) fn is_caught_up(&self, instance: &Instance) -> bool {
        let is_voter = self.members.get(&instance.name) == Some(&true);
        is_voter
            && instance
                .running()
                .is_some_and(|machine| machine.caught_up_at <= self.now)
    }

    pub(super) fn has_quorum(&self) -> bool {
        let caught_up = self
            .pins()
            .filter(|(instance, _)| self.is_caught_up(instance))
            .count();
        caught_up > self.members.values().filter(|votes| **votes).count() / 2
    }

    pub(super) fn health(&self, instance: &Instance) -> Health {
        match &instance.machine {
            None => Health::Absent,
            Some(machine) if machine.is_stopped => Health::Stopped,
            Some(machine) if machine.ready_at > self.now || machine.is_withdrawn => {
                Health::NotReady
            }
            Some(machine) if machine.config.is_bad => Health::Failed,
            Some(_) => Health::Ready,
        }
    }

    /// What agents do by themselves: one with a blank disk becomes a learner, and then a voter.
    pub(super) fn join_members(&mut self) {
        for index in 0..self.instances.len() {
            let instance = &self.instances[index];
            let Some(machine) = instance
                .running()
                .filter(|machine| instance.pin.is_some() && !machine.is_withdrawn)
            else {
                continue;
            };
            let has_learner = self.members.values().any(|votes| !votes);
            match self.members.get(&instance.name) {
                _ if !self.has_quorum() => {}
                None if !instance.has_data && !has_learner => {
                    _ = self.members.insert(instance.name.clone(), false)
                }
                Some(false) if machine.caught_up_at <= self.now => {
                    self.members.insert(instance.name.clone(), true);
                    self.instances[index].has_data = true;
                }
                _ => {}
            }
        }
    }

    pub fn scene(&self) -> Scene {
        let answers = |instance: &Instance| {
            instance
                .running()
                .is_some_and(|machine| machine.silent_until <= self.now)
        };
        let has_quorum = self.has_quorum();
        let state = |(instance, _): (&Instance, _)| {
            let state = match instance.running() {
                None => MemberState::Down,
                Some(_) if !answers(instance) => MemberState::Unknown,
                Some(machine) if machine.has_lost_disk => MemberState::DiskLost,
                Some(_) if has_quorum && self.is_caught_up(instance) => MemberState::Healthy,
                Some(_) => MemberState::Lagging,
            };
            (instance.name.clone(), state)
        };
        let states: BTreeMap<_, _> = self.pins().map(state).collect();
        let listed = states
            .values()
            .any(|state| *state == MemberState::Healthy)
            .then(|| self.members.clone());
        let node = |instance: &Instance| {
            let runs = instance
                .machine
                .as_ref()
                .map(|machine| &machine.config)
                .or(instance.pin.as_ref());
            let change = if self.is_in_place {
                Fate::Swap {
                    drains: true,
                    withdraws: true,
                }
            } else {
                Fate::Replace
            };
            let fate = match runs {
                _ if !instance.is_wanted && !instance.is_spare => Fate::Remove,
                _ if instance
                    .machine
                    .as_ref()
                    .is_some_and(|own| own.has_lost_disk) =>
                {
                    change
                }
                Some(config) if *config != self.next_config(instance) => change,
                _ => Fate::Keep,
            };
            let control_plane = instance.pin.as_ref().map(|pin| ControlPlane {
                member: instance.name.clone(),
                answers: answers(instance),
                is_behind: skew::holds_workers(&self.target.version, [&pin.version]),
                is_risky: pin.version != self.target.version,
            });
            let Instance {
                group,
                is_spare,
                mark,
                is_cordoned,
                ..
            } = *instance;
            let (name, health) = (instance.name.clone(), self.health(instance));
            Node {
                name,
                group,
                is_selected: true,
                fate,
                is_spare,
                health,
                mark,
                is_cordoned,
                control_plane,
            }
        };
        Scene {
            groups: self.groups.clone(),
            max_concurrent: self.max_concurrent,
            nodes: self
                .instances
                .iter()
                .filter(|instance| instance.is_admitted || instance.is_spare)
                .map(node)
                .collect(),
            etcd: vec![Etcd {
                name: "main".into(),
                listed,
                states,
            }],
            has_api: has_quorum
                && self
                    .pins()
                    .any(|(instance, _)| self.health(instance) == Health::Ready),
            is_held: self.published != self.target,
        }
    }
}

impl Machine {
    pub fn new(config: Config, ready_at: Millis, caught_up_at: Millis) -> Self {
        Self {
            config,
            is_stopped: false,
            ready_at,
            caught_up_at,
            silent_until: 0,
            is_drained: false,
            is_withdrawn: false,
            has_lost_disk: false,
        }
    }
}
