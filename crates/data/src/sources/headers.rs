//! Classifies the columns of CSV and Parquet files by their headers.

use crate::split_kind::SplitKind;

/// The normalized headers of label columns, in order of precedence.
const LABEL_HEADERS: &str = "label labels finelabel class classname labelname classid labelid \
    classlabel classes category target species breed diagnosis dx finding choice";
const IMAGE_HEADER_WORDS: [&str; 6] = ["path", "file", "image", "img", "photo", "picture"];
const SPLIT_HEADERS: &str = "split set subset dataset usage partition phase fold";
/// The normalized headers of columns that describe a file, and not its content.
const METADATA_HEADERS: &str = "width height w h size filesize bytes channels format extension mode \
    md sha hash checksum url source license licence author owner photographer date time timestamp \
    camera device make lens iso dpi quality";
/// An error message lists at most this many columns.
const MAX_LISTED_COLUMNS: usize = 20;

/// What a header suggests that its column contains, from the least to the most likely image column.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum HeaderKind {
    Label,
    /// pandas writes its index as an unnamed column.
    RowIndex,
    Unknown,
    Identifier,
    Image,
}

/// Returns the letters of `header` in lower case.
fn normalize_header(header: &str) -> String {
    header.chars().filter(|letter| letter.is_alphabetic()).flat_map(char::to_lowercase).collect()
}

pub fn classify_header(header: &str) -> HeaderKind {
    match normalize_header(header).as_str() {
        name if LABEL_HEADERS.split(' ').any(|known| known == name) => HeaderKind::Label,
        _ if header.is_empty() => HeaderKind::RowIndex,
        "unnamed" | "index" => HeaderKind::RowIndex,
        "id" | "name" => HeaderKind::Identifier,
        name if IMAGE_HEADER_WORDS.iter().any(|word| name.contains(word)) => HeaderKind::Image,
        _ => HeaderKind::Unknown,
    }
}

/// Returns whether `header` is a conventional name for a label column.
pub fn is_label_header(header: &str) -> bool {
    classify_header(header) == HeaderKind::Label
}

pub fn is_metadata_header(header: &str) -> bool {
    METADATA_HEADERS.split_whitespace().any(|known| known == normalize_header(header))
}

/// Returns the index of the column that the user calls `name`: its header in any case, or its number.
pub fn find_named_column(headers: &[&str], name: &str) -> Result<usize, String> {
    let number = name.parse::<usize>().ok().filter(|number| (1..=headers.len()).contains(number));
    (headers.iter().position(|header| *header == name))
        .or_else(|| headers.iter().position(|header| header.to_lowercase() == name.to_lowercase()))
        .or(number.map(|number| number - 1))
        .ok_or_else(|| {
            format!(
                "the table has no column `{name}`, but {}",
                format_headers(headers.iter().copied())
            )
        })
}

/// Returns `y`, the conventional name of a target, unless there is a column `x`. In that case both
/// are coordinates.
pub fn get_target_header(has_column: impl Fn(&str) -> bool) -> Option<&'static str> {
    (!has_column("x")).then_some("y")
}

/// Returns the index of the label column among `headers`.
pub fn find_label_column(headers: &[&str]) -> Result<usize, String> {
    let find_columns = |name: &str| {
        Vec::from_iter((0..headers.len()).filter(|&index| normalize_header(headers[index]) == name))
    };
    let target_header = get_target_header(|name| !find_columns(name).is_empty());
    let names = LABEL_HEADERS.split(' ').chain(target_header);
    let best_matches = names.map(find_columns).find(|columns| !columns.is_empty());
    match best_matches.unwrap_or_else(|| (0..headers.len()).collect())[..] {
        [only] => Ok(only),
        [] => Err("the table has no column of labels".into()),
        _ => Err(format!(
            "the label column is ambiguous: {}",
            format_headers(headers.iter().copied())
        )),
    }
}

pub fn format_headers<'a>(headers: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(headers.take(MAX_LISTED_COLUMNS).map(|header| format!("`{header}`"))).join(", ")
}

pub fn is_split_header(header: &str) -> bool {
    SPLIT_HEADERS.split(' ').any(|known| known == normalize_header(header))
        || parse_boolean_header(header).is_some()
}

/// Returns the split whose membership a header such as `is_valid` indicates.
fn parse_boolean_header(header: &str) -> Option<SplitKind> {
    let name = normalize_header(header);
    // A column named `evaluation` usually contains a rating.
    SplitKind::from_word(name.strip_prefix("is").unwrap_or(&name))
        .filter(|_| !name.starts_with("eval"))
}

/// Returns the split that `cell` denotes in the column with this `header`.
pub fn parse_split_cell(header: &str, cell: &str) -> Option<SplitKind> {
    match (parse_boolean_header(header), cell.to_lowercase().as_str()) {
        (Some(kind), "true" | "1") => Some(kind),
        (Some(SplitKind::Train), "false" | "0") => Some(SplitKind::Test),
        (Some(_), "false" | "0") => Some(SplitKind::Train),
        // CelebA numbers its splits.
        (None, "0" | "1" | "2") if normalize_header(header) == "partition" => {
            SplitKind::ALL.get(cell.parse::<usize>().ok()?).copied()
        }
        _ => SplitKind::from_word(cell),
    }
}
