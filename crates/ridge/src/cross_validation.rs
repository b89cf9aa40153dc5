//! Selects the penalty and its group factors by leave-one-out cross-validation on a subproblem with
//! fewer rows and features. It keeps their ratio, on which the best penalty depends most.

use std::collections::HashMap;
use std::mem::take;

use faer::MatRef;
use flcnn_compute::MATRIX_BATCH_ROWS;
use flcnn_runtime::Result;
use rand::prelude::*;
use rand::rngs::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::calibration::{compute_cross_entropy, fit_inverse_temperature};
use crate::feature_groups::search_factors;
use crate::leave_one_out::LeaveOneOutCv;
use crate::linear_algebra::sum_weighted_rows;
use crate::method::{PENALTY_COUNT, compute_subproblem_shape};
use crate::problem::{RidgeProblem, RowSource, gather_rows};
use crate::standardization::standardize_rows;

/// The subproblem drops classes until it has this many rows per class.
const MIN_ROWS_PER_CLASS: usize = 20;
/// If no class has two rows, cross-validation is impossible and these defaults apply. The penalty
/// is a multiple of the minimum penalty.
const DEFAULT_PENALTY_FACTOR: f64 = 1000.0;
const DEFAULT_INVERSE_TEMPERATURE: f64 = 10.0;
const CHECKPOINT_KEY: &str = "pilot";

#[derive(Serialize, Deserialize)]
pub struct RegularizationSearch {
    /// Each feature's mean over the sampled rows.
    pub center: Vec<f32>,
    pub penalty: f64,
    pub group_factors: Vec<f32>,
    pub inverse_temperature: f64,
}

/// Loads the search result from a checkpoint, or computes it and broadcasts it from rank 0.
pub fn search_penalty(
    problem: &RidgeProblem,
    source: &mut dyn RowSource,
) -> Result<RegularizationSearch> {
    let checkpoints = source.checkpoints();
    // The checkpoint's array holds the center, followed by the group factors.
    let mut values = vec![0.0; problem.feature_count + problem.group_sizes.len()];
    if let Some((penalty, inverse_temperature)) =
        checkpoints.load(CHECKPOINT_KEY, &mut [&mut values])?
    {
        let group_factors = values.split_off(problem.feature_count);
        let center = values;
        return Ok(RegularizationSearch { center, penalty, group_factors, inverse_temperature });
    }
    let search = source.ranks().broadcast(cross_validate(problem, source)?);
    let state = (search.penalty, search.inverse_temperature);
    let values = [&search.center[..], &search.group_factors].concat();
    checkpoints.save_if_due(CHECKPOINT_KEY, true, &state, &[&values])?;
    Ok(search)
}

fn cross_validate(
    problem: &RidgeProblem,
    source: &mut dyn RowSource,
) -> Result<RegularizationSearch> {
    let RidgeProblem { feature_count, image_count, class_weights, .. } = *problem;
    // An augmented view carries less information than a new image.
    let effective_row_count = (image_count as f64 * problem.labels.len() as f64).sqrt();
    let [max_row_count, column_count] =
        compute_subproblem_shape(effective_row_count, feature_count as f64);
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let (rows, labels) = sample_rows(&problem.labels[..image_count], max_row_count, &mut rng);
    let mut columns = rand::seq::index::sample(&mut rng, feature_count, column_count).into_vec();
    columns.sort_unstable();
    let row_weights: Vec<_> =
        rows.iter().map(|&row| class_weights[problem.labels[row] as usize]).collect();
    let total_weight: f64 = row_weights.iter().sum();

    let mut submatrix = Vec::with_capacity(rows.len() * column_count);
    let mut center = vec![0.0; feature_count];
    let mut batch = vec![0.0; MATRIX_BATCH_ROWS * feature_count];
    for (rows, weights) in rows.chunks(MATRIX_BATCH_ROWS).zip(row_weights.chunks(MATRIX_BATCH_ROWS))
    {
        let batch = &mut batch[..rows.len() * feature_count];
        gather_rows(source, rows, batch)?;
        source.report_progress(0.0)?;
        for row in batch.chunks(feature_count) {
            submatrix.extend(columns.iter().map(|&column| row[column]));
        }
        let fractions = weights.iter().map(|weight| weight / total_weight);
        let sums = sum_weighted_rows(batch, feature_count, fractions);
        center.iter_mut().zip(sums).for_each(|(mean, sum)| *mean += sum);
    }
    let center = center.into_iter().map(|mean| mean as f32).collect();
    let min_penalty = problem.size().get_min_penalty();
    if labels.iter().max().is_some_and(|&last| last as usize + 1 == labels.len()) {
        let penalty =
            problem.penalty.unwrap_or(DEFAULT_PENALTY_FACTOR * min_penalty).max(min_penalty);
        let inverse_temperature = DEFAULT_INVERSE_TEMPERATURE;
        let group_factors = vec![1.0; problem.group_sizes.len()];
        return Ok(RegularizationSearch { center, penalty, group_factors, inverse_temperature });
    }

    // With fewer features the subproblem explains less of the labels, so it needs a larger penalty.
    // The exponent was measured on CIFAR-10, from 1,024 to 14,000 features.
    let feature_fraction = column_count as f64 / feature_count as f64;
    let penalty_ratio = feature_fraction.powf(0.4) * effective_row_count / rows.len() as f64;
    let candidates = match problem.penalty {
        Some(penalty) => vec![penalty.max(min_penalty)],
        None => (0..PENALTY_COUNT).map(|step| min_penalty * f64::from(1 << step)).collect(),
    };
    let (group_factors, (penalty, inverse_temperature)) =
        search_factors(problem.group_sizes, |group_factors| {
            let feature_factors = problem.expand_factors(group_factors);
            let factors = Vec::from_iter(columns.iter().map(|&column| feature_factors[column]));
            // Only a search over several groups needs the submatrix again.
            let has_groups = problem.group_sizes.len() > 1;
            let mut standardized =
                if has_groups { submatrix.clone() } else { take(&mut submatrix) };
            standardize_rows(&mut standardized, &row_weights, &factors);
            let h = MatRef::from_row_major_slice(&standardized, rows.len(), column_count);
            let leave_one_out = LeaveOneOutCv::new(h, &labels, &row_weights)?;
            let (penalty, (scores, _)) = (candidates.iter())
                .map(|&penalty| {
                    (penalty, leave_one_out.compute_scores(penalty * penalty_ratio * total_weight))
                })
                .min_by(|(_, a), (_, b)| a.1.total_cmp(&b.1))
                .expect("there is a candidate");
            let inverse_temperature = fit_inverse_temperature(&scores, &labels);
            let loss = compute_cross_entropy(&scores, &labels, inverse_temperature);
            Ok((loss, (penalty, inverse_temperature)))
        })?;
    Ok(RegularizationSearch { center, penalty, group_factors, inverse_temperature })
}

/// Returns at most `max_count` random row indices, and their labels renumbered from 0.
fn sample_rows(labels: &[u32], max_count: usize, rng: &mut impl Rng) -> (Vec<usize>, Vec<u32>) {
    let mut rows = Vec::from_iter(0..labels.len());
    rows.shuffle(rng);
    let mut new_labels = HashMap::new();
    let sampled = rows.into_iter().filter_map(|row| {
        let class_count = new_labels.len();
        if max_count >= labels.len() || class_count < (max_count / MIN_ROWS_PER_CLASS).max(2) {
            new_labels.entry(labels[row]).or_insert(class_count as u32);
        }
        Some((row, *new_labels.get(&labels[row])?))
    });
    sampled.take(max_count).unzip()
}
