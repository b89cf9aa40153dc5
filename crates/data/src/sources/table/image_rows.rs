//! Reads a table on its own, without deciding whether it labels a dataset.

use std::path::{Path, PathBuf};

use flcnn_runtime::escape::unescape_path;

use super::Table;
use super::layout::CsvLayout;
use super::lookup::ImageLookup;
use super::rows::{Row, list_delimiters, normalize_integer, parse_rows};
use super::text::TableText;
use crate::sources::files::{
    DirectoryListing, IMAGE_EXTENSIONS, find_split_in_name, has_extension,
};
use crate::sources::headers::{HeaderKind, classify_header, is_label_header};

/// Returns the data rows of a table of paths and labels, each with these two cells first.
pub fn read_two_column_table(path: &Path) -> Result<Vec<Row>, String> {
    let mut all_rows = Vec::new();
    for (_, text) in TableText::read(path)? {
        // Spaces occur within paths and class names.
        let delimiters = list_delimiters(&text).iter().filter(|&&delimiter| delimiter != b' ');
        let count_pairs = |rows: &Vec<Row>| rows.iter().filter(|row| row.cells.len() > 1).count();
        let parses = delimiters.map(|&delimiter| Vec::from_iter(parse_rows(&text, delimiter)));
        let mut rows = parses.rev().max_by_key(count_pairs).unwrap_or_default();
        // Parsing drops the empty label of an exclusion, and so hides a truncated row.
        if let TableText::Delimited { bytes, .. } = &text {
            let lines = Vec::from_iter(bytes.split(|&byte| byte == b'\n'));
            let has_delimiter = |row: &&Row| {
                lines
                    .get(row.line_number - 1)
                    .is_none_or(|line| line.iter().any(|byte| b",;\t|".contains(byte)))
            };
            if let Some(row) =
                rows.iter().filter(|row| row.cells.len() == 1).find(|row| !has_delimiter(row))
            {
                return Err(format!(
                    "row {}: expected `path,label`, or `path,` to exclude the image",
                    row.line_number
                ));
            }
        }
        let columns = rows.first().and_then(|header| {
            let is_path_header = |cell: &String| {
                classify_header(cell) == HeaderKind::Image && !cell.contains(['.', '#'])
            };
            let path_column = header.cells.iter().position(is_path_header)?;
            Some([path_column, header.cells.iter().position(|cell| is_label_header(cell))?])
        });
        if let Some(columns) = columns {
            rows.remove(0);
            for row in &mut rows {
                row.cells = columns.map(|column| row.cell(column).to_owned()).into();
            }
        }
        all_rows.extend(rows);
    }
    Ok(all_rows)
}

/// Returns the image file of each row of the table or the list at `path`, in order. For a row
/// without a matching file, the result has the path that the row specifies. It is empty if no row
/// matches.
pub fn list_table_images(path: &Path) -> Result<Vec<PathBuf>, String> {
    let directory = path.parent().filter(|parent| *parent != Path::new(""));
    let root = directory.unwrap_or(Path::new("."));
    let listing = DirectoryListing::scan(root);
    let lookup = &ImageLookup::new(root, &listing);
    let mut images = Vec::new();
    for (_, text) in TableText::read(path)? {
        let split_kind = find_split_in_name(path);
        let table = Table {
            path: root.join(path.file_name().unwrap_or_default()),
            text,
            split_kind,
            lookup,
        };
        let layout = CsvLayout::detect(&table)?;
        let delimiter = layout.as_ref().map_or(b'\n', |layout| layout.delimiter);
        for (index, row) in parse_rows(&table.text, delimiter).enumerate() {
            let cell = match &layout {
                Some(layout) if layout.is_data_row(&row) => row.cell(layout.image_column),
                Some(_) => continue,
                None => row.cell(0).trim_matches('"'),
            };
            let is_header = layout.is_none()
                && index == 0
                && !has_extension(Path::new(cell), &IMAGE_EXTENSIONS);
            match &table.find_images(&normalize_integer(cell), None)[..] {
                [] if is_header => {}
                [] => images.push(root.join(unescape_path(cell))),
                [image] => images.push(image.clone()),
                _ => {
                    return Err(format!(
                        "row {}: `{cell}` matches several images",
                        row.line_number
                    ));
                }
            }
        }
    }
    if !images.iter().any(|image| image.is_file()) {
        images.clear();
    }
    Ok(images)
}
