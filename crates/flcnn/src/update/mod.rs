//! Changes the least-squares head of a trained model for new images, new classes or corrected labels.
//! The units stay frozen.

mod class_mapping;
mod label_changes;
mod refit;
mod statistics;
mod stored_examples;

use flcnn_model::Model;

pub use refit::refit;
pub use statistics::update;
pub use stored_examples::StoredExamples;

/// The result of [`update`] or [`refit`].
#[derive(Clone, Debug)]
pub struct Updated {
    /// The model with the same units and a new head. It can be updated again.
    pub model: Model,
    /// The number of images that were added.
    pub added_count: usize,
    /// The number of images that were not added, because the model was already trained on them.
    pub known_count: usize,
    /// The number of earlier images whose label changed.
    pub relabeled_count: usize,
    /// The number of earlier images that corrections excluded.
    pub removed_count: usize,
    /// The names of the new classes, which are appended to the model's classes.
    pub new_classes: Vec<String>,
    /// Warnings about assumptions and about checks that could not be made.
    pub notes: Vec<String>,
}
