//! The dataset type, which is independent of the source format, and its limits.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use flcnn_compute::Shape;
use flcnn_image::{DataError, Preprocessing};
use flcnn_runtime::Ranks;
use serde::{Deserialize, Serialize};

use crate::group_by::GroupBy;
use crate::image_store::ImageStore;
use crate::inventory::InventoryEntry;
use crate::labels::LabelEncoding;
use crate::split::{BYTES_PER_CHUNK, Example, Split};
use crate::split_kind::SplitKind;

/// The maximum number of classes in a dataset.
pub const MAX_CLASSES: usize = 10_000;
/// The maximum number of images in a dataset.
pub const MAX_IMAGES: usize = 20_000_000;

/// A file that is excluded from a dataset.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SkippedFile {
    /// The path relative to the dataset's directory, with `/` as the separator.
    pub path: String,
    /// Why the file is excluded.
    pub reason: String,
}

/// A user's decision on the label of one image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Correction {
    /// The image, with the label that the source gives it.
    pub example: Example,
    /// The new label, which may equal the old one. `None` excludes the image.
    pub label: Option<u32>,
}

/// Labelled images of one shape, in up to three splits. An absent split is empty.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// The last component of the path that the dataset was opened from.
    pub name: String,
    /// A human-readable description of the detected format.
    pub layout: String,
    /// The class names, indexed by label.
    pub classes: Vec<String>,
    /// How the source files store the labels.
    pub label_encoding: LabelEncoding,
    /// Maps class names of this dataset to class names of a model, for evaluation and updates.
    /// Empty unless the caller fills it.
    pub class_map: BTreeMap<String, String>,
    /// The conversion from the source files to pixels.
    pub preprocessing: Preprocessing,
    /// The training split. Contains all images if the source has no splits.
    pub train: Split,
    /// The validation split.
    pub val: Split,
    /// Whether [`Dataset::hold_out`] took `val` from the training images.
    pub is_val_held_out: bool,
    /// The groups of training examples that stay in one fold, or `None` without cross-validation.
    /// [`Dataset::prepare_cross_validation`] sets them.
    pub fold_groups: Option<Arc<[Vec<Example>]>>,
    /// The test split.
    pub test: Split,
    /// The excluded files.
    pub skipped: Vec<SkippedFile>,
    /// The directory that the images' names are relative to, if they are files of their own.
    pub image_directory: Option<PathBuf>,
    /// The rows of [`LabelOptions::corrections`](crate::LabelOptions::corrections), which the splits
    /// already reflect.
    pub corrections: Vec<Correction>,
    /// The groups of duplicates that have several labels, once a validation split or folds were made.
    pub label_conflicts: Option<Arc<[Vec<Example>]>>,
    /// The role of each file below the dataset's directory. Empty for other sources.
    pub inventory: Vec<InventoryEntry>,
    /// The groups of [`LabelOptions::group_column`](crate::LabelOptions::group_column), which apply
    /// unless a split has its own [`GroupBy`].
    pub listed_groups: Option<GroupBy>,
    /// Warnings and remarks to show to the user.
    pub notes: Vec<String>,
}

impl Dataset {
    /// Creates a dataset of training images. `pixels` contains one image of `shape` for each of
    /// `labels`, which index `classes`.
    pub fn from_pixels(
        name: &str,
        classes: Vec<String>,
        shape: Shape,
        pixels: Vec<u8>,
        labels: &[u32],
    ) -> Result<Dataset, DataError> {
        Self::from_preprocessed(name, classes, Preprocessing::new(shape), pixels, labels, |_| None)
    }

    /// Like [`Self::from_pixels`], for images that are derived from this dataset. Both datasets use
    /// one feature cache, so the features of an unchanged image are computed once.
    pub fn derive_from_pixels(
        &self,
        classes: Vec<String>,
        shape: Shape,
        pixels: Vec<u8>,
        labels: &[u32],
    ) -> Result<Dataset, DataError> {
        let derived = Self::from_pixels(&self.name, classes, shape, pixels, labels)?;
        let Self { name, layout, classes, preprocessing, train, val, test, .. } = derived;
        let examples = [train.members().to_vec(), Vec::new(), Vec::new()];
        drop((val, test));
        let mut store = Arc::into_inner(train.store).expect("the other splits were dropped");
        store.feature_cache = self.train.store.feature_cache.clone();
        Ok(Self::new(&name, &layout, classes, preprocessing, store, examples))
    }

    /// `get_path` returns the path of the image at an index, if the image has one.
    pub(crate) fn from_preprocessed(
        name: &str,
        classes: Vec<String>,
        preprocessing: Preprocessing,
        pixels: Vec<u8>,
        labels: &[u32],
        get_path: impl Fn(usize) -> Option<String>,
    ) -> Result<Dataset, DataError> {
        let create_error = |reason: String| DataError::Invalid(format!("{name}: {reason}"));
        let shape = preprocessing.shape;
        preprocessing.validate().map_err(create_error)?;
        validate_classes(&classes).map_err(create_error)?;
        let image_count = labels.len();
        if image_count == 0 {
            return Err(create_error("there are no images".into()));
        }
        if image_count.checked_mul(shape.value_count()) != Some(pixels.len()) {
            let reason = format!("{} values are not {image_count} images of {shape}", pixels.len());
            return Err(create_error(reason));
        }
        if let Some(label) = labels.iter().find(|&&label| label as usize >= classes.len()) {
            let reason = format!("label {label} is out of range for {} classes", classes.len());
            return Err(create_error(reason));
        }
        let names = (0..image_count).map(|index| get_path(index).unwrap_or(format!("#{index}")));
        let store = ImageStore::from_pixels(shape, pixels, names.collect());
        let train = (0..).zip(labels).map(|(image_index, &label)| Example { image_index, label });
        let examples = [train.collect(), Vec::new(), Vec::new()];
        Ok(Self::new(name, "arrays", classes, preprocessing, store, examples))
    }

    /// `examples` has the order of [`SplitKind::ALL`].
    pub(crate) fn new(
        name: &str,
        layout: &str,
        classes: Vec<String>,
        preprocessing: Preprocessing,
        store: ImageStore,
        examples: [Vec<Example>; 3],
    ) -> Self {
        let store = Arc::new(store);
        let [train, val, test] = examples.map(|examples| Split::new(store.clone(), examples));
        let notes = (classes.iter().zip(train.count_per_class(classes.len())))
            .filter(|&(_, count)| count == 0 && !train.is_empty())
            .map(|(class, _)| format!("class \"{class}\" has no training images"))
            .collect();
        Self {
            name: name.into(),
            layout: layout.into(),
            classes,
            label_encoding: LabelEncoding::Names,
            is_val_held_out: false,
            fold_groups: None,
            class_map: BTreeMap::new(),
            preprocessing,
            train,
            val,
            test,
            skipped: Vec::new(),
            image_directory: None,
            corrections: Vec::new(),
            label_conflicts: None,
            inventory: Vec::new(),
            listed_groups: None,
            notes,
        }
    }

    /// Keeps only this process's shard of the pixels, unless the dataset is already sharded across
    /// `ranks`. All ranks must call this with the same data.
    pub fn into_sharded(mut self, ranks: &Ranks) -> Result<Self, DataError> {
        if self.ranks().world_size() != ranks.world_size() {
            let store = &self.train.store;
            let examples =
                self.examples().map(|(kind, example)| (kind, example.image_index, example.label));
            ranks.require_same("their data", (&store.fingerprints, Vec::from_iter(examples)))?;
            let shard = Arc::new(store.copy_shard(ranks).map_err(DataError::from_cache_error)?);
            for split in [&mut self.train, &mut self.val, &mut self.test] {
                split.store = shard.clone();
            }
        }
        Ok(self)
    }

    /// Returns the ranks across which the pixels are sharded.
    pub fn ranks(&self) -> &Ranks {
        self.train.ranks()
    }

    /// Returns the split of this `kind`.
    pub fn split(&self, kind: SplitKind) -> &Split {
        [&self.train, &self.val, &self.test][kind as usize]
    }

    /// Returns the examples of all splits: train, then val, then test.
    pub fn examples(&self) -> impl Iterator<Item = (SplitKind, Example)> {
        SplitKind::ALL
            .into_iter()
            .flat_map(|kind| self.split(kind).members().iter().map(move |&example| (kind, example)))
    }

    /// Returns one split with all [`examples`](Self::examples).
    pub fn merge_splits(&self) -> Split {
        self.train.with_examples(self.examples().map(|(_, example)| example).collect())
    }

    /// Returns the number of images in the storage, including skipped and filtered ones.
    pub fn count_stored_images(&self) -> usize {
        self.train.store.names.len().max(self.examples().count())
    }

    /// Returns the memory that the pixels occupy in this process.
    pub fn resident_bytes(&self) -> usize {
        match self.train.store.paged_file {
            Some(_) => 2 * BYTES_PER_CHUNK,
            None => (*self.train.store.pixels).as_ref().len(),
        }
    }
}

/// Fails if there are too many `classes`, or if a name repeats, since classes are matched by name.
pub(crate) fn validate_classes(classes: &[String]) -> Result<(), String> {
    validate_counts(0, classes.len())?;
    let mut names = HashSet::new();
    match classes.iter().find(|&class| !names.insert(class)) {
        Some(class) => Err(format!("class \"{class}\" is listed twice")),
        None => Ok(()),
    }
}

pub(crate) fn validate_counts(image_count: usize, class_count: usize) -> Result<(), String> {
    let limits = [(image_count, MAX_IMAGES, "images"), (class_count, MAX_CLASSES, "classes")];
    match limits.into_iter().find(|(count, limit, _)| count > limit) {
        Some((count, limit, noun)) => {
            Err(format!("found {count} {noun}, which is over the limit of {limit} {noun}"))
        }
        None => Ok(()),
    }
}
