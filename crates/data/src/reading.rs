//! The options and progress reports for reading a dataset, and the trait of all data sources.

use std::sync::Arc;
use std::time::Duration;

use flcnn_compute::Shape;
use flcnn_image::{DataError, Preprocessing, Sizing};
use flcnn_runtime::{Cancel, DownloadProgress, Ranks};

use crate::cache::Cache;
use crate::dataset::Dataset;
use crate::image_store::ImageStore;
use crate::label_options::LabelOptions;
use crate::split::{Example, Split};
use crate::split_kind::SplitKind;

/// The options for reading a dataset.
#[derive(Clone)]
pub struct Reading<'a> {
    /// The cache of decoded images and downloads. `None` selects [`Cache::from_env`].
    pub cache: Option<Cache>,
    /// The base URL from which named datasets are downloaded, as `MIRROR/NAME/FILE`. Defaults to
    /// `FLCNN_MIRROR`. `None` selects each dataset's original URL.
    pub mirror: Option<String>,
    /// The memory limit of the whole process, in bytes. Pixels that exceed a quarter of the limit
    /// stay on disk, and are read batch by batch.
    pub memory_budget: Option<usize>,
    /// Where the labels are, if the layout does not show it.
    pub label_options: LabelOptions,
    /// The ranks that read the dataset, one shard each. The same ranks must then train on it.
    pub ranks: Ranks,
    /// Cancels the read from another thread.
    pub cancel: Cancel,
    /// Called with each progress update.
    pub progress: &'a (dyn Fn(ReadingProgress) + Sync),
}

/// A progress update while a dataset is read.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum ReadingProgress<'a> {
    /// `downloaded_bytes` of the `total_bytes` of the file at `url` have arrived.
    Downloading { url: &'a str, downloaded_bytes: u64, total_bytes: u64 },
    /// A request for `url` failed with `cause`, and is repeated after `delay`.
    Retrying { url: &'a str, cause: &'a str, delay: Duration },
    /// `file_count` members of an archive are unpacked.
    Unpacking { file_count: usize },
    /// `decoded_count` of `image_count` images are decoded.
    Decoding { decoded_count: usize, image_count: usize },
}

impl Default for Reading<'_> {
    fn default() -> Self {
        Self {
            cache: None,
            mirror: std::env::var("FLCNN_MIRROR").ok().filter(|mirror| !mirror.is_empty()),
            memory_budget: None,
            label_options: LabelOptions::default(),
            ranks: Ranks::default(),
            cancel: Cancel::default(),
            progress: &|_| {},
        }
    }
}

impl Reading<'_> {
    /// Reports `progress`, then fails if the read is cancelled.
    pub(crate) fn report_progress(&self, progress: ReadingProgress) -> Result<(), DataError> {
        (self.progress)(progress);
        Ok(self.cancel.check()?)
    }

    /// Passes the `progress` of a download to [`Self::progress`].
    pub fn report_download_progress(&self, progress: DownloadProgress) {
        (self.progress)(match progress {
            DownloadProgress::Receiving { url, received_bytes, size } => {
                ReadingProgress::Downloading {
                    url,
                    downloaded_bytes: received_bytes,
                    total_bytes: size,
                }
            }
            DownloadProgress::Retrying { url, cause, delay } => {
                ReadingProgress::Retrying { url, cause, delay }
            }
        });
    }
}

/// Labelled images that can be read at any size. Planning may read a source twice.
pub trait DataSource {
    /// Reads all images at the size that `sizing` selects.
    fn read(&self, sizing: &Sizing, reading: &Reading) -> Result<Dataset, DataError>;
}

/// Resizes the images in memory, and keeps their channels.
impl DataSource for Dataset {
    fn read(&self, sizing: &Sizing, _: &Reading) -> Result<Dataset, DataError> {
        sizing.validate()?;
        let current_shape = self.preprocessing.shape;
        let current_size = [current_shape.height, current_shape.width];
        let [height, width] =
            sizing.resolve_size(current_size, self.examples().count()).unwrap_or(current_size);
        if [height, width] == current_size {
            return Ok(self.clone());
        }
        let shape = Shape { height, width, ..current_shape };
        let mut pixels = Vec::new();
        let mut names = Vec::new();
        let mut examples = <[Vec<_>; 3]>::default();
        for kind in SplitKind::ALL {
            let split = self.split(kind);
            pixels.extend(split.gather_resized([height, width])?);
            for &example in split.members() {
                examples[kind as usize]
                    .push(Example { image_index: names.len() as u32, ..example });
                names.push(split.name(example).to_owned());
            }
        }
        let feature_cache = self.train.store.feature_cache.clone();
        let store = ImageStore { feature_cache, ..ImageStore::from_pixels(shape, pixels, names) };
        let store = Arc::new(store);
        let [train, val, test] = examples.map(|examples| Split::new(store.clone(), examples));
        let preprocessing = Preprocessing { shape, ..self.preprocessing.clone() };
        // These two fields index the images of the old storage.
        let (corrections, label_conflicts) = (Vec::new(), None);
        Ok(Dataset {
            preprocessing,
            train,
            val,
            test,
            corrections,
            label_conflicts,
            ..self.clone()
        })
    }
}
