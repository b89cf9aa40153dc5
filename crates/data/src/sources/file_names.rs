//! Takes labels from the paths of images: by the user's pattern, or from file name prefixes.

use std::collections::HashMap;
use std::path::Path;

use flcnn_image::DataError;
use regex_lite::Regex;

use super::FileList;
use super::files::{DirectoryListing, format_relative_path};
use crate::split_kind::SplitKind;

/// Names that cameras and tools give to files and directories, whatever the images show.
const GENERIC_NAMES: &str = "image img imgs photo pic picture frame file data dataset sample scan \
    jpeg jpg png jpegimage raw all dsc dscn dscf dcim pxl p screenshot annotation mask label";
/// The fraction of the training images that must have a prefix that other images share.
const MIN_PREFIX_COVERAGE: f64 = 0.9;
const MIN_IMAGES_PER_PREFIX: usize = 3;

/// Returns whether `name`, or its singular, says nothing about the content of images.
fn is_generic_name(name: &str) -> bool {
    let name = name.to_lowercase();
    let word = name.split(|letter: char| !letter.is_alphabetic()).next().unwrap_or_default();
    GENERIC_NAMES
        .split_whitespace()
        .any(|generic| word == generic || word.strip_suffix('s') == Some(generic))
}

/// Returns the split that the outermost directory of `relative_path` with a split's name specifies.
fn find_directory_split(relative_path: &str) -> SplitKind {
    let directories = relative_path.rsplit('/').skip(1);
    directories.filter_map(SplitKind::find_in_name).last().unwrap_or(SplitKind::Train)
}

/// Labels each image by the first capture of `pattern` in its path below `root`. The file name is
/// tried if the path does not match, or if the capture spans directories.
pub fn label_by_regex(
    root: &Path,
    listing: &DirectoryListing,
    pattern: &str,
) -> Result<FileList, DataError> {
    let create_error =
        |reason| DataError::Invalid(format!("the label pattern `{pattern}` {reason}"));
    let regex =
        Regex::new(pattern).map_err(|error| create_error(format!("is invalid: {error}")))?;
    if regex.captures_len() < 2 {
        return Err(create_error("has no capture group; put the label in parentheses".into()));
    }
    let mut list = FileList::new(root, listing);
    list.may_omit_images = true;
    list.metadata.layout = format!("labels in paths, by `{pattern}`");
    for image in &listing.images {
        let path = format_relative_path(root, image);
        let find_label = |start: usize| {
            let capture =
                regex.captures(&path[start..])?.get(1).filter(|capture| !capture.is_empty())?;
            Some(start + capture.start()..start + capture.end())
        };
        let in_path = find_label(0);
        let label = (in_path.clone().filter(|range| !path[range.clone()].contains('/')))
            .or_else(|| find_label(path.rfind('/').map_or(0, |offset| offset + 1)))
            .or(in_path);
        if let Some(range) = label {
            // A class may be named like a split.
            let split_kind =
                find_directory_split(&[&path[..range.start], &path[range.end..]].concat());
            list.add_image(image.clone(), split_kind, &path[range]);
        }
    }
    match listing.images.first() {
        Some(first) if list.items.is_empty() => Err(create_error(format!(
            "matches no path, such as {}",
            format_relative_path(root, first)
        ))),
        _ => Ok(list),
    }
}

/// Labels the images by the text before the number in their names, as in `cat.1.jpg`. Returns `None`
/// if a directory could be a class, or if the prefixes do not divide the training images.
pub fn label_by_prefix(root: &Path, listing: &DirectoryListing) -> Option<FileList> {
    let mut names = Vec::new();
    for image in &listing.images {
        let directory = image.parent().filter(|directory| *directory != root);
        let directory_name = directory.and_then(Path::file_name).map(|name| name.to_string_lossy());
        if directory_name
            .is_some_and(|name| !is_generic_name(&name) && SplitKind::find_in_name(&name).is_none())
        {
            return None;
        }
        names.push(format_relative_path(root, image));
    }
    let is_train = |name: &&String| find_directory_split(name) == SplitKind::Train;
    // Several directories of training images are more plausible classes than prefixes are.
    let mut directories = names
        .iter()
        .filter(is_train)
        .map(|name| name.rsplit_once('/').map(|(directory, _)| directory));
    let first_directory = directories.find(Option::is_some).flatten();
    if directories.flatten().any(|directory| Some(directory) != first_directory) {
        return None;
    }
    let mut counts = HashMap::new();
    for prefix in names.iter().filter(is_train).filter_map(|name| extract_prefix(name)) {
        *counts.entry(prefix).or_insert(0) += 1;
    }
    let shared_counts =
        Vec::from_iter(counts.values().filter(|&&count| count >= MIN_IMAGES_PER_PREFIX));
    let covered_count = shared_counts.iter().copied().sum::<usize>() as f64;
    let train_count = names.iter().filter(is_train).count() as f64;
    if shared_counts.len() < 2 || covered_count < MIN_PREFIX_COVERAGE * train_count {
        return None;
    }
    let mut list = FileList::new(root, listing);
    list.may_omit_images = true;
    list.metadata.layout = "labels in file name prefixes".into();
    for (image, name) in listing.images.iter().zip(&names) {
        // A training prefix that only one image has is a stray file, such as `overview_1.png`.
        if let Some(prefix) = extract_prefix(name).filter(|prefix| counts.get(prefix) != Some(&1)) {
            list.add_image(image.clone(), find_directory_split(name), prefix);
        }
    }
    Some(list)
}

/// Returns the file name in `relative_path` without its extension and its trailing numbers.
fn extract_prefix(relative_path: &str) -> Option<&str> {
    let name = relative_path.rsplit('/').next()?;
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let prefix =
        stem.trim_end_matches(|letter: char| letter.is_ascii_digit() || "_-. ()".contains(letter));
    let is_label = prefix.len() < stem.len() && !prefix.is_empty() && !is_generic_name(prefix);
    (is_label && SplitKind::from_word(prefix).is_none()).then_some(prefix)
}
