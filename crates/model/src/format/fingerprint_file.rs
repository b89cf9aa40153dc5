//! The file that stores a model's [`TrainingSet`], separately from the model file that users deploy.
//!
//! The file contains a postcard-encoded [`Header`], the thumbnails that the header lists, and the XXH3
//! hash of both as a little-endian u64.

use std::path::Path;
use std::sync::Arc;

use flcnn_image::{Thumbnail, TrainingImage, TrainingSet, Usage};
use flcnn_runtime::{Error, Result, write_with};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u32,
    model_checksum: Option<u64>,
    is_incomplete: bool,
    held_out: Vec<u64>,
    /// The hash and the usage of each image, and whether the image has a thumbnail.
    images: Vec<(u64, Usage, bool)>,
}

/// Writes `training_set` to `path`. `model_checksum` binds the file to one model file. A run passes
/// `None`, because the file applies to all its models.
pub fn write_fingerprint_file(
    path: &Path,
    training_set: &TrainingSet,
    model_checksum: Option<u64>,
) -> Result<()> {
    let TrainingSet { images, held_out, is_incomplete } = training_set;
    let entries =
        images.iter().map(|(&hash, image)| (hash, image.usage, image.thumbnail.is_some()));
    let header = Header {
        format_version: FORMAT_VERSION,
        model_checksum,
        is_incomplete: *is_incomplete,
        held_out: held_out.iter().copied().collect(),
        images: entries.collect(),
    };
    write_with(path, |file| {
        let mut hasher = Xxh3::new();
        let mut write_hashed = |bytes: &[u8]| {
            hasher.update(bytes);
            file.write_all(bytes)
        };
        write_hashed(&postcard::to_vec(&header).map_err(std::io::Error::other)?)?;
        let mut thumbnails = images.values().filter_map(|image| image.thumbnail.as_ref());
        thumbnails.try_for_each(|thumbnail| write_hashed(&thumbnail.to_bytes()))?;
        file.write_all(&hasher.digest().to_le_bytes())
    })
}

/// Parses the `bytes` of the file at `path`. Returns `None` if the file is bound to a model whose
/// checksum differs from `model_checksum`.
pub(super) fn parse_fingerprint_file(
    path: &Path,
    bytes: &[u8],
    model_checksum: u64,
) -> Result<Option<TrainingSet>> {
    let create_error = || {
        Error::file(path, "the fingerprint file is corrupt; remove it to use the model without it")
    };
    let (content, checksum) = bytes.split_last_chunk().ok_or_else(create_error)?;
    if xxh3_64(content) != u64::from_le_bytes(*checksum) {
        return Err(create_error());
    }
    let (version, _) = postcard::take_from_bytes::<u32>(content).map_err(|_| create_error())?;
    if version > FORMAT_VERSION {
        return Err(Error::file(path, format!("the file has format {version}; use a newer flcnn")));
    }
    let (header, body) =
        postcard::take_from_bytes::<Header>(content).map_err(|_| create_error())?;
    if header.model_checksum.is_some_and(|checksum| checksum != model_checksum) {
        return Ok(None);
    }
    let mut thumbnails = body.as_chunks().0.iter().map(Thumbnail::from_bytes).map(Arc::new);
    let images = header.images.into_iter().map(|(hash, usage, has_thumbnail)| {
        let thumbnail = has_thumbnail.then(|| thumbnails.next().ok_or_else(create_error));
        Ok((hash, TrainingImage { usage, thumbnail: thumbnail.transpose()? }))
    });
    Ok(Some(TrainingSet {
        images: images.collect::<Result<_>>()?,
        held_out: header.held_out.into_iter().collect(),
        is_incomplete: header.is_incomplete,
    }))
}
