//! The readers of all dataset formats. Each returns a [`Source`], which lists every image with its
//! split and class and decodes none. To add a format, add a reader and call it in `detection`.

pub mod archive;
mod cifar;
mod class_directories;
mod class_validation;
mod detection;
mod exclusion;
mod extraction;
mod file_names;
mod files;
mod headers;
pub mod idx;
mod image_lists;
mod inventory;
mod labelling;
mod masks;
pub mod named;
mod npz;
#[cfg(feature = "parquet")]
mod parquet;
mod pixel_table;
mod table;
mod unlabelled;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use flcnn_compute::Shape;
use flcnn_image::{DataError, ImageSource};
use flcnn_runtime::compute_hash;
use serde::{Deserialize, Serialize};

use crate::dataset::{SkippedFile, validate_counts};
use crate::inventory::InventoryEntry;
use crate::split_kind::SplitKind;
pub use detection::detect_format;
pub use files::compare_naturally;
use files::{DirectoryListing, escape_file_name, format_relative_path};
pub use table::{Row, read_two_column_table};
pub use unlabelled::{ArrayImages, list_image_files};

#[cfg(not(feature = "parquet"))]
mod parquet {
    use super::{DataError, Path, PathBuf, Source};

    const MISSING_FEATURE: &str = "reading Parquet requires the Cargo feature `parquet`";

    pub fn read_source(_: &Path, files: &[PathBuf], _: Option<&str>) -> Result<Source, DataError> {
        Err(DataError::file(&files[0], MISSING_FEATURE))
    }

    pub fn is_label_table(_: &Path) -> bool {
        false
    }

    pub fn read_label_table(_: &Path) -> Result<Vec<Vec<String>>, String> {
        Err(MISSING_FEATURE.into())
    }
}

const UNKNOWN_SPLIT_NOTE: &str = "is not train, val or test, and was skipped";

/// One labelled image that is not yet decoded.
#[derive(Clone)]
pub struct SourceItem {
    pub name: String,
    pub split_kind: SplitKind,
    pub class: String,
    pub content: ImageSource,
}

impl SourceItem {
    /// Returns the path of the image, if it is a file of its own.
    fn get_path(&self) -> Option<&Path> {
        if let ImageSource::File(path) = &self.content { Some(path) } else { None }
    }
}

/// Receives the items of a source in order. An error stops the reader.
pub type ItemSink<'a> = dyn FnMut(SourceItem) -> Result<(), DataError> + 'a;

type ItemReader = dyn Fn(&mut ItemSink) -> Result<(), DataError>;

pub struct Source {
    pub metadata: SourceMetadata,
    /// All files that the items depend on.
    pub files: Vec<PathBuf>,
    pub item_count: usize,
    /// The shape of all images, if the format stores them as raw arrays.
    pub array_shape: Option<Shape>,
    /// Whether each image is a file of its own.
    pub has_image_files: bool,
    /// Whether the labels are a column that the user can select.
    pub has_columns: bool,
    /// Passes all items to a sink. May be called repeatedly.
    pub read_items: Box<ItemReader>,
}

/// The properties of a source apart from its items. The cache index stores the fields by position.
#[derive(Clone, Default, Hash, Serialize, Deserialize)]
pub struct SourceMetadata {
    pub layout: String,
    /// The class names in label order, if the format lists them.
    pub classes: Option<Vec<String>>,
    /// Whether the format stores the labels as numbers, not as text.
    pub has_numeric_labels: bool,
    pub skipped: Vec<SkippedFile>,
    pub notes: Vec<String>,
    pub inventory: Vec<InventoryEntry>,
    /// The name and the group of each image that a table assigns to a group.
    pub groups: Vec<(String, String)>,
    /// The hash of the labels and splits of image files, which depend on more than those files.
    pub label_hash: u64,
}

/// Collects labelled image files below `root`.
#[derive(Default)]
struct FileList {
    root: PathBuf,
    items: Vec<SourceItem>,
    metadata: SourceMetadata,
    /// The files that the labels and the splits come from.
    label_files: Vec<PathBuf>,
    /// The directories whose names are the labels.
    class_directories: Vec<PathBuf>,
    /// Whether images may be absent from both `items` and the notes.
    may_omit_images: bool,
}

impl FileList {
    /// Returns an empty list, which reports the paths of `listing` that could not be followed.
    fn new(root: &Path, listing: &DirectoryListing) -> Self {
        let mut list = Self { root: root.to_owned(), ..Self::default() };
        for link in &listing.cyclic_links {
            list.add_note(link, "is a link to a directory that contains it, and was not followed");
        }
        for (path, reason) in &listing.unreadable {
            list.skip_file(path, reason);
        }
        list
    }

    fn add_image(&mut self, file: PathBuf, split_kind: SplitKind, class: &str) {
        let name = format_relative_path(&self.root, &file);
        let content = ImageSource::File(file);
        self.items.push(SourceItem { name, split_kind, class: class.into(), content });
    }

    fn skip_file(&mut self, path: &Path, reason: &str) {
        let path = format_relative_path(&self.root, path);
        self.metadata.skipped.push(SkippedFile { path, reason: reason.into() });
    }

    /// Adds a note that consists of `path` followed by `text`.
    fn add_note(&mut self, path: &Path, text: &str) {
        self.metadata.notes.push(format!("{} {text}", format_relative_path(&self.root, path)));
    }

    /// Adds a note on the images of `listing` that are not among the items, unless another note has.
    fn note_omitted_images(&mut self, listing: &DirectoryListing) {
        if !self.may_omit_images {
            return;
        }
        let labelled: HashSet<_> = self.items.iter().filter_map(SourceItem::get_path).collect();
        let mut unlabelled =
            listing.images.iter().filter(|image| !labelled.contains(image.as_path()));
        if let Some(first) = unlabelled.next() {
            self.metadata.notes.push(format!(
                "{} images, such as {}, have no label or split and were skipped; label them with \
                 predict",
                1 + unlabelled.count(),
                format_relative_path(&self.root, first)
            ));
        }
    }

    fn list_training_classes(&self) -> HashSet<String> {
        let items = self.items.iter().filter(|item| item.split_kind == SplitKind::Train);
        HashSet::<_>::from_iter(items.map(|item| &item.class)).into_iter().cloned().collect()
    }

    fn count_classes(&self) -> usize {
        self.items.iter().map(|item| &item.class).collect::<HashSet<_>>().len()
    }

    /// Returns the source of the items. They are sorted, so that the same labels train the same model
    /// in every format.
    fn into_source(mut self) -> Result<Source, DataError> {
        let item_count = self.items.len();
        validate_counts(item_count, self.count_classes())
            .map_err(|reason| DataError::file(&self.root, reason))?;
        self.items.sort_by(|left, right| {
            (left.split_kind.cmp(&right.split_kind))
                .then_with(|| compare_naturally(&left.class, &right.class))
                .then_with(|| compare_naturally(&left.name, &right.name))
        });
        let labels = self.items.iter().map(|item| (item.split_kind, &item.class));
        self.metadata.label_hash = compute_hash(Vec::from_iter(labels));
        let image_files = self.items.iter().filter_map(SourceItem::get_path);
        let files =
            self.label_files.iter().cloned().chain(image_files.map(PathBuf::from)).collect();
        let read_items =
            Box::new(move |sink: &mut ItemSink| self.items.iter().cloned().try_for_each(sink));
        Ok(Source {
            metadata: self.metadata,
            files,
            item_count,
            array_shape: None,
            has_image_files: true,
            has_columns: false,
            read_items,
        })
    }
}

/// Returns the name of image `index` in the file at `path`.
fn format_item_name(path: &Path, index: usize) -> String {
    format!("{}#{index}", escape_file_name(path))
}
