//! Reads CSV files whose rows contain a label and a square image: one column for each value, as for
//! MNIST, or one cell of space-separated values, as for FER2013.

use std::collections::HashSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use csv::StringRecord;
use flcnn_compute::Shape;
use flcnn_image::{DataError, NominalRange, Picture, Preprocessing};
use flcnn_runtime::{DataOption, Resolution};

use super::files::{escape_file_name, find_split_in_name, has_extension};
use super::headers::{find_label_column, find_named_column, is_split_header};
use super::table::normalize_integer;
use super::{ItemSink, Source, SourceItem, SourceMetadata, format_item_name};
use crate::dataset::validate_counts;
use crate::split_kind::SplitKind;

/// An image has at least 8×8 values.
const MIN_VALUE_COUNT: usize = 64;
const SAMPLE_ROW_COUNT: usize = 200;

struct PixelTable {
    path: PathBuf,
    delimiter: u8,
    has_header: bool,
    pixel_columns: Range<usize>,
    /// `None` for an unlabelled test set.
    label_column: Option<usize>,
    split_column: Option<usize>,
    shape: Shape,
    is_channels_first: bool,
}

/// Reads the tables of pixels among `files`. Returns `None` if there is none.
pub fn read_source(
    files: &[PathBuf],
    label_column: Option<&str>,
) -> Result<Option<Source>, DataError> {
    let mut tables = Vec::new();
    let mut notes = Vec::new();
    for path in files.iter().filter(|path| has_extension(path, &["csv"])) {
        match PixelTable::detect(path, label_column)? {
            Some(table) if table.label_column.is_some() => tables.push(table),
            Some(_) => {
                notes.push(format!("{} has no labels, and was skipped", escape_file_name(path)))
            }
            None => {}
        }
    }
    tables.sort_by_key(|table| find_split_in_name(&table.path));
    let Some(first) = tables.first() else { return Ok(None) };
    if let [_, second, ..] = &tables[..]
        && find_split_in_name(&first.path).is_none()
    {
        let reason = format!(
            "{} contains images too; pass one of the files as the dataset",
            escape_file_name(&first.path)
        );
        return Err(DataError::file(&second.path, reason));
    }
    let mut item_count = 0;
    for table in &tables {
        table.for_each_row(|_| {
            item_count += 1;
            validate_counts(item_count, 0).map_err(|reason| DataError::file(&table.path, reason))
        })?;
    }
    let metadata = SourceMetadata {
        layout: "CSV of pixels".into(),
        has_numeric_labels: true,
        notes,
        ..SourceMetadata::default()
    };
    Ok(Some(Source {
        metadata,
        files: tables.iter().map(|table| table.path.clone()).collect(),
        item_count,
        array_shape: Some(first.shape),
        has_image_files: false,
        has_columns: true,
        read_items: Box::new(move |sink| read_tables(&tables, sink)),
    }))
}

fn read_tables(tables: &[PixelTable], sink: &mut ItemSink) -> Result<(), DataError> {
    let [mut min, mut max] = [0.0_f32; 2];
    let mut are_integers = true;
    for table in tables {
        table.for_each_row(|row| {
            for value in table.parse_pixels(row)? {
                [min, max] = [min.min(value), max.max(value)];
                are_integers &= value.fract() == 0.0;
            }
            Ok(())
        })?;
    }
    let range = NominalRange::infer(min.into(), max.into());
    for table in tables {
        let mut index = 0;
        table.for_each_row(|row| {
            let values = table.parse_pixels(row)?;
            let picture = if are_integers && range == NominalRange::UpTo(255.0) {
                Picture::from_u8_bands(
                    table.shape,
                    values.iter().map(|&value| value as u8).collect(),
                )
            } else {
                Picture::from_f32_bands(table.shape, values, range)
            };
            let split_kind = match table.split_column.map(|column| &row[column]) {
                None => find_split_in_name(&table.path).unwrap_or(SplitKind::Train),
                Some(cell) => SplitKind::find_in_name(cell).ok_or_else(|| {
                    table.create_row_error(
                        row,
                        &format!("its split `{cell}` is not train, val or test"),
                    )
                })?,
            };
            let class = table
                .label_column
                .map_or("".into(), |column| normalize_integer(&row[column]).into_owned());
            let name = format_item_name(&table.path, index);
            index += 1;
            sink(SourceItem { name, split_kind, class, content: picture?.into_source() })
        })?;
    }
    Ok(())
}

fn open_reader(path: &Path, delimiter: u8) -> csv::Result<csv::Reader<std::fs::File>> {
    csv::ReaderBuilder::new()
        .has_headers(false)
        .trim(csv::Trim::All)
        .delimiter(delimiter)
        .from_path(path)
}

/// Returns the shape of a square gray or RGB image with `value_count` values.
fn infer_shape(value_count: usize) -> Option<Shape> {
    let shapes = [1, 3].map(|channels| {
        Shape::new((value_count / channels).isqrt(), (value_count / channels).isqrt(), channels)
    });
    let is_valid = |shape: &Shape| {
        shape.value_count() == value_count && Preprocessing::new(*shape).validate().is_ok()
    };
    shapes.into_iter().find(is_valid).filter(|_| value_count >= MIN_VALUE_COUNT)
}

fn is_number(text: &str) -> bool {
    text.parse::<f32>().is_ok()
}

impl PixelTable {
    /// Returns `None` unless the rows of the file at `path` contain images.
    fn detect(path: &Path, label_name: Option<&str>) -> Result<Option<Self>, DataError> {
        let read_sample = |delimiter| {
            let records = open_reader(path, delimiter).ok()?.into_records().map_while(Result::ok);
            let rows = Vec::from_iter(records.take(SAMPLE_ROW_COUNT));
            (rows.len() > 1 && rows[0].len() > 1).then_some((delimiter, rows))
        };
        let Some((delimiter, rows)) = b",;\t".iter().copied().find_map(read_sample) else {
            return Ok(None);
        };
        let column_count = rows[0].len();
        let count_values = |cell: &str| cell.split(' ').take_while(|text| is_number(text)).count();
        let packed = (0..column_count)
            .find_map(|column| Some((column, infer_shape(count_values(&rows[1][column]))?)));
        let count_text =
            |row: &StringRecord| row.iter().filter(|cell| count_values(cell) == 0).count();
        // pandas names the columns of an array by their indices.
        let counts_up = rows[0].iter().zip(rows[0].iter().skip(1)).filter(|(left, right)| {
            left.parse::<u32>().ok().is_some_and(|number| Ok(number + 1) == right.parse())
        });
        let has_header = count_text(&rows[0]) > count_text(&rows[1])
            || counts_up.count() + 4 > column_count.max(MIN_VALUE_COUNT);
        let headers = Vec::from_iter((0..column_count).map(|column| {
            if has_header { rows[0][column].to_owned() } else { (column + 1).to_string() }
        }));
        let headers = Vec::from_iter(headers.iter().map(String::as_str));
        let samples = &rows[has_header.into()..];
        let split_column = headers.iter().position(|header| is_split_header(header));
        let named_column = label_name.map(|name| {
            find_named_column(&headers, name).map_err(|reason| DataError::file(path, reason))
        });
        let named_column = named_column.transpose()?;

        let (pixel_columns, shape) = match packed {
            Some((column, shape)) => (column..column + 1, shape),
            None => {
                // Up to three other columns precede or follow the values.
                let Some((other_count, shape)) = (0..=3).find_map(|count| {
                    Some((count, infer_shape(column_count.checked_sub(count)?)?))
                }) else {
                    return Ok(None);
                };
                let is_pixel_column = |column: usize| {
                    let stem = headers[column].trim_matches(|letter: char| !letter.is_alphabetic());
                    let middle_stem = headers[column_count / 2]
                        .trim_matches(|letter: char| !letter.is_alphabetic());
                    let cells = samples.iter().map(|row| &row[column]);
                    Some(column) != named_column
                        && stem == middle_stem
                        && cells.into_iter().all(is_number)
                };
                let is_pixel_range =
                    |start: &usize| (*start..start + shape.value_count()).all(is_pixel_column);
                let mut starts = Vec::from_iter((0..=other_count).filter(is_pixel_range));
                if starts.len() > 1 {
                    starts = vec![locate_unnamed_label(path, samples, other_count)?];
                }
                let Some(&start) = starts.first() else { return Ok(None) };
                (start..start + shape.value_count(), shape)
            }
        };
        let others = Vec::from_iter(
            (0..column_count)
                .filter(|column| !pixel_columns.contains(column) && Some(*column) != split_column),
        );
        let label_column = match named_column {
            None if !others.is_empty() => {
                let names = Vec::from_iter(others.iter().map(|&column| headers[column]));
                let column = others
                    [find_label_column(&names).map_err(|reason| DataError::file(path, reason))?];
                Some(column).filter(|&column| !headers[column].eq_ignore_ascii_case("id"))
            }
            column => column,
        };
        let mut table = Self {
            path: path.into(),
            delimiter,
            has_header,
            pixel_columns,
            label_column,
            split_column,
            shape,
            is_channels_first: false,
        };
        table.is_channels_first = shape.channels > 1 && table.has_planes(samples)?;
        Ok(Some(table))
    }

    /// Returns whether `samples` store one color after another: vertical neighbours are then one row of
    /// a plane apart, and differ less than values that are three times as far apart.
    fn has_planes(&self, samples: &[StringRecord]) -> Result<bool, DataError> {
        let mut margin = 0.0;
        for row in samples {
            let values = self.parse_pixels(row)?;
            let width = self.shape.width;
            let triples = values.iter().zip(&values[width..]).zip(&values[3 * width..]);
            margin += triples
                .map(|((value, near), far)| (value - far).abs() - (value - near).abs())
                .sum::<f32>();
        }
        Ok(margin > 0.0)
    }

    fn for_each_row(
        &self,
        mut visit: impl FnMut(&StringRecord) -> Result<(), DataError>,
    ) -> Result<(), DataError> {
        let convert_error = |error| DataError::file(&self.path, error);
        let mut reader = open_reader(&self.path, self.delimiter).map_err(convert_error)?;
        let mut row = StringRecord::new();
        let mut is_header = self.has_header;
        while reader.read_record(&mut row).map_err(convert_error)? {
            if !std::mem::take(&mut is_header) {
                visit(&row)?;
            }
        }
        Ok(())
    }

    /// Returns the values of `row` in HWC order.
    fn parse_pixels(&self, row: &StringRecord) -> Result<Vec<f32>, DataError> {
        let texts =
            self.pixel_columns.clone().flat_map(|column| row[column].split_ascii_whitespace());
        let values = texts.map(str::parse).collect::<Result<Vec<f32>, _>>().ok();
        let value_count = self.shape.value_count();
        let values = (values.filter(|values| values.len() == value_count)).ok_or_else(|| {
            self.create_row_error(row, &format!("expected {value_count} numbers"))
        })?;
        if !self.is_channels_first {
            return Ok(values);
        }
        Ok((0..value_count)
            .map(|offset| values[offset % 3 * (value_count / 3) + offset / 3])
            .collect())
    }

    fn create_row_error(&self, row: &StringRecord, reason: &str) -> DataError {
        let line_number = row.position().map_or(0, |position| position.line());
        DataError::file(&self.path, format!("row {line_number}: {reason}"))
    }
}

/// Returns the first pixel column of `samples` without a header, whose label is first or last. A
/// label has few values, but a corner pixel has one or many.
fn locate_unnamed_label(
    path: &Path,
    samples: &[StringRecord],
    other_count: usize,
) -> Result<usize, DataError> {
    let last = samples[0].len() - 1;
    let count_values =
        |column: usize| samples.iter().map(|row| &row[column]).collect::<HashSet<_>>().len();
    // The corner pixel resembles its neighbour, and a label does not.
    let is_label = |column: usize, neighbour: usize| {
        let [count, neighbour_count] = [column, neighbour].map(count_values);
        count.max(neighbour_count) >= 2 * count.min(neighbour_count)
    };
    match [is_label(0, 1), is_label(last, last - 1)] {
        [true, false] if other_count == 1 => Ok(1),
        [false, true] if other_count == 1 => Ok(0),
        _ => {
            let resolutions = [("first", 1), ("last", last + 1)].map(|(position, number)| {
                Resolution::new(
                    format!("to use the {position} column"),
                    DataOption::LabelColumn,
                    [number.to_string()],
                )
            });
            Err(DataError::ambiguous(
                path,
                "the rows contain images, but no header says which column has the labels",
                resolutions,
            ))
        }
    }
}
