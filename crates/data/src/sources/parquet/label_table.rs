//! Reads Parquet files that name image files instead of containing them, such as `metadata.parquet`.

use std::fs::File;
use std::path::Path;

use flcnn_image::catch_decoder_panic;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::columns::list_image_columns;
use crate::dataset::validate_counts;

/// Returns whether `path` is a readable Parquet file without a column of embedded images.
pub fn is_label_table(path: &Path) -> bool {
    let read_schema = || {
        let reader = SerializedFileReader::new(File::open(path).ok()?).ok()?;
        Some(list_image_columns(reader.metadata().file_metadata().schema().get_fields()).is_empty())
    };
    catch_decoder_panic(read_schema).flatten().unwrap_or(false)
}

/// Returns a header and the rows as text, or no rows if the file contains images.
pub fn read_label_table(path: &Path) -> Result<Vec<Vec<String>>, String> {
    let read_rows = || {
        let reader = SerializedFileReader::new(File::open(path)?)?;
        let metadata = reader.metadata().file_metadata();
        let columns = metadata.schema().get_fields();
        if !list_image_columns(columns).is_empty() {
            return Ok(Vec::new());
        }
        validate_counts(metadata.num_rows() as usize, 0).map_err(ParquetError::General)?;
        let header = columns.iter().map(|column| column.name().to_owned()).collect();
        let rows = reader
            .get_row_iter(None)?
            .map(|row| Ok(row?.get_column_iter().map(|(_, field)| format_field(field)).collect()));
        [Ok(header)].into_iter().chain(rows).collect::<Result<_, ParquetError>>()
    };
    catch_decoder_panic(read_rows).ok_or("the file is corrupt")?.map_err(|error| error.to_string())
}

fn format_field(field: &Field) -> String {
    match field {
        Field::Null | Field::Group(_) | Field::MapInternal(_) => String::new(),
        Field::Str(text) => text.clone(),
        Field::Bytes(bytes) => flcnn_runtime::escape::escape_name(bytes.data()),
        Field::Float(number) => number.to_string(),
        Field::Double(number) => number.to_string(),
        // A label with a line break is rejected as having several values.
        Field::ListInternal(list) => {
            Vec::from_iter(list.elements().iter().map(format_field)).join("\n")
        }
        other => other.to_string(),
    }
}
