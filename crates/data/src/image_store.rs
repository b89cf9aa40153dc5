//! The pixel storage that all splits of a dataset refer to, in memory or in the cache.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use flcnn_compute::{Pixels, Shape};
use flcnn_image::Thumbnail;
use flcnn_runtime::Ranks;
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::FeatureCache;

pub struct ImageStore {
    pub shape: Shape,
    pub ranks: Ranks,
    /// The pixels of this rank's shard.
    pub pixels: Pixels,
    /// The file that `pixels` maps, if it is too large to keep resident. Accessed pages of a
    /// mapping count towards the process's memory, so every pass over the images reads from this
    /// file.
    pub paged_file: Option<Mutex<File>>,
    /// The directory of the cache entry that `pixels` maps, if any.
    pub cache_directory: Option<PathBuf>,
    pub feature_cache: FeatureCache,
    /// The name of each image of all ranks. `fingerprints` and `thumbnails` have the same order.
    pub names: Vec<String>,
    pub fingerprints: Vec<u64>,
    /// Computed on first use.
    pub thumbnails: Vec<OnceLock<Arc<Thumbnail>>>,
}

impl ImageStore {
    pub fn from_pixels(shape: Shape, pixels: Vec<u8>, names: Vec<String>) -> Self {
        Self {
            shape,
            ranks: Ranks::default(),
            fingerprints: pixels.chunks(shape.value_count()).map(xxh3_64).collect(),
            pixels: Arc::new(pixels),
            paged_file: None,
            cache_directory: None,
            feature_cache: FeatureCache::default(),
            thumbnails: vec![OnceLock::new(); names.len()],
            names,
        }
    }

    /// Returns an in-memory store with the pixels of only this process's shard among `ranks`.
    pub fn copy_shard(&self, ranks: &Ranks) -> io::Result<Self> {
        let indices = (0..self.names.len() as u32).filter(|&index| ranks.owns_image(index));
        Ok(Self {
            shape: self.shape,
            ranks: ranks.clone(),
            pixels: Arc::new(self.copy_images(Vec::from_iter(indices).into_iter())?),
            paged_file: None,
            cache_directory: None,
            feature_cache: self.feature_cache.clone(),
            names: self.names.clone(),
            fingerprints: self.fingerprints.clone(),
            thumbnails: self.thumbnails.clone(),
        })
    }

    /// Returns the index in `pixels` of the image at `image_index`, which must be in this rank's
    /// shard.
    pub fn get_local_index(&self, image_index: u32) -> u32 {
        assert!(
            self.ranks.owns_image(image_index),
            "image {image_index} is in another rank's shard"
        );
        self.ranks.get_local_index(image_index)
    }

    pub fn get_image(&self, image_index: u32) -> &[u8] {
        let image_bytes = self.shape.value_count();
        let offset = self.get_local_index(image_index) as usize * image_bytes;
        &(*self.pixels).as_ref()[offset..][..image_bytes]
    }

    /// Returns the concatenated pixels of the images at `indices`.
    pub fn copy_images(&self, indices: impl ExactSizeIterator<Item = u32>) -> io::Result<Vec<u8>> {
        let image_bytes = self.shape.value_count();
        let mut pixels = vec![0; indices.len() * image_bytes];
        let mut file = self.paged_file.as_ref().map(|file| file.lock().expect("no reader panics"));
        for (index, image) in indices.zip(pixels.chunks_mut(image_bytes)) {
            let Some(file) = &mut file else {
                image.copy_from_slice(self.get_image(index));
                continue;
            };
            file.seek(SeekFrom::Start(
                u64::from(self.get_local_index(index)) * image_bytes as u64,
            ))?;
            file.read_exact(image)?;
        }
        Ok(pixels)
    }
}
