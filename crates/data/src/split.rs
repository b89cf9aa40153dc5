//! Lists of labelled images that refer to a dataset's pixel storage.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use flcnn_compute::{Pixels, Sample, Shape};
use flcnn_image::{DataError, Preprocessing};
use flcnn_runtime::Ranks;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::cache::FeatureTable;
use crate::image_store::ImageStore;

/// The size of the chunks in which a pass over a split copies its pixels.
pub(crate) const BYTES_PER_CHUNK: usize = 4 << 20;

/// One labelled image of a [`Split`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Example {
    /// The index among all images of the dataset.
    pub image_index: u32,
    /// The index into the classes of the dataset.
    pub label: u32,
}

/// Labelled images of one shape. Cloning and filtering copy no pixels.
#[derive(Clone)]
pub struct Split {
    pub(crate) store: Arc<ImageStore>,
    examples: Arc<[Example]>,
}

impl Split {
    pub(crate) fn new(store: Arc<ImageStore>, examples: Vec<Example>) -> Self {
        Self { store, examples: examples.into() }
    }

    /// Returns the number of examples.
    pub fn len(&self) -> usize {
        self.examples.len()
    }

    /// Returns whether there are no examples.
    pub fn is_empty(&self) -> bool {
        self.examples.is_empty()
    }

    /// Returns the shape of every image.
    pub fn shape(&self) -> Shape {
        self.store.shape
    }

    /// Returns the examples, in the order of the dataset.
    pub fn members(&self) -> &[Example] {
        &self.examples
    }

    /// Returns the pixels of `example` in height, width, channel order.
    ///
    /// # Panics
    ///
    /// If the image is in another rank's shard.
    pub fn image(&self, example: Example) -> &[u8] {
        self.store.get_image(example.image_index)
    }

    /// Returns the path of `example`, relative to the dataset's directory. For a file of many
    /// images, `#` and the zero-based index in that file follow.
    pub fn name(&self, example: Example) -> &str {
        &self.store.names[example.image_index as usize]
    }

    /// Returns the 64-bit XXH3 hash of the pixels of `example`. The hash is stable across releases,
    /// so it may be stored.
    pub fn fingerprint(&self, example: Example) -> u64 {
        self.store.fingerprints[example.image_index as usize]
    }

    /// Returns the [`fingerprint`](Self::fingerprint) of each example.
    pub fn fingerprints(&self) -> impl Iterator<Item = u64> {
        self.examples.iter().map(|&example| self.fingerprint(example))
    }

    /// Returns the dataset's table for the rows of `row_length` values that the feature extractor
    /// with the hash `extractor_key` computes. The table is in the cache if the dataset was read
    /// through one, and otherwise temporary. Returns `None` if no directory is writable.
    pub fn open_feature_table(
        &self,
        extractor_key: u128,
        row_length: usize,
    ) -> Option<FeatureTable> {
        self.store.feature_cache.open_table(extractor_key, row_length, self.ranks())
    }

    /// Returns the number of examples in each of `class_count` classes.
    pub fn count_per_class(&self, class_count: usize) -> Vec<usize> {
        let mut counts = vec![0; class_count];
        for example in self.members() {
            counts[example.label as usize] += 1;
        }
        counts
    }

    /// Returns a split with these `examples` of the same dataset.
    pub fn with_examples(&self, examples: Vec<Example>) -> Split {
        Self::new(self.store.clone(), examples)
    }

    /// Returns the examples that satisfy `predicate`, in the same order.
    pub fn filter(&self, mut predicate: impl FnMut(Example) -> bool) -> Split {
        let examples = self.examples.iter().copied().filter(|&example| predicate(example));
        self.with_examples(examples.collect())
    }

    /// Returns the first `count` examples.
    pub fn take(&self, count: usize) -> Split {
        self.with_examples(self.examples.iter().copied().take(count).collect())
    }

    /// Returns at most `max_count` evenly spaced examples.
    pub fn subsample_evenly(&self, max_count: usize) -> Split {
        let count = max_count.min(self.len());
        let examples = (0..count).map(|index| self.examples[index * self.len() / count]);
        self.with_examples(examples.collect())
    }

    /// Returns `fraction` of the examples of each class, rounded up and evenly spaced.
    pub fn subsample_stratified(&self, fraction: f64) -> Split {
        let mut visited_counts = HashMap::new();
        self.filter(|example| {
            let count: &mut f64 = visited_counts.entry(example.label).or_default();
            *count += 1.0;
            (*count * fraction).ceil() > ((*count - 1.0) * fraction).ceil()
        })
    }

    /// Returns the ranks across which the pixels are sharded.
    pub fn ranks(&self) -> &Ranks {
        &self.store.ranks
    }

    /// Returns the examples in this rank's shard.
    pub fn local_shard(&self) -> Split {
        self.filter(|example| self.ranks().owns_image(example.image_index))
    }

    /// Returns one value for each example, given each rank's values for its local shard.
    pub(crate) fn all_gather<T: Serialize + DeserializeOwned>(&self, local: Vec<T>) -> Vec<T> {
        self.ranks()
            .gather_in_image_order(self.examples.iter().map(|example| example.image_index), local)
    }

    /// Returns the concatenated pixels of all examples, resized to `height` and `width`. All ranks
    /// must call this.
    pub fn gather_resized(&self, [height, width]: [usize; 2]) -> Result<Vec<u8>, DataError> {
        let target = Preprocessing::new(Shape { height, width, ..self.shape() });
        let mut resized = Vec::new();
        self.for_each_local_chunk(|pixels| {
            resized.extend(target.resize_each(pixels, self.shape()))
        })?;
        if self.ranks().is_single_process() {
            return Ok(resized);
        }
        let images = resized.chunks(target.shape.value_count()).map(Vec::from);
        Ok(self.all_gather(images.collect()).concat())
    }

    /// Calls `visit` with the pixels of this rank's shard, in order and in chunks of whole images.
    pub fn for_each_local_chunk(&self, mut visit: impl FnMut(&[u8])) -> Result<(), DataError> {
        let images_per_chunk = BYTES_PER_CHUNK.div_ceil(self.shape().value_count());
        for examples in self.local_shard().examples.chunks(images_per_chunk) {
            let indices = examples.iter().map(|example| example.image_index);
            visit(&self.store.copy_images(indices).map_err(DataError::from_cache_error)?);
        }
        Ok(())
    }

    /// Returns pixel storage that contains the images of `samples`, and the samples with their
    /// indices into that storage. The images must be in this rank's shard. Pixels are copied only
    /// if the dataset is paged from disk.
    pub fn load_batch(&self, samples: &[Sample]) -> Result<(Pixels, Vec<Sample>), DataError> {
        let indices = samples.iter().map(|sample| sample.image_index);
        let reindex = |(&sample, image_index): (&Sample, u32)| Sample { image_index, ..sample };
        if self.store.paged_file.is_some() {
            let pixels = self.store.copy_images(indices).map_err(DataError::from_cache_error)?;
            return Ok((Arc::new(pixels), samples.iter().zip(0..).map(reindex).collect()));
        }
        let local_indices = indices.map(|index| self.store.get_local_index(index));
        Ok((self.store.pixels.clone(), samples.iter().zip(local_indices).map(reindex).collect()))
    }
}

impl fmt::Debug for Split {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} images of {}", self.len(), self.shape())
    }
}
