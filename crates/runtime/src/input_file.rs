//! Bounded reads of input files. A path may name a pipe or a device, which has no size and may
//! never end.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use crate::distributed::Ranks;
use crate::error::{Error, Result};

/// A file whose header is read and validated before its body.
pub struct InputFile {
    file: File,
    /// `None` for a pipe or a device.
    size: Option<u64>,
    bytes: Vec<u8>,
}

impl InputFile {
    /// Opens the file at `path` without reading it.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let size = metadata.is_file().then_some(metadata.len());
        Ok(Self { file, size, bytes: Vec::new() })
    }

    /// The size in bytes of a regular file.
    pub fn size(&self) -> Option<u64> {
        self.size
    }

    /// Returns the first `length` bytes, or all bytes if the file is shorter.
    pub fn read_prefix(&mut self, length: u64) -> io::Result<&[u8]> {
        let missing_length = length.saturating_sub(self.bytes.len() as u64);
        self.file.by_ref().take(missing_length).read_to_end(&mut self.bytes)?;
        Ok(&self.bytes[..length.min(self.bytes.len() as u64) as usize])
    }

    /// Returns all bytes, including any prefix. Fails with [`ErrorKind::FileTooLarge`] if there are
    /// more than `max_size`; a regular file is then not read.
    pub fn read_all(mut self, max_size: u64) -> io::Result<Vec<u8>> {
        let size = self.size.unwrap_or(0);
        if size <= max_size {
            self.bytes.try_reserve_exact((size as usize).saturating_sub(self.bytes.len()))?;
            if self.read_prefix(max_size.saturating_add(1))?.len() as u64 <= max_size {
                return Ok(self.bytes);
            }
        }
        let message = format!("the file exceeds the limit of {max_size} bytes");
        Err(io::Error::new(ErrorKind::FileTooLarge, message))
    }
}

/// Whether `path` resolves to a pipe, a socket or a device. It is not opened, since that may block.
pub fn is_special_file(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir())
}

/// Fails for a pipe, a socket or a device. For inputs that are read more than once.
pub fn reject_special_file(path: &Path) -> io::Result<()> {
    if is_special_file(path) {
        return Err(io::Error::other("expected a regular file, found a pipe, socket or device"));
    }
    Ok(())
}

/// Reads the file at `path` on rank 0, and broadcasts it. Other ranks need no access to `path`.
pub fn read_on_root(path: &Path, ranks: &Ranks) -> Result<Vec<u8>> {
    ranks.run_on_root(|| {
        reject_special_file(path)
            .and_then(|()| fs::read(path))
            .map_err(|error| Error::file(path, error))
    })
}
