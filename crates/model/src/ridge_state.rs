//! The state of a model's last least-squares fit, from which an update adds more images.

use std::collections::BTreeMap;

use flcnn_compute::Fill;
use flcnn_runtime::SufficientStatistics;
use serde::{Deserialize, Serialize};

/// The settings and the sufficient statistics of a ridge regression.
#[derive(Clone, Debug, PartialEq)]
pub struct RidgeState {
    /// The ridge penalty.
    pub penalty: f64,
    /// The factor of `penalty` for each head, or empty if all are 1.
    pub penalty_factors: Vec<f32>,
    /// The rule that determines the weight of a new class.
    pub weighting: ClassWeights,
    /// The weight of one image of each class. `statistics` include it, so it cannot change.
    pub class_weights: Vec<f64>,
    /// The augmented views that each image contributes.
    pub views: ViewConfig,
    /// The weighted sums over all views of all images.
    pub statistics: SufficientStatistics,
}

/// The augmented views of each image in a least-squares fit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ViewConfig {
    /// The number of views of each image.
    pub count: usize,
    /// The maximum shift, as a fraction of each side. The first view is not shifted.
    pub max_shift: f64,
    /// The padding of shifted views.
    pub fill: Fill,
    /// Whether every second view is flipped horizontally.
    pub flip: bool,
}

/// The rule that weights each image by its class. Recipes and model files use its serialized form.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[serde(
    expecting = r#"expected "equal", "tempered", "balanced", or a table of class names and weights"#
)]
pub enum ClassWeights {
    /// All images have equal weight.
    Equal,
    /// An image's weight is inversely proportional to the square root of its class size. Rare classes
    /// get most of the benefit of `Balanced`, at almost no cost in overall accuracy.
    #[default]
    Tempered,
    /// All classes have equal total weight.
    Balanced,
    /// The weights by class name. Other classes have weight 1.
    #[serde(untagged)]
    Named(BTreeMap<String, f64>),
}

impl ClassWeights {
    /// Returns the weight of one image of each of the `classes`, which have `class_sizes` images.
    pub fn compute_weights(&self, classes: &[String], class_sizes: &[usize]) -> Vec<f64> {
        let nonempty_count = class_sizes.iter().filter(|&&size| size > 0).count();
        let mean_size = class_sizes.iter().sum::<usize>() as f64 / nonempty_count as f64;
        let compute_weight =
            |(name, &size): (&String, _)| self.compute_weight(name, size, mean_size);
        classes.iter().zip(class_sizes).map(compute_weight).collect()
    }

    /// Returns the weight of one image of the class `class_name`, which has `image_count` images.
    pub fn compute_weight(
        &self,
        class_name: &str,
        image_count: usize,
        mean_class_size: f64,
    ) -> f64 {
        let balanced_weight = mean_class_size / image_count.max(1) as f64;
        match self {
            Self::Equal => 1.0,
            Self::Tempered => balanced_weight.sqrt(),
            Self::Balanced => balanced_weight,
            Self::Named(weights) => weights.get(class_name).copied().unwrap_or(1.0),
        }
    }
}

impl RidgeState {
    /// Returns whether the settings are within the ranges that a recipe allows.
    pub(crate) fn is_valid(&self, class_count: usize, head_count: usize) -> bool {
        let is_in_range = |value: &f64| (1e-9..1e9).contains(value);
        is_in_range(&self.penalty)
            && [0, head_count].contains(&self.penalty_factors.len())
            && self.penalty_factors.iter().all(|&factor| is_in_range(&factor.into()))
            && self.class_weights.len() == class_count
            && self.class_weights.iter().all(is_in_range)
            && (1..=100).contains(&self.views.count)
            && (0.0..=0.5).contains(&self.views.max_shift)
    }
}
