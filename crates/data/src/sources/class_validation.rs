//! Rejects class directories that show signs of being something else.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use flcnn_image::DataError;
use flcnn_runtime::{DataOption, Resolution};

use super::exclusion::format_pattern;
use super::files::{escape_file_name, format_relative_path, get_lowercase_name, parse_split_name};
use super::masks::{MaskEvidence, detect_masks};
use super::{FileList, SourceItem};
use crate::split_kind::SplitKind;

/// A directory of masks, or a variant of a dataset, has only a few siblings.
const MAX_SIBLING_COUNT: usize = 4;
const MAX_LISTED_NAMES: usize = 3;
/// The names of directories that hold one kind of file, and not one class.
const CONTAINER_NAMES: [&str; 10] = [
    "images",
    "imgs",
    "img",
    "jpegimages",
    "data",
    "dataset",
    "annotations",
    "annotation",
    "masks",
    "labels",
];

struct ClassDirectory<'a> {
    path: &'a Path,
    name: String,
    /// The training images at any depth.
    images: Vec<&'a Path>,
    /// The subdirectories with images, below any `train` directory of the class.
    subdirectories: BTreeSet<String>,
    /// Whether the class has a directory for each split.
    has_splits: bool,
}

/// The class directories of one dataset. There are at least two.
struct Classes<'a> {
    root: &'a Path,
    parent: &'a Path,
    directories: Vec<ClassDirectory<'a>>,
}

/// Fails if the class directories of `list` may be variants of one dataset, masks, splits or containers.
pub fn validate_classes(list: &FileList) -> Result<(), DataError> {
    let paths: HashSet<_> = list.class_directories.iter().map(|path| path.as_os_str()).collect();
    let mut directories = BTreeMap::new();
    for items in list
        .items
        .chunk_by(|left, right| (&left.class, left.split_kind) == (&right.class, right.split_kind))
    {
        let images = Vec::from_iter(items.iter().filter_map(SourceItem::get_path));
        let path = images
            .first()
            .and_then(|image| image.ancestors().find(|path| paths.contains(path.as_os_str())));
        if let Some(path) = path.filter(|_| items[0].split_kind == SplitKind::Train) {
            directories.insert(path, ClassDirectory::new(path, images));
        }
    }
    let directories = Vec::from_iter(directories.into_values());
    let [first, _, ..] = &directories[..] else { return Ok(()) };
    let classes = Classes {
        root: &list.root,
        parent: first.path.parent().unwrap_or(first.path),
        directories,
    };
    classes.reject_nested_classes()?;
    classes.reject_split()?;
    classes.reject_masks()?;
    classes.reject_containers()
}

impl<'a> ClassDirectory<'a> {
    fn new(path: &'a Path, images: Vec<&'a Path>) -> Self {
        let mut parents =
            Vec::from_iter(images.iter().filter_map(|image| Some(image.parent()?.as_os_str())));
        parents.dedup();
        let mut has_splits = false;
        let subdirectories = BTreeSet::from_iter(parents.into_iter().filter_map(|parent| {
            let mut names =
                Path::new(parent).strip_prefix(path).ok()?.iter().map(Path::new).peekable();
            has_splits |=
                names.next_if(|name| parse_split_name(name) == Some(SplitKind::Train)).is_some();
            names.next().map(escape_file_name)
        }));
        Self { path, name: escape_file_name(path), images, subdirectories, has_splits }
    }

    fn is_container(&self) -> bool {
        CONTAINER_NAMES.contains(&get_lowercase_name(self.path).as_str())
    }
}

impl Classes<'_> {
    fn list_class_names(&self) -> String {
        list_names(self.directories.iter().map(|class| &class.name))
    }

    /// Proposes the directories `level` levels below the classes, which have these `names`.
    fn propose_level(&self, names: &str, level: usize) -> Resolution {
        let depth = self.parent.strip_prefix(self.root).map_or(0, |path| path.iter().count());
        let pattern = format!("^{}([^/]+)/", "[^/]+/".repeat(depth + level));
        Resolution::new(format!("to use {names} as the classes"), DataOption::LabelRegex, [pattern])
    }

    fn propose_current_classes(&self) -> Resolution {
        self.propose_level(&self.list_class_names(), 0)
    }

    /// Proposes to exclude all directories but `kept`.
    fn propose_only(&self, kept: &ClassDirectory, condition: &str) -> Resolution {
        let others = self.directories.iter().filter(|class| class.path != kept.path);
        let patterns = others.map(|class| format_pattern(self.root, class.path));
        Resolution::new(
            format!("to use only {}{condition}", kept.name),
            DataOption::Exclude,
            patterns,
        )
    }

    /// Fails if all directories have the same subdirectories, or only index them by their initials.
    fn reject_nested_classes(&self) -> Result<(), DataError> {
        let first = &self.directories[0];
        let subdirectories = list_names(first.subdirectories.iter());
        let use_subdirectories =
            self.propose_level(&subdirectories, 1 + usize::from(first.has_splits));
        let mut resolutions = vec![use_subdirectories, self.propose_current_classes()];
        let is_index = |class: &ClassDirectory| {
            let names = &class.subdirectories;
            class.name.len() == 1
                && !names.is_empty()
                && names.iter().all(|name| name.len() > 2 && name.starts_with(&class.name))
        };
        if self.directories.iter().all(is_index) {
            let finding = format!(
                "the directories {} seem to index their subdirectories",
                self.list_class_names()
            );
            return Err(DataError::ambiguous(self.parent, finding, resolutions));
        }
        if first.subdirectories.len() < 2
            || self.directories.iter().any(|class| class.subdirectories != first.subdirectories)
        {
            return Ok(());
        }
        // Variants have equally many images, and so do folds, nearly. Within a split they are unusual.
        let is_variant =
            |class: &ClassDirectory| class.has_splits || class.images.len() == first.images.len();
        if parse_split_name(self.parent).is_some() {
            resolutions.reverse();
        } else if self.directories.iter().all(is_variant)
            && (first.has_splits || self.directories.len() <= MAX_SIBLING_COUNT)
        {
            resolutions.insert(0, self.propose_only(first, ", if the others are variants of it"));
        }
        let names = self.list_class_names();
        let finding = format!(
            "each of {names} has the subdirectories {subdirectories}, so either level could be \
             the classes"
        );
        Err(DataError::ambiguous(self.parent, finding, resolutions))
    }

    /// Fails if a directory is named like a split, and has a subdirectory for one of its siblings.
    fn reject_split(&self) -> Result<(), DataError> {
        let is_split = |class: &&ClassDirectory| {
            SplitKind::find_in_name(&class.name).is_some_and(|kind| kind != SplitKind::Train)
                && self
                    .directories
                    .iter()
                    .any(|sibling| class.subdirectories.contains(&sibling.name))
        };
        let Some(split) = self.directories.iter().find(is_split) else { return Ok(()) };
        let resolutions = [
            Resolution::new("to use it as a split", DataOption::LabelRegex, ["([^/]+)/[^/]+$"]),
            self.propose_current_classes(),
        ];
        Err(DataError::ambiguous(
            split.path,
            "the directory seems to be a split, but is beside the classes",
            resolutions,
        ))
    }

    /// Fails if the images of a directory are masks of the equally named images of another.
    fn reject_masks(&self) -> Result<(), DataError> {
        if self.directories.len() > MAX_SIBLING_COUNT {
            return Ok(());
        }
        for photos in &self.directories {
            let photo_by_stem: HashMap<_, _> =
                photos.images.iter().map(|&photo| (photo.file_stem(), photo)).collect();
            for masks in self.directories.iter().filter(|class| class.path != photos.path) {
                let pairs = masks
                    .images
                    .iter()
                    .map(|&mask| Some([mask, *photo_by_stem.get(&mask.file_stem())?]));
                if Option::<Vec<_>>::from_iter(pairs)
                    .is_some_and(|pairs| detect_masks(&pairs, true) == MaskEvidence::Shapes)
                {
                    let finding = format!(
                        "the images look like masks of those in {}, and not like a class",
                        format_relative_path(self.root, photos.path)
                    );
                    let exclusion = Resolution::new(
                        "to leave them out",
                        DataOption::Exclude,
                        [format_pattern(self.root, masks.path)],
                    );
                    return Err(DataError::ambiguous(
                        masks.path,
                        finding,
                        [exclusion, self.propose_current_classes()],
                    ));
                }
            }
        }
        Ok(())
    }

    /// Fails if no directory is named like a class, or if one that is not has most images in subdirectories.
    fn reject_containers(&self) -> Result<(), DataError> {
        let image_count = self.directories.iter().map(|class| class.images.len()).sum::<usize>();
        let is_wrapper = |class: &&ClassDirectory| {
            class.is_container()
                && class.subdirectories.len() > 1
                && 2 * class.images.len() > image_count
        };
        if let Some(wrapper) = self.directories.iter().find(is_wrapper) {
            let finding =
                "the directory has most of the images, and its subdirectories could be the classes";
            return Err(DataError::ambiguous(
                wrapper.path,
                finding,
                [self.propose_only(wrapper, ""), self.propose_current_classes()],
            ));
        }
        let is_held_out =
            |name: &str| SplitKind::find_in_name(name).is_some_and(|kind| kind != SplitKind::Train);
        if self.directories.iter().all(|class| class.is_container() || is_held_out(&class.name)) {
            let finding = format!(
                "the directories {} are not named like classes, and no table labels their images",
                self.list_class_names()
            );
            return Err(DataError::ambiguous(
                self.parent,
                finding,
                [self.propose_current_classes()],
            ));
        }
        Ok(())
    }
}

fn list_names<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let remainder = if names.len() > MAX_LISTED_NAMES { ", ..." } else { "" };
    Vec::from_iter(names.take(MAX_LISTED_NAMES).map(String::as_str)).join(", ") + remainder
}
