//! Reads image datasets in the Hugging Face format: Parquet files, named after their splits, with a
//! column of `{bytes, path}` and a column of labels. The metadata names the classes.

mod columns;
mod label_table;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use flcnn_image::{DataError, ImageSource, TRUNCATED_MESSAGE, catch_decoder_panic};
use flcnn_runtime::escape::escape_name;
use parquet::basic::Type as PhysicalType;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::files::{find_split_in_name, format_relative_path, parse_split_name};
use super::headers::is_label_header;
use super::{ItemSink, Source, SourceItem, SourceMetadata, UNKNOWN_SPLIT_NOTE};
use crate::dataset::{validate_classes, validate_counts};
use crate::split_kind::SplitKind;
use columns::{select_image_column, select_label_column, validate_label_column};
pub use label_table::{is_label_table, read_label_table};

/// The read-ahead of the `parquet` crate. Each row may contain a whole photo.
const ROWS_PER_BATCH: usize = 16;

const MISSING_LABEL: &str = "the row has no label";
const MISSING_BYTES: &str =
    "the row contains only the image's path; save the dataset with its images embedded";

struct Shard {
    path: PathBuf,
    /// The path relative to the dataset's root.
    name: String,
    split_kind: SplitKind,
    row_count: usize,
    /// The image column, then the label column.
    projection: Type,
    classes: Option<Vec<String>>,
}

/// `label_column` names the label column. If it is `None`, the column is detected.
pub fn read_source(
    root: &Path,
    files: &[PathBuf],
    label_column: Option<&str>,
) -> Result<Source, DataError> {
    let mut notes = Vec::new();
    let mut shards = Vec::<Shard>::new();
    for (split_kind, path) in assign_splits(root, files, &mut notes)? {
        // The first shard selects the label column for all.
        let label_name = shards.first().map(Shard::get_label_name).or(label_column);
        let name = format_relative_path(root, path);
        let is_train = split_kind == SplitKind::Train;
        match run_guarded(path, || Shard::open(path, name.clone(), split_kind, label_name))? {
            Some(shard) if is_train || !run_guarded(path, || shard.is_unlabelled())? => {
                shards.push(shard);
            }
            None if is_train => {
                let label_name = label_name.unwrap_or_default();
                let reason = format!("the file lacks the label column `{label_name}`");
                return Err(DataError::file(path, reason));
            }
            _ => notes.push(format!("{name} has no labels, and was skipped")),
        }
    }
    let first = shards.first().ok_or_else(|| DataError::file(root, "no labelled images"))?;
    run_guarded(&first.path, || first.reject_unique_labels())?;
    let label_type = first.projection.get_fields()[1].get_physical_type();
    Ok(Source {
        metadata: SourceMetadata {
            layout: format!("Parquet, by column `{}`", first.get_label_name()),
            classes: first.classes.clone(),
            has_numeric_labels: matches!(label_type, PhysicalType::INT32 | PhysicalType::INT64),
            notes,
            ..SourceMetadata::default()
        },
        files: files.into(),
        item_count: shards.iter().map(|shard| shard.row_count).sum(),
        array_shape: None,
        has_image_files: false,
        has_columns: true,
        read_items: Box::new(move |sink| {
            shards.iter().try_for_each(|shard| shard.read_items(sink))
        }),
    })
}

/// Returns the `files` that belong to a split, sorted by split. Each other file adds a note.
fn assign_splits<'a>(
    root: &Path,
    files: &'a [PathBuf],
    notes: &mut Vec<String>,
) -> Result<Vec<(SplitKind, &'a Path)>, DataError> {
    let infer_split = |path: &Path| find_split_in_name(path).or(parse_split_name(path.parent()?));
    let has_splits = files.iter().any(|path| infer_split(path).is_some());
    let mut split_files = Vec::new();
    let mut locations = HashMap::new();
    for path in files {
        let Some(kind) = infer_split(path).or((!has_splits).then_some(SplitKind::Train)) else {
            notes.push(format!("{} {UNKNOWN_SPLIT_NOTE}", format_relative_path(root, path)));
            continue;
        };
        // Sibling directories such as `test` and `eval` belong to one dataset.
        let is_in_split_directory = path.parent().and_then(parse_split_name).is_some();
        let depth = 1 + usize::from(is_in_split_directory);
        let location = (depth, path.ancestors().nth(depth));
        if *locations.entry(kind).or_insert(location) != location {
            let reason = "the directory contains several datasets; pass the directory of one";
            return Err(DataError::file(root, reason));
        }
        split_files.push((kind, path.as_path()));
    }
    split_files.sort_by_key(|&(kind, _)| kind);
    Ok(split_files)
}

/// Runs `read`, and converts its error or panic to an error about the file at `path`.
fn run_guarded<T>(
    path: &Path,
    read: impl FnOnce() -> Result<T, ParquetError>,
) -> Result<T, DataError> {
    match catch_decoder_panic(read) {
        Some(Err(ParquetError::General(reason))) => Err(DataError::file(path, reason)),
        Some(result) => result.map_err(|error| DataError::file(path, error)),
        None => Err(DataError::file(path, "the file is corrupt")),
    }
}

impl Shard {
    /// Selects the label column, unless `label_name` gives it. Returns `None` if that column is
    /// absent.
    fn open(
        path: &Path,
        name: String,
        split_kind: SplitKind,
        label_name: Option<&str>,
    ) -> Result<Option<Self>, ParquetError> {
        let reader = SerializedFileReader::new(File::open(path)?)?;
        let metadata = reader.metadata().file_metadata();
        let pairs = metadata.key_value_metadata().into_iter().flatten();
        let json =
            pairs.filter(|pair| pair.key == "huggingface").find_map(|pair| pair.value.as_ref());
        let info: Value = json.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let features = &info["info"]["features"];
        let row_count = metadata.num_rows() as usize;
        validate_counts(row_count, 0).map_err(ParquetError::General)?;

        let schema = metadata.schema();
        let columns = schema.get_fields();
        let image_column = select_image_column(columns).map_err(ParquetError::General)?;
        let candidates =
            Vec::from_iter(columns.iter().filter(|column| column.name() != image_column.name()));
        let label_column = match label_name {
            Some(expected) => candidates.into_iter().find(|column| column.name() == expected),
            None => {
                Some(select_label_column(&candidates, features).map_err(ParquetError::General)?)
            }
        };
        let Some(label_column) = label_column else { return Ok(None) };
        validate_label_column(label_column).map_err(ParquetError::General)?;
        let classes: Option<Vec<String>> =
            serde_json::from_value(features[label_column.name()]["names"].clone()).ok();
        validate_classes(classes.as_deref().unwrap_or_default()).map_err(ParquetError::General)?;
        let fields = vec![image_column.clone(), label_column.clone()];
        let projection = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
        Ok(Some(Self { path: path.into(), name, split_kind, row_count, projection, classes }))
    }

    fn get_label_name(&self) -> &str {
        self.projection.get_fields()[1].name()
    }

    fn read_rows(
        &self,
        projection: Type,
    ) -> Result<impl Iterator<Item = Result<Row, ParquetError>> + use<>, ParquetError> {
        let reader = SerializedFileReader::new(File::open(&self.path)?)?;
        Ok(reader.into_iter().project(Some(projection))?.with_batch_size(ROWS_PER_BATCH))
    }

    /// Returns the class of each row, or `None` for a row that has none.
    fn read_labels(
        &self,
    ) -> Result<impl Iterator<Item = Result<Option<String>, ParquetError>>, ParquetError> {
        let fields = self.projection.get_fields()[1..].to_vec();
        let projection =
            Type::group_type_builder(self.projection.name()).with_fields(fields).build()?;
        let get_class = |row: Row| self.resolve_class(row.get_column_iter().next()?.1).ok();
        Ok(self.read_rows(projection)?.map(move |row| row.map(get_class)))
    }

    /// A test split whose labels are withheld has −1 in every row.
    fn is_unlabelled(&self) -> Result<bool, ParquetError> {
        Ok(self.read_labels()?.find_map(Result::transpose).transpose()?.is_none())
    }

    /// Fails if the label column is not declared as one, and no value in it repeats. Such a column
    /// contains IDs or captions.
    fn reject_unique_labels(&self) -> Result<(), ParquetError> {
        let label_name = self.get_label_name();
        if self.classes.is_some() || is_label_header(label_name) {
            return Ok(());
        }
        let mut labels = HashSet::new();
        for label in self.read_labels()?.filter_map(Result::transpose) {
            if !labels.insert(label?) {
                return Ok(());
            }
        }
        Err(ParquetError::General(format!(
            "the file has no column of labels: no value of `{label_name}` repeats; if it contains \
             classes, name it `label`"
        )))
    }

    /// Returns the class name for `label`, or the reason why it has none.
    fn resolve_class(&self, label: &Field) -> Result<String, String> {
        let text = match label {
            Field::Str(name) if !name.is_empty() => return Ok(name.clone()),
            Field::Bytes(name) if !name.is_empty() => return Ok(escape_name(name.data())),
            Field::Null | Field::Str(_) | Field::Bytes(_) => return Err(MISSING_LABEL.into()),
            other => other.to_string(),
        };
        // Hugging Face writes -1 for a missing label, and pandas writes NaN.
        if text.parse().is_ok_and(|number: f64| number == -1.0 || number.is_nan()) {
            return Err(MISSING_LABEL.into());
        }
        let Some(classes) = &self.classes else { return Ok(text) };
        let class = text.parse().ok().and_then(|index: usize| classes.get(index).cloned());
        class.ok_or_else(|| format!("label {text} is out of range for {} classes", classes.len()))
    }

    fn read_items(&self, sink: &mut ItemSink) -> Result<(), DataError> {
        let mut rows = run_guarded(&self.path, || self.read_rows(self.projection.clone()))?;
        for index in 0..self.row_count {
            let row = run_guarded(&self.path, || rows.next().transpose())?;
            let row = row.ok_or_else(|| DataError::file(&self.path, TRUNCATED_MESSAGE))?;
            let mut content = ImageSource::Missing(MISSING_BYTES.into());
            let mut class = Err(String::new());
            for (_, field) in row.get_column_iter() {
                let Field::Group(image) = field else {
                    class = self.resolve_class(field);
                    continue;
                };
                if let Some((_, Field::Bytes(bytes))) =
                    image.get_column_iter().find(|(key, _)| *key == "bytes")
                {
                    content = ImageSource::Encoded(bytes.data().into());
                }
            }
            let (class, content) = match class {
                Ok(class) => (class, content),
                Err(reason) => (String::new(), ImageSource::Missing(reason)),
            };
            let name = format!("{}#{index}", self.name);
            sink(SourceItem { name, split_kind: self.split_kind, class, content })?;
        }
        Ok(())
    }
}
