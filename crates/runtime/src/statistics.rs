//! The sufficient statistics of a ridge regression, which the solver computes and models store.

use std::sync::Arc;

/// Sums over feature rows x with weights a. They are taken around a center near the mean, so that
/// subtracting the exact mean later loses little precision.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SufficientStatistics {
    /// An estimate of each feature's mean.
    pub center: Vec<f32>,
    /// Σ a for each class.
    pub class_totals: Vec<f64>,
    /// Σ a · (x − center), as a features × classes matrix.
    pub class_sums: Vec<f32>,
    /// The upper triangle of Σ a · (x − center)ᵀ(x − center), row by row, or empty if it is not
    /// stored. It dominates a model's size, so clones share it.
    pub packed_gram: Arc<Vec<f32>>,
}

impl SufficientStatistics {
    /// Whether all arrays, including the Gram matrix, have the lengths for these dimensions.
    pub fn has_dimensions(&self, feature_count: usize, class_count: usize) -> bool {
        self.center.len() == feature_count
            && self.class_totals.len() == class_count
            && self.class_sums.len() == feature_count * class_count
            && self.packed_gram.len() == feature_count * (feature_count + 1) / 2
    }
}
