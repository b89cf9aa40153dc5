//! Fits a model's novelty detector, and sets its threshold on images that its Gaussians have not seen.

use std::collections::HashMap;
use std::ops::Range;

use faer::Mat;
use flcnn_model::{FeatureGaussian, NoveltyDetector, NoveltyInputs};
use flcnn_ridge::{compute_eigendecomposition, to_row_major};
use flcnn_runtime::Result;

/// The fraction of held-out images that are flagged as unknown.
const FALSE_POSITIVE_RATE: f64 = 0.05;
/// A training image is left out if its held-out distance exceeds this multiple of this quantile.
const OUTLIER_FACTOR: f32 = 3.0;
const OUTLIER_QUANTILE: f64 = 0.9;
const MAX_RANK: usize = 64;
/// The axes span far fewer directions than the images, so they do not store any image's features.
const MIN_IMAGES_PER_AXIS: usize = 4;
const MIN_IMAGE_COUNT: usize = 8;
/// With fewer validation images, their quantile is less reliable than cross-validation.
const MIN_VAL_COUNT: usize = 100;
const FOLD_COUNT: usize = 5;
const SUBSPACE_ITERATIONS: usize = 3;
/// Bounds the f32 cancellation in a distance, as a fraction of the largest variance.
const MIN_RESIDUAL_FRACTION: f32 = 1e-4;
/// Unit-length vectors that vary by less are identical up to rounding.
const MIN_VARIANCE: f32 = 1e-10;

/// Returns how many of `image_count` images suffice to fit a detector or its threshold.
pub fn choose_sample_size(image_count: usize) -> usize {
    (image_count / 10).clamp(500, 2000)
}

/// Returns a fold index for each of `labels`. Similar images are mostly adjacent, so each fold is a
/// contiguous block of each class.
pub fn assign_block_folds(labels: &[u32]) -> Vec<usize> {
    let mut class_sizes = HashMap::<_, usize>::new();
    labels.iter().for_each(|label| *class_sizes.entry(label).or_default() += 1);
    let mut visited_counts = HashMap::<_, usize>::new();
    let assign_fold = |label| {
        let count = visited_counts.entry(label).or_default();
        *count += 1;
        // The offset spreads classes of one image over the folds.
        ((*count - 1) * FOLD_COUNT / class_sizes[label] + *label as usize) % FOLD_COUNT
    };
    labels.iter().map(assign_fold).collect()
}

/// The rows of [`NoveltyInputs`] for a sample of the images.
pub struct NoveltySample {
    pub inputs: NoveltyInputs,
    pub group_sizes: Vec<usize>,
    /// Each training row, with its fold. Related images share a fold.
    pub train: Vec<(Vec<f32>, usize)>,
    /// Rows of images that the network was not trained on.
    pub val: Vec<Vec<f32>>,
}

impl NoveltySample {
    /// Returns whether `val_count` validation images would set the threshold.
    pub fn uses_validation(val_count: usize) -> bool {
        val_count >= MIN_VAL_COUNT
    }

    /// Returns the detector, or `None` if there are too few training images.
    pub fn fit_detector(&self) -> Result<Option<NoveltyDetector>> {
        if self.train.len() < MIN_IMAGE_COUNT {
            return Ok(None);
        }
        let mut groups = Vec::new();
        let mut scores = Vec::new();
        let mut offset = 0;
        for &size in &self.group_sizes {
            let (mut group, mut distances) = self.fit_group(offset..offset + size)?;
            offset += size;
            // Each group contributes equally to the score of a typical image.
            let scale = compute_quantile(&distances, 0.5).max(1.0).recip();
            group.weight *= scale;
            distances.iter_mut().for_each(|distance| *distance *= scale);
            scores.resize(distances.len(), 0.0);
            scores.iter_mut().zip(distances).for_each(|(score, distance)| *score += distance);
            groups.push(group);
        }
        if scores.is_empty() {
            return Ok(None);
        }
        let threshold = compute_quantile(&scores, 1.0 - FALSE_POSITIVE_RATE).max(1.0);
        groups.iter_mut().for_each(|group| group.weight /= threshold);
        Ok(Some(NoveltyDetector { inputs: self.inputs, groups }))
    }

    /// Returns the Gaussian of the values in `columns`, and the distances of held-out images.
    fn fit_group(&self, columns: Range<usize>) -> Result<(FeatureGaussian, Vec<f32>)> {
        let rank =
            MAX_RANK.min(columns.len() / 2).min(self.train.len() / MIN_IMAGES_PER_AXIS).max(1);
        let mut scored_rows = Vec::new();
        for fold_index in 0..FOLD_COUNT {
            let [held_out, rows] = [true, false].map(|is_held_out| {
                let rows = self
                    .train
                    .iter()
                    .filter(|(_, fold)| (fold % FOLD_COUNT == fold_index) == is_held_out);
                Vec::from_iter(rows.map(|(row, _)| &row[columns.clone()]))
            });
            if !held_out.is_empty() && !rows.is_empty() {
                let gaussian = fit_gaussian(&rows, rank.min(rows.len()))?;
                scored_rows
                    .extend(held_out.into_iter().map(|row| (row, gaussian.compute_distance(row))));
            }
        }
        let mut distances = Vec::from_iter(scored_rows.iter().map(|&(_, distance)| distance));
        // An outlier, such as a blank frame, would get an axis of its own and make its kind familiar.
        let max_distance = OUTLIER_FACTOR * compute_quantile(&distances, OUTLIER_QUANTILE);
        let mut inliers =
            Vec::from_iter(scored_rows.iter().filter(|row| row.1 <= max_distance).map(|row| row.0));
        if inliers.is_empty() {
            inliers.extend(self.train.iter().map(|(row, _)| &row[columns.clone()]));
        }
        let gaussian = fit_gaussian(&inliers, rank.min(inliers.len()))?;
        if !self.val.is_empty() {
            distances = self
                .val
                .iter()
                .map(|row| gaussian.compute_distance(&row[columns.clone()]))
                .collect();
        }
        Ok((gaussian, distances))
    }
}

/// Fits `rank` principal axes to the unit-length `rows` by subspace iteration.
fn fit_gaussian(rows: &[&[f32]], rank: usize) -> Result<FeatureGaussian> {
    let [row_count, size] = [rows.len(), rows[0].len()];
    let factors =
        Vec::from_iter(rows.iter().map(|row| FeatureGaussian::compute_normalization(row)));
    let mut mean = vec![0.0; size];
    for (row, factor) in rows.iter().zip(&factors) {
        mean.iter_mut()
            .zip(*row)
            .for_each(|(mean, value)| *mean += factor * value / row_count as f32);
    }
    // Each column is one image.
    let centered =
        Mat::from_fn(size, row_count, |index, row| factors[row] * rows[row][index] - mean[index]);
    let mut basis =
        Mat::from_fn(size, rank, |index, axis| centered[(index, axis * row_count / rank)]);
    for _ in 0..SUBSPACE_ITERATIONS {
        basis = (&centered * (centered.transpose() * &basis)).qr().compute_thin_Q();
    }
    let projections = basis.transpose() * &centered;
    let (mut variances, rotation) =
        compute_eigendecomposition(&projections * projections.transpose())?;
    variances.iter_mut().for_each(|variance| *variance /= row_count as f32);
    let residual_sum =
        centered.squared_norm_l2() / row_count as f32 - variances.iter().sum::<f32>();
    let residual_variance = (residual_sum / (size - rank).max(1) as f32)
        .max(MIN_RESIDUAL_FRACTION * variances[0])
        .max(MIN_VARIANCE);
    let axes = basis * rotation;
    let get_length =
        |axis: usize| (1.0 - residual_variance / variances[axis].max(residual_variance)).sqrt();
    let axes = Mat::from_fn(size, rank, |index, axis| axes[(index, axis)] * get_length(axis));
    Ok(FeatureGaussian {
        mean,
        axes: to_row_major(axes.as_ref()),
        weight: residual_variance.recip(),
    })
}

/// Returns the value that a new sample from the distribution of `values` stays below with at least
/// `probability`, or the largest value if there are too few for that. Returns 0 without values.
fn compute_quantile(values: &[f32], probability: f64) -> f32 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f32::total_cmp);
    let rank = (probability * (values.len() + 1) as f64).ceil() as usize;
    sorted.get(rank - 1).or(sorted.last()).copied().unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;
    use rand::rngs::ChaCha8Rng;

    use super::*;

    const SIZE: usize = 40;

    /// Returns rows that vary mostly in their first four values, with `offset` added to the last.
    fn create_rows(count: usize, offset: f32, seed: u64) -> Vec<Vec<f32>> {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut create_value = |index| {
            let spread = if index < 4 { 0.5 } else { 0.02 };
            1.0 + spread * rng.random_range(-1.0..1.0) + offset * f32::from(index == SIZE - 1)
        };
        Vec::from_iter((0..count).map(|_| (0..SIZE).map(&mut create_value).collect()))
    }

    fn fit_rows(train: Vec<Vec<f32>>, val: Vec<Vec<f32>>) -> Option<NoveltyDetector> {
        let train = train.into_iter().zip(0..).collect();
        let sample =
            NoveltySample { inputs: NoveltyInputs::default(), group_sizes: vec![SIZE], train, val };
        sample.fit_detector().unwrap()
    }

    #[test]
    fn threshold_flags_a_twentieth_of_new_rows_and_all_rows_off_the_principal_axes() {
        for val_count in [0, 400] {
            let detector =
                fit_rows(create_rows(400, 0.0, 0), create_rows(val_count, 0.0, 1)).unwrap();
            let count_flagged = |offset| {
                create_rows(1000, offset, 2)
                    .iter()
                    .filter(|row| detector.compute_score(row) > 1.0)
                    .count()
            };
            assert!((20..80).contains(&count_flagged(0.0)), "{}", count_flagged(0.0));
            // The offset is smaller than the variation along the axes.
            assert_eq!(count_flagged(0.2), 1000);
        }
    }

    #[test]
    fn outlier_among_the_training_rows_stays_unknown() {
        let outlier = create_rows(1, 1.0, 1);
        let detector =
            fit_rows([create_rows(60, 0.0, 0), outlier.clone()].concat(), Vec::new()).unwrap();
        assert!(detector.compute_score(&outlier[0]) > 10.0);
    }

    #[test]
    fn identical_or_zero_rows_give_finite_scores_and_few_rows_give_no_detector() {
        for value in [0.0, 3.0] {
            let detector = fit_rows(vec![vec![value; SIZE]; 20], Vec::new()).unwrap();
            assert!(detector.compute_score(&[value; SIZE]) <= 1.0);
            let other_score = detector.compute_score(&create_rows(1, 0.0, 0)[0]);
            assert!(other_score > 1.0 && other_score.is_finite(), "{other_score}");
        }
        assert!(fit_rows(create_rows(7, 0.0, 0), Vec::new()).is_none());
    }
}
