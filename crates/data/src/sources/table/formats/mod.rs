//! Converts label files that are not delimited text to rows of cells.

mod cvat;
mod json;
mod spreadsheet;

pub use cvat::parse_cvat;
pub use json::parse_json;
pub use spreadsheet::read_spreadsheet;

/// Joins the values of a list. A label with a line break is rejected as having several values.
const VALUE_SEPARATOR: &str = "\n";

/// The rows of a table, starting with any header.
pub type Cells = Vec<Vec<String>>;
