//! Reads IDX files, the format of MNIST, uncompressed or gzipped.
//!
//! A file is two zero bytes, a type code (8 for bytes), the number of dimensions, a big-endian
//! 32-bit size for each dimension, and then the values.

use std::cmp::Ordering;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flcnn_compute::Shape;
use flcnn_image::{DataError, Picture, Preprocessing};
use flcnn_runtime::escape::escape_path;

use super::archive::{decompress_if_gzipped, validate_unpacked_size};
use super::files::get_lowercase_name;
use super::{ItemSink, Source, SourceItem, SourceMetadata, format_item_name};
use crate::dataset::validate_counts;
use crate::split_kind::SplitKind;

/// The image file and the label file of one split.
struct SplitFiles {
    split_kind: SplitKind,
    images_path: PathBuf,
    labels_path: PathBuf,
    shape: Shape,
    labels: Vec<u8>,
}

/// Reads the IDX files among `files`, which are in one directory. Returns `None` if there is none.
/// Each class is named by its index.
pub fn read_source(files: &[PathBuf]) -> Result<Option<Source>, DataError> {
    let mut splits = Vec::from_iter(SplitFiles::find(files, SplitKind::Train, &["train"])?);
    splits.extend(SplitFiles::find(files, SplitKind::Test, &["t10k", "test"])?);
    let Some(&SplitFiles { shape, .. }) = splits.first() else { return Ok(None) };
    if let Some(test) = splits.iter().find(|split| split.shape != shape) {
        let reason = format!("the images are {}, but the training images are {shape}", test.shape);
        return Err(DataError::file(&test.images_path, reason));
    }
    let max_label = splits.iter().flat_map(|split| &split.labels).copied().max().unwrap_or(0);
    let paths = splits.iter().flat_map(|split| [&split.images_path, &split.labels_path]);
    Ok(Some(Source {
        metadata: SourceMetadata {
            layout: "IDX files".into(),
            classes: Some((0..=max_label).map(|label| label.to_string()).collect()),
            has_numeric_labels: true,
            ..SourceMetadata::default()
        },
        files: paths.cloned().collect(),
        item_count: splits.iter().map(|split| split.labels.len()).sum(),
        array_shape: Some(shape),
        has_image_files: false,
        has_columns: false,
        read_items: Box::new(move |sink| {
            splits.iter().try_for_each(|split| split.read_items(sink))
        }),
    }))
}

impl SplitFiles {
    fn find(
        files: &[PathBuf],
        split_kind: SplitKind,
        split_names: &[&str],
    ) -> Result<Option<Self>, DataError> {
        let images_path = find_file(files, split_names, "images-idx3-ubyte")?;
        let labels_path = find_file(files, split_names, "labels-idx1-ubyte")?;
        let (images_path, labels_path) = match (images_path, labels_path) {
            (Some(images_path), Some(labels_path)) => (images_path, labels_path),
            (Some(path), None) => return Err(DataError::file(&path, "its labels file is missing")),
            (None, Some(path)) => {
                return Err(DataError::file(&path, "the matching images file is missing"));
            }
            (None, None) => return Ok(None),
        };
        let ([image_count, height, width], _) = open_array(&images_path)?;
        let ([label_count], label_reader) = open_array(&labels_path)?;
        let shape = Shape::new(height, width, 1);
        let create_error = |reason: String| DataError::file(&images_path, reason);
        validate_counts(image_count, 0).map_err(create_error)?;
        Preprocessing::new(shape).validate().map_err(create_error)?;
        validate_unpacked_size(&images_path, (image_count * shape.value_count()) as u64)
            .map_err(|error| create_error(error.to_string()))?;
        if image_count != label_count {
            return Err(create_error(format!(
                "{image_count} images, but {} has {label_count} labels",
                escape_path(&labels_path)
            )));
        }
        let labels = read_remaining_values(label_reader, label_count)
            .map_err(|error| DataError::from_read_error(&labels_path, error))?;
        Ok(Some(Self { split_kind, images_path, labels_path, shape, labels }))
    }

    fn read_items(&self, sink: &mut ItemSink) -> Result<(), DataError> {
        let convert_error = |error| DataError::from_read_error(&self.images_path, error);
        let (_, mut reader) = open_array::<3>(&self.images_path)?;
        for (index, label) in self.labels.iter().enumerate() {
            let mut pixels = vec![0; self.shape.value_count()];
            reader.read_exact(&mut pixels).map_err(convert_error)?;
            sink(SourceItem {
                name: format_item_name(&self.images_path, index),
                split_kind: self.split_kind,
                class: label.to_string(),
                content: Picture::from_u8(self.shape, pixels)?.into_source(),
            })?;
        }
        read_remaining_values(reader, 0).map(drop).map_err(convert_error)
    }
}

/// Returns the file whose name ends in one of `split_names` and `suffix`. An uncompressed file
/// takes precedence over its gzipped copy.
fn find_file(
    files: &[PathBuf],
    split_names: &[&str],
    suffix: &str,
) -> Result<Option<PathBuf>, DataError> {
    let normalize_name =
        |path: &Path| get_lowercase_name(path).trim_end_matches(".gz").replace(['.', '_'], "-");
    let mut matches = files.iter().filter(|file| {
        split_names.iter().any(|split| normalize_name(file).ends_with(&format!("{split}-{suffix}")))
    });
    let Some(first) = matches.next() else { return Ok(None) };
    if let Some(other) = matches.find(|other| normalize_name(other) != normalize_name(first)) {
        let other = escape_path(other);
        let reason = format!("{other} is the same split; put each dataset in a separate directory");
        return Err(DataError::file(first, reason));
    }
    Ok(Some(first.clone()))
}

/// The dimensions of a byte array, and a reader that is positioned at its values.
type OpenArray<const RANK: usize> = ([usize; RANK], Box<dyn Read>);

fn open_array<const RANK: usize>(path: &Path) -> Result<OpenArray<RANK>, DataError> {
    let array = File::open(path).and_then(|file| read_header(BufReader::new(file)));
    array.map_err(|error| DataError::from_read_error(path, error))
}

pub fn read_header<const RANK: usize>(file: impl BufRead + 'static) -> io::Result<OpenArray<RANK>> {
    let mut reader = BufReader::with_capacity(1 << 16, decompress_if_gzipped(file)?);
    let mut word = [0; 4];
    reader.read_exact(&mut word)?;
    if word != [0, 0, 8, RANK as u8] {
        return Err(io::Error::other(format!("not a {RANK}-dimensional IDX array of bytes")));
    }
    let mut dimensions = [0; RANK];
    for dimension in &mut dimensions {
        reader.read_exact(&mut word)?;
        *dimension = u32::from_be_bytes(word) as usize;
    }
    if dimensions.contains(&0) {
        return Err(io::Error::other("the array is empty"));
    }
    Ok((dimensions, Box::new(reader)))
}

/// Reads the last `count` values. Requesting one more reaches the end of a gzip stream, where its
/// checksum is verified.
pub fn read_remaining_values(reader: impl Read, count: usize) -> io::Result<Vec<u8>> {
    let mut values = Vec::new();
    match reader.take(count as u64 + 1).read_to_end(&mut values)?.cmp(&count) {
        Ordering::Less => Err(io::ErrorKind::UnexpectedEof.into()),
        Ordering::Greater => Err(io::Error::other("the file is longer than its header declares")),
        Ordering::Equal => Ok(values),
    }
}
