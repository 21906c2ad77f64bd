//! What must hold, judged by the world as it is and not by what the planner saw.

use windlass_plan::roll::{Act, Health, Mark};

use super::world::{Instance, World};

impl World {
    /// Checks a step at the moment it is decided. `leaving` are the instances on which others have been decided.
    pub(super) fn check_step(&self, act: Act, index: usize, leaving: &[usize]) {
        let instance = &self.instances[index];
        let name = &instance.name;
        let ends = matches!(act, Act::Terminate | Act::Retire | Act::Swap);
        if ends && self.health(instance) == Health::Ready && instance.pin.is_none() {
            assert!(
                instance.running().is_some_and(|machine| machine.is_drained),
                "{name} ends undrained"
            );
        }
        if instance.pin.is_none() {
            if act == Act::Drain
                && self.health(instance) == Health::Ready
                && instance.mark.is_none()
            {
                let group = || {
                    self.instances
                        .iter()
                        .enumerate()
                        .filter(|(_, other)| other.group == instance.group)
                };
                let serves = |(at, other): &(usize, &Instance)| {
                    *at != index
                        && !leaving.contains(at)
                        && !other.is_cordoned
                        && self.health(other) == Health::Ready
                };
                let size = group().filter(|(_, other)| other.is_wanted).count();
                let least = size.saturating_sub(self.groups[instance.group].max_unavailable);
                let resumed = group().filter(|(at, other)| {
                    *at != index && other.is_cordoned && !leaving.contains(at)
                });
                assert!(
                    group().filter(serves).count() + resumed.count() >= least,
                    "{name} leaves its group short"
                );
            }
            return;
        }

        let mut after = self.clone();
        match act {
            Act::Expel => _ = after.members.remove(name),
            _ if ends => after.instances[index].machine = None,
            _ => return,
        }
        let is_alone = self
            .members
            .iter()
            .all(|(member, votes)| member == name || !votes);
        assert!(
            after.has_quorum()
                || !self.has_quorum()
                || (is_alone && matches!(act, Act::Terminate | Act::Swap)),
            "{name} takes the quorum"
        );
        assert!(
            act != Act::Retire || !self.members.contains_key(name),
            "member {name} is left without a machine"
        );
        let changes_version = instance
            .pin
            .as_ref()
            .is_some_and(|pin| pin.version != self.target.version);
        let is_risky =
            act == Act::Expel || (changes_version && self.health(instance) == Health::Ready);
        assert!(
            self.snapshots > 0 || !is_risky,
            "{name} goes without a snapshot"
        );
    }

    /// Checks what must hold at every moment.
    pub(super) fn check(&self) {
        let running = || {
            self.instances
                .iter()
                .filter_map(|instance| Some((instance, &instance.running()?.config)))
        };
        for (instance, config) in running() {
            let api_servers = running().filter(|(other, _)| other.pin.is_some());
            // A host that goes back to its pin takes its own kubelet back with it.
            let pins = self
                .pins()
                .filter(|(other, _)| !self.is_in_place || other.name != instance.name);
            let oldest = api_servers
                .chain(pins)
                .map(|(_, config)| config.version.minor())
                .min();
            assert!(
                Some(config.kubelet.minor()) <= oldest,
                "the kubelet of {} is too new",
                instance.name
            );
        }

        let is_out = |instance: &&Instance| instance.is_cordoned || instance.mark.is_some();
        let (control_planes, workers): (Vec<_>, Vec<_>) = self
            .instances
            .iter()
            .filter(is_out)
            .partition(|instance| instance.pin.is_some());
        assert!(
            workers.len() <= self.max_concurrent,
            "too many workers are under way: {workers:#?}"
        );
        // A broken one may be replaced beside the one whose turn it is.
        let serving = control_planes
            .iter()
            .filter(|instance| instance.is_cordoned && instance.mark != Some(Mark::Leaving));
        assert!(
            serving
                .filter(|instance| self.health(instance) == Health::Ready)
                .count()
                <= 1,
            "{control_planes:#?}"
        );
    }

    /// How many machines run a config with which they will never be Ready.
    pub fn harmed(&self) -> usize {
        self.instances
            .iter()
            .filter(|instance| {
                instance
                    .machine
                    .as_ref()
                    .is_some_and(|own| own.config.is_bad)
            })
            .count()
    }

    /// Fails unless nothing is missing or cordoned, as after a roll that was stopped.
    pub fn assert_at_safe_point(&self) {
        for instance in self.instances.iter().filter(|instance| instance.is_wanted) {
            assert!(
                instance.machine.is_some() && !instance.is_cordoned,
                "{instance:#?}"
            );
        }
    }

    pub fn assert_converged(&self) {
        for instance in &self.instances {
            let config = instance.machine.as_ref().map(|machine| &machine.config);
            assert_eq!(
                config,
                instance.is_wanted.then_some(&self.target),
                "{instance:#?}"
            );
            assert!(
                instance.mark.is_none() && !instance.is_cordoned,
                "{instance:#?}"
            );
            assert_eq!(instance.is_admitted, instance.is_wanted, "{instance:#?}");
        }
        let wanted = |member: &String| self.pins().any(|(instance, _)| instance.name == *member);
        assert!(self.members.keys().all(wanted), "{:?}", self.members);
    }
}
