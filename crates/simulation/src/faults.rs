//! What can happen to a machine while a command runs.

use std::time::Duration;

use crate::manifest::MachineKind;
use crate::world::World;

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    MachineDies,
    EtcdLags(Duration),
    AgentHangs(Duration),
    NodeNotReady(Duration),
    /// The etcd member's files are deleted, and its process keeps running.
    EtcdDiskLost,
}

pub fn inject(world: &mut World, name: &str, fault: Fault) {
    world.note(&format!("FAULT: {fault:?} on {name}"));
    let now = world.now;
    world.last_fault_at = Some(now);
    let is_in_scaling_group = world.spec.kind == MachineKind::ScalingGroups;
    let machine = world.machine_mut(name);
    machine.troubles.has_had_fault = true;
    match fault {
        Fault::MachineDies if is_in_scaling_group => drop(world.machines.remove(name)),
        Fault::MachineDies => machine.power_off(),
        Fault::EtcdLags(duration) => machine.troubles.etcd_lags_until = now + duration,
        Fault::AgentHangs(duration) => machine.troubles.agent_hangs_until = now + duration,
        Fault::NodeNotReady(duration) => machine.troubles.not_ready_until = now + duration,
        Fault::EtcdDiskLost => {
            let member = machine.member().expect("a control plane").to_owned();
            world.etcd_disks.entry(member).or_default().stamp = None;
        }
    }
}
