//! Reads the small text files that complete a table: class names, and splits keyed by image ID.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::rows::{Row, parse_rows};
use super::text::TableText;
use crate::sources::SourceItem;
use crate::sources::files::get_lowercase_name;
use crate::split_kind::SplitKind;

/// The files in which Caffe, CVAT, Darknet and CUB-200 name numbered classes.
const CLASS_FILE_NAMES: [&str; 6] = [
    "synsets.txt",
    "synset_words.txt",
    "classes.txt",
    "class_names.txt",
    "labels.txt",
    "obj.names",
];
/// The file in which CUB-200 and NABirds mark each training image's ID with 1, and each other with 0.
const SPLIT_FILE_NAME: &str = "train_test_split.txt";

fn find_sibling<'a>(table: &Path, files: &'a [PathBuf], name: &str) -> Option<&'a PathBuf> {
    files.iter().find(|file| {
        file.parent() == table.parent() && *file != table && get_lowercase_name(file) == name
    })
}

fn read_lines(path: &Path) -> Option<Vec<Row>> {
    Some(parse_rows(&TableText::read_text(path).ok()?, b'\n').collect())
}

/// If all `items` have numbered classes that one of `files` beside `table` names, renames them and
/// returns that file. Its lines are names, numbered from 0 or 1, or each a number and a name.
pub fn name_classes(table: &Path, files: &[PathBuf], items: &mut [SourceItem]) -> Option<PathBuf> {
    let numbers =
        Option::<Vec<usize>>::from_iter(items.iter().map(|item| item.class.parse().ok()))?;
    let (path, names) = CLASS_FILE_NAMES.iter().find_map(|name| {
        let path = find_sibling(table, files, name)?;
        let lines = Vec::from_iter(read_lines(path)?.into_iter().map(|row| row.cell(0).to_owned()));
        let numbered = lines.iter().map(|line| {
            let (number, name) = line.split_once([' ', '\t', ',', ':'])?;
            Some((number.parse().ok()?, name.trim().to_owned()))
        });
        let names = Option::<HashMap<usize, _>>::from_iter(numbered).unwrap_or_else(|| {
            let first = usize::from(!numbers.contains(&0) && numbers.contains(&lines.len()));
            (first..).zip(lines.iter().cloned()).collect()
        });
        let is_complete = numbers.iter().all(|number| names.contains_key(number));
        let is_distinct =
            names.values().collect::<std::collections::HashSet<_>>().len() == names.len();
        // A label table may have the name of a class file.
        (is_complete && is_distinct && names.len() < items.len()).then_some((path, names))
    })?;
    items.iter_mut().zip(numbers).for_each(|(item, number)| item.class.clone_from(&names[&number]));
    Some(path.clone())
}

/// Returns the file among `files` that assigns splits to the IDs of `table`, and the split of each ID.
pub fn read_keyed_splits(
    table: &Path,
    files: &[PathBuf],
) -> Option<(PathBuf, HashMap<String, SplitKind>)> {
    let path = find_sibling(table, files, SPLIT_FILE_NAME)?;
    let splits = read_lines(path)?.into_iter().map(|row| match row.cell(0).split_once(' ')? {
        (id, "1") => Some((id.to_owned(), SplitKind::Train)),
        (id, "0") => Some((id.to_owned(), SplitKind::Test)),
        _ => None,
    });
    Some((path.clone(), splits.collect::<Option<_>>()?))
}
