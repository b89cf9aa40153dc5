//! Prints results to standard output and messages to standard error. All text but JSON has its
//! control characters escaped, line breaks included, so each call prints exactly one line.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use console::{Alignment, measure_text_width, pad_str};
use flcnn::Dataset;
use flcnn::escape::{escape_controls, escape_csv_cell};
use serde::Serialize;

/// The maximum number of items that are printed of a list. `--json` prints all.
pub const MAX_LISTED_ITEMS: usize = 10;

/// Suppresses messages and progress bars. It is set on all ranks but the root.
pub static IS_SILENT: AtomicBool = AtomicBool::new(false);

pub fn is_silent() -> bool {
    IS_SILENT.load(Ordering::Relaxed)
}

pub fn print_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{}", escape_controls(text))
}

/// Prints one line of tab-separated `cells`.
pub fn print_tab_separated(cells: impl Iterator<Item = String>) -> io::Result<()> {
    writeln!(io::stdout(), "{}", Vec::from_iter(cells.map(escape_controls)).join("\t"))
}

/// Prints one line of CSV.
pub fn print_csv(cells: impl Iterator<Item = String>) -> io::Result<()> {
    let mut row = csv::Writer::from_writer(Vec::new());
    row.write_record(cells.map(|cell| escape_csv_cell(&cell)))?;
    row.flush()?;
    io::stdout().write_all(row.get_ref())
}

/// Prints `value` as one line of JSON.
pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(value)?)
}

/// Prints `rows` in aligned columns: the first `label_column_count` left, and the others right.
pub fn print_table(rows: &[Vec<String>], label_column_count: usize) -> io::Result<()> {
    let rows: Vec<Vec<_>> =
        rows.iter().map(|row| row.iter().map(escape_controls).collect()).collect();
    let measure_column = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| measure_text_width(cell)).max()
    };
    let widths: Vec<_> = (0..).map_while(measure_column).collect();
    for row in &rows {
        let cells = row.iter().enumerate().map(|(column, cell)| {
            let is_label = column < label_column_count;
            let alignment = if is_label { Alignment::Left } else { Alignment::Right };
            pad_str(cell, widths[column], alignment, None)
        });
        print_line(Vec::from_iter(cells).join("  ").trim_end())?;
    }
    Ok(())
}

/// Prints `text` to standard error. Write errors are ignored, so a closed stream stops no work.
pub fn print_message(text: impl Display) {
    if !is_silent() {
        writeln!(io::stderr(), "{}", escape_controls(text)).ok();
    }
}

pub fn print_note(note: impl Display) {
    print_message(format_args!("note: {note}"));
}

/// Returns the split sizes, image shape, class count and layout of `data`, on one line.
pub fn describe_dataset(data: &Dataset) -> String {
    let Dataset { name, layout, train, val, test, .. } = data;
    let counts = format!("{} train, {} val and {} test", train.len(), val.len(), test.len());
    format!(
        "{name}: {counts} images of {} in {} classes ({layout})",
        train.shape(),
        data.classes.len()
    )
}

/// Prints the description, the notes and the skipped files of `data` as messages.
pub fn print_dataset_summary(data: &Dataset) {
    print_message(describe_dataset(data));
    data.notes.iter().for_each(print_note);
    for file in data.skipped.iter().take(MAX_LISTED_ITEMS) {
        print_message(format_args!("skipped {}: {}", file.path, file.reason));
    }
    if let unlisted_count @ 1.. = data.skipped.len().saturating_sub(MAX_LISTED_ITEMS) {
        print_message(format_args!("skipped {unlisted_count} more files; --json lists all"));
    }
}

/// Returns `path` as one shell argument, quoted if necessary.
pub fn quote_path(path: &Path) -> String {
    let text = path.display().to_string();
    let safe_symbols = if cfg!(windows) { "-_./:+=,\\" } else { "-_./:+=," };
    let is_shell_safe = !text.is_empty()
        && text
            .chars()
            .all(|character| character.is_alphanumeric() || safe_symbols.contains(character));
    if is_shell_safe { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
