//! Tests of the dataset readers, on files that each test creates.

mod archives;
mod arrays;
mod bands;
mod cache;
mod file_builders;
mod hold_out;
mod images;
mod integrity;
mod layouts;
#[cfg(target_os = "linux")]
mod name_encodings;
mod orientation;
#[cfg(feature = "parquet")]
mod parquet_files;
mod published_layouts;
mod split_names;
mod tables;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use file_builders::*;
use flate2::{Compression, write::GzEncoder};
use flcnn_compute::Shape;
use flcnn_data::*;
use flcnn_image::{DataError, Preprocessing, Sizing};
use image::{DynamicImage, GrayImage, ImageFormat, Luma, RgbImage, Rgba, RgbaImage};
use tempfile::TempDir;

/// A temporary directory. Its methods take paths relative to its root.
struct TestDirectory(TempDir);

impl TestDirectory {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// Creates an 8×8 PNG of a distinct colour at each of the whitespace-separated `image_paths`.
    fn with_images(image_paths: &str) -> Self {
        let directory = Self::new();
        for (path, blue) in image_paths.split_whitespace().zip(0..) {
            directory.write(path, build_png(8, 8, [200, 100, blue]));
        }
        directory
    }

    fn root(&self) -> &Path {
        self.0.path()
    }

    fn join(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root().join(path)
    }

    /// Writes a file, creating its parent directories, and returns its absolute path.
    fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    #[track_caller]
    fn open_dataset(&self) -> Dataset {
        open_path(self.root()).unwrap()
    }

    #[track_caller]
    fn assert_open_fails(&self, expected_message: &str) {
        assert_contains(open_path(self.root()).unwrap_err(), expected_message);
    }
}

#[track_caller]
fn assert_contains(text: impl ToString, expected: &str) {
    let text = text.to_string();
    assert!(text.contains(expected), "expected {expected:?} in {text:?}");
}

/// Reads the dataset at `path` through an empty temporary cache.
fn open_with_sizing(path: &Path, sizing: Sizing) -> Result<Dataset, DataError> {
    let reading = Reading { cache: Some(Cache::temporary()?), ..Reading::default() };
    Dataset::read(path, &sizing, &reading)
}

fn open_path(path: &Path) -> Result<Dataset, DataError> {
    open_with_sizing(path, Sizing::Auto)
}

/// Writes `bytes` to a temporary file called `file_name`, and opens the file as a dataset.
fn open_bytes(file_name: &str, bytes: &[u8]) -> Result<Dataset, DataError> {
    open_path(&TestDirectory::new().write(file_name, bytes))
}

/// Decodes `bytes` to pixels of `shape`. The file is called `x.jpg`, whatever its format.
fn decode_image(bytes: &[u8], shape: Shape) -> Result<Vec<u8>, String> {
    let directory = TestDirectory::new();
    let path = directory.write("x.jpg", bytes);
    Preprocessing::new(shape).read(&path).map_err(|error| error.to_string())
}

fn get_pixels(split: &Split, example_index: usize) -> &[u8] {
    split.image(split.members()[example_index])
}

fn get_class_name(data: &Dataset, example: Example) -> &str {
    &data.classes[example.label as usize]
}

fn list_labels(split: &Split) -> Vec<u32> {
    split.members().iter().map(|example| example.label).collect()
}

/// Returns `PATH: REASON` for each skipped file.
fn list_skipped_files(data: &Dataset) -> Vec<String> {
    data.skipped.iter().map(|file| format!("{}: {}", file.path, file.reason)).collect()
}

/// Returns the split, class name and pixel fingerprint of each example, which determine training.
fn describe_examples(data: &Dataset) -> Vec<(SplitKind, String, u64)> {
    let describe_example = |(kind, example)| {
        (kind, get_class_name(data, example).to_owned(), data.train.fingerprint(example))
    };
    data.examples().map(describe_example).collect()
}

fn build_gray_png(brightness: u8) -> Vec<u8> {
    build_png(8, 8, [brightness; 3])
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Returns the offset of the first occurrence of `pattern` in `bytes`.
fn find_offset(bytes: &[u8], pattern: &[u8]) -> usize {
    bytes.windows(pattern.len()).position(|window| window == pattern).unwrap()
}
