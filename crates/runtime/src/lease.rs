//! Shared and exclusive locks on a directory, which also work where `flock` is unsupported or
//! node-local, as on some Lustre and NFS mounts. This module touches only its own lease files.
//!
//! A holder creates the file `.lease-MODE-HOST-random` and then lists the directory for conflicting
//! ones, so at least one of two concurrent processes sees the other. A lease is valid
//!
//! - on its own host, while its file is under `flock`, which the kernel releases on exit;
//! - on other hosts, or without `flock`, while a heartbeat renews its modification time.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, SystemTime};

use tempfile::TempPath;
use xxhash_rust::xxh3::xxh3_64;

const PREFIX: &str = ".lease-";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// The expiry for callers that wait for a lease: ten missed heartbeats.
pub const SHORT_EXPIRY: Duration = Duration::from_secs(30);
/// How often a caller that waits for a lease tries again.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

static HOST_ID: LazyLock<String> = LazyLock::new(|| {
    let host_name = sysinfo::System::host_name().unwrap_or_default();
    format!("{:016x}", xxh3_64(host_name.as_bytes()))
});

/// The kind of a lease.
#[derive(Clone, Copy)]
pub enum Mode {
    /// Coexists with other shared leases.
    Shared,
    /// Conflicts with every other lease.
    Exclusive,
}

impl Mode {
    fn get_prefix(self) -> &'static str {
        match self {
            Self::Shared => ".lease-shared-",
            Self::Exclusive => ".lease-exclusive-",
        }
    }

    fn get_conflicting_prefix(self) -> &'static str {
        match self {
            Self::Shared => Self::Exclusive.get_prefix(),
            Self::Exclusive => PREFIX,
        }
    }
}

/// The evidence that another lease is valid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Conflict {
    /// A running process on this host holds it.
    Locked,
    /// It was last renewed at this time. Its holder may have been killed since.
    Renewed(SystemTime),
}

/// A lock on a directory, which is released on drop.
pub struct Lease {
    /// Closed before `path` is removed, since NFS only renames a file that is open.
    _file: Arc<File>,
    path: TempPath,
    /// The heartbeat thread exits when this is dropped.
    _heartbeat: Sender<()>,
}

impl Lease {
    /// Acquires a lease on `directory`, which must exist, without waiting for other holders.
    /// Conflicting leases whose heartbeat is older than `expiry` are revoked.
    pub fn try_acquire(
        directory: &Path,
        mode: Mode,
        expiry: Duration,
    ) -> io::Result<Result<Self, Conflict>> {
        loop {
            if let Some(conflict) = find_conflict(directory, mode, expiry, None)? {
                return Ok(Err(conflict));
            }
            let lease = Self::create(directory, mode)?;
            if find_conflict(directory, mode, expiry, Some(&lease.path))?.is_none() {
                return Ok(Ok(lease));
            }
            // Both processes may have seen each other. A random backoff lets one of them win.
            drop(lease);
            thread::sleep(Duration::from_millis(RandomState::new().hash_one(()) % 50));
        }
    }

    /// Whether another process removed this lease, as it may while this one is suspended.
    pub fn is_revoked(&self) -> bool {
        matches!(self.path.try_exists(), Ok(false))
    }

    fn create(directory: &Path, mode: Mode) -> io::Result<Self> {
        let prefix = format!("{}{}-", mode.get_prefix(), *HOST_ID);
        // `File::create_new` applies the umask, so that other users can inspect the lease.
        let (file, path) = tempfile::Builder::new()
            .prefix(&prefix)
            .make_in(directory, |path| File::create_new(path))?
            .into_parts();
        // A non-zero length tells other processes on this host that they can rely on `flock`.
        if file.try_lock().is_ok() {
            file.set_len(1)?;
        }
        let file = Arc::new(file);
        let weak_file = Arc::downgrade(&file);
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().name("lease-heartbeat".into()).spawn(move || {
            while receiver.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout)
                && let Some(file) = weak_file.upgrade()
            {
                // The next heartbeat makes up for one that fails.
                file.set_modified(SystemTime::now()).ok();
            }
        })?;
        Ok(Self { _file: file, path, _heartbeat: sender })
    }
}

/// Whether `directory` has a valid lease of either mode.
pub fn is_leased(directory: &Path, expiry: Duration) -> io::Result<bool> {
    Ok(find_conflict(directory, Mode::Exclusive, expiry, None)?.is_some())
}

/// Whether `path` has the name of a lease file.
pub fn is_lease_file(path: &Path) -> bool {
    has_prefix(path, PREFIX)
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
}

/// Finds a valid lease other than `excluded_path` that conflicts with `mode`, and removes invalid ones.
fn find_conflict(
    directory: &Path,
    mode: Mode,
    expiry: Duration,
    excluded_path: Option<&Path>,
) -> io::Result<Option<Conflict>> {
    let excluded_name = excluded_path.and_then(Path::file_name);
    for entry in fs::read_dir(directory)? {
        let path: PathBuf = entry?.path();
        if !has_prefix(&path, mode.get_conflicting_prefix()) || path.file_name() == excluded_name {
            continue;
        }
        match inspect_lease(&path, expiry) {
            Ok(Some(conflict)) => return Ok(Some(conflict)),
            // An invalid lease that cannot be removed blocks nobody.
            Ok(None) => drop(fs::remove_file(&path)),
            Err(error) => match error.kind() {
                // It was released after the listing.
                ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => {}
                _ => return Err(error),
            },
        }
    }
    Ok(None)
}

/// Returns `None` if the holder of the lease at `path` has exited or its heartbeat has expired.
fn inspect_lease(path: &Path, expiry: Duration) -> io::Result<Option<Conflict>> {
    // Opening the file makes NFS revalidate its cached attributes.
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let is_local = path.file_name().is_some_and(|name| name.to_string_lossy().contains(&*HOST_ID));
    if is_local && metadata.len() > 0 {
        match file.try_lock_shared() {
            Ok(()) => return Ok(None),
            Err(TryLockError::WouldBlock) => return Ok(Some(Conflict::Locked)),
            Err(TryLockError::Error(_)) => {}
        }
    }
    let renewed_at = metadata.modified()?;
    // A time far in the future expires too, so that a wrong clock cannot block the directory.
    let age = renewed_at.elapsed().unwrap_or_else(|error| error.duration());
    Ok((age <= expiry).then_some(Conflict::Renewed(renewed_at)))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn only_shared_leases_coexist() {
        let directory = tempfile::tempdir().unwrap();
        let acquire = |mode| Lease::try_acquire(directory.path(), mode, SHORT_EXPIRY).unwrap();
        let readers = [acquire(Mode::Shared).unwrap(), acquire(Mode::Shared).unwrap()];
        assert_eq!(acquire(Mode::Exclusive).err(), Some(Conflict::Locked));
        drop(readers);
        let writer = acquire(Mode::Exclusive).unwrap();
        assert!(acquire(Mode::Shared).is_err() && acquire(Mode::Exclusive).is_err());
        drop(writer);
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn exclusive_lease_has_one_holder_under_contention() {
        let directory = tempfile::tempdir().unwrap();
        let holder_count = AtomicUsize::new(0);
        let acquire_repeatedly = || {
            let mut acquired_count = 0;
            while acquired_count < 10 {
                let attempt = Lease::try_acquire(directory.path(), Mode::Exclusive, SHORT_EXPIRY);
                if let Ok(_lease) = attempt.unwrap() {
                    assert_eq!(holder_count.fetch_add(1, Ordering::SeqCst), 0);
                    thread::sleep(Duration::from_millis(1));
                    holder_count.fetch_sub(1, Ordering::SeqCst);
                    acquired_count += 1;
                }
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(acquire_repeatedly))));
    }
}
