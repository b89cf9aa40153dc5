//! Reads the peak resident memory of this process.

/// On Linux, `getrusage` would include the parent's resident memory at the time of the fork.
#[cfg(target_os = "linux")]
pub fn read_peak_memory_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<u64>().ok()? * 1024)
}

#[cfg(all(unix, not(target_os = "linux")))]
pub fn read_peak_memory_bytes() -> Option<u64> {
    use nix::sys::resource::{UsageWho, getrusage};
    // `ru_maxrss` is in bytes on Apple's systems, and in kibibytes elsewhere.
    let bytes_per_unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    getrusage(UsageWho::RUSAGE_SELF).ok().map(|usage| usage.max_rss() as u64 * bytes_per_unit)
}

#[cfg(not(unix))]
pub fn read_peak_memory_bytes() -> Option<u64> {
    None
}
