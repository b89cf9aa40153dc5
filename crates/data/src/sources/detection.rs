//! Selects the reader for a file or a directory.

use std::path::{Path, PathBuf};

use flcnn_image::DataError;
use flcnn_runtime::reject_special_file;

use super::files::{DirectoryListing, OmissionReason, has_extension};
use super::{
    Source, cifar, exclusion, idx, inventory, labelling, masks, npz, parquet, pixel_table, table,
};
use crate::label_options::LabelOptions;

/// Sufficient for `download/MNIST/raw`. The limit also ends a cycle of links.
const MAX_WRAPPER_DEPTH: usize = 3;
/// Beside array files, up to this many images are assumed to be illustrations.
const MAX_ILLUSTRATION_COUNT: usize = 20;

const EXPECTED_FORMATS: &str = "expected a directory of images for each class, a table of paths \
    and labels, a CSV of pixels, CIFAR binary batches, IDX, .npz or Parquet files, or a zip or tar \
    archive of one of these";

/// Returns the source for the file or directory at `path`, which is not an archive.
pub fn detect_format(path: &Path, options: &LabelOptions) -> Result<Source, DataError> {
    if path.is_dir() {
        return read_directory(path, options);
    }
    reject_special_file(path).map_err(|error| DataError::file(path, error))?;
    let parent = path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let files = [parent.join(path.file_name().unwrap_or_default())];
    let array_source = if has_extension(path, &["npz"]) {
        Some(npz::read_source(&files)?)
    } else if has_extension(path, &["parquet"]) && !parquet::is_label_table(path) {
        Some(parquet::read_source(parent, &files, options.label_column.as_deref())?)
    } else {
        pixel_table::read_source(&files, options.label_column.as_deref())?
    };
    if let Some(source) = array_source {
        return validate_array_options(path, source, options);
    }
    if !has_extension(path, &table::TABLE_EXTENSIONS) {
        return Err(DataError::file(
            path,
            format!("this file is not a dataset; {EXPECTED_FORMATS}"),
        ));
    }
    let tables = files.into_iter().chain(options.tables.iter().cloned()).collect();
    read_directory(parent, &LabelOptions { tables, ..options.clone() })
}

/// Returns the source for the files below `root`, with their inventory.
fn read_directory(root: &Path, options: &LabelOptions) -> Result<Source, DataError> {
    root.read_dir().map_err(|error| DataError::file(root, error))?;
    let mut listing = DirectoryListing::scan(root);
    let mut notes = exclusion::exclude_files(root, &mut listing, &options.excludes)?;
    if let Some(corrections) =
        options.corrections.as_ref().and_then(|path| path.canonicalize().ok())
    {
        listing.omit_files(OmissionReason::Excluded, |path| {
            path.file_name() == corrections.file_name()
                && path.canonicalize().is_ok_and(|path| path == corrections)
        });
    }
    notes.extend(masks::omit_masks(root, &mut listing));
    let mut source = detect_directory_format(root, &listing, options)?;
    let used_role = if source.has_image_files { "labels or splits" } else { "images and labels" };
    source.metadata.inventory = inventory::list_roles(root, &listing, &source.files, used_role);
    source.metadata.notes.extend(notes);
    Ok(source)
}

fn detect_directory_format(
    root: &Path,
    listing: &DirectoryListing,
    options: &LabelOptions,
) -> Result<Source, DataError> {
    let label_column = options.label_column.as_deref();
    let has_few_images = listing.images.len() <= MAX_ILLUSTRATION_COUNT;
    let selects_image_files = !options.tables.is_empty() || options.label_regex.is_some();
    let mut array_source =
        if selects_image_files { None } else { find_batch_files(root, listing)? };
    if array_source.is_none() && has_few_images && !selects_image_files {
        array_source =
            pixel_table::read_source(&listing.find_by_extension(&["csv"]), label_column)?;
    }
    if let Some(source) = array_source {
        return validate_array_options(root, source, options);
    }
    let list =
        labelling::label_images(root, listing, options).and_then(|list| match list.items[..] {
            [] => Err(DataError::file(root, format!("no labelled images; {EXPECTED_FORMATS}"))),
            _ => Ok(list),
        });

    // Beside array files, a few images are illustrations. Beside many images, array files are
    // outputs.
    let mut parquet_files = listing.find_by_extension(&["parquet"]);
    parquet_files.retain(|path| listing.images.is_empty() || !parquet::is_label_table(path));
    let npz_files = listing.find_by_extension(&["npz"]);
    let (array_file, array_source) = match (&parquet_files[..], &npz_files[..]) {
        _ if selects_image_files => return list?.into_source(),
        ([first, ..], _) => (first, parquet::read_source(root, &parquet_files, label_column)),
        (_, [first, ..]) => (first, npz::read_source(&npz_files)),
        _ => return list?.into_source(),
    };
    match (list, array_source.and_then(|source| validate_array_options(root, source, options))) {
        (Ok(list), Ok(source)) if source.item_count > 2 * list.items.len() => Ok(source),
        (Ok(_), Err(error)) if has_few_images && !parquet_files.is_empty() => Err(error),
        (Ok(mut list), _) if list.count_classes() > 1 => {
            let note = "was not read; if it contains the images, pass it as the dataset";
            list.add_note(array_file, note);
            list.into_source()
        }
        (Err(error @ DataError::Ambiguous(_)), _) | (Err(error), Err(_)) if !has_few_images => {
            Err(error)
        }
        (_, source) => source,
    }
}

/// Reads the CIFAR or IDX files in `root`, or in the directory that it wraps.
fn find_batch_files(root: &Path, listing: &DirectoryListing) -> Result<Option<Source>, DataError> {
    let mut directory = root.to_owned();
    for _ in 0..=MAX_WRAPPER_DEPTH {
        let is_child = |path: &&PathBuf| path.parent() == Some(&directory);
        let files = Vec::from_iter(listing.other_files.iter().filter(is_child).cloned());
        for read_source in [cifar::read_source, idx::read_source] {
            if let Some(source) = read_source(&files)? {
                return Ok(Some(source));
            }
        }
        let [only_subdirectory] = Vec::from_iter(listing.directories.iter().filter(is_child))[..]
        else {
            break;
        };
        directory = only_subdirectory.clone();
    }
    Ok(None)
}

/// Returns `source`, whose files contain the images, unless `options` has a setting that it ignores.
fn validate_array_options(
    path: &Path,
    source: Source,
    options: &LabelOptions,
) -> Result<Source, DataError> {
    let ignores_label_column = options.label_column.is_some() && !source.has_columns;
    if ignores_label_column
        || !options.tables.is_empty()
        || options.label_regex.is_some()
        || options.group_column.is_some()
    {
        let layout = &source.metadata.layout;
        return Err(DataError::file(
            path,
            format!(
                "the options for the labels of image files do not apply to this dataset ({layout})"
            ),
        ));
    }
    Ok(source)
}
