//! Infers the split and the class of each image file from the names of its directories.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use flcnn_image::DataError;

use super::files::{
    DirectoryListing, escape_file_name, find_split_in_name, get_lowercase_name, parse_split_name,
};
use super::{FileList, UNKNOWN_SPLIT_NOTE};
use crate::split_kind::SplitKind;

pub const FLAT_SPLIT_NOTE: &str = "has no class directories and was skipped; label it with predict";

/// Lists the labelled images below `root`, with notes on all other images.
pub fn list_labelled_files(root: &Path, listing: &DirectoryListing) -> Result<FileList, DataError> {
    let mut list = FileList::new(root, listing);
    let mut top = Directory::new(root.to_owned(), listing.images.clone());
    while top.is_wrapper() {
        top = top.enter_only_child(&mut list);
    }
    let split_parents = Vec::from_iter(top.children().filter(|child| {
        child.infer_child_splits().is_some_and(|kinds| kinds.contains(&Some(SplitKind::Train)))
    }));
    let is_class_major = split_parents.len() > 1 && 2 * split_parents.len() > top.children.len();
    // The directory of the splits may have siblings, such as a directory of sample images.
    if let ([parent], None) = (&split_parents[..], top.infer_child_splits())
        && parent.children().any(|split| split.is_nested())
    {
        top.skip_direct_images(&mut list);
        for sibling in top.children.keys().filter(|sibling| **sibling != parent.path) {
            list.add_note(sibling, "is outside the directory of the splits, and was skipped");
        }
        top = Directory::new(parent.path.clone(), top.children[&parent.path].clone());
    }
    // Users see the layout names as JSON values.
    list.metadata.layout = "split folders".into();
    if let Some(split_kinds) = top.infer_child_splits() {
        add_splits(&top, &split_kinds, &listing.directories, &mut list)?;
    } else if is_class_major {
        add_class_major_splits(&top, &mut list);
    } else {
        list.metadata.layout = "class folders".into();
        validate_class_directories(&top, &mut list)?;
        add_classes(top, SplitKind::Train, &listing.directories, &mut list);
    }
    Ok(list)
}

/// Adds the images in `top/SPLIT/CLASS`. `split_kinds` has one element for each child of `top`.
fn add_splits(
    top: &Directory,
    split_kinds: &[Option<SplitKind>],
    directories: &[PathBuf],
    list: &mut FileList,
) -> Result<(), DataError> {
    top.skip_direct_images(list);
    for (mut split, &split_kind) in top.children().zip(split_kinds) {
        let Some(split_kind) = split_kind else {
            list.add_note(&split.path, UNKNOWN_SPLIT_NOTE);
            continue;
        };
        // Unpacking `train.zip` often creates `train/train`.
        if split.get_only_child().is_some_and(|child| {
            parse_split_name(&child.path) == Some(split_kind)
                || escape_file_name(&child.path) == escape_file_name(&split.path)
        }) {
            split = split.enter_only_child(list);
        }
        if !split.children.is_empty() {
            add_classes(split, split_kind, directories, list);
        } else if split_kind == SplitKind::Train {
            let reason = "the images are not in class directories, and no CSV labels them";
            return Err(DataError::file(&split.path, reason));
        } else {
            list.add_note(&split.path, FLAT_SPLIT_NOTE);
        }
    }
    Ok(())
}

/// Adds the images in `top/CLASS/SPLIT`.
fn add_class_major_splits(top: &Directory, list: &mut FileList) {
    top.skip_direct_images(list);
    for class in top.children() {
        for image in &class.direct_images {
            list.skip_file(image, "not in a split directory");
        }
        let class_name = escape_file_name(&class.path);
        list.class_directories.push(class.path);
        for (directory, files) in class.children {
            let Some(split_kind) = find_split_in_name(&directory) else {
                list.add_note(&directory, UNKNOWN_SPLIT_NOTE);
                continue;
            };
            files.into_iter().for_each(|file| list.add_image(file, split_kind, &class_name));
        }
    }
}

/// Fails if the children of `top` are named like splits, and notes each class that may be a split.
fn validate_class_directories(top: &Directory, list: &mut FileList) -> Result<(), DataError> {
    let kinds = Vec::from_iter(top.children.keys().filter_map(|child| find_split_in_name(child)));
    if kinds.len() + 1 >= top.children.len() && kinds.iter().any(|&kind| kind != kinds[0]) {
        let reason = "the subdirectories seem to be splits, but contain no class directories; \
            add a directory for each class, or a CSV of paths and labels";
        return Err(DataError::file(&top.path, reason));
    }
    for class in top.children().filter(|class| class.children.len() > 1) {
        if find_split_in_name(&class.path) == Some(SplitKind::Train) {
            let note = "is read as one class; if it is a split, pass it as the dataset";
            list.add_note(&class.path, note);
        }
    }
    Ok(())
}

/// Adds each child of `parent` as a class. `directories` also includes the directories without
/// images.
fn add_classes(
    parent: Directory,
    split_kind: SplitKind,
    directories: &[PathBuf],
    list: &mut FileList,
) {
    parent.skip_direct_images(list);
    for directory in directories.iter().filter(|path| path.parent() == Some(&parent.path)) {
        if split_kind == SplitKind::Train && !parent.children.contains_key(directory) {
            list.add_note(directory, "has no images, so it is not a class");
        }
    }
    for (directory, files) in parent.children {
        let class = escape_file_name(&directory);
        files.into_iter().for_each(|file| list.add_image(file, split_kind, &class));
        list.class_directories.push(directory);
    }
}

struct Directory {
    path: PathBuf,
    /// The images that are not in a subdirectory.
    direct_images: Vec<PathBuf>,
    /// The images at any depth below each subdirectory.
    children: BTreeMap<PathBuf, Vec<PathBuf>>,
}

impl Directory {
    fn new(path: PathBuf, images: Vec<PathBuf>) -> Self {
        let mut directory = Self { path, direct_images: Vec::new(), children: BTreeMap::new() };
        for image in images {
            match image.ancestors().skip(1).find(|path| path.parent() == Some(&directory.path)) {
                Some(child) => directory.children.entry(child.to_owned()).or_default().push(image),
                None => directory.direct_images.push(image),
            }
        }
        directory
    }

    fn children(&self) -> impl Iterator<Item = Self> {
        self.children.iter().map(|(path, images)| Self::new(path.clone(), images.clone()))
    }

    fn get_only_child(&self) -> Option<Self> {
        if self.children.len() == 1 { self.children().next() } else { None }
    }

    fn enter_only_child(self, list: &mut FileList) -> Self {
        self.skip_direct_images(list);
        self.get_only_child().expect("the directory has one child")
    }

    fn skip_direct_images(&self, list: &mut FileList) {
        for image in &self.direct_images {
            list.skip_file(image, "not in a class directory");
        }
    }

    /// Returns whether most images are in subdirectories. That is typical of a split or a wrapper,
    /// and not of a class.
    fn is_nested(&self) -> bool {
        self.children.values().map(Vec::len).sum::<usize>() > self.direct_images.len()
    }

    /// Returns whether the dataset starts in the only child. That child may be `train`, since data
    /// without splits is training data.
    fn is_wrapper(&self) -> bool {
        self.get_only_child().is_some_and(|child| {
            child.is_nested()
                && matches!(parse_split_name(&child.path), None | Some(SplitKind::Train))
        })
    }

    /// Returns the split of each child, or `None` if the children are not splits. `train` is a
    /// split only beside another split: beside `bus` and `car`, it is a class.
    fn infer_child_splits(&self) -> Option<Vec<Option<SplitKind>>> {
        let exact_matches = Vec::from_iter(self.children.keys().map(|path| parse_split_name(path)));
        // `eval_set` does not conflict with `test_set`: both are the test split.
        let partial_matches = Vec::from_iter(
            self.children
                .keys()
                .map(|path| (find_split_in_name(path), get_lowercase_name(path).contains("eval"))),
        );
        // A name such as `seg_train` counts if few siblings match no split, and none matches the
        // same.
        let unmatched_count = partial_matches.iter().filter(|(kind, _)| kind.is_none()).count();
        let is_unambiguous = |partial| {
            unmatched_count <= 2
                && partial_matches.iter().filter(|&&other| other == partial).count() == 1
        };
        let split_kinds = Vec::from_iter(
            (exact_matches.iter().zip(&partial_matches))
                .map(|(&exact, &partial)| exact.or(partial.0.filter(|_| is_unambiguous(partial)))),
        );
        let has_held_out =
            split_kinds.iter().any(|kind| matches!(kind, Some(SplitKind::Val | SplitKind::Test)));
        let is_train_split = |(child, kind): (Self, &Option<SplitKind>)| {
            *kind == Some(SplitKind::Train) && child.is_nested()
        };
        let are_splits = has_held_out
            && (!exact_matches.contains(&None)
                || self.children().zip(&split_kinds).any(is_train_split));
        are_splits.then_some(split_kinds)
    }
}
