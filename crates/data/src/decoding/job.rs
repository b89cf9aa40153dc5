//! Decodes a source into a new cache entry, in parallel. Images whose files are unchanged are
//! copied from older entries.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use flcnn_image::{
    DataError, DecodeError, ImageSource, Preprocessing, Sizing, refine_preprocessing,
};
use flcnn_runtime::{Error, compute_hash};
use rayon::prelude::*;
use unicode_normalization::UnicodeNormalization;
use xxhash_rust::xxh3::xxh3_64;

use super::decoder::Decoder;
use super::index::{EntryIndex, ImageRecord, select_training_or_all};
use super::key::{CacheKey, hash_file_metadata};
use super::pixel_files::{PixelWriter, ReusableImages};
use crate::cache::{Cache, CacheEntry};
use crate::dataset::validate_counts;
use crate::reading::{Reading, ReadingProgress};
use crate::sources::{Source, SourceItem};

/// Large enough to keep the threads busy, and small enough to report progress on large photos.
const BATCH_IMAGES_PER_THREAD: usize = 128;
const MAX_BATCH_BYTES: usize = 16 << 20;
/// An interrupted decode resumes from the last index that was written.
const INDEX_WRITE_INTERVAL: Duration = Duration::from_secs(30);

/// The inputs for decoding one source.
pub struct DecodeJob<'a> {
    /// The dataset's path, for messages.
    pub path: &'a Path,
    pub source: &'a Source,
    pub sizing: &'a Sizing,
    pub reading: &'a Reading<'a>,
    pub cache: &'a Cache,
    pub key: &'a CacheKey,
    pub source_hash: u64,
    /// Whether the image files were unpacked for this job, so that their metadata is not stable.
    pub is_unpacked: bool,
    pub decoder: Decoder,
}

impl DecodeJob<'_> {
    /// Returns the entry with this rank's shard, and the index of all shards. The preprocessing
    /// depends on all training images, so a wrong initial guess costs another pass.
    pub fn run(&self) -> Result<(CacheEntry, EntryIndex), DataError> {
        let ranks = &self.reading.ranks;
        let fill_on_all_ranks = |preprocessing: &Preprocessing| {
            ranks.synchronize_errors(self.fill_entry(preprocessing).map_err(Error::from))
        };
        let run_pass = |preprocessing: &Preprocessing| {
            let (entry, index) = fill_on_all_ranks(preprocessing)?;
            let local_images = index.records.iter().map(|record| {
                (
                    record.split_kind,
                    record.image.as_ref().ok().map(|(_, statistics)| statistics.clone()),
                )
            });
            let images = ranks.all_gather(Vec::from_iter(local_images)).concat();
            let selected = select_training_or_all(&images, |&(split_kind, _)| split_kind);
            Ok((
                (entry, index),
                selected.filter_map(|(_, statistics)| statistics.clone()).collect(),
            ))
        };
        let (entry, index) = match self.sizing {
            Sizing::Like(preprocessing) => fill_on_all_ranks(preprocessing)?,
            _ => {
                let guess = ranks.broadcast(self.guess_preprocessing()?);
                refine_preprocessing(guess, run_pass, |(entry, _)| entry.invalidate())?.1
            }
        };
        index.write(&entry).map_err(|error| self.cache.convert_error(error))?;
        Ok((entry, index.all_gather(ranks)?))
    }

    /// Decodes this rank's shard into a new entry. The caller writes the final index.
    fn fill_entry(
        &self,
        preprocessing: &Preprocessing,
    ) -> Result<(CacheEntry, EntryIndex), DataError> {
        let Self { cache, key, source_hash, is_unpacked, ref decoder, .. } = *self;
        let ranks = &self.reading.ranks;
        let convert_error = |error| cache.convert_error(error);
        let image_bytes = preprocessing.shape.value_count();
        let older_entries =
            cache.acquire_entries(|name| key.has_reusable_pixels(name, preprocessing));
        let reusable = ReusableImages::new(older_entries.map_err(convert_error)?, image_bytes);
        let entry = cache.create_entry(&key.format_prefix(preprocessing)).map_err(convert_error)?;
        let writer =
            PixelWriter::create(&entry.pixels_path(), image_bytes).map_err(convert_error)?;
        let mut index = EntryIndex {
            source_hash: None,
            content_digest: 0,
            preprocessing: preprocessing.clone(),
            metadata: self.source.metadata.clone(),
            records: Vec::new(),
        };

        let mut image_indices = 0..;
        let mut digest = compute_hash(&index.metadata);
        let is_in_shard = |item: &SourceItem| {
            if !ranks.is_single_process() {
                digest = compute_hash((
                    digest,
                    &item.name,
                    item.split_kind,
                    &item.class,
                    item.content.compute_digest(),
                ));
            }
            image_indices.next().is_some_and(|image_index| ranks.owns_image(image_index))
        };
        let store_image = |(local_index, item): (usize, &SourceItem)| {
            let metadata_hash = match &item.content {
                ImageSource::File(path) if !is_unpacked => {
                    compute_hash((&item.name, hash_file_metadata(path)))
                }
                _ => compute_hash((&item.name, source_hash)),
            };
            let image = (reusable.read_image(metadata_hash))
                .map_or_else(|| decoder.decode(&item.content, preprocessing), Ok);
            if let Ok((pixels, _)) = &image {
                writer.write_image(local_index, pixels).map_err(convert_error)?;
            }
            Ok((metadata_hash, image.map(|(pixels, statistics)| (xxh3_64(&pixels), statistics))))
        };
        let mut has_transient_failure = false;
        let mut class_hashes = HashSet::new();
        let mut last_index_write = Instant::now();
        self.for_each_batch(is_in_shard, |items| {
            let local_indices = index.records.len()..index.records.len() + items.len();
            let images = local_indices.into_par_iter().zip(items).with_max_len(4).map(store_image);
            let images: Vec<_> = images.collect::<Result<_, DataError>>()?;
            self.reading.cancel.check()?;
            for (item, (metadata_hash, image)) in items.iter().zip(images) {
                has_transient_failure |= matches!(image, Err(DecodeError::Transient(_)));
                if let Err(DecodeError::Fatal(reason)) = image {
                    return Err(DataError::file(self.path, format!("{}: {reason}", item.name)));
                }
                // macOS stores decomposed Unicode.
                let class = String::from_iter(item.class.nfc());
                class_hashes.insert(xxh3_64(class.as_bytes()));
                index.records.push(ImageRecord {
                    name: item.name.clone(),
                    split_kind: item.split_kind,
                    class,
                    metadata_hash,
                    image: image.map_err(DecodeError::into_reason),
                });
            }
            let decoded_count = index.records.len();
            validate_counts(decoded_count, class_hashes.len())
                .map_err(|reason| DataError::file(self.path, reason))?;
            if last_index_write.elapsed() > INDEX_WRITE_INTERVAL {
                writer
                    .sync(decoded_count)
                    .and_then(|()| index.write(&entry))
                    .map_err(convert_error)?;
                last_index_write = Instant::now();
            }
            let image_count = self.source.item_count.div_ceil(ranks.world_size());
            self.reading.report_progress(ReadingProgress::Decoding { decoded_count, image_count })
        })?;
        writer.sync(index.records.len()).map_err(convert_error)?;
        index.source_hash = (!has_transient_failure).then_some(source_hash);
        index.content_digest = digest;
        Ok((entry, index))
    }

    /// Calls `visit` with the items that satisfy `predicate`, in batches of bounded memory.
    pub fn for_each_batch(
        &self,
        mut predicate: impl FnMut(&SourceItem) -> bool,
        mut visit: impl FnMut(&[SourceItem]) -> Result<(), DataError>,
    ) -> Result<(), DataError> {
        let mut batch = Vec::new();
        let mut batch_bytes = 0;
        (self.source.read_items)(&mut |item| {
            if predicate(&item) {
                batch_bytes += item.content.resident_bytes();
                batch.push(item);
            }
            if batch_bytes > MAX_BATCH_BYTES
                || batch.len() == BATCH_IMAGES_PER_THREAD * rayon::current_num_threads()
            {
                batch_bytes = 0;
                visit(&std::mem::take(&mut batch))?;
            }
            Ok(())
        })?;
        if batch.is_empty() { Ok(()) } else { visit(&batch) }
    }
}
