//! The memory that is available to this process.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

use crate::distributed::Ranks;

/// Returns the default memory budget per rank, in bytes. It depends on the memory limit and not on
/// the free memory, so that runs are reproducible.
pub fn compute_default_memory_budget(ranks: &Ranks) -> usize {
    // A system that reports no limit gets the cap.
    let limit = read_memory_limit().unwrap_or(u64::MAX);
    (limit / 2 / ranks.local_ranks().len() as u64)
        .min(6_000_000_000)
        .try_into()
        .unwrap_or(usize::MAX)
}

/// Returns the minimum of the physical memory, the limit of the container, and the limits of this
/// process's cgroup and its ancestors, where Slurm and systemd set their limits.
fn read_memory_limit() -> Option<u64> {
    let ram = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let mut system = System::new_with_specifics(ram).ok()?;
    let pid = sysinfo::Pid::from_u32(std::process::id());
    let no_details = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, no_details);
    let process_limits = system.process(pid).and_then(|process| process.cgroup_limits());
    let cgroup_limits = [system.cgroup_limits(), process_limits].into_iter().flatten();
    cgroup_limits.map(|limits| limits.total_memory).chain([system.total_memory()]).min()
}
