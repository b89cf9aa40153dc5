//! The index file of a cache entry. Its encoding stores the fields by position.

use std::{fs, io};

use flcnn_image::{DataError, ImageStatistics, Preprocessing};
use flcnn_runtime::Ranks;
use serde::{Deserialize, Serialize};

use crate::cache::{CacheEntry, read_checksummed, write_checksummed};
use crate::sources::SourceMetadata;
use crate::split_kind::SplitKind;

/// Describes the pixel file of an entry. With several ranks, each has an index of its shard.
#[derive(Serialize, Deserialize)]
pub struct EntryIndex {
    /// The hash of the metadata of all source files. `None` until every image has been read.
    pub source_hash: Option<u64>,
    /// With several ranks, the hash of the items of all ranks. Equal for copies of the data.
    pub content_digest: u64,
    pub preprocessing: Preprocessing,
    pub metadata: SourceMetadata,
    /// One record for each image in the pixel file.
    pub records: Vec<ImageRecord>,
}

#[derive(Serialize, Deserialize)]
pub struct ImageRecord {
    pub name: String,
    pub split_kind: SplitKind,
    pub class: String,
    /// Changes whenever the image's file changes.
    pub metadata_hash: u64,
    /// The fingerprint and the statistics of the image, or the reason why it is unreadable.
    pub image: Result<(u64, ImageStatistics), String>,
}

impl EntryIndex {
    /// Returns `None` if the index is missing or corrupt, or if the pixel file is truncated.
    pub fn read(entry: &CacheEntry) -> Option<Self> {
        let index: Self = read_checksummed(&entry.index_path())?;
        let image_bytes = index.preprocessing.shape.value_count() as u64;
        let file_bytes = fs::metadata(entry.pixels_path()).ok()?.len();
        (index.records.len() as u64 * image_bytes <= file_bytes).then_some(index)
    }

    /// The pixels of all records must already be on disk.
    pub fn write(&self, entry: &CacheEntry) -> io::Result<()> {
        write_checksummed(&entry.index_path(), self)
    }

    /// Returns the index with the records of all `ranks`.
    pub fn all_gather(self, ranks: &Ranks) -> Result<Self, DataError> {
        let identity = (self.content_digest, format!("{:?}", self.preprocessing));
        ranks.require_same("their data", identity)?;
        Ok(Self { records: ranks.gather_in_image_order(0.., self.records), ..self })
    }
}

/// Returns the training images among `images`, or all if there are none. The result determines the
/// classes and the preprocessing.
pub fn select_training_or_all<T>(
    images: &[T],
    get_split_kind: fn(&T) -> SplitKind,
) -> impl Iterator<Item = &T> {
    let has_train = images.iter().any(|image| get_split_kind(image) == SplitKind::Train);
    images.iter().filter(move |image| get_split_kind(image) == SplitKind::Train || !has_train)
}
