//! The names of cache entries, and the hashes that detect changed source files.

use std::fmt::Debug;
use std::fs;
use std::path::Path;

use flcnn_image::{DataError, Preprocessing, Sizing};
use flcnn_runtime::{Ranks, compute_hash};

/// Increment this with any change to the index, to the duplicate detector, or to the names, labels
/// or pixels that a file yields.
const FORMAT_VERSION: u32 = 5;

/// The hashed components of an entry's name.
pub struct CacheKey {
    source: String,
    sizing: String,
    shard: String,
    /// The preprocessing, if the sizing specifies all of it.
    exact_preprocessing: Option<Preprocessing>,
}

impl CacheKey {
    pub fn new(path: &Path, sizing: &Sizing, ranks: &Ranks) -> Result<Self, DataError> {
        let canonical_path = path.canonicalize().map_err(|error| DataError::file(path, error))?;
        Ok(Self {
            source: format_component((FORMAT_VERSION, env!("CARGO_PKG_VERSION"), canonical_path)),
            sizing: format_component(sizing),
            shard: format_component(ranks),
            exact_preprocessing: sizing
                .to_fixed_preprocessing()
                .filter(|_| matches!(sizing, Sizing::Like(_))),
        })
    }

    pub fn format_prefix(&self, preprocessing: &Preprocessing) -> String {
        format!("{}{}{}{}", self.source, self.sizing, format_component(preprocessing), self.shard)
    }

    /// Returns whether the entry named `entry_name` has the same source, decoded with
    /// `preprocessing`.
    pub fn has_reusable_pixels(&self, entry_name: &str, preprocessing: &Preprocessing) -> bool {
        entry_name.starts_with(&self.source)
            && entry_name.contains(&format_component(preprocessing))
    }

    /// Returns whether the entry named `entry_name` is a cache hit, provided its files are
    /// unchanged.
    pub fn matches_entry(&self, entry_name: &str) -> bool {
        let has_same_sizing = match &self.exact_preprocessing {
            Some(preprocessing) => self.has_reusable_pixels(entry_name, preprocessing),
            None => entry_name.starts_with(&format!("{}{}", self.source, self.sizing)),
        };
        has_same_sizing && entry_name.contains(&self.shard)
    }
}

fn format_component(value: impl Debug) -> String {
    format!("{:016x}-", compute_hash(format!("{value:?}")))
}

/// Returns a hash that changes whenever the file at `path` changes.
pub fn hash_file_metadata(path: &Path) -> u64 {
    compute_hash(fs::metadata(path).ok().map(|metadata| {
        // A copy may preserve the modification time, but not the status change time.
        #[cfg(unix)]
        let change_time = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let change_time = metadata.created().ok();
        (metadata.len(), metadata.modified().ok(), change_time)
    }))
}
