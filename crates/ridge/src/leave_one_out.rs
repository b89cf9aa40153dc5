//! Exact leave-one-out scores at any penalty, from one eigendecomposition.

use faer::{Mat, MatRef};
use flcnn_runtime::Result;

use crate::linear_algebra::{compute_eigendecomposition, to_row_major};
use crate::standardization::center_targets;

/// A standardised regression in the basis of its principal components.
pub struct LeaveOneOutCv<'a> {
    /// Rows × components.
    coordinates: Mat<f32>,
    /// The squared norm of each column of `coordinates`.
    eigenvalues: Vec<f32>,
    /// Components × classes.
    projected_targets: Mat<f32>,
    targets: Vec<f32>,
    priors: Vec<f64>,
    row_weights: &'a [f64],
}

impl<'a> LeaveOneOutCv<'a> {
    /// `h` must be standardised, with each row scaled by the square root of its weight.
    pub fn new(h: MatRef<f32>, labels: &[u32], row_weights: &'a [f64]) -> Result<Self> {
        let is_tall = h.nrows() > h.ncols();
        let gram = if is_tall { h.transpose() * h } else { h * h.transpose() };
        let (eigenvalues, eigenvectors) = compute_eigendecomposition(gram)?;
        let scale = |row, index: usize| eigenvectors[(row, index)] * eigenvalues[index].sqrt();
        let coordinates =
            if is_tall { h * &eigenvectors } else { Mat::from_fn(h.nrows(), h.nrows(), scale) };
        let class_count = labels.iter().max().map_or(0, |&last| last as usize + 1);
        let (priors, targets) = center_targets(labels, row_weights, class_count);
        let projected_targets = coordinates.transpose()
            * MatRef::from_row_major_slice(&targets, labels.len(), class_count);
        Ok(Self { coordinates, eigenvalues, projected_targets, targets, priors, row_weights })
    }

    /// Returns each row's scores from a fit on all other rows with `diagonal_term` added to the
    /// Gram matrix, and their weighted squared error.
    pub fn compute_scores(&self, diagonal_term: f64) -> (Vec<f32>, f64) {
        let Self { coordinates, row_weights, priors, .. } = self;
        let class_count = priors.len();
        let total_weight: f64 = row_weights.iter().sum();
        let inverses: Vec<_> =
            self.eigenvalues.iter().map(|value| 1.0 / (value + diagonal_term as f32)).collect();
        let solution = Mat::from_fn(inverses.len(), class_count, |component, class| {
            self.projected_targets[(component, class)] * inverses[component]
        });
        let mut scores = to_row_major((coordinates * solution).as_ref());
        let mut leverages: Vec<_> =
            row_weights.iter().map(|weight| (weight / total_weight) as f32).collect();
        for (component, inverse) in inverses.iter().enumerate() {
            for (leverage, value) in leverages.iter_mut().zip(coordinates.col_as_slice(component)) {
                *leverage += value * value * inverse;
            }
        }
        let mut squared_error = 0.0;
        for (index, (score, target)) in scores.iter_mut().zip(&self.targets).enumerate() {
            let (row, class) = (index / class_count, index % class_count);
            let residual = (target - *score) / (1.0 - leverages[row]).max(1e-6);
            *score =
                (f64::from(target - residual) / row_weights[row].sqrt() + priors[class]) as f32;
            squared_error += f64::from(residual).powi(2);
        }
        (scores, squared_error)
    }
}
