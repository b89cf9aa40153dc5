//! Escapes control characters, so that a file or class name cannot add a line or a column to the
//! output, or send commands to a terminal.

use std::fmt::Display;

/// Returns `text` on one line: control characters (C0, DEL and C1) and Unicode's line and paragraph
/// separators become `\t`, `\n`, `\r` or `\u{1b}`.
///
/// Backslashes are unchanged, so Windows paths stay usable and a second call changes nothing.
pub fn escape_controls(text: impl Display) -> String {
    let text = text.to_string();
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Applies [`escape_controls`] to each line of a multi-line `text`, and keeps its line breaks.
pub fn escape_each_line(text: impl Display) -> String {
    Vec::from_iter(text.to_string().lines().map(escape_controls)).join("\n")
}

/// Returns `text` as a CSV cell: with control characters escaped, and with a leading `'` if a
/// spreadsheet would evaluate it as a formula.
pub fn escape_csv_cell(text: &str) -> String {
    let text = escape_controls(text);
    let is_formula =
        text.starts_with(['=', '+', '-', '@']) && !text.parse().is_ok_and(f64::is_finite);
    if is_formula { format!("'{text}") } else { text }
}
