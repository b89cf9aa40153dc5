//! Selects the image column and the label column of a Parquet file, or reports the ambiguity.

use parquet::basic::Repetition;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use crate::sources::headers::{format_headers, get_target_header, is_label_header};

/// Words in the names of columns of row indices, IDs or file names.
const IDENTIFIER_WORDS: [&str; 8] =
    ["id", "idx", "index", "key", "url", "path", "file", "filename"];

/// Returns the columns of `{bytes, path}`.
pub fn list_image_columns(columns: &[TypePtr]) -> Vec<&TypePtr> {
    Vec::from_iter(columns.iter().filter(|column| {
        column.is_group() && column.get_fields().iter().any(|field| field.name() == "bytes")
    }))
}

/// Returns the column of `{bytes, path}`. If there are several, such as images and masks, the name
/// selects one.
pub fn select_image_column(columns: &[TypePtr]) -> Result<&TypePtr, String> {
    let candidates = list_image_columns(columns);
    match candidates[..] {
        [] => Err("the file has no column of images, {bytes, path}".into()),
        [column] => Ok(column),
        _ => find_by_name(&candidates, &["image", "img"]).ok_or_else(|| {
            let names = format_headers(candidates.iter().map(|column| column.name()));
            format!("the image column is ambiguous: {names}; name one of them `image`")
        }),
    }
}

/// Returns the label column among `columns`, which exclude the image column. `features` is the
/// object of that name in the Hugging Face metadata.
///
/// `label` and `labels` take precedence. Otherwise a column scores one point for a name such as
/// `class` and one for being a `ClassLabel`, and exactly one column must have the highest score.
pub fn select_label_column<'a>(
    columns: &[&'a TypePtr],
    features: &Value,
) -> Result<&'a TypePtr, String> {
    if let Some(column) = find_by_name(columns, &["label", "labels"]) {
        return Ok(column);
    }
    let target_header = get_target_header(|name| find_by_name(columns, &[name]).is_some());
    let compute_score = |column: &Type| {
        let is_target = target_header.is_some_and(|name| column.name().eq_ignore_ascii_case(name));
        let has_class_names = contains_class_names(&features[column.name()]);
        u8::from(is_target || is_label_header(column.name())) + u8::from(has_class_names)
    };
    let highest_score = columns.iter().map(|column| compute_score(column)).max().unwrap_or(0);
    let mut candidates = columns.to_vec();
    candidates.retain(|column| compute_score(column) == highest_score);
    match candidates[..] {
        [] => Err("the file has no column of labels".into()),
        [column] if highest_score == 0 && is_identifier_header(column.name()) => Err(format!(
            "the file has no column of labels: `{}` identifies the images; if it contains classes, name it `label`",
            column.name()
        )),
        [column] => Ok(column),
        _ => Err(format!(
            "the label column is ambiguous: {}; name one of them `label`",
            format_headers(candidates.iter().map(|column| column.name()))
        )),
    }
}

/// Fails unless the label `column` has one value in each row.
pub fn validate_label_column(column: &Type) -> Result<(), String> {
    if column.is_primitive() && column.get_basic_info().repetition() != Repetition::REPEATED {
        return Ok(());
    }
    Err(format!(
        "label column `{}` holds lists or structs; expected one class per image, in a column named `label`",
        column.name()
    ))
}

/// Returns whether `feature` is a `ClassLabel`, or a list of them.
fn contains_class_names(feature: &Value) -> bool {
    [feature, &feature["feature"], &feature[0]].iter().any(|feature| feature["names"].is_array())
}

/// Returns the column with the first of `names` that exists. An exact match precedes one in another
/// case.
fn find_by_name<'a>(columns: &[&'a TypePtr], names: &[&str]) -> Option<&'a TypePtr> {
    names.iter().find_map(|name| {
        let matches = columns.iter().filter(|column| column.name().eq_ignore_ascii_case(name));
        matches.min_by_key(|column| column.name() != *name).copied()
    })
}

fn is_identifier_header(header: &str) -> bool {
    let lowercase = header.to_lowercase();
    let mut words = lowercase.split(|letter: char| !letter.is_alphabetic());
    words.any(|word| IDENTIFIER_WORDS.contains(&word))
}
