//! Classification metrics, computed from a model's predictions on labeled images.

mod class_matching;
mod confusion;
mod coverage;
mod score;

use flcnn_compute::formulas::{argmax, softmax};
use flcnn_data::Example;

pub(crate) use class_matching::{ClassMatch, ClassMatches, format_class_list, match_classes};
pub use confusion::ConfusionMatrix;
pub(crate) use coverage::list_coverages;
pub(crate) use score::compute_wilson_bounds;
pub use score::{ClassMetrics, Score, format_percent};

/// The note that accompanies the validation metrics of a model selected by validation accuracy.
pub const SELECTION_BIAS_NOTE: &str = "validation accuracy selects among stages or candidates, \
                                       so the validation metrics are optimistic";

/// A model's prediction for one labeled image.
#[derive(Clone, Copy, Debug)]
pub struct LabeledPrediction {
    /// The image, with its label as an index into the model's classes.
    pub example: Example,
    /// The index of the class with the largest logit.
    pub predicted_class: u32,
    /// The logit of `predicted_class` minus the logit of the label.
    pub logit_margin: f32,
    /// The probability of `predicted_class`.
    pub probability: f32,
}

impl LabeledPrediction {
    pub(crate) fn from_logits(example: Example, logits: &[f32]) -> Self {
        Self::from_scaled_logits(example, logits, 1.0)
    }

    /// Like [`Self::from_logits`], for `logits` times the positive `factor`.
    pub(crate) fn from_scaled_logits(example: Example, logits: &[f32], factor: f32) -> Self {
        let class_index = argmax(logits);
        let mut probabilities = Vec::from_iter(logits.iter().map(|logit| factor * logit));
        softmax(&mut probabilities);
        Self {
            example,
            predicted_class: class_index as u32,
            logit_margin: factor * (logits[class_index] - logits[example.label as usize]),
            probability: probabilities[class_index],
        }
    }

    /// Returns whether the predicted class equals the label.
    pub fn is_correct(&self) -> bool {
        self.predicted_class == self.example.label
    }
}

/// A model's predictions on the evaluation splits of a dataset.
#[derive(Clone, Debug, Default)]
pub struct SplitPredictions {
    /// One prediction for each validation image, or the out-of-fold prediction for each training
    /// image.
    pub val: Vec<LabeledPrediction>,
    /// One prediction for each test image.
    pub test: Vec<LabeledPrediction>,
}
