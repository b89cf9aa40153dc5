//! Parses a table's text into rows with line numbers.

use std::borrow::Cow;
use std::path::Path;

use flcnn_runtime::escape::escape_name;

use super::text::TableText;
use crate::sources::files::{IMAGE_EXTENSIONS, has_extension};
use crate::split_kind::SplitKind;

pub struct Row {
    /// Starts at 1.
    pub line_number: usize,
    /// Trimmed, and without trailing empty cells.
    pub cells: Vec<String>,
}

impl Row {
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", String::as_str)
    }
}

/// Returns the delimiters that `text` may have, from the most to the least specific. A space stands
/// for any run of whitespace.
pub fn list_delimiters(text: &TableText) -> &'static [u8] {
    match text {
        TableText::Delimited { .. } => b",\t;| ",
        TableText::Parsed { .. } => b",",
    }
}

/// Returns the non-empty rows of `text`. With `\n` as the `delimiter`, each line is one cell.
pub fn parse_rows(text: &TableText, delimiter: u8) -> impl Iterator<Item = Row> {
    let rows: Box<dyn Iterator<Item = (usize, Vec<String>)>> = match text {
        TableText::Parsed { rows, first_number } => {
            Box::new((*first_number..).zip(rows.iter().cloned()))
        }
        &TableText::Delimited { ref bytes, is_utf8 } => {
            // A cell of a UTF-8 table is unchanged, so it may contain escapes, as in a run's `split.csv`.
            let decode = move |cell: &[u8]| match str::from_utf8(cell) {
                Ok(text) if is_utf8 => text.to_owned(),
                _ => escape_name(cell),
            };
            let lines = (1..).zip(bytes.split(|&byte| byte == b'\n'));
            match delimiter {
                b'\n' => Box::new(lines.map(move |(number, line)| (number, vec![decode(line)]))),
                b' ' => {
                    Box::new(lines.map(move |(number, line)| (number, split_words(&decode(line)))))
                }
                _ => Box::new(
                    parse_records(bytes, delimiter)
                        .map(move |(number, record)| (number, record.iter().map(decode).collect())),
                ),
            }
        }
    };
    let rows = rows.map(|(line_number, cells)| {
        let mut cells = Vec::from_iter(cells.iter().map(|cell| trim_cell(cell)));
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        Row { line_number, cells }
    });
    rows.filter(|row| !row.cells.is_empty())
}

/// Returns the CSV records of `bytes`, each with its line number.
fn parse_records(bytes: &[u8], delimiter: u8) -> impl Iterator<Item = (usize, csv::ByteRecord)> {
    let mut builder = csv::ReaderBuilder::new();
    let reader = builder.has_headers(false).flexible(true).delimiter(delimiter);
    // Flexible byte records from memory have no error case.
    reader.from_reader(bytes).into_byte_records().flatten().map(|record| {
        // A record's position precedes any empty lines that the reader skipped.
        let line_number = record.position().map_or(0, |start| {
            let remainder = bytes.get(start.byte() as usize..).unwrap_or_default();
            start.line() as usize + remainder.iter().take_while(|&&byte| byte == b'\n').count()
        });
        (line_number, record)
    })
}

/// Splits `line` at whitespace. A path at the start of the line may contain spaces, and so may a label
/// without digits that follows it. A leading number is an ID.
fn split_words(line: &str) -> Vec<String> {
    let words = Vec::from_iter(line.split_whitespace());
    let is_path = |word: &&str| has_extension(Path::new(word), &IMAGE_EXTENSIONS);
    let Some(end) = words.iter().position(is_path).map(|index| index + 1) else {
        return words.into_iter().map(String::from).collect();
    };
    let start = usize::from(end > 1 && words[0].parse::<u64>().is_ok());
    let mut cells = Vec::from_iter(words[..start].iter().map(|&id| id.to_owned()));
    cells.push(words[start..end].join(" "));
    let rest = &words[end..];
    let is_phrase =
        |word: &&str| !word.contains(char::is_numeric) && SplitKind::from_word(word).is_none();
    if rest.iter().all(is_phrase) && !line.trim().contains("  ") && !line.contains('\t') {
        cells.push(rest.join(" "));
    } else {
        cells.extend(rest.iter().map(|&word| word.to_owned()));
    }
    cells
}

/// Removes surrounding whitespace, and the quotes that the reader keeps after a space, as in
/// `a, "b"`.
fn trim_cell(cell: &str) -> String {
    let trimmed = cell.trim_matches(|character: char| {
        character.is_whitespace()
            || character.is_control()
            || matches!(character, '\u{feff}' | '\u{200b}')
    });
    let unquoted = trimmed.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    unquoted.filter(|_| cell.starts_with(' ')).unwrap_or(trimmed).into()
}

/// Converts an integer in floating-point notation to its digits. pandas writes `3.0` in an integer
/// column with missing values, and NumPy writes `3.00e+00`.
pub fn normalize_integer(cell: &str) -> Cow<'_, str> {
    let is_float =
        cell.contains("e+") || cell.contains("E+") || cell.ends_with(".0") || cell.ends_with(".00");
    let number = cell
        .parse::<f64>()
        .ok()
        .filter(|number| is_float && number.fract() == 0.0 && number.abs() < 1e15);
    number.map_or(cell.into(), |number| number.to_string().into())
}
