//! Stores rows of features that are expensive to compute, in one table for each feature extractor.
//!
//! A table is two files. The index is an array of 64-bit row keys. The row file has a record at the
//! same array index: a checksum of the key and the values, followed by the values. Writers take no
//! lock and never call `fsync`, because a record that is torn, overwritten or truncated fails its
//! checksum, which is a cache miss.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use flcnn_runtime::{Ranks, compute_hash};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Cache, CacheEntry};

const KEY_BYTES: usize = size_of::<u64>();
const CHECKSUM_BYTES: usize = size_of::<u64>();
/// The size to which a table may grow if it is temporary, or if the limit of the cache is smaller.
const MIN_CAPACITY_BYTES: u64 = 500_000_000;

/// The feature tables of a dataset, which stay open and leased until the last clone is dropped. The
/// default stores them in temporary files. An I/O error is never reported; it causes cache misses.
#[derive(Clone, Default)]
pub struct FeatureCache {
    cache: Option<Cache>,
    /// The tables by entry name prefix. `None` if a table cannot be opened.
    tables: Arc<Mutex<HashMap<String, Option<FeatureTable>>>>,
}

impl FeatureCache {
    pub(crate) fn new(cache: &Cache) -> Self {
        Self { cache: Some(cache.clone()), tables: Arc::default() }
    }

    /// Returns the table of this rank's shard for `extractor_key`, which must determine
    /// `row_length`. Returns `None` if neither the cache nor the temporary directory is writable.
    pub(crate) fn open_table(
        &self,
        extractor_key: u128,
        row_length: usize,
        ranks: &Ranks,
    ) -> Option<FeatureTable> {
        let shard_key = compute_hash(format!("{ranks:?}"));
        let prefix = format!("features-{extractor_key:032x}-{shard_key:016x}-");
        let mut tables = self.tables.lock().expect("no thread panics with the lock");
        let table = tables.entry(prefix).or_insert_with_key(|prefix| {
            let open_persistent = |cache| TableFiles::open_entry(cache, prefix, row_length).ok();
            let files = self.cache.as_ref().and_then(open_persistent);
            let files = files.or_else(|| TableFiles::create_temporary(row_length).ok())?;
            Some(FeatureTable(Arc::new(Mutex::new(files))))
        });
        table.clone()
    }
}

/// Rows of equal length, by a 64-bit key.
#[derive(Clone)]
pub struct FeatureTable(Arc<Mutex<TableFiles>>);

impl FeatureTable {
    /// Reads the row with `key` into `row`. Returns `false` if that row is missing or corrupt.
    pub fn read_row(&self, key: u64, row: &mut [f32]) -> bool {
        self.0.lock().expect("no thread panics with the lock").read_row(key, row).is_some()
    }

    /// Stores one of `rows` for each of `keys`, unless the table or the disk is full.
    pub fn append_rows(&self, keys: &[u64], rows: &[f32]) {
        let mut files = self.0.lock().expect("no thread panics with the lock");
        if files.append_rows(keys, rows).is_err() {
            files.roll_back().ok();
        }
    }
}

struct TableFiles {
    index_file: File,
    row_file: File,
    row_length: usize,
    /// The index of the last record of each key.
    record_indices: HashMap<u64, u64>,
    initial_record_count: u64,
    max_record_count: u64,
    /// Holds the lease. It is dropped after the files, since Windows cannot remove an open file.
    _entry: Option<CacheEntry>,
}

impl TableFiles {
    /// Opens the entry whose name starts with `prefix`, or creates it.
    fn open_entry(cache: &Cache, prefix: &str, row_length: usize) -> io::Result<Self> {
        // Processes that start simultaneously may create one entry each.
        let entries = cache.acquire_entries(|name| name.starts_with(prefix))?;
        let get_index_bytes =
            |entry: &CacheEntry| fs::metadata(entry.index_path()).map_or(0, |index| index.len());
        let largest_entry = entries.into_iter().max_by_key(get_index_bytes);
        let entry = largest_entry.map_or_else(|| cache.create_entry(prefix), Ok)?;
        entry.mark_used()?;
        let open_file = |path: PathBuf| {
            File::options().read(true).write(true).create(true).truncate(false).open(path)
        };
        let files = [open_file(entry.index_path())?, open_file(entry.rows_path())?];
        Self::load(files, row_length, cache.limit_bytes().max(MIN_CAPACITY_BYTES), Some(entry))
    }

    /// Creates files that the operating system removes when they are closed.
    fn create_temporary(row_length: usize) -> io::Result<Self> {
        let files = [tempfile::tempfile()?, tempfile::tempfile()?];
        Self::load(files, row_length, MIN_CAPACITY_BYTES, None)
    }

    fn load(
        [index_file, row_file]: [File; 2],
        row_length: usize,
        capacity_bytes: u64,
        entry: Option<CacheEntry>,
    ) -> io::Result<Self> {
        let max_record_count =
            capacity_bytes / (compute_record_bytes(row_length) + KEY_BYTES) as u64;
        let mut index = Vec::new();
        (&index_file).take(max_record_count * KEY_BYTES as u64).read_to_end(&mut index)?;
        let (keys, _) = index.as_chunks::<KEY_BYTES>();
        Ok(Self {
            index_file,
            row_file,
            row_length,
            record_indices: keys.iter().map(|&key| u64::from_le_bytes(key)).zip(0..).collect(),
            initial_record_count: keys.len() as u64,
            max_record_count,
            _entry: entry,
        })
    }

    fn get_record_offset(&self, record_index: u64) -> u64 {
        record_index * compute_record_bytes(self.row_length) as u64
    }

    fn read_row(&mut self, key: u64, row: &mut [f32]) -> Option<()> {
        let offset = self.get_record_offset(*self.record_indices.get(&key)?);
        let mut record = vec![0; compute_record_bytes(self.row_length)];
        self.row_file.seek(SeekFrom::Start(offset)).ok()?;
        self.row_file.read_exact(&mut record).ok()?;
        let (checksum, values) = record.split_first_chunk::<CHECKSUM_BYTES>()?;
        (*checksum == compute_checksum(key, values)).then(|| {
            for (value, &bytes) in row.iter_mut().zip(values.as_chunks().0) {
                *value = f32::from_le_bytes(bytes);
            }
        })
    }

    fn append_rows(&mut self, keys: &[u64], rows: &[f32]) -> io::Result<()> {
        let mut records = Vec::new();
        for (&key, row) in keys.iter().zip(rows.chunks(self.row_length)) {
            let values = Vec::from_iter(row.iter().flat_map(|value| value.to_le_bytes()));
            records.extend(compute_checksum(key, &values));
            records.extend(values);
        }
        let key_bytes = Vec::from_iter(keys.iter().flat_map(|key| key.to_le_bytes()));
        // Another process may have appended records. Writing the keys first reserves these indices.
        let first_index = self.index_file.metadata()?.len() / KEY_BYTES as u64;
        if first_index + keys.len() as u64 > self.max_record_count {
            return Ok(());
        }
        self.index_file.seek(SeekFrom::Start(first_index * KEY_BYTES as u64))?;
        self.index_file.write_all(&key_bytes)?;
        self.row_file.seek(SeekFrom::Start(self.get_record_offset(first_index)))?;
        self.row_file.write_all(&records)?;
        self.record_indices.extend(keys.iter().copied().zip(first_index..));
        Ok(())
    }

    /// Disables writes and removes the records that were added since the table was opened, so that
    /// the cache does not take the disk space that the outputs of a run need.
    fn roll_back(&mut self) -> io::Result<()> {
        self.max_record_count = 0;
        self.row_file.set_len(self.get_record_offset(self.initial_record_count))?;
        self.index_file.set_len(self.initial_record_count * KEY_BYTES as u64)
    }
}

fn compute_record_bytes(row_length: usize) -> usize {
    CHECKSUM_BYTES + size_of::<f32>() * row_length
}

fn compute_checksum(key: u64, values: &[u8]) -> [u8; CHECKSUM_BYTES] {
    xxh3_64_with_seed(values, key).to_le_bytes()
}
