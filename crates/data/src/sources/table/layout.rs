//! Detects a table's delimiter, header row and image column, by resolving its cells to image files.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;

use super::Table;
use super::rows::{Row, list_delimiters, normalize_integer, parse_rows};
use crate::sources::files::{IMAGE_EXTENSIONS, has_extension};
use crate::sources::headers::{HeaderKind, classify_header, is_label_header};

/// The number of leading rows that determine the layout.
const SAMPLE_ROW_COUNT: usize = 500;
/// A wider table has a column for each pixel or class, and its image column is among the first.
const MAX_SEARCHED_COLUMNS: usize = 100;

pub struct CsvLayout {
    pub delimiter: u8,
    pub image_column: usize,
    pub header: Option<Row>,
    /// The first data rows.
    pub sample_rows: Vec<Row>,
}

/// Ranks the candidates for the image column. Labels and row numbers may also be file stems, so
/// file extensions and the header take precedence over the number of matches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ColumnScore {
    has_image_extensions: bool,
    header_kind: HeaderKind,
    match_count: usize,
}

/// A column that names images, if the table is parsed with `delimiter`.
struct Candidate {
    delimiter: u8,
    column: usize,
    header_index: Option<usize>,
    score: ColumnScore,
}

impl CsvLayout {
    /// Returns `None` if `table` names no images.
    pub(super) fn detect(table: &Table) -> Result<Option<Self>, String> {
        let parse_sample =
            |delimiter| Vec::from_iter(parse_rows(&table.text, delimiter).take(SAMPLE_ROW_COUNT));
        let mut candidates = Vec::new();
        for &delimiter in list_delimiters(&table.text) {
            // Spaces also occur within cells, so they delimit only if nothing else does.
            if delimiter == b' ' && !candidates.is_empty() {
                break;
            }
            let rows = parse_sample(delimiter);
            let column_count = Some(count_columns(&rows)).filter(|&count| count > 1).unwrap_or(0);
            let columns = 0..column_count.min(MAX_SEARCHED_COLUMNS);
            candidates
                .extend(columns.filter_map(|column| score_column(table, &rows, delimiter, column)));
        }
        candidates.sort_by_key(|candidate| Reverse(candidate.score));
        let Some((best, alternatives)) = candidates.split_first() else { return Ok(None) };
        let mut rows = parse_sample(best.delimiter);
        let first_data_index = match best.header_index {
            Some(index) => index + 1,
            None => rows.iter().position(|row| row.cells.len() > 1).unwrap_or(0),
        };
        let sample_rows = rows.split_off(first_data_index);
        let tied = alternatives.iter().find(|other| {
            other.score == best.score
                && other.delimiter == best.delimiter
                && sample_rows.iter().any(|row| row.cell(best.column) != row.cell(other.column))
        });
        if let Some(other) = tied.filter(|_| !best.score.has_image_extensions) {
            return Err(format!(
                "column {} or {} could name the images; name one of them `image`",
                best.column + 1,
                other.column + 1
            ));
        }
        let header = best.header_index.and_then(|_| rows.pop());
        Ok(Some(Self { delimiter: best.delimiter, image_column: best.column, header, sample_rows }))
    }

    /// Excludes the header, the rows above it, and its repetitions in concatenated tables.
    pub fn is_data_row(&self, row: &Row) -> bool {
        self.sample_rows.first().is_some_and(|first| row.line_number >= first.line_number)
            && self.header.as_ref().is_none_or(|header| header.cells != row.cells)
    }

    /// Returns the header of each column. Without a header row, columns are numbered from 1.
    pub fn list_headers(&self) -> Vec<String> {
        match &self.header {
            Some(header) => header.cells.clone(),
            None => {
                (1..=count_columns(&self.sample_rows)).map(|number| number.to_string()).collect()
            }
        }
    }
}

fn count_columns(rows: &[Row]) -> usize {
    rows.iter().map(|row| row.cells.len()).max().unwrap_or(0)
}

/// Returns `None` if `column` of `rows` names no images, or only by coincidence.
fn score_column(table: &Table, rows: &[Row], delimiter: u8, column: usize) -> Option<Candidate> {
    let names_image = |row: &Row| {
        row.cells.len() > 1
            && !table.find_images(&normalize_integer(row.cell(column)), None).is_empty()
    };
    let has_image_extension = |cell: &str| has_extension(Path::new(cell), &IMAGE_EXTENSIONS);
    let leading_rows = &rows[..rows.iter().position(names_image)?];
    // A row whose image is missing may be between the header and the first match.
    let is_header =
        |row: &Row| row.cells.len() > 1 && row.cells.iter().any(|cell| is_label_header(cell));
    let could_be_header = |row: &Row| {
        let cell = row.cell(column);
        row.cells.len() > 1 && !cell.contains(char::is_numeric) && !has_image_extension(cell)
    };
    let header_index = (leading_rows.iter().position(is_header))
        .or_else(|| leading_rows.iter().rposition(could_be_header));
    let header_kind =
        header_index.map_or(HeaderKind::Unknown, |index| classify_header(rows[index].cell(column)));

    let matches: HashSet<_> =
        rows.iter().filter(|row| names_image(row)).map(|row| row.cell(column)).collect();
    let has_image_extensions = matches.iter().copied().any(has_image_extension);
    // In any table, a few numbers may coincide with file stems.
    let is_plausible = header_kind >= HeaderKind::Identifier
        || (header_kind != HeaderKind::Label
            && 2 * matches.len() >= rows.len() - leading_rows.len());
    let score = ColumnScore { has_image_extensions, header_kind, match_count: matches.len() };
    (has_image_extensions || is_plausible).then_some(Candidate {
        delimiter,
        column,
        header_index,
        score,
    })
}
