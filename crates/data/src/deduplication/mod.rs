//! Finds related images (exact duplicates, near-duplicates and frames of one sequence), keeps them
//! on one side of a validation split, and matches images against a model's training set.

mod alignment;
mod clustering;
mod descriptor;
mod detector;
mod duplicate_index;
mod folds;
mod hold_out;
mod neighbors;
mod plane;
mod split_groups;
mod thumbnail;
mod training_set;
mod union_find;

pub use detector::DETECTOR_BYTES_PER_IMAGE;
pub use duplicate_index::{DuplicateIndex, LocatedExample};
pub use folds::distribute_groups;
pub use hold_out::HoldOut;
pub use training_set::TrainingMatch;
