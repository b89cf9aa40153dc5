//! Decides where the labels and the splits of image files come from: the options, directories,
//! tables or file names. If the evidence conflicts, it fails with the options that resolve the conflict.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use flcnn_image::DataError;
use flcnn_runtime::{DataOption, Resolution};

use super::exclusion::format_pattern;
use super::files::{DirectoryListing, format_relative_path};
use super::image_lists::{ImageList, apply_lists};
use super::table::{TableFindings, TableLabels, TableSearch};
use super::{FileList, SourceItem, class_directories, class_validation, file_names};
use crate::label_options::LabelOptions;
use crate::split_kind::SplitKind;

/// The classes in which CVAT and Roboflow export images without a label.
const UNLABELLED_MARKERS: [&str; 3] = ["no_label", "unlabeled", "unlabelled"];

/// Returns the labelled images of `listing`. The result has none if nothing labels them.
pub fn label_images(
    root: &Path,
    listing: &DirectoryListing,
    options: &LabelOptions,
) -> Result<FileList, DataError> {
    let by_path = match &options.label_regex {
        Some(_) if options.label_column.is_some() => {
            return Err(DataError::Invalid(
                "labels come from a pattern or from a column, not both".into(),
            ));
        }
        Some(pattern) => Ok(file_names::label_by_regex(root, listing, pattern)?),
        None => class_directories::list_labelled_files(root, listing),
    };
    let by_prefix = (options.label_regex.is_none())
        .then(|| file_names::label_by_prefix(root, listing))
        .flatten();
    let by_path = by_prefix.map_or(by_path, Ok);
    let has_path_labels = by_path.as_ref().is_ok_and(|list| list.count_classes() > 1);
    let search =
        TableSearch { root, listing, options, by_path: by_path.as_ref().ok(), has_path_labels };
    let TableFindings { labels, mut lists, unread_files, notes } = search.run()?;

    let mut list = match (by_path, labels) {
        (Ok(by_path), Some(by_table)) if has_path_labels => {
            combine_labels(by_path, by_table, options, &mut lists)?
        }
        (_, Some(by_table)) => by_table.list,
        (by_path, None) => {
            if let Some(path) = unread_files.first() {
                let finding = "the file seems to annotate the images, but its format is not \
                    supported; if it has their labels or splits, convert it to a CSV file";
                return Err(DataError::ambiguous(
                    path,
                    finding,
                    [create_exclusion(root, &unread_files)],
                ));
            }
            by_path?
        }
    };
    if !list.class_directories.is_empty() {
        class_validation::validate_classes(&list)?;
    }
    if let Some(column) = options.group_column.as_ref().filter(|_| list.metadata.groups.is_empty())
    {
        return Err(DataError::file(
            root,
            format!("no table that labels the images has values in a column `{column}`"),
        ));
    }
    // A table that the options name may rely on split lists that they do not name.
    if !options.tables.is_empty()
        && lists.is_empty()
        && list.items.iter().all(|item| item.split_kind == SplitKind::Train)
    {
        let options = &LabelOptions::default();
        lists = TableSearch { root, listing, options, by_path: None, has_path_labels: true }
            .find_split_lists();
    }
    apply_lists(&mut list, lists, !options.tables.is_empty())?;
    list.metadata.notes.extend(notes);
    if options.label_regex.is_none() {
        omit_unlabelled_classes(&mut list);
    }
    list.note_omitted_images(listing);
    Ok(list)
}

fn create_exclusion(root: &Path, files: &[impl AsRef<Path>]) -> Resolution {
    let patterns = files.iter().map(|path| format_pattern(root, path.as_ref()));
    Resolution::new("to ignore it", DataOption::Exclude, patterns)
}

/// Removes the images whose class is a marker for a missing label, unless only one class would remain.
fn omit_unlabelled_classes(list: &mut FileList) {
    let is_marker =
        |class: &str| UNLABELLED_MARKERS.iter().any(|marker| class.eq_ignore_ascii_case(marker));
    let Some(marker) = list.items.iter().find(|item| is_marker(&item.class)) else { return };
    if list.count_classes() > 2 {
        let note =
            format!("\"{}\" marks images without a label, so it is not a class", marker.class);
        list.metadata.notes.push(note);
        list.items.retain(|item| !is_marker(&item.class));
    }
}

/// Selects between the labels from paths and from tables. Either may be spurious: the directories
/// may be shards of a download, and a table may contain other annotations. If it selects the paths,
/// the splits of the tables are appended to `lists`.
fn combine_labels(
    mut by_path: FileList,
    TableLabels { list: mut by_table, has_label_header, spans_directories }: TableLabels,
    options: &LabelOptions,
    lists: &mut Vec<ImageList>,
) -> Result<FileList, DataError> {
    let label_by_image: HashMap<_, _> =
        by_table.items.iter().map(|item| (&item.name, &item.class)).collect();
    let train_classes = by_path.list_training_classes();
    let mut label_by_directory = HashMap::new();
    let mut directory_by_label = HashMap::new();
    let mut is_table_complete = true;
    let mut first_conflict = None;
    for item in by_path
        .items
        .iter()
        .filter(|item| train_classes.is_empty() || train_classes.contains(&item.class))
    {
        let Some(&label) = label_by_image.get(&item.name) else {
            is_table_complete = false;
            continue;
        };
        if *label_by_directory.entry(&item.class).or_insert(label) != label
            || *directory_by_label.entry(label.clone()).or_insert(item.class.clone()) != item.class
        {
            first_conflict = first_conflict.or(Some(&item.name));
        }
    }
    let is_disjoint = label_by_directory.is_empty();
    let has_known_classes = by_table.items.iter().any(|item| train_classes.contains(&item.class));
    let is_held_out = by_table.items.iter().all(|item| item.split_kind != SplitKind::Train);
    let finding = match first_conflict {
        // The table labels further images, as for a validation directory without subdirectories.
        None if is_disjoint && has_known_classes && (is_held_out || !options.selects_table()) => {
            return Ok(merge_lists(by_path, by_table));
        }
        _ if options.selects_table() => return Ok(by_table),
        None if is_disjoint => {
            "labels other images than the directories, with other classes; if its labels are \
             numbers, list their names in classes.txt"
                .into()
        }
        // A directory is not a class if it contains all labelled images, or has a separate table.
        Some(_) if has_label_header && (label_by_directory.len() == 1 || spans_directories) => {
            return Ok(by_table);
        }
        Some(image) => format!("and the directories group the images differently, as at {image}"),
        None if is_table_complete => {
            // Directory names are better class names than numbers or other annotations.
            let is_numeric = |label: &String| label.parse::<i64>().is_ok();
            if !has_label_header || directory_by_label.keys().all(is_numeric) {
                for item in &mut by_table.items {
                    item.class = directory_by_label.get(&item.class).unwrap_or(&item.class).clone();
                }
            }
            return Ok(by_table);
        }
        None => {
            let layout = &by_table.metadata.layout;
            by_path.metadata.notes.push(format!(
                "the directories are the classes; the table ({layout}) agrees with them, but omits \
                 some images"
            ));
            // A table without splits says nothing about the images that it omits.
            if by_table.items.iter().any(|item| item.split_kind != SplitKind::Train) {
                lists.extend(SplitKind::ALL.map(|kind| {
                    let items = by_table.items.iter().filter(|item| item.split_kind == kind);
                    let image_names = items.map(|item| item.name.clone()).collect();
                    ImageList {
                        path: by_table.label_files[0].clone(),
                        split_kind: Some(kind),
                        image_names,
                    }
                }));
            }
            by_path.metadata.groups = by_table.metadata.groups;
            return Ok(by_path);
        }
    };
    let root = &by_path.root;
    let tables = by_table.label_files.iter().map(|path| format_relative_path(root, path));
    let use_table = Resolution::new("to use the labels of the table", DataOption::Labels, tables);
    let mut resolutions = vec![create_exclusion(root, &by_table.label_files)];
    if by_table.items.iter().any(|item| item.split_kind == SplitKind::Train) {
        resolutions.insert(usize::from(!has_label_header), use_table);
    }
    Err(DataError::ambiguous(
        root,
        format!("the table ({}) {finding}", by_table.metadata.layout),
        resolutions,
    ))
}

/// Returns the images of both lists. The labels of `by_table` take precedence.
fn merge_lists(mut by_path: FileList, by_table: FileList) -> FileList {
    let table_images: HashSet<_> = by_table.items.iter().map(|item| &item.name).collect();
    by_path.items.retain(|item| !table_images.contains(&item.name));
    by_path.metadata.skipped.retain(|file| !table_images.contains(&file.path));
    by_path.metadata.notes.retain(|note| !note.ends_with(class_directories::FLAT_SPLIT_NOTE));
    by_path.metadata.layout += &format!(", and {}", by_table.metadata.layout);
    for item in by_table.items {
        let directories = item.name.rsplit('/').skip(1);
        let directory_split = directories.filter_map(SplitKind::find_in_name).last();
        let split_kind = item.split_kind.max(directory_split.unwrap_or(SplitKind::Train));
        by_path.items.push(SourceItem { split_kind, ..item });
    }
    let is_new = |file: &_| !by_path.metadata.skipped.contains(file);
    let skipped = Vec::from_iter(by_table.metadata.skipped.into_iter().filter(is_new));
    by_path.metadata.skipped.extend(skipped);
    by_path.metadata.groups = by_table.metadata.groups;
    by_path.label_files = by_table.label_files;
    by_path.may_omit_images = true;
    by_path
}
