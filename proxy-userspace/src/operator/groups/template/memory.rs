//! A gateway's memory. The kernel charges the maps to its container.

const BYTES_PER_FLOW: u64 = 400;
/// The maps whose size follows neither the table nor the node.
const FIXED_MIB: u64 = 36;
/// The counters and hints, which the kernel keeps for each CPU that the node could have.
const KIB_PER_CPU: u64 = 464;
/// The node is not known beforehand. Hypervisors commonly announce this many possible CPUs.
const USUAL_CPUS: u64 = 128;
const MOST_CPUS: u64 = 512;
const PROCESS_MIB: u64 = 24;
/// For the hook's process too, and for large configs.
const PROCESS_LIMIT_MIB: u64 = 104;

/// The request and the limit, in MiB. The limit holds the two sets of maps of a migration.
pub fn memory(flows: u32) -> (u64, u64) {
    let table = (u64::from(flows) * BYTES_PER_FLOW).div_ceil(1 << 20);
    let maps = |cpus: u64| table + FIXED_MIB + cpus * KIB_PER_CPU / 1024;
    (
        maps(USUAL_CPUS) + PROCESS_MIB,
        2 * maps(MOST_CPUS) + PROCESS_LIMIT_MIB,
    )
}
