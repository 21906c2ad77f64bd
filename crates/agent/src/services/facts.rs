//! What the agent has found out about its machine.

use std::net::Ipv4Addr;

use windlass_protocol::CgroupVersion;

#[derive(Debug, Clone)]
pub(crate) struct MachineFacts {
    pub address: Ipv4Addr,
    /// The name of the network interface that has the address.
    pub interface: String,
    pub mtu: u64,
    pub memory_bytes: u64,
    /// A container shares its kernel, so it must leave global sysctls alone. It is also never shut
    /// down through logind.
    pub is_container: bool,
    /// Whether kubelet has run here with all memory allocatable. If memory were reserved now, it
    /// would evict the pods that no longer fit.
    pub has_run_without_reserved_memory: bool,
    pub cgroups: CgroupVersion,
    /// Without `CAP_SYS_RESOURCE`, nothing can make itself less likely to be killed for memory.
    pub can_lower_oom_score: bool,
    /// Whether kubelet can tell how full its disk is.
    pub can_measure_disk: bool,
    /// The resolver file for pods, which can't reach a resolver on the node's loopback.
    pub resolver: &'static str,
}
