//! Writes one row of values for each prediction to a NumPy file.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use anyhow::{Context, Result};
use npyz::{NpyWriter, WriteOptions, WriterBuilder};
use tempfile::TempPath;

/// Writes a NumPy array to a temporary file, which is renamed to `path` when it is complete.
pub struct ArrayWriter<'a> {
    path: &'a Path,
    temporary_path: TempPath,
    writer: NpyWriter<f32, BufWriter<File>>,
}

impl<'a> ArrayWriter<'a> {
    pub fn create(path: &'a Path, row_length: usize) -> Result<Self> {
        let create_writer = || {
            let (file, temporary_path) = flcnn::create_partial_file(path)?.into_parts();
            let options = WriteOptions::new().default_dtype().writer(BufWriter::new(file));
            io::Result::Ok(Self {
                path,
                temporary_path,
                writer: options.begin_2d(row_length as u64)?,
            })
        };
        create_writer().with_context(|| path.display().to_string())
    }

    pub fn write_row(&mut self, row: &[f32]) -> Result<()> {
        self.writer.extend(row.iter().copied()).with_context(|| self.path.display().to_string())
    }

    pub fn finish(self) -> Result<()> {
        let result =
            self.writer.finish().and_then(|()| Ok(self.temporary_path.persist(self.path)?));
        result.with_context(|| self.path.display().to_string())
    }
}
