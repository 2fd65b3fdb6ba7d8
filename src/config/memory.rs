//! Derives the default memory settings from the memory that the process may use.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// A body in flight is also decoded, counted and cut, which takes several times its size.
const IN_FLIGHT_DIVISOR: u64 = 16;
/// The memo may take a large share of a limit that was set for pleat, but only a small share of a machine that it
/// shares.
const MEMO_DIVISOR_OF_LIMIT: u64 = 4;
const MEMO_DIVISOR_OF_MACHINE: u64 = 16;

/// The lower bound lets at least one body of the largest size in.
pub(super) fn default_in_flight_mib() -> u64 {
    (limit_mib() / IN_FLIGHT_DIVISOR).clamp(65, 512)
}

pub(super) fn default_memo_mib() -> u64 {
    (limit_mib() / MEMO_DIVISOR_OF_LIMIT).min((machine_mib() / MEMO_DIVISOR_OF_MACHINE).max(64)).clamp(1, 4096)
}

fn machine_mib() -> u64 {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    System::new_with_specifics(memory).map_or(0, |system| system.total_memory() >> 20)
}

/// The smallest of the container's memory limit and the process's own limits.
fn limit_mib() -> u64 {
    let files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = files.into_iter().filter_map(|path| std::fs::read_to_string(path).ok()?.trim().parse::<u64>().ok());
    #[cfg(unix)]
    let limits = {
        use rustix::process::{Resource, getrlimit};
        limits.chain([Resource::As, Resource::Data].into_iter().filter_map(|resource| getrlimit(resource).current))
    };
    limits.min().unwrap_or(u64::MAX) >> 20
}
