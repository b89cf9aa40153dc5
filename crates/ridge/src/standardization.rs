//! Weighted standardisation of features and centering of targets.

use rayon::prelude::*;

use crate::linear_algebra::sum_weighted_rows;

/// Returns the factor vⱼ of each feature's penalty. The terms in `means` and the constant keep it
/// positive if all features are constant.
pub fn regularize_variances(variances: &[f64], means: impl Iterator<Item = f64>) -> Vec<f64> {
    let total =
        0.01 * variances.iter().sum::<f64>() + 1e-8 * means.map(|mean| mean * mean).sum::<f64>();
    variances.iter().map(|variance| variance + total / variances.len() as f64 + 1e-30).collect()
}

/// Standardises each column of `rows` and divides it by the square root of its penalty factor, then
/// scales each row by the square root of its weight. Returns the mean and the scale of each column.
pub fn standardize_rows(
    rows: &mut [f32],
    row_weights: &[f64],
    penalty_factors: &[f64],
) -> (Vec<f64>, Vec<f32>) {
    let row_length = rows.len() / row_weights.len();
    let total_weight: f64 = row_weights.iter().sum();
    let fractions = row_weights.iter().map(|weight| weight / total_weight);
    let means = sum_weighted_rows(rows, row_length, fractions);
    let mut variances = vec![0.0; row_length];
    for (row, weight) in rows.chunks(row_length).zip(row_weights) {
        for ((variance, &value), mean) in variances.iter_mut().zip(row).zip(&means) {
            *variance += weight / total_weight * (f64::from(value) - mean).powi(2);
        }
    }
    let variances = regularize_variances(&variances, means.iter().copied());
    let scales = Vec::from_iter(
        variances
            .iter()
            .zip(penalty_factors)
            .map(|(variance, factor)| (variance * factor).sqrt().recip() as f32),
    );
    rows.par_chunks_mut(row_length).zip(row_weights).for_each(|(row, weight)| {
        for ((value, mean), scale) in row.iter_mut().zip(&means).zip(&scales) {
            *value = ((f64::from(*value) - mean) * weight.sqrt()) as f32 * scale;
        }
    });
    (means, scales)
}

/// Returns the weighted prior of each class, and the one-hot targets, centered and scaled by the
/// square root of each row's weight.
pub fn center_targets(
    labels: &[u32],
    row_weights: &[f64],
    class_count: usize,
) -> (Vec<f64>, Vec<f32>) {
    let total_weight: f64 = row_weights.iter().sum();
    let mut priors = vec![0.0; class_count];
    for (&label, weight) in labels.iter().zip(row_weights) {
        priors[label as usize] += weight / total_weight;
    }
    let mut targets = Vec::with_capacity(labels.len() * class_count);
    for (&label, weight) in labels.iter().zip(row_weights) {
        let centered = (0..).zip(&priors).map(|(class, prior)| f64::from(label == class) - prior);
        targets.extend(centered.map(|target| (target * weight.sqrt()) as f32));
    }
    (priors, targets)
}
