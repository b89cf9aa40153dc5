//! The fingerprints of a model's training images, by which evaluation and updates detect these images
//! and their copies. Fingerprints identify private images, so they are never part of a model file.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::thumbnail::Thumbnail;

/// The part of a model that an image trained. The fingerprint file stores the variants by position.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Usage {
    /// The image is not in the sufficient statistics that an update extends.
    Units,
    /// The image is in the sufficient statistics.
    Statistics {
        /// The model's class index for the image. `None` if the image was added under several
        /// classes, or if the model file has format 2 to 5.
        label: Option<u32>,
    },
}

/// The record of one training image.
#[derive(Clone, Debug, PartialEq)]
pub struct TrainingImage {
    /// The part of the model that the image trained.
    pub usage: Usage,
    /// `None` for model formats 1 to 5, whose images therefore match only identical pixels.
    pub thumbnail: Option<Arc<Thumbnail>>,
}

/// The images that trained a model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrainingSet {
    /// The training images, keyed by the hash of their pixels.
    pub images: BTreeMap<u64, TrainingImage>,
    /// The pixel hashes of the held-out validation images, which the split verified are not copies.
    pub held_out: BTreeSet<u64>,
    /// Whether the model was also trained on images whose fingerprints are unavailable.
    pub is_incomplete: bool,
}

impl TrainingSet {
    /// Returns the set of a model whose fingerprints are unavailable.
    pub fn unknown() -> Self {
        Self { is_incomplete: true, ..Self::default() }
    }

    /// Marks all images as absent from the sufficient statistics.
    pub fn clear_statistics_usage(&mut self) {
        self.images.values_mut().for_each(|image| image.usage = Usage::Units);
    }

    /// Adds the images of `other`, the training set of a model whose units are reused.
    pub fn inherit(&mut self, other: &Self) {
        self.images.extend(other.images.iter().map(|(&hash, image)| (hash, image.clone())));
        self.is_incomplete |= other.is_incomplete;
        self.clear_statistics_usage();
    }
}
