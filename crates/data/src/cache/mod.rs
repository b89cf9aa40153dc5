//! The on-disk cache of decoded images, features and downloads: its directories, leases and eviction.
//!
//! ```text
//! decoded/SOURCE-SIZING-PREPROCESSING-SHARD-random/   an entry: `pixels`, `index`, `last-used`, leases
//! decoded/features-EXTRACTOR-SHARD-random/            an entry: `rows`, `index`, `last-used`, leases
//! downloads/NAME/
//! ```
//!
//! A process holds a shared lease on each entry that it uses, and evicts an entry only under an
//! exclusive lease.

mod checksummed;
mod entry;
mod feature_cache;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs, io};

use bytesize::ByteSize;
use flcnn_image::DataError;
use tempfile::TempDir;

pub(crate) use checksummed::{read_checksummed, write_checksummed};
pub(crate) use entry::CacheEntry;
use entry::{EntryStatus, evict_entry};
pub(crate) use feature_cache::FeatureCache;
pub use feature_cache::FeatureTable;

/// The directory that stores decoded images, features and downloads.
#[derive(Clone, Debug)]
pub struct Cache {
    directory: PathBuf,
    limit_bytes: u64,
    /// Removes the directory when the last clone is dropped.
    _temporary: Option<Arc<TempDir>>,
}

impl Cache {
    /// The default size limit.
    pub const DEFAULT_LIMIT_BYTES: u64 = 20_000_000_000;

    /// Returns a cache in `directory`. Decoded datasets and features that are not in use are
    /// evicted down to `limit_bytes`, the least recently used first.
    pub fn new(directory: impl Into<PathBuf>, limit_bytes: u64) -> Self {
        Self { directory: directory.into(), limit_bytes, _temporary: None }
    }

    /// Returns the cache that `FLCNN_CACHE` and `FLCNN_CACHE_LIMIT` specify. The default is `flcnn`
    /// in the user's cache directory, or a temporary directory if that is not writable.
    pub fn from_env() -> Result<Self, DataError> {
        let get_variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let limit_bytes = match get_variable("FLCNN_CACHE_LIMIT") {
            None => Self::DEFAULT_LIMIT_BYTES,
            Some(text) => {
                let reason = format!("FLCNN_CACHE_LIMIT is {text:?}; use a size such as 20G");
                let limit = text.to_string_lossy().parse::<ByteSize>();
                limit.map_err(|_| DataError::Invalid(reason))?.as_u64()
            }
        };
        if let Some(directory) = get_variable("FLCNN_CACHE") {
            return Ok(Self::new(directory, limit_bytes));
        }
        let default = dirs::cache_dir().map(|root| Self::new(root.join("flcnn"), limit_bytes));
        default.filter(Self::is_writable).map_or_else(Self::temporary, Ok)
    }

    /// Returns a cache that is deleted when it and all its datasets are dropped.
    pub fn temporary() -> Result<Self, DataError> {
        let directory = TempDir::new().map_err(|error| DataError::file(&env::temp_dir(), error))?;
        Ok(Self {
            directory: directory.path().into(),
            limit_bytes: Self::DEFAULT_LIMIT_BYTES,
            _temporary: Some(directory.into()),
        })
    }

    pub(crate) fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    pub(crate) fn get_download_directory(&self, name: &str) -> PathBuf {
        self.directory.join("downloads").join(name)
    }

    pub(crate) fn convert_error(&self, error: io::Error) -> DataError {
        let reason =
            format!("the cache cannot be used: {error}; set FLCNN_CACHE to another directory");
        DataError::file(&self.directory, reason)
    }

    /// Creates the directory of the entries if it is missing, and returns its path.
    fn create_entry_root(&self) -> io::Result<PathBuf> {
        let root = self.directory.join("decoded");
        fs::create_dir_all(&root).map(|()| root)
    }

    fn is_writable(&self) -> bool {
        self.create_entry_root().and_then(tempfile::tempfile_in).is_ok()
    }

    fn list_entry_directories(&self) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(self.create_entry_root()?)?.map(|entry| Ok(entry?.path())).collect()
    }

    /// Creates an empty entry whose name starts with `prefix`.
    pub(crate) fn create_entry(&self, prefix: &str) -> io::Result<CacheEntry> {
        let mut builder = tempfile::Builder::new();
        // The user's images may be private.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        // Another process may evict the empty directory before this process has its lease.
        loop {
            let directory = builder.prefix(prefix).tempdir_in(self.create_entry_root()?)?.keep();
            if let Some(entry) = CacheEntry::try_acquire(self, directory)? {
                return Ok(entry);
            }
        }
    }

    /// Acquires the entries whose names satisfy `predicate`.
    pub(crate) fn acquire_entries(
        &self,
        predicate: impl Fn(&str) -> bool,
    ) -> io::Result<Vec<CacheEntry>> {
        let directories = self.list_entry_directories()?.into_iter();
        directories
            .filter(|path| predicate(&path.file_name().unwrap_or_default().to_string_lossy()))
            .filter_map(|directory| CacheEntry::try_acquire(self, directory).transpose())
            .collect()
    }

    /// Evicts the unused entries that exceed the limit, or have no index because they are
    /// incomplete or invalidated.
    fn evict_entries(&self) -> io::Result<()> {
        let directories = self.list_entry_directories()?.into_iter();
        let mut entries = Vec::from_iter(directories.map(EntryStatus::read));
        entries.sort_by_key(|entry| Reverse(entry.last_used));
        let mut total_bytes = 0;
        for entry in entries {
            if entry.is_leased || (entry.has_index && total_bytes + entry.bytes <= self.limit_bytes)
            {
                total_bytes += entry.bytes;
            } else {
                // A later call retries, unless another process has evicted the entry by then.
                evict_entry(&entry.directory).ok();
            }
        }
        Ok(())
    }
}
