//! Atomic file replacement: a reader never sees a partially written file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use tempfile::NamedTempFile;

use crate::error::{Error, Result};

const PARTIAL_FILE_PREFIX: &str = ".partial-";

/// Creates a hidden temporary file next to `path`, to be renamed to `path` when it is complete.
pub fn create_partial_file(path: &Path) -> io::Result<NamedTempFile> {
    let directory = path.parent().unwrap_or(path);
    // `File::create_new` applies the umask; `tempfile` would restrict access to the owner.
    tempfile::Builder::new()
        .prefix(PARTIAL_FILE_PREFIX)
        .make_in(directory, |path| File::create_new(path))
}

/// Removes the partial files of killed processes, up to three levels below `directory`. No other
/// process may be writing there. Errors are ignored, since a leftover file only wastes disk space.
pub fn remove_partial_files(directory: &Path) {
    for entry in walkdir::WalkDir::new(directory).max_depth(3).into_iter().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL_FILE_PREFIX) {
            std::fs::remove_file(entry.path()).ok();
        }
    }
}

/// Syncs the output of `write` to disk, then atomically replaces the file at `path` with it.
pub fn replace_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let partial_file = create_partial_file(path)?;
    let mut writer = BufWriter::new(partial_file.as_file());
    write(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    Ok(partial_file.persist(path).map(drop)?)
}

/// Calls [`replace_file`], and adds `path` to its error.
pub fn write_with(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    replace_file(path, write).map_err(|error| Error::file(path, error))
}

/// Atomically replaces the file at `path` with `bytes`.
pub fn write_atomically(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_with(path, |file| file.write_all(bytes.as_ref()))
}
