//! Finds the up-to-date cache entry of a dataset, or creates it.

use std::fs;
use std::path::{Path, PathBuf};

use flcnn_image::{DataError, Sizing};
use flcnn_runtime::compute_hash;
use rayon::prelude::*;

use super::decoder::Decoder;
use super::index::EntryIndex;
use super::job::DecodeJob;
use super::key::{CacheKey, hash_file_metadata};
use crate::cache::{Cache, CacheEntry};
use crate::label_options::LabelOptions;
use crate::reading::Reading;
use crate::sources::archive::{get_archive_stem, unpack_archive};
use crate::sources::{Source, detect_format};

/// Returns the entry with this rank's shard of the dataset at `path`, and the index of all shards.
pub fn load_or_decode(
    path: &Path,
    sizing: &Sizing,
    cache: &Cache,
    reading: &Reading,
) -> Result<(CacheEntry, EntryIndex), DataError> {
    let ranks = &reading.ranks;
    let convert_error = |error| cache.convert_error(error);
    let key = CacheKey::new(path, sizing, ranks)?;
    let options = &reading.label_options;
    // An archive is unpacked only on a cache miss.
    let source =
        get_archive_stem(path).is_none().then(|| detect_format(path, options)).transpose()?;
    ranks.require_same("their data", source.as_ref().map(|source| source.item_count))?;
    let source_hash = match &source {
        Some(Source { files, metadata, .. }) => {
            let hash_file = |file: &PathBuf| {
                compute_hash((file.strip_prefix(path).ok(), hash_file_metadata(file)))
            };
            compute_hash((Vec::from_par_iter(files.par_iter().map(hash_file)), metadata))
        }
        None => hash_file_metadata(path),
    };
    let table_hashes = Vec::from_iter(options.tables.iter().map(|table| hash_file_metadata(table)));
    // Corrections apply after decoding, so they invalidate no entry.
    let hashed_options = LabelOptions { corrections: None, ..options.clone() };
    let source_hash = compute_hash((source_hash, table_hashes, hashed_options));
    let mut hit = None;
    let mut stale_entries = Vec::new();
    for entry in cache.acquire_entries(|name| key.matches_entry(name)).map_err(convert_error)? {
        match EntryIndex::read(&entry) {
            Some(index) if index.source_hash == Some(source_hash) => {
                hit = Some((entry, index));
                break;
            }
            _ => stale_entries.push(entry),
        }
    }
    // The preprocessing depends on the images of all ranks, so a miss on one rank is a miss on all.
    match (ranks.all_gather(hit.is_some()).contains(&false), hit) {
        (false, Some((entry, index))) => return Ok((entry, index.all_gather(ranks)?)),
        (_, hit) => stale_entries.extend(hit.map(|(entry, _)| entry)),
    }

    let decode_source = |source: &Source, is_unpacked| {
        let decoder = Decoder::new(reading);
        let job = DecodeJob {
            path,
            source,
            sizing,
            reading,
            cache,
            key: &key,
            source_hash,
            is_unpacked,
            decoder,
        };
        job.run().map_err(|error| job.complete_refusal(error))
    };
    let decoded = match source {
        Some(source) => decode_source(&source, false)?,
        None => {
            let scratch_entry = cache.create_entry("unpacked-").map_err(convert_error)?;
            let directory = scratch_entry.directory().join("files");
            fs::create_dir(&directory).map_err(convert_error)?;
            let report = unpack_archive(path, &directory, reading)?;
            let result = detect_format(&directory, options).and_then(|mut source| {
                source.metadata.skipped.extend(report.skipped);
                source.metadata.notes.extend(report.notes);
                decode_source(&source, true)
            });
            result.map_err(|error| rebase_error_path(error, &directory, path))?
        }
    };
    stale_entries.into_iter().for_each(CacheEntry::invalidate);
    Ok(decoded)
}

/// Replaces the prefix `directory` of the path in `error` by the `archive` that was unpacked there.
fn rebase_error_path(mut error: DataError, directory: &Path, archive: &Path) -> DataError {
    let path = match &mut error {
        DataError::Unreadable { path, .. } => path,
        DataError::Ambiguous(ambiguity) => &mut ambiguity.path,
        _ => return error,
    };
    if let Ok(member) = path.strip_prefix(directory) {
        *path = archive.iter().chain(member).collect();
    }
    error
}
