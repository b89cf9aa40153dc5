//! The files of one cache entry, which stores one dataset with one preprocessing, or one feature
//! table.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use flcnn_compute::Pixels;
use flcnn_cpu::MappedFile;
use flcnn_runtime::lease::{self, Lease, Mode};

use super::Cache;

/// No process waits for an entry's lease, so the expiry can exceed a job suspension or a clock
/// skew.
const LEASE_EXPIRY: Duration = Duration::from_hours(24);
const PIXELS_FILE: &str = "pixels";
const ROWS_FILE: &str = "rows";
const INDEX_FILE: &str = "index";
/// An empty file whose modification time orders the evictions.
const LAST_USED_FILE: &str = "last-used";

/// A shared lease on an entry, which prevents its eviction.
pub struct CacheEntry {
    cache: Cache,
    directory: PathBuf,
    /// `None` only during the drop.
    lease: Option<Lease>,
}

/// The mapping is dropped before the entry, since Windows cannot remove a mapped file.
struct MappedPixels(MappedFile, #[expect(dead_code, reason = "holds the lease")] CacheEntry);

impl AsRef<[u8]> for MappedPixels {
    fn as_ref(&self) -> &[u8] {
        self.0.as_ref()
    }
}

impl CacheEntry {
    /// Returns `None` if another process has evicted `directory`, or is evicting it.
    pub(super) fn try_acquire(cache: &Cache, directory: PathBuf) -> io::Result<Option<Self>> {
        match Lease::try_acquire(&directory, Mode::Shared, LEASE_EXPIRY) {
            Ok(Ok(lease)) => Ok(Some(Self { cache: cache.clone(), directory, lease: Some(lease) })),
            Ok(Err(_)) => Ok(None),
            Err(error) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle => Ok(None),
                _ => Err(error),
            },
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn pixels_path(&self) -> PathBuf {
        self.directory.join(PIXELS_FILE)
    }

    pub fn rows_path(&self) -> PathBuf {
        self.directory.join(ROWS_FILE)
    }

    pub fn index_path(&self) -> PathBuf {
        self.directory.join(INDEX_FILE)
    }

    /// Removes the index, so that the entry is evicted when its last lease is released.
    pub fn invalidate(self) {
        fs::remove_file(self.index_path()).ok();
    }

    pub fn mark_used(&self) -> io::Result<()> {
        File::create(self.directory.join(LAST_USED_FILE))?.set_modified(SystemTime::now())
    }

    /// Marks the entry as used, and maps its pixel file. The mapping holds the lease.
    pub fn map_pixels(self) -> io::Result<Pixels> {
        self.mark_used()?;
        Ok(Arc::new(MappedPixels(MappedFile::new(&File::open(self.pixels_path())?)?, self)))
    }
}

impl Drop for CacheEntry {
    fn drop(&mut self) {
        self.lease = None;
        // If the eviction fails, the next drop retries it.
        self.cache.evict_entries().ok();
    }
}

/// Removes the entry in `directory`, unless another process has a lease on it.
pub fn evict_entry(directory: &Path) -> io::Result<()> {
    let Ok(lease) = Lease::try_acquire(directory, Mode::Exclusive, LEASE_EXPIRY)? else {
        return Ok(());
    };
    for child in fs::read_dir(directory)? {
        let child = child?;
        if child.file_type()?.is_dir() {
            fs::remove_dir_all(child.path())?;
        } else if !lease::is_lease_file(&child.path()) {
            fs::remove_file(child.path())?;
        }
    }
    drop(lease);
    // Not recursive, so it fails if another process has acquired the empty entry in the meantime.
    fs::remove_dir(directory)
}

/// The properties of an entry that determine its eviction.
pub struct EntryStatus {
    pub directory: PathBuf,
    pub bytes: u64,
    pub has_index: bool,
    pub is_leased: bool,
    pub last_used: Option<SystemTime>,
}

impl EntryStatus {
    pub fn read(directory: PathBuf) -> Self {
        // Checked first, since the process that fills an entry writes the index before it releases
        // it.
        let is_leased = lease::is_leased(&directory, LEASE_EXPIRY).unwrap_or(true);
        let [pixels, rows, index, last_used] = [PIXELS_FILE, ROWS_FILE, INDEX_FILE, LAST_USED_FILE]
            .map(|name| fs::metadata(directory.join(name)).ok());
        Self {
            bytes: pixels.iter().chain(&rows).chain(&index).map(fs::Metadata::len).sum(),
            has_index: index.is_some(),
            is_leased,
            last_used: last_used.and_then(|metadata| metadata.modified().ok()),
            directory,
        }
    }
}
