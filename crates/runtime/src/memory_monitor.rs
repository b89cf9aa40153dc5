//! Samples the resident memory of this process. The kernel's own peak cannot be reset for each stage
//! without also changing what other tools measure.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

const SAMPLING_INTERVAL: Duration = Duration::from_millis(25);

/// The maximum of the samples that a background thread takes while this value exists.
pub struct MemoryMonitor {
    peak_bytes: Arc<AtomicU64>,
}

impl MemoryMonitor {
    /// Starts the sampling thread.
    pub fn start() -> Self {
        let peak_bytes = Arc::new(AtomicU64::new(0));
        let weak_peak = Arc::downgrade(&peak_bytes);
        // If the thread cannot start, the only sample is that of `take_peak_bytes`.
        _ = thread::Builder::new().spawn(move || {
            while let Some(peak) = weak_peak.upgrade() {
                peak.fetch_max(read_resident_bytes().unwrap_or(0), Ordering::Relaxed);
                thread::sleep(SAMPLING_INTERVAL);
            }
        });
        Self { peak_bytes }
    }

    /// Returns the peak since the previous call, or `None` if the system reports no memory usage.
    pub fn take_peak_bytes(&self) -> Option<u64> {
        Some(read_resident_bytes()?.max(self.peak_bytes.swap(0, Ordering::Relaxed)))
    }
}

fn read_resident_bytes() -> Option<u64> {
    let mut system = System::new_with_specifics(RefreshKind::nothing()).ok()?;
    let pid = Pid::from_u32(std::process::id());
    let memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
    Some(system.process(pid)?.memory())
}
