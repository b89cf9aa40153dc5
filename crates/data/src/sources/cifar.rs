//! Reads the binary versions of CIFAR-10 and CIFAR-100.
//!
//! A batch file is a sequence of records: a label byte, then the red, green and blue planes of one
//! image. CIFAR-100 has a coarse label before that byte.

use std::fs::{self, File};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use flcnn_compute::Shape;
use flcnn_image::{DataError, Picture};
use flcnn_runtime::InputFile;

use super::files::get_lowercase_name;
use super::{ItemSink, Source, SourceItem, SourceMetadata, format_item_name};
use crate::dataset::validate_classes;
use crate::split_kind::SplitKind;

const SHAPE: Shape = Shape::new(32, 32, 3);
const CIFAR10_CLASSES: [&str; 10] =
    ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"];
const MAX_CLASS_FILE_BYTES: u64 = 1 << 20;

struct BatchFile {
    path: PathBuf,
    split_kind: SplitKind,
    /// The number of bytes before the pixels of a record. The last is the label.
    label_bytes: usize,
    record_count: usize,
}

/// Reads the batch files among `files`, which are in one directory. Returns `None` if there is
/// none.
pub fn read_source(files: &[PathBuf]) -> Result<Option<Source>, DataError> {
    let find_file = |name: &str| files.iter().find(|file| get_lowercase_name(file) == name);
    // Unpickling can run arbitrary code.
    let python_file = find_file("data_batch_1").or(find_file("meta").and(find_file("train")));
    if let Some(path) = python_file {
        let reason = "this is the Python version of CIFAR, whose pickles are not read; download the \
            binary version (cifar-10-binary.tar.gz or cifar-100-binary.tar.gz), or pass the name \
            cifar10 or cifar100";
        return Err(DataError::file(path, reason));
    }
    let cifar100_class_file = find_file("fine_label_names.txt");
    let mut batches = Vec::new();
    for path in files {
        let name = get_lowercase_name(path);
        let number = name.strip_prefix("data_batch_").and_then(|name| name.strip_suffix(".bin"));
        let (split_kind, label_bytes) = match name.as_str() {
            _ if number.is_some_and(|text| text.parse::<u32>().is_ok()) => (SplitKind::Train, 1),
            "test_batch.bin" => (SplitKind::Test, 1),
            "train.bin" => (SplitKind::Train, 2),
            "test.bin" => (SplitKind::Test, 2),
            _ => continue,
        };
        let size = fs::metadata(path).map_err(|error| DataError::file(path, error))?.len() as usize;
        let record_size = label_bytes + SHAPE.value_count();
        if size > 0 && size.is_multiple_of(record_size) {
            let record_count = size / record_size;
            batches.push(BatchFile { path: path.clone(), split_kind, label_bytes, record_count });
        } else if label_bytes == 1 || cifar100_class_file.is_some() {
            let reason = format!(
                "truncated: expected whole records of {record_size} bytes, found {size} bytes"
            );
            return Err(DataError::file(path, reason));
        }
    }
    batches.sort_by_key(|batch| batch.split_kind);
    let Some(first) = batches.first() else { return Ok(None) };
    if batches.iter().any(|batch| batch.label_bytes != first.label_bytes) {
        let reason = "put CIFAR-10 and CIFAR-100 in separate directories";
        return Err(DataError::file(&first.path, reason));
    }
    let is_cifar10 = first.label_bytes == 1;
    let class_file = if is_cifar10 { find_file("batches.meta.txt") } else { cifar100_class_file };
    let classes = match class_file {
        Some(path) => read_class_names(path).map_err(|reason| DataError::file(path, reason))?,
        None if is_cifar10 => CIFAR10_CLASSES.map(String::from).to_vec(),
        None => (0..100).map(|label| label.to_string()).collect(),
    };
    Ok(Some(Source {
        metadata: SourceMetadata {
            layout: if is_cifar10 { "CIFAR-10 batches" } else { "CIFAR-100 batches" }.into(),
            classes: Some(classes.clone()),
            has_numeric_labels: true,
            ..SourceMetadata::default()
        },
        files: batches.iter().map(|batch| batch.path.clone()).collect(),
        item_count: batches.iter().map(|batch| batch.record_count).sum(),
        array_shape: Some(SHAPE),
        has_image_files: false,
        has_columns: false,
        read_items: Box::new(move |sink| {
            batches.iter().try_for_each(|batch| batch.read_items(&classes, sink))
        }),
    }))
}

fn read_class_names(path: &Path) -> Result<Vec<String>, String> {
    let bytes = InputFile::open(path).and_then(|file| file.read_all(MAX_CLASS_FILE_BYTES));
    let bytes = bytes.map_err(|error| error.to_string())?;
    let text = str::from_utf8(&bytes).map_err(|error| error.to_string())?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let classes: Vec<_> = lines.filter(|line| !line.is_empty()).map(String::from).collect();
    if classes.is_empty() {
        return Err("the file names no classes".into());
    }
    validate_classes(&classes)?;
    Ok(classes)
}

impl BatchFile {
    fn read_items(&self, classes: &[String], sink: &mut ItemSink) -> Result<(), DataError> {
        let convert_error = |error| DataError::from_read_error(&self.path, error);
        let file = File::open(&self.path).map_err(convert_error)?;
        let mut reader = BufReader::with_capacity(1 << 18, file);
        let mut record = vec![0; self.label_bytes + SHAPE.value_count()];
        for index in 0..self.record_count {
            reader.read_exact(&mut record).map_err(convert_error)?;
            let label = record[self.label_bytes - 1];
            let Some(class) = classes.get(usize::from(label)) else {
                let reason = format!(
                    "image {index} has label {label}, but there are {} classes",
                    classes.len()
                );
                return Err(DataError::file(&self.path, reason));
            };
            let planes = &record[self.label_bytes..];
            let get_rgb =
                |pixel| [0, 1, 2].map(|plane| planes[plane * SHAPE.pixel_count() + pixel]);
            let pixels = Vec::from_iter((0..SHAPE.pixel_count()).map(get_rgb)).into_flattened();
            sink(SourceItem {
                name: format_item_name(&self.path, index),
                split_kind: self.split_kind,
                class: class.clone(),
                content: Picture::from_u8(SHAPE, pixels)?.into_source(),
            })?;
        }
        Ok(())
    }
}
