//! Applies lists of images, such as `train.txt` and `test.txt`, as the splits of labelled images.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use flcnn_image::DataError;
use flcnn_runtime::{DataOption, Resolution};

use super::FileList;
use super::exclusion::format_pattern;
use super::files::{escape_file_name, format_relative_path, get_lowercase_name};
use crate::split_kind::SplitKind;

/// A list without a split is ignored if it names less than this fraction of the images.
const MIN_SUBSET_FRACTION: f64 = 0.2;

/// The images that one file names, without labels.
pub struct ImageList {
    pub path: PathBuf,
    pub split_kind: Option<SplitKind>,
    /// The paths relative to the dataset.
    pub image_names: HashSet<String>,
}

/// Moves the training images of `labelled` to the splits of `lists`. If a list has the training split,
/// images in no list are removed. With `is_explicit`, a list without a split has the training split.
pub fn apply_lists(
    labelled: &mut FileList,
    mut lists: Vec<ImageList>,
    is_explicit: bool,
) -> Result<(), DataError> {
    if lists.is_empty() {
        return Ok(());
    }
    let root = labelled.root.clone();
    let train_items = labelled.items.iter().filter(|item| item.split_kind == SplitKind::Train);
    let train_names: HashSet<_> = train_items.map(|item| item.name.clone()).collect();
    for list in &mut lists {
        list.image_names.retain(|name| train_names.contains(name));
        list.split_kind = list.split_kind.or(is_explicit.then_some(SplitKind::Train));
    }
    lists.retain(|list| !list.image_names.is_empty());
    remove_unions(&mut lists, |list| (&list.path, list.split_kind));
    let (lists, unnamed_lists): (Vec<_>, Vec<_>) =
        lists.into_iter().partition(|list| list.split_kind.is_some());
    if lists.is_empty() {
        return unnamed_lists
            .iter()
            .try_for_each(|list| reject_subset(&root, list, train_names.len()));
    }

    let mut list_by_image = HashMap::<_, &ImageList>::new();
    for list in &lists {
        let mut overlaps =
            list.image_names.iter().filter_map(|name| list_by_image.insert(name, list));
        if let Some(other) = overlaps.find(|other| other.split_kind != list.split_kind) {
            let paths = lists.iter().map(|list| list.path.as_path());
            return Err(create_overlap_error(&root, [&other.path, &list.path], paths));
        }
    }
    let has_train_list = lists.iter().any(|list| list.split_kind == Some(SplitKind::Train));
    labelled.items.retain_mut(|item| {
        let listed_split = list_by_image.get(&item.name).and_then(|list| list.split_kind);
        item.split_kind = listed_split.unwrap_or(item.split_kind);
        listed_split.is_some() || item.split_kind != SplitKind::Train || !has_train_list
    });
    labelled.may_omit_images = true;
    let mut names =
        Vec::from_iter(lists.iter().map(|list| format_relative_path(&root, &list.path)));
    names.dedup();
    labelled.metadata.layout += &format!("; splits in {}", names.join(", "));
    labelled.label_files.extend(lists.iter().map(|list| list.path.clone()));
    Ok(())
}

/// Removes the `files` named `trainval`, if another has the training split alone. `describe` returns
/// the path and the split of a file.
pub fn remove_unions<T>(files: &mut Vec<T>, describe: fn(&T) -> (&PathBuf, Option<SplitKind>)) {
    let is_union = |file: &T| get_lowercase_name(describe(file).0).contains("trainval");
    if files.iter().any(|file| describe(file).1 == Some(SplitKind::Train) && !is_union(file)) {
        files.retain(|file| !is_union(file));
    }
}

/// Fails if `list` names a substantial part of the `train_count` images, which may be a split.
fn reject_subset(root: &Path, list: &ImageList, train_count: usize) -> Result<(), DataError> {
    let count = list.image_names.len();
    if !(MIN_SUBSET_FRACTION..1.0 - MIN_SUBSET_FRACTION / 4.0)
        .contains(&(count as f64 / train_count as f64))
    {
        return Ok(());
    }
    let finding = format!(
        "the file lists {count} of the {train_count} images, but its name does not say \
         which split they are"
    );
    let resolutions = [
        Resolution::new(
            "to ignore the list",
            DataOption::Exclude,
            [format_pattern(root, &list.path)],
        ),
        Resolution::new(
            "to use only these images",
            DataOption::Labels,
            [format_relative_path(root, &list.path)],
        ),
    ];
    Err(DataError::ambiguous(&list.path, finding, resolutions))
}

/// Returns the name of the file at `path` without its split, which the files of one fold share.
pub fn get_fold_name(path: &Path) -> String {
    let name = get_lowercase_name(path);
    let split_words = ["training", "train", "validation", "valid", "val", "testing", "test"];
    let name = split_words.iter().fold(name, |name, word| name.replace(word, ""));
    format!("{}/{name}", path.parent().unwrap_or(path).display())
}

/// Returns the error for two `files` that are alternatives. It proposes the first
/// fold among `all_files`.
pub fn create_overlap_error<'a>(
    root: &Path,
    files: [&Path; 2],
    all_files: impl Iterator<Item = &'a Path>,
) -> DataError {
    let mut all_files = Vec::from_iter(all_files);
    all_files.dedup();
    let file_count = all_files.len();
    let first_fold = get_fold_name(all_files[0]);
    all_files.retain(|path| get_fold_name(path) == first_fold);
    let resolution = if all_files.len() < file_count {
        let names = all_files.iter().map(|path| format_relative_path(root, path));
        Resolution::new("to use one set of files", DataOption::Labels, names)
    } else {
        Resolution::new(
            "to ignore this file",
            DataOption::Exclude,
            [format_pattern(root, files[1])],
        )
    };
    let finding = format!(
        "the file and {} list the same images, with other splits or labels",
        escape_file_name(files[0])
    );
    DataError::ambiguous(files[1], finding, [resolution])
}
