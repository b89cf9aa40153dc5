//! Read-only memory-mapped files.

use std::fs::File;
use std::io;

use memmap2::Mmap;

/// The bytes of a file, paged in on demand.
pub struct MappedFile(Mmap);

impl MappedFile {
    /// Maps `file`. Intended for flcnn's image cache, whose files are immutable once complete.
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping stays valid unless the file is modified in place. The cache writes
        // each file once, in a directory with owner-only access, and afterwards can only unlink it.
        unsafe { Mmap::map(file) }.map(Self)
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
