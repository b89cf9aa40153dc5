//! The dataset readers, image cache, deduplication and splits of flcnn.
//!
//! [`Dataset::read`] is the entry point for every format. A reader in `sources` lists each image
//! with its split and class; `decoding` converts the images to pixels, with the same code as
//! prediction, and stores them in the `cache`; `deduplication` finds the duplicates among them.
//! This crate prints nothing, and writes only to the cache.
//!
//! The feature `parquet` enables Parquet files, and `download` enables datasets by name.

mod cache;
mod corrections;
mod dataset;
mod decoding;
mod deduplication;
mod fashion_sample;
mod group_by;
mod image_store;
mod inventory;
mod label_options;
mod labels;
mod open;
mod pictures;
mod reading;
mod sources;
mod split;
mod split_kind;

pub use cache::{Cache, FeatureTable};
pub use dataset::{Correction, Dataset, MAX_CLASSES, MAX_IMAGES, SkippedFile};
pub use decoding::find_max_decode_bytes;
pub use deduplication::{
    DETECTOR_BYTES_PER_IMAGE, DuplicateIndex, HoldOut, LocatedExample, TrainingMatch,
    distribute_groups,
};
pub use group_by::GroupBy;
pub use inventory::InventoryEntry;
pub use label_options::LabelOptions;
pub use labels::{LabelEncoding, normalize_class_name};
pub use pictures::Pictures;
pub use reading::{DataSource, Reading, ReadingProgress};
pub use sources::{ArrayImages, list_image_files};
pub use split::{Example, Split};
pub use split_kind::SplitKind;
