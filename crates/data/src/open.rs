//! Opens the dataset at a path: decodes its source into the cache, and assembles the splits.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use flcnn_compute::Shape;
use flcnn_image::{DataError, Sizing};
use flcnn_runtime::compute_default_memory_budget;
use flcnn_runtime::escape::escape_path;

use crate::cache::{Cache, CacheEntry, FeatureCache};
use crate::dataset::{Dataset, SkippedFile};
use crate::decoding::{EntryIndex, ImageRecord, load_or_decode, select_training_or_all};
use crate::group_by::GroupBy;
use crate::image_store::ImageStore;
use crate::labels::LabelEncoding;
use crate::reading::{DataSource, Reading};
use crate::sources::archive::get_archive_stem;
use crate::sources::compare_naturally;
use crate::sources::named::{NAMED_DATASETS, NamedDataset};
use crate::split::Example;
use crate::split_kind::SplitKind;

/// Equivalent to [`Dataset::read`].
impl DataSource for Path {
    fn read(&self, sizing: &Sizing, reading: &Reading) -> Result<Dataset, DataError> {
        Dataset::read(self, sizing, reading)
    }
}

impl Dataset {
    /// Calls [`Dataset::read`] with the default [`Reading`].
    pub fn open(path: &Path, sizing: Sizing) -> Result<Dataset, DataError> {
        Self::read(path, &sizing, &Reading::default())
    }

    /// Reads class directories, split directories, label tables, CIFAR batches, IDX, `.npz` or
    /// Parquet files, or an archive of any of them. If `path` does not exist, it may be the name of
    /// a well-known dataset, which is downloaded once.
    ///
    /// A single class or a test split alone is accepted, because either can be evaluated.
    pub fn read(path: &Path, sizing: &Sizing, reading: &Reading) -> Result<Dataset, DataError> {
        sizing.validate()?;
        let cache = reading.cache.clone().map_or_else(Cache::from_env, Ok)?;
        let named = NamedDataset::find(path);
        let source_path = match (named, fs::metadata(path)) {
            (Some(named), _) => named.fetch(&cache.get_download_directory(named.name), reading)?,
            (None, Ok(_)) => path.to_owned(),
            (None, Err(error)) if path.iter().count() == 1 && path.extension().is_none() => {
                let names = NAMED_DATASETS.map(|named| named.name).join(", ");
                return Err(DataError::file(
                    path,
                    format!("{error}; the named datasets are {names}"),
                ));
            }
            (None, Err(error)) => return Err(DataError::file(path, error)),
        };
        let (entry, index) = load_or_decode(&source_path, sizing, &cache, reading)?;
        let mut data = assemble_dataset(path, entry, index, &cache, reading)?;
        if let Some(named) = named.filter(|named| named.classes.len() == data.classes.len()) {
            data.classes = named.classes.iter().map(|&class| class.into()).collect();
            data.label_encoding = LabelEncoding::Indices;
        }
        let directory =
            if source_path.is_dir() { Some(&*source_path) } else { source_path.parent() };
        data.image_directory =
            directory.filter(|_| get_archive_stem(&source_path).is_none()).map(PathBuf::from);
        if let Some(corrections_path) = &reading.label_options.corrections {
            data.apply_corrections(corrections_path)?;
        }
        Ok(data)
    }
}

fn assemble_dataset(
    path: &Path,
    entry: CacheEntry,
    mut index: EntryIndex,
    cache: &Cache,
    reading: &Reading,
) -> Result<Dataset, DataError> {
    let classes = index.metadata.classes.clone().unwrap_or_else(|| list_classes(&index.records));
    let examples =
        assign_labels(&mut index, &classes).map_err(|reason| DataError::file(path, reason))?;
    let EntryIndex { preprocessing, mut metadata, records, .. } = index;

    let shape = preprocessing.shape;
    let shard_bytes = records.len().div_ceil(reading.ranks.world_size()) * shape.value_count();
    if shard_bytes as u64 > cache.limit_bytes() {
        let note = "the images exceed FLCNN_CACHE_LIMIT, so every run decodes them again";
        metadata.notes.push(note.into());
    }
    let memory_budget =
        reading.memory_budget.unwrap_or_else(|| compute_default_memory_budget(&reading.ranks));
    let store = open_store(entry, records, shape, shard_bytes > memory_budget / 4, cache, reading)
        .map_err(|error| cache.convert_error(error))?;

    let name = infer_dataset_name(path);
    let mut data = Dataset::new(&name, &metadata.layout, classes, preprocessing, store, examples);
    data.label_encoding = match metadata.has_numeric_labels {
        true if data.classes.iter().all(|name| name.parse::<i64>().is_ok()) => {
            LabelEncoding::Integers
        }
        true if metadata.classes.is_some() => LabelEncoding::Indices,
        _ => LabelEncoding::Names,
    };
    data.skipped = metadata.skipped;
    data.skipped.sort_by(|left, right| compare_naturally(&left.path, &right.path));
    data.notes.extend(metadata.notes);
    data.inventory = metadata.inventory;
    data.listed_groups = reading
        .label_options
        .group_column
        .clone()
        .map(|column| GroupBy::from_column(column, metadata.groups));
    Ok(data)
}

fn list_classes(records: &[ImageRecord]) -> Vec<String> {
    let records = select_training_or_all(records, |record| record.split_kind);
    let names: HashSet<_> = records.map(|record| &record.class).collect();
    let mut classes = Vec::from_iter(names.into_iter().filter(|name| !name.is_empty()).cloned());
    classes.sort_by(|left, right| compare_naturally(left, right));
    classes
}

/// Returns the examples of each split, and adds the unusable records to the metadata of `index`.
/// Fails if too many images are unreadable.
fn assign_labels(index: &mut EntryIndex, classes: &[String]) -> Result<[Vec<Example>; 3], String> {
    let EntryIndex { metadata, records, .. } = index;
    let labels: HashMap<_, _> = classes.iter().zip(0..).collect();
    let mut examples = <[Vec<_>; 3]>::default();
    let mut class_files = BTreeMap::<_, ClassFiles>::new();
    for (image_index, ImageRecord { name, split_kind, class, image, .. }) in (0..).zip(&*records) {
        let label = image.clone().and_then(|(_, statistics)| {
            statistics.validate()?;
            labels.get(class).copied().ok_or_else(|| format!("train has no class \"{class}\""))
        });
        let files = class_files.entry((*split_kind, class)).or_default();
        files.total_count += 1;
        match label {
            Ok(label) => examples[*split_kind as usize].push(Example { image_index, label }),
            Err(reason) => files.skipped.push(SkippedFile { path: name.clone(), reason }),
        }
    }
    for ((split_kind, class), files) in class_files {
        if labels.contains_key(class) {
            files.validate_skipped_count(split_kind, class)?;
        } else if !class.is_empty() {
            metadata.notes.push(format!(
                "{} {split_kind} images were skipped, because train has no class \"{class}\"",
                files.total_count
            ));
        }
        metadata.skipped.extend(files.skipped);
    }
    if examples.iter().all(Vec::is_empty) {
        let first =
            metadata.skipped.first().map(|file| format!("; {}: {}", file.path, file.reason));
        return Err(format!("none of its images can be read{}", first.unwrap_or_default()));
    }
    Ok(examples)
}

/// The files of one class in one split.
#[derive(Default)]
struct ClassFiles {
    total_count: usize,
    skipped: Vec<SkippedFile>,
}

impl ClassFiles {
    /// Fails if more than five files and more than a fifth of all are skipped. In the training
    /// split, also fails if more than half are skipped.
    fn validate_skipped_count(&self, split_kind: SplitKind, class: &str) -> Result<(), String> {
        let skipped_count = self.skipped.len();
        let total_count = self.total_count;
        let exceeds_limit = (skipped_count > 5 && 5 * skipped_count > total_count)
            || (split_kind == SplitKind::Train && 2 * skipped_count > total_count);
        match self.skipped.first().filter(|_| exceeds_limit) {
            Some(SkippedFile { path, reason }) => Err(format!(
                "{skipped_count} of the {total_count} {split_kind} images of class \"{class}\" cannot \
                 be read, such as {path}: {reason}"
            )),
            None => Ok(()),
        }
    }
}

/// Maps the pixels of `entry`. With `is_paged`, passes over the images read from the file instead.
fn open_store(
    entry: CacheEntry,
    records: Vec<ImageRecord>,
    shape: Shape,
    is_paged: bool,
    cache: &Cache,
    reading: &Reading,
) -> std::io::Result<ImageStore> {
    let get_fingerprint =
        |record: &ImageRecord| record.image.as_ref().map_or(0, |(fingerprint, _)| *fingerprint);
    let fingerprints = records.iter().map(get_fingerprint).collect();
    let mut names = Vec::from_iter(records.into_iter().map(|record| record.name));
    // Collecting reuses the larger allocation of the records.
    names.shrink_to_fit();
    Ok(ImageStore {
        shape,
        ranks: reading.ranks.clone(),
        paged_file: is_paged.then(|| File::open(entry.pixels_path())).transpose()?.map(Mutex::new),
        cache_directory: Some(entry.directory().to_owned()),
        feature_cache: FeatureCache::new(cache),
        pixels: entry.map_pixels()?,
        fingerprints,
        thumbnails: vec![OnceLock::new(); names.len()],
        names,
    })
}

fn infer_dataset_name(path: &Path) -> String {
    let get_stem = |path: &Path| {
        let stem = if path.is_file() { path.file_stem() } else { path.file_name() };
        get_archive_stem(path).or(Some(escape_path(stem?.as_ref()).into_owned()))
    };
    // `.` and `..` have a name only after they are resolved, and the root has none.
    get_stem(path).or_else(|| get_stem(&path.canonicalize().ok()?)).unwrap_or("data".into())
}
