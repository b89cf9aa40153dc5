//! Reads a published safetensors file one tensor at a time, so that importing never holds the file
//! in memory, and never reads its classifier.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use flcnn_runtime::InputFile;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use crate::format::read_header;

/// The length of the file prefix that identifies an architecture. It covers the header of a
/// checkpoint with 2,000 tensors.
const PREFIX_LENGTH: u64 = 1 << 18;

/// An open file whose header matches its size.
pub struct Checkpoint {
    file: File,
    header: Metadata,
    data_offset: u64,
}

impl Checkpoint {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (header, file_size) = read_header(&mut InputFile::open(path)?, None)?;
        let data_offset = file_size - header.data_len() as u64;
        Ok(Self { file: File::open(path)?, header, data_offset })
    }

    pub fn list_tensor_names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// Returns the dimensions of the tensor `name`, or `None` if it does not exist.
    pub fn get_dimensions(&self, name: &str) -> Option<&[usize]> {
        self.header.info(name).map(|info| &info.shape[..])
    }

    /// Returns the dimensions and the values of the `f32` tensor `name`.
    pub fn read_tensor(&self, name: &str) -> Result<(Vec<usize>, Vec<f32>), String> {
        let info = self.header.info(name).filter(|info| info.dtype == Dtype::F32);
        let info = info.ok_or_else(|| format!("expected a tensor `{name}` of type F32"))?;
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.data_offset + start as u64))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(|error| format!("cannot read the tensor `{name}`: {error}"))?;
        let values = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        Ok((info.shape.clone(), values))
    }
}

/// Returns whether the file at `path` lists the tensor `name`, even if it is corrupt or truncated.
pub fn has_tensor(path: &Path, name: &str) -> bool {
    let key = format!("\"{name}\":{{");
    InputFile::open(path).is_ok_and(|mut file| {
        let prefix = file.read_prefix(PREFIX_LENGTH);
        prefix.is_ok_and(|prefix| memchr::memmem::find(prefix, key.as_bytes()).is_some())
    })
}
