//! The metadata files of a cache entry: a value in postcard's encoding, and its XXH3 hash.

use std::path::Path;
use std::{fs, io};

use flcnn_runtime::replace_file;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

/// Returns `None` if the file is missing or corrupt.
pub fn read_checksummed<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = fs::read(path).ok()?;
    let (content, checksum) = bytes.split_last_chunk()?;
    let content = Some(content).filter(|content| xxh3_64(content).to_le_bytes() == *checksum)?;
    postcard::from_bytes(content).ok()
}

pub fn write_checksummed(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let content = postcard::to_vec(value).map_err(io::Error::other)?;
    replace_file(path, |file| {
        file.write_all(&content)?;
        file.write_all(&xxh3_64(&content).to_le_bytes())
    })
}
